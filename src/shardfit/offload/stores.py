"""This process's stores."""

from typing import Literal

import torch

from shardfit.distributed.devices import is_host
from shardfit.offload.disk_store import DiskStore
from shardfit.offload.host_store import HostStore
from shardfit.offload.settings import offload_folder
from shardfit.offload.store import OffloadStore

Place = Literal["cpu", "disk"]


class Stores:
    """A component of the context. A simulation provides its own, which only counts bytes."""

    def __init__(self) -> None:
        self._stores: dict[tuple[Place, torch.device, str | None], OffloadStore] = {}

    def find(self, where: Place, device: torch.device) -> OffloadStore | None:
        """None for the host if the device is the host, and for the disk if no folder was named."""
        if device.type != "cpu" and device.index is None:  # as the Accelerator of a single process has it
            device = torch.device(device.type, torch.accelerator.current_device_index())
        key = where, device, offload_folder() if where == "disk" else None
        if key not in self._stores and not (where == "cpu" and is_host(device)) and (store := self._open(*key)):
            self._stores[key] = store
        return self._stores.get(key)

    def capacity(self, where: Place) -> int:
        """The most bytes that have been there at once."""
        return sum(store.allocator.capacity for key, store in self._stores.items() if key[0] == where)

    def _open(self, where: Place, device: torch.device, folder: str | None) -> OffloadStore | None:
        if where == "cpu":
            return HostStore(device)
        return None if folder is None else DiskStore(device, folder)
