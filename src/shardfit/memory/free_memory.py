"""What a rank can still allocate, asked as often as a block is called."""

import time
from collections.abc import Callable

import torch

from shardfit.distributed.context import context
from shardfit.distributed.devices import is_host
from shardfit.fsdp.unused_params import give_back_if_short
from shardfit.memory.budgets import Budgets
from shardfit.memory.heap import Heap
from shardfit.spec.parallel_plan import ParallelRequest

_FRESH_SECONDS = 1
_FAR_BELOW = 4  # a need that is so many times smaller than a fresh reading is not worth another


class FreeMemory:
    def __init__(self, request: ParallelRequest, device: torch.device, estimate: Callable[[], int] = int) -> None:
        """`estimate` gives the bytes of the rank's tensors, which count where no allocator tells them."""
        self.device, self._request, self._estimate = device, request, estimate
        self._bytes, self._stale_at = 0, 0.0

    def for_need(self, need: int) -> int:
        """The free bytes, exact unless `need` is far below them."""
        if _FAR_BELOW * need > self._bytes or time.monotonic() > self._stale_at:
            budgets, held = context().get(Budgets), self._estimate()
            self._bytes = budgets.free(self._request, self.device, held)
            if is_host(self.device) and 2 * need > self._bytes and context().get(Heap).when_short():
                self._bytes = budgets.free(self._request, self.device, held)
            self._stale_at = time.monotonic() + _FRESH_SECONDS
        if give_back_if_short(need, self._bytes):
            self._stale_at = 0
            return self.for_need(need)
        return self._bytes
