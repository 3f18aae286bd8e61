"""What the host's store and the disk's have in common.

A *store* keeps the bytes of storages of one device. It runs its copies one after another, in the order in which they
were asked for. So extents may be given to another storage at once, even while a copy to or from them is under way.
"""

import abc
import os
from typing import Protocol

import torch

from shardfit.offload.extents import ExtentAllocator, Extents


class Transfer(Protocol):
    """A copy that may still be under way. It holds the device's storage, and is safe to drop at any time."""

    storage: torch.UntypedStorage

    def wait(self) -> None:
        """Order what the caller does next on its current stream after the copy. Raises if the copy has failed."""


class OffloadStore(abc.ABC):
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.allocator = ExtentAllocator(self._grow)

    @abc.abstractmethod
    def write(self, storage: torch.UntypedStorage, extents: Extents) -> Transfer:
        """Start to copy the storage out, once the work that is on the current stream has been done."""

    @abc.abstractmethod
    def read(self, extents: Extents) -> Transfer:
        """Start to copy the bytes into a new storage."""

    @abc.abstractmethod
    def room_to_grow(self) -> int: ...

    @abc.abstractmethod
    def _grow(self, size: int) -> int:
        """See `ExtentAllocator`."""

    def _new_storage(self, nbytes: int) -> torch.UntypedStorage:
        """From the current stream's pool of the caching allocator, where the next activations can reuse it."""
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device).untyped_storage()


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def use_on_current_stream(storage: torch.UntypedStorage, owner: torch.Stream) -> torch.Stream:
    """Returns that stream. A model may run its blocks on several, so the one that fetched ahead may be another."""
    if (current := torch.accelerator.current_stream(storage.device)) != owner:
        bytes_of(storage).record_stream(current)
    return current


def share_of(node_bytes: int) -> int:
    """The ranks of a node offload at the same time, so each counts on an equal part of what is free."""
    return node_bytes // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
