"""Operations that pick and rearrange the rows and columns of lazy logits, and compute nothing."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardfit import torch_private
from shardfit.fsdp.op_categories import names
from shardfit.patching.patcher import Function
from shardfit.train.chunked_logits.builder import Builder, positions, tensors_among, tracks_gradient
from shardfit.train.chunked_logits.expression import Concatenation
from shardfit.train.chunked_logits.lazy_logits import NO_AXIS, LazyLogits, Window

STRIDED_VIEWS = names(
    "transpose swapaxes swapdims t T mT permute movedim moveaxis narrow select squeeze unsqueeze chunk split "
    "split_with_sizes tensor_split unbind"
)
RESHAPES = names("view reshape flatten ravel unflatten contiguous expand broadcast_to")
# Where `dim` stands among the arguments.
REARRANGEMENTS = {"index_select": 1, "flip": 1, "repeat_interleave": 2, "roll": 2}
MASKS = (torch.bool, torch.uint8)
_MOST_PARTS = 8  # of a concatenation. Each may hold a copy of a head's weight


def view(logits: LazyLogits, like: Tensor, axis: int, rows: Tensor | None, columns: slice | None = None) -> Tensor:
    """The rows at these positions, or all in their order. `like` tells whether torch would have made a copy."""
    builder, has_grad = Builder(logits, None if rows is None else rows.numel()), tracks_gradient(logits)
    rows = None if rows is None else rows.reshape(-1)
    node = builder.part(builder.node_for(logits), rows, columns)
    if like.untyped_storage() is not logits.like.untyped_storage():
        logits.memory.was_bypassed |= has_grad
        return builder.lazy(node, like, axis, has_grad)
    logits.has_views, (own_rows, own_columns) = True, logits.window
    rows = own_rows if rows is None else rows if own_rows is None else own_rows[rows]
    return builder.lazy(node, like, axis, has_grad, Window(rows, own_columns[columns or slice(None)]))


def strided_view(func: Function, logits: LazyLogits, args: Sequence[object], kwargs: dict[str, Any]) -> Any:
    """It is applied to two tensors of the logits' shape: one of the rows' numbers, and one that tells the columns."""
    shape = logits.like.shape
    if tensors_among(args, kwargs) or (logits.axis == NO_AXIS and logits.width > 1):
        return NotImplemented
    if logits.axis == NO_AXIS:
        by_row = positions(shape, logits.device)
    else:
        by_row = positions(logits.leading_shape, logits.device).unsqueeze(logits.axis).expand(shape)
    by_column = logits.like.new_empty_strided(shape, [int(axis == logits.axis) for axis in range(len(shape))])
    results, views = [func(tensor, *args, **kwargs) for tensor in (logits.like, by_row, by_column)], list[Any]()
    for like, rows, columns in zip(*map(torch_private.leaves, results), strict=True):
        first = columns.storage_offset()
        axes = [axis for axis in range(columns.ndim) if columns.stride(axis) and columns.shape[axis] != 1]
        if not axes:
            views.append((like, NO_AXIS, rows, slice(first, first + 1)))
        elif len(axes) == 1 and (count := columns.shape[axes[0]]):
            step = columns.stride(axes[0])
            kept = None if count == logits.width else slice(first, first + count * step, step)
            views.append((like, axes[0], rows.select(axes[0], 0), kept))
        else:
            return NotImplemented
    made = [view(logits, *each) for each in views]
    return made[0] if isinstance(results[0], Tensor) else tuple(made)


def reshape(func: Function, logits: LazyLogits, args: Sequence[object], kwargs: dict[str, Any]) -> Any:
    if any(isinstance(leaf, Tensor | torch.dtype) for leaf in torch_private.leaves((args, kwargs))):
        return NotImplemented
    like = func(logits.like, *args, **kwargs)
    if like is logits.like:
        return logits
    is_copy = like.untyped_storage() is not logits.like.untyped_storage()
    if like.numel() != logits.like.numel():
        return NotImplemented
    if is_copy and logits.axis == NO_AXIS:  # a column
        return copy_of(logits).contiguous().view(like.shape) if like.is_contiguous() else NotImplemented
    if like.shape == logits.like.shape and logits.axis != NO_AXIS:
        return view(logits, like, logits.axis, None)
    if not logits.is_by_rows and logits.axis != NO_AXIS:
        return NotImplemented
    if like.shape[-1:] == (logits.width,) and logits.width > 1:
        return view(logits, like, like.ndim - 1, None)
    return func(logits.contiguous(), *args, **kwargs) if is_copy else view(logits, like, NO_AXIS, None)


def parts_of(index: object, device: torch.device) -> tuple[Any, ...] | None:
    """Only ints, slices, None, `...` and ordinary tensors. None for an index that has anything else."""
    parts: list[object] = []
    for part in index if isinstance(index, tuple) else (index,):
        is_sequence = isinstance(part, list | tuple | range) and all(isinstance(n, numbers.Integral) for n in part)
        if (is_sequence and len(part)) or isinstance(part, np.ndarray):
            part = torch.as_tensor(part, device=device)
        if type(part) is Tensor and part.ndim:
            parts.append(part.to(device))
        elif (type(part) is Tensor and part.dtype in (torch.int64, torch.int32)) or (
            isinstance(part, numbers.Integral) and not isinstance(part, bool)
        ):
            parts.append(int(part))
        elif part is None or part is ...:
            parts.append(part)
        elif isinstance(part, slice):
            parts.append(slice(*(n if n is None else n.__index__() for n in (part.start, part.stop, part.step))))
        else:
            return None
    return tuple(parts)


def rows_and_columns(logits: LazyLogits, parts: tuple[Any, ...]) -> tuple[tuple[Any, ...], Any] | None:
    """The parts of an index that pick tokens, and the one that picks words."""
    ellipses = [place for place, part in enumerate(parts) if part is ...]
    left = logits.like.ndim - sum(map(_dimensions_of, parts))
    if not logits.is_by_rows or left < 0 or len(ellipses) > 1:
        return None
    place = ellipses[0] if ellipses else len(parts)
    parts = parts[:place] + (slice(None),) * left + parts[place + 1 :]
    return (parts[:-1], parts[-1]) if _dimensions_of(parts[-1]) == 1 else None


def _dimensions_of(part: object) -> int:
    if isinstance(part, Tensor) and part.dtype in MASKS:
        return part.ndim
    return int(part is not None and part is not ...)


def index(logits: LazyLogits, given: object) -> Any:
    if (parts := parts_of(given, logits.device)) is None:
        return NotImplemented
    if not tensors_among(parts):
        return strided_view(Tensor.__getitem__, logits, [parts], {})
    if len(parts) == 1 and _dimensions_of(parts[0]) == logits.like.ndim > 1:
        return masked_select(logits, parts[0]) if parts[0].shape == logits.like.shape else NotImplemented
    if (split := rows_and_columns(logits, parts)) is None:
        return NotImplemented
    leading, last = split
    if not isinstance(last, Tensor):
        picked = _tokens(logits, positions(logits.leading_shape, logits.device)[leading])
        return picked if last == slice(None) else picked[..., last].clone()
    if not tensors_among(leading):
        words = torch.arange(logits.width, device=logits.device)[last]
        return logits[leading].index_select(-1, words.flatten()).unflatten(-1, words.shape)
    rows, words = entries_of(logits, parts)
    if rows.numel() <= logits.matrix.length:
        return _tokens(logits, rows).gather(-1, words.unsqueeze(-1)).squeeze(-1)
    is_row_by_row = rows.equal(rows[..., :1].expand_as(rows))
    return _tokens(logits, rows[..., 0]).gather(-1, words) if is_row_by_row else NotImplemented


def entries_of(logits: LazyLogits, parts: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
    """The row and the column of each entry that an index picks."""
    rows = positions((*logits.leading_shape, 1), logits.device).expand(logits.like.shape)
    return rows[parts], torch.arange(logits.width, device=logits.device).expand(logits.like.shape)[parts]


def _tokens(logits: LazyLogits, rows: Tensor) -> Tensor:
    return view(logits, logits.like.new_empty((*rows.shape, logits.width)), rows.ndim, rows)


def masked_select(logits: LazyLogits, mask: Tensor) -> Any:
    """With a mask of tokens that is broadcast over the vocabulary."""
    if type(mask) is not Tensor or mask.dtype != torch.bool or not logits.is_by_rows or logits.like.ndim < 2:
        return NotImplemented
    if torch.broadcast_shapes(mask.shape, logits.like.shape) != logits.like.shape:
        return NotImplemented
    mask = mask.expand(logits.like.shape)
    return NotImplemented if mask.stride(-1) else logits[mask[..., 0]].view(-1)


def rearranged(func: Function, logits: LazyLogits, args: Sequence[object], kwargs: dict[str, Any]) -> Any:
    """For a function that copies whole rows, and is given a leading dimension."""
    if not logits.is_by_rows or any(isinstance(tensor, LazyLogits) for tensor in tensors_among(args, kwargs)):
        return NotImplemented
    return _tokens(logits, func(positions((*logits.leading_shape, 1), logits.device), *args, **kwargs).squeeze(-1))


def joined(name: str, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    """`stack` and `cat`, along a leading dimension. An evaluation that collects its batches gets them whole."""
    parts = [tensor for tensor in tensors if isinstance(tensor, LazyLogits) and tensor.is_by_rows]
    if len(parts) != len(tensors) or len({(p.dtype, p.device, p.width, p.like.ndim) for p in parts}) != 1:
        return NotImplemented
    func = torch.stack if name == "stack" else torch.cat
    like, has_grad = func([part.like for part in parts], dim), any(map(tracks_gradient, parts))
    if (dim := dim % like.ndim) == like.ndim - 1 or len(parts) > _MOST_PARTS or not (has_grad or name == "stack"):
        return NotImplemented
    lengths = [part.matrix.length for part in parts]
    numbers = torch.arange(sum(lengths), device=parts[0].device).split(lengths)
    rows = func([own.view(part.leading_shape) for own, part in zip(numbers, parts, strict=True)], dim)
    builder = Builder(parts[0], rows.numel())
    node = builder.selection(Concatenation([builder.node_for(part) for part in parts], lengths), rows)
    builder.probe(node)
    result = builder.lazy(node, like, like.ndim - 1, has_grad)
    if name == "stack" and isinstance(result, LazyLogits):
        copies = [part.clone() for part in parts]
        lazy = [copy for copy in copies if isinstance(copy, LazyLogits)]
        result.stacked = (dim, lazy) if len(lazy) == len(parts) else None
    return result


def copy_of(logits: LazyLogits) -> Tensor:
    """An ordinary tensor with the values of this view alone, and their gradient."""
    builder, has_grad = Builder(logits), tracks_gradient(logits)
    logits.memory.was_bypassed |= has_grad
    (rows,) = builder.evaluate(builder.node_for(logits), has_grad)
    with torch.inference_mode(False), torch.set_grad_enabled(has_grad):  # so that it counts its writes
        return torch.empty_like(logits.like, device=logits.device).copy_(logits.shaped(rows))
