"""Running only three turns of a loop whose turns are alike."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from shardfit.distributed.repeats import Repeats
from shardfit.simulate.memory_tracker import tracker

T = TypeVar("T")
_TURNS_RUN = 3


class SimulatedRepeats(Repeats):
    def turns(self, items: Sequence[T]) -> Iterator[T]:
        """The second turn stands for all between the first and the last."""
        if len(items) <= _TURNS_RUN:
            yield from items
            return
        yield items[0]
        log, between = tracker(), len(items) - 2
        log.repeats *= between
        try:
            yield items[1]
        finally:
            log.repeats //= between
        yield items[-1]
