"""Whether glibc hands freed memory back to the kernel, or keeps it for the next tensor."""

import ctypes
import mmap

_LIBC = ctypes.CDLL(None)
_MADV_POPULATE_WRITE = 23  # from linux/mman.h
_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = 1, -1, -3, -4  # from malloc.h
_RETURNED_AT_ONCE = 256 * 1024
_DEFAULT_MAPPINGS = 65536
# Aligning a tensor leaves a few bytes over on each side of it. In a thread's cache they count as used, so the tensor's
# block never merges with its neighbours once it is freed, and is too small to be aligned again. Only a variable that
# is set before the process starts turns that cache off.
TUNABLES, NO_THREAD_CACHE = "GLIBC_TUNABLES", "glibc.malloc.tcache_count=0"


def trim_heap() -> None:
    """Hand back what has been freed so far."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)


def return_freed_memory() -> None:
    """Hand large blocks back when they are freed.

    By default glibc keeps blocks of up to 32 MiB for reuse. Gathering and freeing a model's units then fragments the
    heap until it holds about a copy of the model. The price is a page fault for each page of each new tensor.
    """
    _set({_M_MMAP_MAX: _DEFAULT_MAPPINGS, _M_MMAP_THRESHOLD: _RETURNED_AT_ONCE, _M_TRIM_THRESHOLD: _RETURNED_AT_ONCE})
    trim_heap()


def keep_freed_memory() -> None:
    """Keep every block, so that a step which repeats the one before takes no page fault."""
    _set({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1, _M_MXFAST: 0})


def populate(address: int, size: int) -> None:
    """Have the kernel supply, in one call, pages that are about to be written. Before Linux 5.14 this does nothing."""
    start = address - address % mmap.PAGESIZE
    _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(address + size - start), _MADV_POPULATE_WRITE)


def untouched_bytes(address: int, size: int) -> int:
    """Those of a block for which the kernel has yet to supply pages."""
    start = address - address % mmap.PAGESIZE
    pages = ctypes.create_string_buffer(-(-(address + size - start) // mmap.PAGESIZE))
    _LIBC.mincore(ctypes.c_void_p(start), ctypes.c_size_t(address + size - start), pages)
    return min(size, pages.raw.count(0) * mmap.PAGESIZE)


def _set(options: dict[int, int]) -> None:
    if hasattr(_LIBC, "malloc_trim"):
        for option, value in options.items():
            _LIBC.mallopt(option, value)
