"""Ordinary, writable host tensors whose pages belong to an unnamed file, so that the kernel can drop them.

The maps are shared: a write goes to the file, where a private map would keep the page in memory. A page counts
against a cgroup until it has been written back, and is then the first to go. Disk space is reserved with each tensor,
because a write through a map that found none would end the process with SIGBUS.
"""

import array
import contextlib
import ctypes
import fcntl
import math
import mmap
import os
import threading
import time
import weakref
from collections.abc import Sequence

import torch

from shardfit.lazy.files import MAP_NORESERVE
from shardfit.machine.host import Host
from shardfit.machine.offload_folder import default_folder, empty_file, folder_error, is_in_memory
from shardfit.offload.settings import offload_folder
from shardfit.spec.errors import ShardfitError

_CONTENTS = "tensors that the host's memory has no room for"
# A file holds two descriptors, so files grow with the total. They take space only as they are used.
_SMALLEST_FILE, _FILES_PER_TOTAL = 64 * 2**20, 8
_WRITE_BACK_SECONDS = 0.25
_MAP_FIXED = 0x10  # from linux/mman.h
_GET_FLAGS, _SET_FLAGS, _NO_COPY_ON_WRITE = 0x80086601, 0x40086602, 0x00800000  # from linux/fs.h
_LIBC = ctypes.CDLL(None)


class _MappedFile:
    """It is closed with the last of its tensors."""

    def __init__(self, folder: str, size: int) -> None:
        self.file = empty_file(folder)
        weakref.finalize(self, self.file.close).atexit = False
        with contextlib.suppress(OSError):  # btrfs would need new space to write a page again; others refuse the flag
            fcntl.ioctl(self.file, _GET_FLAGS, flags := array.array("i", [0, 0]))
            fcntl.ioctl(self.file, _SET_FLAGS, array.array("i", [flags[0] | _NO_COPY_ON_WRITE, 0]))
        self.file.truncate(size)
        self.pages = mmap.mmap(self.file.fileno(), size)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.pages))
        self.end = 0
        self.sizes: dict[int, int] = {}  # of its tensors, by their offsets
        self.inherited = 0  # up to here another process may still read it

    def take(self, size: int, values: memoryview | None) -> torch.UntypedStorage:
        start = offset = self.end
        self.end, self.sizes[start] = start + _whole_pages(size), size
        view = memoryview(self.pages)[start : start + size]
        weakref.finalize(view, self._give_back, start).atexit = False
        try:
            os.posix_fallocate(self.file.fileno(), start, _whole_pages(size))
            while values:  # faster than a fault for each page
                written = os.pwrite(self.file.fileno(), values, offset)
                values, offset = values[written:], offset + written
            return torch.frombuffer(view, dtype=torch.uint8).untyped_storage()
        finally:
            del view  # a traceback would keep the space

    def _give_back(self, offset: int) -> None:
        length = _whole_pages(self.sizes.pop(offset))
        if offset >= self.inherited:
            # Where the file system cannot make a hole this fails, and the space comes back with the file.
            _LIBC.madvise(ctypes.c_void_p(self.address + offset), ctypes.c_size_t(length), mmap.MADV_REMOVE)

    def make_private(self) -> None:
        """In a forked process, whose writes must not reach its parent."""
        self.end = self.inherited = len(self.pages)
        place, flags = (ctypes.c_void_p(self.address), ctypes.c_size_t(self.end)), _MAP_FIXED | MAP_NORESERVE
        access = mmap.PROT_READ | mmap.PROT_WRITE
        _LIBC.mmap(*place, access, mmap.MAP_PRIVATE | flags, self.file.fileno(), ctypes.c_long(0))


class FileTensors:
    """A component of the context. A simulation has one that writes nothing. A full disk is a `ShardfitError`."""

    def __init__(self) -> None:
        self._folders: dict[str | None, str] = {}  # for what the user has named
        self._files: list[weakref.ref[_MappedFile]] = []
        self._lock = threading.Lock()
        self._has_begun = False

    @property
    def folder(self) -> str:
        if (given := offload_folder()) not in self._folders:
            self._folders[given] = _require_disk(given) if given else default_folder(_CONTENTS)
        return self._folders[given]

    @property
    def nbytes(self) -> int:
        """Of the tensors that are alive."""
        return sum(sum(file.sizes.values()) for file in self._open_files())

    def holds(self, tensor: torch.Tensor) -> bool:
        """For a plain tensor or parameter."""
        address = tensor.untyped_storage().data_ptr()
        return any(0 <= address - file.address < len(file.pages) for file in self._open_files())

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Contiguous, and zero until it is written."""
        if not (size := math.prod(shape) * dtype.itemsize):
            return torch.empty(shape, dtype=dtype, device="cpu")
        return on_storage(self._allocate(size, None), torch.empty(shape, dtype=dtype, device="meta"))

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """Of a host tensor, with its strides and all of its storage."""
        return on_storage(self.copy_storage(tensor.untyped_storage()), tensor)

    def copy_storage(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        if not (size := storage.nbytes()):
            return storage
        return self._allocate(size, memoryview((ctypes.c_char * size).from_address(storage.data_ptr())))

    def _allocate(self, size: int, values: memoryview | None) -> torch.UntypedStorage:
        with self._lock:
            folder, files, held = self.folder, self._open_files(), self.nbytes
            if not self._has_begun:
                self._begin()
            try:
                if not files or files[-1].end + size > len(files[-1].pages):
                    files.append(_MappedFile(folder, _whole_pages(max(size, _SMALLEST_FILE, held // _FILES_PER_TOTAL))))
                    self._files = list(map(weakref.ref, files))
                return files[-1].take(size, values)
            except OSError as error:
                raise folder_error(folder, held + size, _CONTENTS, error, held) from None

    def _begin(self) -> None:
        self._has_begun = True
        os.register_at_fork(before=self._before_fork, after_in_child=self._after_fork)
        if Host().lets_dirty_pages_pile_up():
            threading.Thread(target=self._write_back, name="shardfit write-back", daemon=True).start()

    def _open_files(self) -> list[_MappedFile]:
        return [file for reference in self._files if (file := reference())]

    def _before_fork(self) -> None:
        for file in self._open_files():
            file.inherited = max(file.inherited, file.end)

    def _after_fork(self) -> None:
        self._lock = threading.Lock()
        for file in self._open_files():
            file.make_private()

    def _write_back(self) -> None:
        while True:
            time.sleep(_WRITE_BACK_SECONDS)
            _write_out(self._open_files())


def on_storage(storage: torch.UntypedStorage, like: torch.Tensor) -> torch.Tensor:
    """A host tensor that shows this storage as `like` shows its own."""
    tensor = torch.empty(0, dtype=like.dtype, device="cpu")
    return tensor.set_(storage, like.storage_offset(), like.shape, like.stride())


def _require_disk(folder: str) -> str:
    if is_in_memory(folder):
        raise ShardfitError(
            f"the offload folder {folder} is in memory, so it cannot take {_CONTENTS}. "
            "Name one on a disk with --offload-dir."
        )
    return folder


def _write_out(files: list[_MappedFile]) -> None:
    for file in files:
        os.fdatasync(file.file.fileno())


def _whole_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
