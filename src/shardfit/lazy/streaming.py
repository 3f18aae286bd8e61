"""Computing with a weight that stays in its file.

A *streamed* weight is an unread `LazyTensor` that is never kept for being read: each operator gets the value, cast and
on the device, and drops it. The only lasting copy is the file's pages, which the ranks of a host share and the kernel
may drop. No collective is needed, so any rank can run such a model alone. A graph saves the lazy tensor and not its
value, so the backward pass reads it again. A write loads the weight, as it does any other lazy one.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from shardfit.distributed.context import context
from shardfit.lazy.sources import Cast, Stored, TensorSource, WeightReader, read_into, row_count

_FEW_VECTORS, _SMALL_BYTES = 8, 2**20


def is_small(weight: torch.Tensor) -> bool:
    """A norm's, a bias, or a depthwise kernel. It is never streamed, since C++ extensions often take its memory."""
    return weight.numel() <= _FEW_VECTORS * max(weight.shape, default=1) and weight.nbytes <= _SMALL_BYTES


def borrow(source: TensorSource, device: torch.device, rows: range | None = None) -> torch.Tensor:
    """The value, or some rows of it, not to be written to. On the host it may be the file's own pages."""
    rows = range(row_count(source.shape)) if rows is None else rows
    if isinstance(source, Cast):
        return borrow(source.base, device, rows).to(source.dtype)
    shape = (len(rows), *source.shape[1:]) if source.shape else ()
    if isinstance(source, Stored) and source.is_mappable:
        row = math.prod(shape[1:]) * source.dtype.itemsize
        pages = context().get(WeightReader).view(source.file, source.offset + rows.start * row, len(rows) * row)
        return pages.view(source.dtype).view(shape).to(device)
    if not source.divisible:
        return source.read(rows.start, rows.stop, device)
    value = torch.empty(shape, dtype=source.dtype, device=device)
    read_into(value, source, rows.start)
    return value


def borrow_view(source: TensorSource, device: torch.device, like: torch.Tensor) -> torch.Tensor:
    """The view that has the shape, strides and offset of `like`. Only its rows are read, such as one expert's."""
    first, row = int(like.storage_offset()), math.prod(source.shape[1:])
    last = first + sum((size - 1) * stride for size, stride in zip(like.shape, like.stride(), strict=True))
    rows = range(first // row, last // row + 1)
    return view_like(borrow(source, device, rows), like, skipped=rows.start * row)


def view_like(value: torch.Tensor, like: torch.Tensor, skipped: int = 0) -> torch.Tensor:
    """`value` is contiguous, and lacks the first `skipped` elements of what `like` is a view of."""
    return value.as_strided(like.shape, like.stride(), value.storage_offset() + like.storage_offset() - skipped)


def views_on_meta(
    op: Callable[..., Any], tensor: torch.Tensor, size: int, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """What a view operator gives for a tensor whose storage has `size` elements, or None if strides cannot say it."""
    storage = torch.empty(size, dtype=tensor.dtype, device="meta")
    result = op(storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()), *args, **kwargs)
    views = result if isinstance(result, list | tuple) else [result]
    are_plain = all(v.dtype == tensor.dtype and v.numel() and not v.is_conj() and not v.is_neg() for v in views)
    return result if are_plain else None
