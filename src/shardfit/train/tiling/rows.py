"""What the analysis knows of a tensor that follows from the rows of the input."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from torch import Tensor


class NotRowWiseError(Exception):
    """The module does something that is not known to be the same in tiles."""


def require(condition: object, what: str) -> None:
    if not condition:
        raise NotRowWiseError(what)


@dataclass(frozen=True)
class Rows:
    """Index `i` of dimension `dim` follows from row `i // inner % count` alone, and from each row in the same way."""

    dim: int
    count: int
    inner: int = 1
    order: Hashable = None  # None for the input's own rows. Otherwise what has selected or rearranged them


@dataclass(frozen=True)
class Piece:
    """An order: one of the pieces into which the module itself has cut a dimension."""

    whole: Rows
    sizes: tuple[int, ...]
    number: int


@dataclass(frozen=True)
class Total:
    """A sum over all rows, as a weight's gradient is. That of the tiles' sums is the same."""


class Unusable:
    """It depends on the rows in another way. A module may ask for its shape, and no rule accepts it."""


@dataclass(frozen=True)
class Operation:
    """One call of an operator."""

    name: str  # without its overload, or the underscore of one that works in place
    arguments: dict[str, Any]
    operands: list[tuple[Tensor, Any]]  # each tensor among the arguments, and what is known of it
    shapes: list[tuple[int, ...]]  # of the results
    in_backward: bool

    def kind(self, tensor: Tensor | None) -> Any:
        """None for a tensor that does not depend on the rows."""
        return next((kind for operand, kind in self.operands if operand is tensor), None)

    def only_rows(self) -> tuple[Tensor, Rows]:
        """The first operand, if it has rows and no other depends on any."""
        (tensor, rows), *others = self.operands
        require(isinstance(rows, Rows) and all(kind is None for _, kind in others), f"runs {self.name} across rows")
        return tensor, rows
