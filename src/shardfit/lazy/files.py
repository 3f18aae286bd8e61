"""Files that tensors are read from long after they were opened."""

import functools
import mmap
import os
import threading
import weakref
from typing import Any

import torch

from shardfit.distributed.context import context
from shardfit.spec.errors import CheckpointError

MAP_NORESERVE = 0x4000  # from linux/mman.h; without it the kernel refuses a private map larger than its memory
LENT_BYTES = 2 * 2**20


class _ReadBuffer(threading.local):
    def __init__(self) -> None:
        self.pages = mmap.mmap(-1, LENT_BYTES, flags=mmap.MAP_PRIVATE)


def map_privately(descriptor: int) -> mmap.mmap:
    """The whole file as memory. A page that is written becomes this process's own copy."""
    return mmap.mmap(descriptor, 0, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)


class CopyOnWrite:
    """A file whose parts can be copied any number of times. A copy takes memory only where it is written to."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self._descriptor)
        self._pages: weakref.ref[mmap.mmap] | None = None
        self._given: set[int] = set()

    def track(self, tensor: torch.Tensor, offset: int) -> torch.Tensor:
        """Let `copy_storage` know that a tensor has the file's bytes from there on, until `note_write`."""
        if tensor.nbytes:
            vars(tensor.untyped_storage())["map_again"] = functools.partial(self._map, offset, tensor.nbytes)
        return tensor

    def _map(self, offset: int, size: int) -> Any:
        """Copies of different parts share a map, because each map holds a descriptor."""
        if offset in self._given or (pages := self._pages and self._pages()) is None:
            pages = map_privately(self._descriptor)
            self._pages, self._given = weakref.ref(pages), set()
        self._given.add(offset)
        return torch.frombuffer(pages, dtype=torch.uint8, count=size, offset=offset).untyped_storage()


def copy_storage(storage: Any, stays_tracked: bool) -> Any:
    """If the copy `stays_tracked`, the caller must `note_write` to it."""
    if (map_again := vars(storage).get("map_again")) is None:
        return storage.clone()
    copy = map_again()
    if stays_tracked:
        copy.map_again = map_again
    return copy


def note_write(storage: Any) -> None:
    vars(storage).pop("map_again", None)


class OpenFile:
    """Held open, so that the script may delete or replace a checkpoint once `from_pretrained` has returned."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.may_map = True
        self._real_path = os.path.realpath(path)
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._stamp = self._current_stamp()
        self._pages: mmap.mmap | None = None
        self._mapped: list[tuple[int, int]] = []
        self._unwritten_pages: mmap.mmap | None = None

    def __repr__(self) -> str:
        return f"OpenFile({self._real_path!r})"

    def read(self, offset: int, size: int, lent: bool = False) -> torch.Tensor:
        """Bytes that are `lent` last until this thread borrows others. They cost no page faults, as new ones do."""
        if lent and size <= LENT_BYTES:
            data = torch.frombuffer(context().get(_ReadBuffer).pages, dtype=torch.uint8, count=size)
        else:
            data = torch.empty(size, dtype=torch.uint8, device="cpu")
        rest = data.numpy().data
        while rest and (received := os.preadv(self._descriptor, [rest], offset + size - len(rest))):
            rest = rest[received:]
        self._require_unchanged()
        if rest:
            raise CheckpointError(f"{self.path} is truncated: it ends inside a tensor. Download or copy it again.")
        return data

    def map(self, offset: int, size: int) -> torch.Tensor | None:
        """These bytes without a copy. None if they were handed out before, and so may have been written to."""
        self._require_unchanged()
        if not self.may_map or any(offset < stop and start < offset + size for start, stop in self._mapped):
            return None
        self._mapped.append((offset, offset + size))
        if self._pages is None:
            self._pages = map_privately(self._descriptor)
        return torch.frombuffer(self._pages, dtype=torch.uint8, count=size, offset=offset)

    def view(self, offset: int, size: int) -> torch.Tensor:
        """These bytes without a copy, any number of times. They must not be written to."""
        self._require_unchanged()
        if self._unwritten_pages is None:
            self._unwritten_pages = map_privately(self._descriptor)
        return torch.frombuffer(self._unwritten_pages, dtype=torch.uint8, count=size, offset=offset)

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def _require_unchanged(self) -> None:
        if self._current_stamp() != self._stamp:
            raise CheckpointError(
                f"{self.path} was overwritten after from_pretrained and before its weights were read. "
                "Write to another folder, or call prepare() first."
            )
