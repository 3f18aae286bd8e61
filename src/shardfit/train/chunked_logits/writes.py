"""Writes in place. The logits and each of their views get the expression of their new values."""

import numbers
from typing import Any

import torch
from torch import Tensor

from shardfit.patching.patcher import Function
from shardfit.train.chunked_logits import views
from shardfit.train.chunked_logits.builder import Builder, tensors_among, tracks_gradient
from shardfit.train.chunked_logits.elementwise import ELEMENTWISE, elementwise
from shardfit.train.chunked_logits.expression import Expression, PerRow, autocast_as
from shardfit.train.chunked_logits.lazy_logits import NO_AXIS, LazyLogits

_MOST_PARTIAL_WRITES = 4  # each may double the work for a row
_ALONG_A_DIMENSION = ("scatter", "scatter_add", "index_fill", "cumsum")
_OPERATORS = {f"__i{name}__": name for name in ("add", "sub", "mul", "div", "pow")}
_OPERATORS |= {"__itruediv__": "div", "__iand__": "bitwise_and", "__ior__": "bitwise_or"}


def out_of_place(name: str) -> Function | None:
    """For the name of a write, the function that returns the new values."""
    if name in ("zero_", "fill_", "copy_"):
        return _assigned
    name = _OPERATORS.get(name, name[:-1] if name.endswith("_") else "")
    return getattr(Tensor, name, None) if name in ELEMENTWISE or name in _ALONG_A_DIMENSION else None


def _assigned(logits: LazyLogits, value: Tensor | float = 0, non_blocking: bool = False) -> Any:
    """The old values get a gradient of 0, as in torch."""
    if not isinstance(value, Tensor):
        value = torch.full((), value, dtype=logits.dtype, device=logits.device)
    everywhere = torch.ones((), dtype=torch.bool, device=logits.device)
    return elementwise("where", torch.where, (everywhere, value.to(logits.dtype), logits), {})


def write(func: Function, logits: LazyLogits, *args: Any, **kwargs: Any) -> Any:
    """`func` computes the new values."""
    first = logits.first
    is_partial = logits.window.rows is not None or logits.window.columns != first.window.columns
    if logits.axis == NO_AXIS or not first.is_lazy or first.memory.partial_writes + is_partial > _MOST_PARTIAL_WRITES:
        return NotImplemented
    if tracks_gradient(logits) != bool(first.dependency):  # such a write changes the values, and not their history
        return NotImplemented
    others = [view for reference in first.memory.views if (view := reference()) is not None and view is not logits]
    wants_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_among(args, kwargs))
    if wants_gradient and not first.dependency and (others or logits is not first):
        return NotImplemented
    with autocast_as(logits.device.type, None):  # which leaves writes alone
        result = func(logits, *args, **kwargs)
    if not first.is_lazy or result is NotImplemented:
        return NotImplemented
    if result.shape != logits.shape or not torch.can_cast(result.dtype, logits.dtype):
        return NotImplemented
    result = result.to(logits.dtype)
    if bool(logits.dependency) and not result.requires_grad:
        return NotImplemented

    builder = Builder(logits)
    logits.rewrite(*builder.finish(builder.node_for(result), result.requires_grad))
    if logits is not first:
        builder = Builder(first)
        node = builder.node_for(logits)
        first.rewrite(*builder.finish(_overlay(builder, node, logits) if is_partial else node, result.requires_grad))
    for view in others:
        rows, columns = view.window
        builder = Builder(first, view.matrix.length)
        node = builder.part(builder.node_for(first), rows, slice(columns.start, columns.stop, columns.step))
        view.rewrite(*builder.finish(node, bool(view.dependency)))
    first.memory.partial_writes += is_partial
    first.memory.was_bypassed = False
    return logits


def _overlay(builder: Builder, new: Expression, view: LazyLogits) -> Expression:
    """The first tensor's matrix, with the new values of a view in their places."""
    (rows, columns), first = view.window, builder.logits
    if not view.matrix.length:
        return builder.node_for(first)
    places = torch.full((first.matrix.length,), -1, device=first.device)
    places[slice(None) if rows is None else rows] = torch.arange(view.matrix.length, device=first.device)
    is_new = builder.leaf(PerRow(), (places >= 0).unsqueeze(1))
    return builder.call(_merged, [first, builder.selection(new, places.clamp(min=0)), is_new, columns])


def _merged(old: Tensor, new: Tensor, is_new: Tensor, columns: range) -> Tensor:
    part = torch.where(is_new, new, old[:, columns.start : columns.stop : columns.step])
    return old.slice_scatter(part, 1, columns.start, columns.stop, columns.step)


def set_item(logits: LazyLogits, index: Any, value: Any) -> Any:
    is_number = isinstance(value, numbers.Real) or (
        type(value) is Tensor and not value.ndim and not value.requires_grad
    )
    if is_number and isinstance(index, Tensor) and (index.dtype, index.shape) == (torch.bool, logits.shape):
        return _done(write(Tensor.masked_fill, logits, index, value))
    if (parts := views.parts_of(index, logits.device)) is None:
        return NotImplemented
    if not is_number:
        return _set_view(logits, parts, value)
    if (split := views.rows_and_columns(logits, parts)) is None:
        return NotImplemented
    leading, last = split
    if isinstance(last, Tensor) and tensors_among(leading):  # `targets[arange(n), labels] = 0.9`
        rows, words = views.entries_of(logits, parts)
        if not rows.flatten().equal(torch.arange(logits.matrix.length, device=rows.device)):
            return NotImplemented
        return _done(write(Tensor.scatter, logits, -1, words.view(*logits.leading_shape, 1), _number(value)))
    tokens = torch.zeros(logits.leading_shape, dtype=torch.bool, device=logits.device)
    words = torch.zeros(logits.width, dtype=torch.bool, device=logits.device)
    tokens[leading] = words[last] = True

    def fill(logits: LazyLogits) -> Any:
        return elementwise("masked_fill", _fill, (logits, tokens.unsqueeze(-1), words, _number(value)), {})

    return _done(write(fill, logits))


def _fill(rows: Tensor, tokens: Tensor, words: Tensor, value: float) -> Tensor:
    return rows.masked_fill(tokens & words, value)


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) else value


def _set_view(logits: LazyLogits, parts: tuple[Any, ...], value: object) -> Any:
    if tensors_among(parts) or not isinstance(value, Tensor):
        return NotImplemented
    like = logits.like[parts]
    if isinstance(value, LazyLogits) and value.memory is logits.memory:  # the end of `x[:, 1:] /= 2`
        is_same = (like.shape, like.stride(), like.storage_offset()) == (
            value.shape,
            value.stride(),
            value.storage_offset(),
        )
        return None if is_same and bool(value.dependency) == bool(logits.dependency) else NotImplemented
    view = views.index(logits, parts)
    return NotImplemented if view is NotImplemented else _done(write(_assigned, view, value))


def _done(result: object) -> Any:
    return NotImplemented if result is NotImplemented else None
