"""Ordinary, writable host tensors whose pages belong to an unnamed file, so that the kernel can drop them.

The maps are shared: a write goes to the file, where a private map would keep the page in memory. A page counts
against a cgroup until it has been written back, and is then the first to go. Disk space is reserved with each tensor,
because a write through a map that found none would end the process with SIGBUS.

So would a page that cannot be read. And one that cannot be written back is lost in silence, unless somebody asks.
Offloaded state is therefore fetched before each use, and each step and checkpoint asks for errors.
"""

import array
import contextlib
import ctypes
import errno
import fcntl
import math
import mmap
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from shardfit.lazy.files import MAP_NORESERVE
from shardfit.machine.host import Host
from shardfit.machine.offload_folder import (
    default_folder,
    empty_file,
    folder_error,
    free_space,
    is_in_memory,
    require_usable,
    warning_about,
)
from shardfit.offload.settings import offload_folder
from shardfit.spec.errors import ShardfitError
from shardfit.spec.job import current_assignment
from shardfit.spec.notices import announce

_CONTENTS = "tensors that the host's memory has no room for"
# A file holds two descriptors, so files grow with the total. They take space only as they are used.
_SMALLEST_FILE, _FILES_PER_TOTAL = 64 * 2**20, 8
_WRITE_BACK_SECONDS = 0.25
_MAP_FIXED = 0x10  # from linux/mman.h
_GET_FLAGS, _SET_FLAGS, _NO_COPY_ON_WRITE = 0x80086601, 0x40086602, 0x00800000  # from linux/fs.h
_POPULATE_READ, _POPULATE_WRITE = 22, 23  # from linux/mman.h
_WAIT_BEFORE = 1  # of sync_file_range
_LIBC = ctypes.CDLL(None, use_errno=True)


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
        self._reader: ThreadPoolExecutor | None = None
        self._fault: OSError | None = None  # the kernel reports a failed write only once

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

    def open_for_offload(self, makes_folder: bool) -> int:
        """The free bytes of the folder that the user has named, which may be of any kind. It must be writable."""
        folder, assignment = offload_folder(), current_assignment()
        assert folder
        if makes_folder:
            with contextlib.suppress(OSError):
                os.makedirs(folder, exist_ok=True)
        require_usable(folder)
        is_known = folder in self._folders or (assignment and assignment.job.placement.offload_dir == folder)
        if not is_known and (warning := warning_about(folder)):  # the launcher has warned of its own
            announce(f"warning: {folder} {warning}")
        self._folders[folder] = folder
        return free_space(folder)

    def for_offload(self, like: torch.Tensor) -> torch.Tensor:
        """For state that `--offload disk` keeps here."""
        return self.empty(like.shape, like.dtype)

    def fetch(self, tensors: Sequence[torch.Tensor], writes: bool = False) -> Callable[[], None]:
        """Have a thread bring in the pages of those that it holds. What it returns waits for that, or raises."""
        self._reader = self._reader or ThreadPoolExecutor(1, "shardfit-read-ahead")
        spans = [(tensor.data_ptr(), tensor.nbytes) for tensor in tensors if tensor.numel() and self.holds(tensor)]
        done = self._reader.submit(_populate, spans, _POPULATE_WRITE if writes else _POPULATE_READ)

        def wait() -> None:
            if not done.result():
                raise folder_error(self.folder, self.nbytes, _CONTENTS, OSError(errno.EIO, os.strerror(errno.EIO)))

        return wait

    def read_ahead(self, tensors: Sequence[torch.Tensor]) -> None:
        """For those that will probably be fetched next."""
        self.fetch(tensors)

    def require_no_errors(self) -> None:
        """Of writing pages back. It waits for the writes that are under way, and starts none."""
        for file in self._open_files():
            failed = _LIBC.sync_file_range(file.file.fileno(), ctypes.c_int64(0), ctypes.c_int64(0), _WAIT_BEFORE)
            if failed and (number := ctypes.get_errno()) not in (errno.ENOSYS, errno.EINVAL, errno.EPERM):  # a sandbox
                self._fault = OSError(number, os.strerror(number))
        if self._fault:
            raise folder_error(self.folder, self.nbytes, _CONTENTS, self._fault)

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
        self._lock, self._reader = threading.Lock(), None
        for file in self._open_files():
            file.make_private()

    def _write_back(self) -> None:
        while True:
            time.sleep(_WRITE_BACK_SECONDS)
            try:
                _write_out(self._open_files())
            except OSError as error:
                self._fault = OSError(error.errno, error.strerror)  # its traceback would keep the files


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


def _populate(spans: list[tuple[int, int]], advice: int) -> bool:
    """False where touching a page would give SIGBUS. Before Linux 5.14 it does nothing."""
    for address, size in spans:
        start = address - address % mmap.PAGESIZE
        failed = _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(address + size - start), advice)
        if failed and ctypes.get_errno() == errno.EFAULT:
            return False
    return True


def _write_out(files: list[_MappedFile]) -> None:
    for file in files:
        os.fdatasync(file.file.fileno())


def _whole_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
