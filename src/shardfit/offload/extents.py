"""Dividing a store among tensors of any size, so that it never grows while it has free bytes."""

import collections
import itertools
import mmap
import threading
from collections.abc import Callable


class Extents:
    """The ranges of a store that hold one storage, in order. They are free again when this object is."""

    def __init__(self, ranges: list[range], nbytes: int, released: collections.deque[range]) -> None:
        self._ranges, self.nbytes, self._released = ranges, nbytes, released

    def pieces(self, limit: Callable[[int], int]) -> list[tuple[int, slice]]:
        """Each piece's offset in the store, and its bytes of the storage. One at `offset` has up to `limit(offset)`."""
        found, done = [], 0
        for extent in self._ranges:
            offset = extent.start
            while offset < extent.stop and done < self.nbytes:
                size = min(extent.stop - offset, self.nbytes - done, limit(offset))
                found.append((offset, slice(done, done + size)))
                offset, done = offset + size, done + size
        return found

    def __del__(self) -> None:
        self._released.extend(self._ranges)  # with no lock: the collector may run this inside `allocate`


class ExtentAllocator:
    """Hands out whole pages, lowest first. A storage takes several ranges if no single free one holds it."""

    def __init__(self, grow: Callable[[int], int]) -> None:
        """`grow(size)` gives the store at least that size, and returns the size that it then has."""
        self.capacity = 0
        self._grow = grow
        self._free: list[range] = []
        self._released: collections.deque[range] = collections.deque()
        self._lock = threading.Lock()

    @property
    def free_bytes(self) -> int:
        with self._lock:
            return self._collect()

    def allocate(self, nbytes: int) -> Extents:
        wanted = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        with self._lock:
            if (missing := wanted - self._collect()) > 0:
                before, self.capacity = self.capacity, self._grow(self.capacity + missing)
                self._released.append(range(before, self.capacity))
                self._collect()
            taken = []
            while wanted:
                first = self._free.pop(0)
                taken.append(first[:wanted])
                if rest := first[wanted:]:
                    self._free.insert(0, rest)
                wanted -= len(taken[-1])
        return Extents(taken, nbytes, self._released)

    def _collect(self) -> int:
        """Merge the ranges that were released with their free neighbours. Returns the free bytes."""
        released = [self._released.popleft() for _ in range(len(self._released))]
        merged: list[range] = []
        for extent in sorted(itertools.chain(self._free, released), key=lambda extent: extent.start):
            if merged and merged[-1].stop == extent.start:
                merged[-1] = range(merged[-1].start, extent.stop)
            else:
                merged.append(extent)
        self._free = merged
        return sum(map(len, merged))
