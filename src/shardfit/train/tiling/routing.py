"""The rules for a mixture of experts that drops no token.

It sorts the rows by their experts, multiplies each expert's run of them by that expert's weight, and puts them back.
Where a row stands in between depends on all others. So its position may be used for these steps, and for nothing else.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shardfit.train.tiling.rows import Operation, Rows, Unusable, require

_GROUPED_PRODUCTS = ("_grouped_mm", "transformers::grouped_mm_fallback")
_EXACT = (torch.int32, torch.int64, torch.float32, torch.float64)  # for a count or an index


@dataclass(frozen=True, eq=False)
class Sorting:
    """An order: that of a list with some entries for each row, sorted by their values."""

    source: Rows
    length: int

    @property
    def rows(self) -> Rows:
        return Rows(0, self.length, order=self)


@dataclass(frozen=True)
class Positions:
    """Where each sorted entry was, divided by `divisor`. Or with `is_inverse`, where each entry has gone."""

    sorting: Sorting
    divisor: int = 1
    is_inverse: bool = False


@dataclass(frozen=True)
class RunLengths:
    """How many sorted entries have each value. Or with `are_summed`, where each value's run ends."""

    sorting: Sorting
    are_summed: bool = False


class Routing:
    """Of one run."""

    def __init__(self, is_range: Callable[[Tensor], bool], identity: Callable[[Tensor], Hashable]) -> None:
        """`identity` is the same for tensors only while they have the same values."""
        self._is_range, self._identity = is_range, identity
        self._keys: set[Hashable] = set()  # the sorted values themselves, in any type

    def follow(self, operation: Operation) -> list[object] | None:
        """What is known of each result, or None if this is no step of routing."""
        name, arguments, kinds = operation.name, operation.arguments, [kind for _, kind in operation.operands]
        first, of_first = operation.operands[0]
        if name == "sort" and first.ndim == 1:
            require(not arguments["descending"], "sorts downwards")
            if isinstance(of_first, Positions) and of_first == Positions(of_first.sorting):
                return [Unusable(), replace(of_first, is_inverse=True)]
            require(isinstance(of_first, Rows) and not first.is_floating_point(), "sorts rows")
            sorting = Sorting(of_first, len(first))
            return [sorting.rows, Positions(sorting)]
        if name == "histc":
            require(self._identity(first) in self._keys and arguments["min"] == 0 < arguments["max"], "counts rows")
            return [RunLengths(of_first.order)]
        if name in _GROUPED_PRODUCTS:
            ends = operation.kind(arguments["offs"])
            require(isinstance(ends, RunLengths) and ends.are_summed, "groups rows by position")
            require(kinds == [ends.sorting.rows, None, ends] and first.ndim == 2, "groups other rows than it sorted")
            require(operation.operands[1][0].ndim == 3, "multiplies across rows")
            return [of_first]
        if isinstance(of_first, RunLengths):
            if _is_copy(operation):
                return [of_first]
            require(name == "cumsum" and not of_first.are_summed, "uses the load of the experts")
            return [replace(of_first, are_summed=True)]
        if isinstance(of_first, Positions):
            return [_from_positions(operation, of_first)]
        if len(kinds) > 1 and isinstance(kinds[1], Positions):
            return [self._move(operation, kinds[1])]
        return None

    def note_result(self, operation: Operation, result: Tensor) -> None:
        """Call with the first result of each operator."""
        first, _ = operation.operands[0]
        is_copy = _is_copy(operation) and self._identity(first) in self._keys
        if is_copy or (operation.name == "sort" and first.ndim == 1 and isinstance(operation.kind(first), Rows)):
            self._keys.add(self._identity(result))

    def _move(self, operation: Operation, positions: Positions) -> object:
        (tensor, rows), _, *rest = operation.operands
        sorting, name, arguments = positions.sorting, operation.name, operation.arguments
        require(arguments.get("dim", 0) == 0 and len(arguments.get("indices", [0])) == 1, "indexes other dimensions")
        unsorted = replace(sorting.source, inner=sorting.source.inner // positions.divisor)
        require(len(tensor) * positions.divisor == sorting.length, "indexes other rows than it sorted")
        if name in ("index", "index_select"):
            require(rows == (sorting.rows if positions.is_inverse else unsorted), "indexes other rows than it sorted")
            return unsorted if positions.is_inverse else sorting.rows
        require(name in ("index_add", "index_copy", "index_put") and not positions.is_inverse, "uses a row's position")
        ((values, of_values),) = rest
        if name == "index_add" or arguments.get("accumulate"):
            require(rows == unsorted and of_values == sorting.rows and values.ndim == tensor.ndim, "adds to other rows")
            return unsorted
        require(positions.divisor == 1 and values.shape == tensor.shape, "overwrites some rows")
        if of_values is None and self._is_range(values):
            return replace(positions, is_inverse=True)
        require(of_values == sorting.rows, "moves other rows than it sorted")
        return unsorted


def _is_copy(operation: Operation) -> bool:
    is_cast = operation.name == "_to_copy" and operation.arguments["dtype"] in (None, *_EXACT)
    return is_cast or operation.name in ("detach", "alias", "clone")


def _from_positions(operation: Operation, positions: Positions) -> object:
    name, arguments = operation.name, operation.arguments
    if name in ("empty_like", "zeros_like"):
        return positions.sorting.rows
    if _is_copy(operation):
        return positions
    is_division = name == "floor_divide" or (name == "div" and arguments.get("rounding_mode"))
    require(is_division and type(arguments["other"]) is int and not positions.is_inverse, "uses a row's position")
    divisor = positions.divisor * arguments["other"]
    require(divisor > 0 and positions.sorting.source.inner % divisor == 0, "uses a row's position")
    return replace(positions, divisor=divisor)
