"""A GPU's storages in pinned host memory, copied on a side stream.

torch rounds each pinned allocation up to a power of two, and caches it for that size alone. So the store asks only for
powers of two, its *slabs*, and divides them itself. It holds the most that was ever in use at once, plus under 1 MiB.
"""

import bisect
import os

import torch

from shardfit.distributed.context import context
from shardfit.machine.host import available_memory
from shardfit.machine.usage import held_by
from shardfit.offload.extents import Extents
from shardfit.offload.settings import OffloadSettings
from shardfit.offload.store import OffloadStore, Transfer, bytes_of, share_of, use_on_current_stream
from shardfit.spec.errors import ShardfitError
from shardfit.spec.sizes import format_size

_SMALLEST_SLAB, _LARGEST_SLAB = 2**20, 2**30


def slab_sizes(nbytes: int) -> list[int]:
    """The fewest slabs that hold so many bytes, with less than the smallest slab to spare."""
    whole, rest = divmod(-(-nbytes // _SMALLEST_SLAB) * _SMALLEST_SLAB, _LARGEST_SLAB)
    return [_LARGEST_SLAB] * whole + [1 << bit for bit in reversed(range(rest.bit_length())) if rest >> bit & 1]


class HostStore(OffloadStore):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.Stream(device)
        self._slabs: list[torch.Tensor] = []
        self._starts = [0]  # of each slab, and the end of the last

    def write(self, storage: torch.UntypedStorage, extents: Extents) -> Transfer:
        source = bytes_of(storage)
        return self._copy(storage, [(pinned, source[part]) for pinned, part in self._pieces(extents)])

    def read(self, extents: Extents) -> Transfer:
        target = bytes_of(storage := self._new_storage(extents.nbytes))
        return self._copy(storage, [(target[part], pinned) for pinned, part in self._pieces(extents)])

    def room_to_grow(self) -> int:
        room, budget = share_of(available_memory()), context().get(OffloadSettings).host_memory
        return room if budget is None else max(0, min(room, share_of(budget) - held_by(os.getpid())))

    def _copy(self, storage: torch.UntypedStorage, pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> Transfer:
        current = torch.accelerator.current_stream(self.device)
        # A source may not be computed yet. A new storage may be one that earlier kernels have yet to finish with.
        self._stream.wait_stream(current)
        with self._stream:
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        return _StreamTransfer(storage, current, self._stream.record_event())

    def _pieces(self, extents: Extents) -> list[tuple[torch.Tensor, slice]]:
        pieces = []
        for offset, part in extents.pieces(lambda offset: self._starts[bisect.bisect(self._starts, offset)] - offset):
            index = bisect.bisect(self._starts, offset) - 1
            pieces.append((self._slabs[index].narrow(0, offset - self._starts[index], part.stop - part.start), part))
        return pieces

    def _grow(self, size: int) -> int:
        missing = size - self._starts[-1]
        # Pinned memory cannot be swapped out. Of a budget, each rank gets an equal part.
        room = self.room_to_grow() if context().get(OffloadSettings).host_memory else available_memory()
        try:
            for nbytes in slab_sizes(missing) if missing <= room else ():
                self._slabs.append(torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True))
                self._starts.append(self._starts[-1] + nbytes)
        except RuntimeError:  # the driver could pin no more
            room = 0
        if self._starts[-1] < size:
            raise ShardfitError(
                f"the host has no room for the offloaded activations. This rank needs at least {format_size(size)} "
                f"for them, and can have {format_size(self._starts[-1] + room)}. "
                "Use --offload-activations disk, with --offload-dir."
            )
        return self._starts[-1]


class _StreamTransfer:
    """The caching allocator hands a freed storage to the next kernel of the stream that made it.

    So that stream waits for the copy before the storage is let go. With `record_stream` instead, a host that runs ahead
    of the GPU would find none of these storages free, and allocate a new one for each block.
    """

    def __init__(self, storage: torch.UntypedStorage, owner: torch.Stream, done: torch.Event) -> None:
        self.storage, self._owner, self._done = storage, owner, done

    def wait(self) -> None:
        use_on_current_stream(self.storage, self._owner).wait_event(self._done)

    def __del__(self) -> None:
        self._owner.wait_event(self._done)
