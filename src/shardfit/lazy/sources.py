"""Tensor sources: how a weight follows from the bytes of a checkpoint, so that any of its rows can be read alone.

A row is an index along dimension 0, which is where FSDP cuts. A tensor with no dimensions is one row.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from shardfit import torch_private
from shardfit.distributed.context import context
from shardfit.lazy.files import LENT_BYTES, OpenFile
from shardfit.machine.allocator import populate

STAGING_BYTES = 8 * 2**20  # read at a time, unless a single row is larger or the source cannot be cut
Progress = Callable[[int], None]  # is told the bytes of each piece that has been read


class TensorSource(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def divisible(self) -> bool:
        """Whether some rows cost less than all."""

    def read(self, start: int, stop: int, device: torch.device) -> torch.Tensor:
        """A new contiguous tensor with these rows."""


def row_count(shape: tuple[int, ...]) -> int:
    return shape[0] if shape else 1


class WeightReader:
    """How sources get their bytes. A simulation has one that reads nothing."""

    def checkpoint_of(self, model: torch.nn.Module, path: str) -> contextlib.AbstractContextManager[str]:
        """The path to open for the model's weights, while the block lasts."""
        return contextlib.nullcontext(path)

    def read(self, file: OpenFile, offset: int, size: int, lent: bool) -> torch.Tensor:
        return file.read(offset, size, lent)

    def map(self, file: OpenFile, offset: int, size: int) -> torch.Tensor | None:
        return file.map(offset, size)

    def view(self, file: OpenFile, offset: int, size: int) -> torch.Tensor:
        return file.view(offset, size)

    def holds(self, value: torch.Tensor, source: TensorSource) -> bool:
        """Whether a contiguous tensor of the source's shape and dtype has its very bits."""
        rows, step = row_count(source.shape), rows_per_piece(source)
        for first in range(0, rows, step):
            last = min(first + step, rows)
            pieces = value[first:last] if value.ndim else value, source.read(first, last, value.device)
            if not torch.equal(*(piece.reshape(-1).view(torch.uint8) for piece in pieces)):
                return False
        return True

    def populate(self, piece: torch.Tensor) -> None:
        if piece.is_cpu and piece.is_contiguous():
            populate(piece.data_ptr(), piece.nbytes)

    def read_into(self, out: torch.Tensor, source: TensorSource, start: int, done: Progress | None) -> None:
        rows, step = row_count(out.shape), rows_per_piece(source)
        if isinstance(source, Cast) and source.dtype == out.dtype:
            source = source.base  # the copy converts
        read = functools.partial(source.read, device=out.device)
        if isinstance(source, Stored) and source.divisible:
            step = min(step, max(1, LENT_BYTES // max(1, math.prod(source.shape[1:]) * source.dtype.itemsize)))
            read = functools.partial(source.read, device=out.device, lent=True)
        for first in range(0, rows, step):
            last = min(first + step, rows)
            self.populate(piece := out[first:last] if out.ndim else out)
            piece.copy_(read(start + first, start + last))
            if done:
                done(piece.nbytes)


def read_into(out: torch.Tensor, source: TensorSource, start: int = 0, done: Progress | None = None) -> None:
    """Fill `out` with the source's rows from `start` on."""
    context().get(WeightReader).read_into(out, source, start, done)


def rows_per_piece(source: TensorSource) -> int:
    if not source.divisible:
        return max(1, row_count(source.shape))
    return max(1, STAGING_BYTES // max(1, math.prod(source.shape[1:]) * max(4, source.dtype.itemsize)))


def same_values(first: TensorSource, second: TensorSource) -> bool:
    """`torch.equal`, a piece at a time, and with no reading for two names of the same bytes."""
    if first == second or first.shape != second.shape:
        return first == second
    rows, step, cpu = row_count(first.shape), max(rows_per_piece(first), rows_per_piece(second)), torch.device("cpu")
    pieces = ((start, min(start + step, rows)) for start in range(0, rows, step))
    return all(torch.equal(first.read(*piece, cpu), second.read(*piece, cpu)) for piece in pieces)


def files_of(source: TensorSource) -> list[str]:
    """The paths that a source reads from."""
    if isinstance(source, Stored):
        return [source.file.path]
    bases = []
    if isinstance(source, Cast | Reshaped):
        bases = [source.base]
    elif isinstance(source, Joined):
        bases = [base for base, _, _ in source.runs]
    elif isinstance(source, Computed):
        bases = source.inputs()
    return sorted({path for base in bases for path in files_of(base)})


def cast(source: TensorSource, dtype: torch.dtype) -> TensorSource:
    """Earlier casts that cannot change the value are dropped, so that casting to and fro builds no chain."""
    if source.dtype == dtype:
        return source
    steps = [source]
    while isinstance(steps[-1], Cast):
        steps.append(steps[-1].base)
    if steps[1:] and dtype.is_floating_point and all(step.dtype.is_floating_point for step in steps[:2]):
        if _is_exact(steps[1].dtype, source.dtype):
            return cast(steps[1], dtype)
        # Between two types of which neither holds the other, one round trip leaves only values that both have.
        if [step.dtype for step in steps[1:4]] == [dtype, source.dtype, dtype]:
            return steps[1]
    return Cast(source, dtype)


def _is_exact(narrow: torch.dtype, wide: torch.dtype) -> bool:
    """Whether one floating type has every value of another."""
    if wide.itemsize <= narrow.itemsize:
        return False
    old, new = torch.finfo(narrow), torch.finfo(wide)
    return new.eps <= old.eps and new.max >= old.max and new.tiny * new.eps <= old.tiny * old.eps


@dataclass(frozen=True)
class Stored:
    """A tensor as it lies in a file. Only a `.bin` file can hold one that is not contiguous."""

    file: OpenFile
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @functools.cached_property
    def divisible(self) -> bool:
        return torch.empty_strided(self.shape, self.stride, device="meta").is_contiguous()

    def read(self, start: int, stop: int, device: torch.device, lent: bool = False) -> torch.Tensor:
        shape = (stop - start, *self.shape[1:]) if self.shape else ()
        if 0 in shape:
            return torch.empty(shape, dtype=self.dtype, device=device)
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, self.stride, strict=True))
        skipped = start * self.stride[0] if shape else 0
        offset = self.offset + skipped * self.dtype.itemsize
        data = context().get(WeightReader).read(self.file, offset, span * self.dtype.itemsize, lent)
        return data.view(self.dtype).as_strided(shape, self.stride).contiguous().to(device)

    @property
    def is_mappable(self) -> bool:
        return self.file.may_map and self.divisible and 0 not in self.shape and not self.offset % self.dtype.itemsize

    def map(self) -> torch.Tensor | None:
        """The tensor on the file's own pages, which ranks share and the kernel may drop, if its place allows."""
        if not self.is_mappable:
            return None
        data = context().get(WeightReader).map(self.file, self.offset, math.prod(self.shape) * self.dtype.itemsize)
        return None if data is None else data.view(self.dtype).view(self.shape).detach()


@dataclass(frozen=True)
class Cast:
    """It may have another for its base: a trip through 16 bits rounds."""

    base: TensorSource
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    @property
    def divisible(self) -> bool:
        return self.base.divisible

    def read(self, start: int, stop: int, device: torch.device) -> torch.Tensor:
        return self.base.read(start, stop, device).to(self.dtype)


@dataclass(frozen=True)
class Joined:
    """Runs of rows from other sources, one after another. Each run is a source, a start and a stop."""

    runs: tuple[tuple[TensorSource, int, int], ...]
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def divisible(self) -> bool:
        return all(base.divisible or row_count(base.shape) == 1 for base, _, _ in self.runs)

    def read(self, start: int, stop: int, device: torch.device) -> torch.Tensor:
        out = torch.empty((stop - start, *self.shape[1:]), dtype=self.dtype, device=device)
        position = 0
        for base, first, last in self.runs:
            low, high = max(start, position), min(stop, position + last - first)
            if low < high:
                read_into(out[low - start : high - start], base, first + low - position)
            position += last - first
        return out


@dataclass(frozen=True)
class Reshaped:
    """The same values in the same order. Rows are read from the source's rows that cover them."""

    base: TensorSource
    shape: tuple[int, ...]

    @property
    def dtype(self) -> torch.dtype:
        return self.base.dtype

    @property
    def divisible(self) -> bool:
        # If rows here are cut from longer ones, reading in pieces would read each of those many times.
        whole_rows = math.prod(self.base.shape[1:]) <= max(math.prod(self.shape[1:]), STAGING_BYTES // 4)
        return self.base.divisible and whole_rows

    def read(self, start: int, stop: int, device: torch.device) -> torch.Tensor:
        shape = (stop - start, *self.shape[1:]) if self.shape else ()
        if 0 in shape:
            return torch.empty(shape, dtype=self.dtype, device=device)
        ours, theirs = math.prod(self.shape[1:]), math.prod(self.base.shape[1:])
        first, last = start * ours // theirs, -(-stop * ours // theirs)
        covering = torch.empty((last - first, *self.base.shape[1:]), dtype=self.dtype, device=device)
        read_into(covering, self.base, first)
        return covering.view(-1)[start * ours - first * theirs :][: math.prod(shape)].view(shape)


@dataclass(frozen=True)
class Input:
    """Marks a source among the arguments of an operator."""

    source: TensorSource


@dataclass(frozen=True, eq=False)
class Computed:
    """The result of an operator. If `rowwise`, each of its rows comes from the same row of its inputs."""

    op: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: int  # which result, for an operator that has several
    rowwise: bool
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def divisible(self) -> bool:
        return self.rowwise and all(source.divisible for source in self.inputs())

    def inputs(self) -> list[TensorSource]:
        return [leaf.source for leaf in torch_private.leaves((self.args, self.kwargs)) if isinstance(leaf, Input)]

    def read(self, start: int, stop: int, device: torch.device) -> torch.Tensor:
        def read_input(leaf: Input) -> torch.Tensor:
            rows = (start, stop) if self.rowwise else (0, row_count(leaf.source.shape))
            return leaf.source.read(*rows, device)

        arguments = torch_private.map_only(torch.Tensor, lambda tensor: tensor.to(device), (self.args, self.kwargs))
        args, kwargs = torch_private.map_only(Input, read_input, arguments)
        result: torch.Tensor = torch_private.leaves(self.op(*args, **kwargs))[self.output]
        return (result if self.rowwise or not self.shape else result[start:stop]).contiguous()
