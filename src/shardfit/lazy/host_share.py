"""How much of the host's memory is this rank's, and how much of that it holds."""

import functools
import os

import psutil
import torch

from shardfit.distributed.context import context
from shardfit.distributed.node_lock import is_taking_turn
from shardfit.machine.allocator import untouched_bytes
from shardfit.machine.host import Host
from shardfit.machine.usage import held_by
from shardfit.offload.settings import OffloadSettings
from shardfit.spec.job import current_assignment


class HostShare:
    """A component of the context. This one measures the machine; a simulation provides its own.

    Ranks build their models before they meet, so each judges alone. A budget is divided evenly, since a rank that is
    behind has yet to take its part. Without one, a rank has what it holds and its part of what is free. Within
    `one_rank_at_a_time()` it divides with nobody.
    """

    def measure(self) -> tuple[int, int]:
        """The share, and what the rank holds."""
        held, is_alone = held_by(os.getpid()), is_taking_turn()
        ranks = 1 if is_alone else int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        if budget := context().get(OffloadSettings).host_memory:
            others = [*self._launcher, *(self._other_ranks if is_alone else ())]
            return (budget - sum(map(held_by, others))) // ranks, held
        return held + self._host.room()[0] // ranks, held

    def free_on_node(self) -> int:
        """What all of its ranks together may still take."""
        if budget := context().get(OffloadSettings).host_memory:
            return budget - sum(map(held_by, (os.getpid(), *self._launcher, *self._other_ranks)))
        return self._host.room()[0]

    def is_own(self, storage: torch.UntypedStorage) -> bool:
        """Whether torch's ordinary allocator gave it, and numpy has never seen it."""
        return bool(storage.resizable()) and not self.is_pinned(storage)

    def is_pinned(self, storage: torch.UntypedStorage) -> bool:
        """If so the host must not read it early: a copy with `non_blocking=True` may still be filling it."""
        return torch.cuda.is_initialized() and bool(storage.is_pinned())

    def untouched(self, storage: torch.UntypedStorage) -> int:
        """The bytes of a storage that the rank does not hold yet, but will when they are written."""
        return untouched_bytes(storage.data_ptr(), storage.nbytes())

    @functools.cached_property
    def _launcher(self) -> list[int]:
        return [assignment.launcher_pid] if (assignment := current_assignment()) else []

    @functools.cached_property
    def _other_ranks(self) -> list[int]:
        children = (child.pid for launcher in self._launcher for child in psutil.Process(launcher).children())
        return [pid for pid in children if pid != os.getpid()]

    @functools.cached_property
    def _host(self) -> Host:
        return Host()
