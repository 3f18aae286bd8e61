"""Batches of one output, collected outside the device, and joined without a second copy in memory."""

import functools
from collections.abc import Callable, Sequence

import torch

PIECE_BYTES = 32 * 2**20  # copied or gathered at a time
# Gives an uninitialised host tensor, in memory or in a file.
Allocate = Callable[[Sequence[int], torch.dtype], torch.Tensor]


class HostBatches:
    """While the batches are alike, each is written straight to its place in the result."""

    def __init__(self, allocate: Allocate, expected: int) -> None:
        """`expected` is the number of batches, or 1 if that is not known."""
        self._allocate, self._expected = allocate, expected
        self._parts: list[torch.Tensor] = []
        self._reserved: torch.Tensor | None = None  # whose first rows are the only part

    def append(self, batch: torch.Tensor, batches: int = 1) -> None:
        """It may consist of several `batches` already."""
        batch, dtype = torch.atleast_1d(batch), numpy_dtype(batch)
        if not self._parts:
            rows = -(-len(batch) // batches) * max(self._expected, batches)
            self._reserved = self._allocate((rows, *batch.shape[1:]), dtype)
            self._parts = [self._reserved[:0]]
        if (first := self._parts[0]).ndim != batch.ndim or first.shape[2:] != batch.shape[2:]:
            raise ValueError(f"batches of the shapes {list(first.shape)} and {list(batch.shape)} cannot be joined")
        reserved, stop = self._reserved, len(first) + len(batch)
        if (
            reserved is not None
            and stop <= len(reserved)
            and (first.shape[1:], first.dtype) == (batch.shape[1:], dtype)
        ):
            _copy(reserved[len(first) : stop], batch)
            self._parts = [reserved[:stop]]
            return
        if reserved is not None and len(first) < len(reserved):  # give back the rows that will stay empty
            self._parts = [to_host(first, self._allocate)]
        self._reserved = None
        self._parts.append(to_host(batch, self._allocate))

    def join(self, padding: int) -> torch.Tensor:
        """Along the first dimension, with the second padded to its largest. Each part is freed once it is copied."""
        parts, self._parts, self._reserved = self._parts, [], None
        if len(parts) == 1:
            return parts[0]
        shape = [sum(map(len, parts)), *max(part.shape[1:] for part in parts)]
        joined = self._allocate(shape, functools.reduce(torch.promote_types, (part.dtype for part in parts)))
        for rows in joined.split(list(map(len, parts))):
            if (part := parts.pop(0)).shape == rows.shape:
                rows.copy_(part)
            else:
                rows[:, : part.shape[1]] = part
                rows[:, part.shape[1] :] = padding
        return joined


def to_host(tensor: torch.Tensor, allocate: Allocate) -> torch.Tensor:
    _copy(copy := allocate(tensor.shape, numpy_dtype(tensor)), tensor)
    return copy


def numpy_dtype(tensor: torch.Tensor) -> torch.dtype:
    """numpy has no bfloat16."""
    return torch.float32 if tensor.dtype is torch.bfloat16 else tensor.dtype


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    """In pieces, since a copy between devices that also converts makes a tensor of its whole size."""
    count = PIECE_BYTES // target.itemsize
    for into, piece in zip(target.view(-1).split(count), source.detach().reshape(-1).split(count), strict=True):
        into.copy_(piece)
