"""Stores that count the pinned memory and the disk space of the real ones, and copy no large tensor."""

import weakref
from dataclasses import dataclass

import torch

from shardfit import torch_private
from shardfit.distributed.devices import is_host
from shardfit.offload.disk_store import PIECE
from shardfit.offload.extents import Extents
from shardfit.offload.host_store import slab_sizes
from shardfit.offload.store import OffloadStore, Transfer
from shardfit.offload.stores import Place, Stores
from shardfit.simulate import fake_storage
from shardfit.simulate.fake_storage import Like, Tag
from shardfit.simulate.memory_tracker import HOST, tracker

_UNLIMITED = 2**62  # the forecast sets what was used against the hardware


class SimulatedStores(Stores):
    def _open(self, where: Place, device: torch.device, folder: str | None) -> OffloadStore:
        return _SimulatedStore(where, device)


@dataclass
class _Finished:
    storage: torch.UntypedStorage

    def wait(self) -> None:
        pass


class _SimulatedStore(OffloadStore):
    def __init__(self, where: Place, device: torch.device) -> None:
        super().__init__(device)
        self._where = where
        # Of small tensors, and whether they are guessed. A recomputation must take the branches of the first run.
        self._values: weakref.WeakKeyDictionary[Extents, tuple[torch.UntypedStorage, bool]]
        self._values = weakref.WeakKeyDictionary()

    def write(self, storage: torch.UntypedStorage, extents: Extents) -> Transfer:
        self._count_transfer(extents.nbytes)
        tag: Tag | None = getattr(storage, "tag", None)
        if tag and not tag.is_fake:
            with torch_private.without_dispatch_modes():
                self._values[extents] = (storage if tag.memory is None else tag.memory).clone(), tag.guessed
        return _Finished(storage)

    def read(self, extents: Extents) -> Transfer:
        self._count_transfer(extents.nbytes)
        like = Like((extents.nbytes,), (1,), torch.uint8, nbytes=extents.nbytes)
        with torch_private.without_dispatch_modes():
            if extents not in self._values:
                return _Finished(fake_storage.fake(like, self.device).untyped_storage())
            values, guessed = self._values[extents]
            made = fake_storage.counted(fake_storage.view(values.clone(), like), self.device, guessed)
            return _Finished(made.untyped_storage())

    def room_to_grow(self) -> int:
        return _UNLIMITED

    def _count_transfer(self, size: int) -> None:
        tracker().spend("host_bytes", 0 if is_host(self.device) else size)
        tracker().spend("disk_bytes", size if self._where == "disk" else 0)

    def _grow(self, size: int) -> int:
        held = self.allocator.capacity
        if self._where == "cpu":
            return held + tracker().allocate(sum(slab_sizes(size - held)), HOST).size
        if not held and not is_host(self.device):
            tracker().allocate(PIECE, HOST).kind = "buffers"
        tracker().disk += size - held
        return size
