"""Storages in one unnamed file of the offload folder, written and read by a thread.

A container's limit counts the page cache, and cannot drop pages that are yet to be written. So the bytes move a piece
at a time, and each piece leaves the cache before the next comes. A GPU's pieces pass through one pinned buffer.
"""

import ctypes
import errno
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import IO

import torch

from shardfit.distributed.devices import is_host
from shardfit.machine import offload_folder
from shardfit.offload.extents import Extents
from shardfit.offload.store import OffloadStore, Transfer, bytes_of, share_of, use_on_current_stream

PIECE = 2**25
_CONTENTS = "offloaded activations"
_Pieces = Iterator[tuple[int, torch.Tensor]]  # each one's offset in the file, and its bytes on the device


class DiskStore(OffloadStore):
    def __init__(self, device: torch.device, folder: str) -> None:
        super().__init__(device)
        self._folder, self._is_in_memory = folder, offload_folder.is_in_memory(folder)
        self._file: IO[bytes] | None = None
        self._thread = ThreadPoolExecutor(1, "shardfit-offload")
        self._stream = None if is_host(device) else torch.Stream(device)
        self._staging: torch.Tensor | None = None

    def write(self, storage: torch.UntypedStorage, extents: Extents) -> Transfer:
        return self._start(self._write, storage, extents)

    def read(self, extents: Extents) -> Transfer:
        return self._start(self._read, self._new_storage(extents.nbytes), extents)

    def room_to_grow(self) -> int:
        return 0 if self._is_in_memory else share_of(offload_folder.free_space(self._folder))

    def _grow(self, size: int) -> int:
        if self._file:
            offload_folder.grow(self._file, self._folder, size, _CONTENTS)
            return size
        self._file = offload_folder.unnamed_file(self._folder, size, _CONTENTS)
        os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)  # the kernel would read ahead the wrong way
        if self._stream is not None:
            self._staging = torch.empty(PIECE, dtype=torch.uint8, device="cpu", pin_memory=True)
        return size

    def _start(self, move: Callable[[int, _Pieces], None], storage: torch.UntypedStorage, extents: Extents) -> Transfer:
        assert self._file
        descriptor, parts = self._file.fileno(), extents.pieces(lambda _: PIECE)
        owner = None if self._stream is None else torch.accelerator.current_stream(self.device)
        ready = None if owner is None else owner.record_event()
        held = [bytes_of(storage)]

        def run() -> None:
            data = held.pop()  # the executor keeps this function for a moment after `wait` has returned
            pieces = ((offset, data[part]) for offset, part in parts)
            try:
                if self._stream is None or ready is None:
                    return move(descriptor, pieces)
                torch.accelerator.set_device_index(self.device)  # or this thread would make a context on GPU 0
                self._stream.wait_event(ready)
                with self._stream:
                    return move(descriptor, pieces)
            except OSError as error:
                raise offload_folder.folder_error(self._folder, self.allocator.capacity, _CONTENTS, error) from None

        return _ThreadTransfer(storage, owner, self._thread.submit(run))

    # A copy to or from the staging buffer blocks this thread alone, and is complete when it returns.

    def _write(self, descriptor: int, pieces: _Pieces) -> None:
        for offset, piece in pieces:
            on_host = piece if self._staging is None else self._staging[: len(piece)].copy_(piece)
            _move_all(os.pwritev, descriptor, offset, on_host)
            os.fdatasync(descriptor)
            _drop_from_cache(descriptor)

    def _read(self, descriptor: int, pieces: _Pieces) -> None:
        for offset, piece in pieces:
            on_host = piece if self._staging is None else self._staging[: len(piece)]
            _move_all(os.preadv, descriptor, offset, on_host)
            _drop_from_cache(descriptor)
            if on_host is not piece:
                piece.copy_(on_host)


@dataclass
class _ThreadTransfer:
    storage: torch.UntypedStorage
    _owner: torch.Stream | None
    _done: Future[None]

    def wait(self) -> None:
        self._done.result()
        if self._owner is not None:
            use_on_current_stream(self.storage, self._owner)


def _move_all(
    call: Callable[[int, list[memoryview], int], int], descriptor: int, offset: int, data: torch.Tensor
) -> None:
    # `numpy()` would forbid resizing the script's tensor for good.
    rest = memoryview((ctypes.c_char * len(data)).from_address(data.data_ptr()))
    while rest:
        if not (moved := call(descriptor, [rest], offset)):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        rest, offset = rest[moved:], offset + moved


def _drop_from_cache(descriptor: int) -> None:
    """All of the file, since the kernel keeps a large page that a range covers only in part."""
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
