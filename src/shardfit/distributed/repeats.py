"""Loops whose turns are alike, such as those over chunks or tiles. A simulation runs only a few of the turns."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from shardfit.distributed.context import context

T = TypeVar("T")


class Repeats:
    """A component of the context."""

    def turns(self, items: Sequence[T]) -> Iterator[T]:
        return iter(items)


def alike(items: Sequence[T]) -> Iterator[T]:
    """For a loop whose turns between the first and the last do the same work, and leave no large tensor behind."""
    return context().get(Repeats).turns(items)
