"""Operations whose result is lazy logits of the same shape, each entry from the same entry of the arguments."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardfit.fsdp.op_categories import names
from shardfit.patching.patcher import Function
from shardfit.train.chunked_logits import views
from shardfit.train.chunked_logits.builder import (
    Builder,
    can_broadcast_to,
    is_permuted,
    kept,
    tensors_among,
    tracks_gradient,
)
from shardfit.train.chunked_logits.expression import Constant, Expression, Shared
from shardfit.train.chunked_logits.lazy_logits import LazyLogits

CONVERSIONS = names("to type type_as float double half bfloat16 long int bool cpu cuda clone")
FILLED = names("zeros_like ones_like full_like empty_like")
# Their backward pass does not read their result.
_ARITHMETIC = names(
    "add sub subtract rsub mul multiply div divide true_divide neg negative where masked_fill clamp clamp_min "
    "clamp_max clip __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ __neg__"
)
ELEMENTWISE = _ARITHMETIC | names(
    "pow square sqrt rsqrt reciprocal abs sign exp exp2 expm1 log log2 log10 log1p tanh sigmoid log_sigmoid logit erf "
    "relu leaky_relu elu gelu silu softplus softsign hardtanh nan_to_num maximum minimum logaddexp xlogy special_xlogy "
    "special_entr lerp addcmul addcdiv floor ceil round isnan isinf isneginf isposinf isfinite isclose eq ne lt le gt "
    "ge logical_not logical_and logical_or logical_xor bitwise_not bitwise_and bitwise_or __rtruediv__ __rdiv__ "
    "__pow__ __rpow__ __abs__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__ __invert__ __and__ __rand__ __or__ __ror__ "
    "__xor__"
)


def elementwise(name: str, func: Function, args: Sequence[object], kwargs: dict[str, Any]) -> Any:
    tensors = tensors_among(args, kwargs)
    logits = next(tensor for tensor in tensors if isinstance(tensor, LazyLogits))
    if not all(can_broadcast_to(logits, tensor) for tensor in tensors):
        return NotImplemented
    if name == "where" and len(args) + len(kwargs) < 3:
        return NotImplemented
    builder = Builder(logits)
    node = builder.call(func, args, kwargs)
    node.is_scratch, node.is_pointwise = name in _ARITHMETIC, all(source.is_pointwise for source in node.sources)
    probe = builder.probe(node)
    if not isinstance(probe, Tensor):
        return NotImplemented
    is_contiguous = name == "masked_fill"  # whatever its arguments are
    like = (
        logits.like.new_empty(logits.shape, dtype=probe.dtype) if is_contiguous else _like(tensors, logits, probe.dtype)
    )
    return NotImplemented if like is None else builder.lazy(node, like, logits.axis, probe.requires_grad)


def _like(operands: list[Tensor], logits: LazyLogits, dtype: torch.dtype) -> Tensor | None:
    """None if the result's strides would depend on the order of the operands."""
    operands = [tensor for tensor in operands if sum(size > 1 for size in tensor.shape) > 1]
    like = torch.empty_like(logits.like, dtype=dtype)
    if any(map(is_permuted, operands)):
        for tensor in operands:
            own = torch.empty_like(torch.empty_strided(tensor.shape, tensor.stride(), device="meta"))
            if (own.shape, own.stride()) != (like.shape, like.stride()):
                return None
    return like


def cast(builder: Builder, node: Expression, old: torch.dtype, new: torch.dtype) -> Expression:
    if old == new:
        return node
    result = builder.call(Tensor.to, [node, new])
    result.is_scratch, result.is_pointwise = True, node.is_pointwise
    return result


def convert(func: Function, logits: LazyLogits, args: Sequence[object], kwargs: dict[str, Any]) -> Any:
    """A copy, in another type or on another GPU."""
    layout = kwargs.get("memory_format", torch.preserve_format)
    empty = torch.empty((0, 1), dtype=logits.dtype, device=logits.device)
    if layout not in (torch.preserve_format, torch.contiguous_format):
        return NotImplemented
    result = func(empty, *args, **kwargs)
    if result is empty or isinstance(result, str):
        return logits if result is empty else result
    if result.device != empty.device and not result.is_cuda & empty.is_cuda:
        return NotImplemented
    builder, has_grad = Builder(logits), tracks_gradient(logits) and result.is_floating_point()
    logits.memory.was_bypassed |= has_grad
    node = cast(builder, builder.node_for(logits), logits.dtype, result.dtype)
    like = torch.empty_like(logits.like, dtype=result.dtype, memory_format=layout)
    if result.device == empty.device:
        return builder.lazy(node, like, logits.axis, has_grad)
    matrix, operands = builder.finish(node, has_grad)
    moved = {leaf: kept(value.to(result.device)) for leaf, (value, _) in operands.items()}
    return logits.of(dataclasses.replace(matrix, device=result.device), moved, like, logits.axis)


def detach(logits: LazyLogits) -> Tensor:
    with torch.no_grad():
        return views.view(logits, logits.like, logits.axis, None)


def filled(logits: LazyLogits, value: Tensor, like: Tensor) -> Any:
    """`zeros_like` and its kin, from which a script makes soft targets. `value` is one entry of the result."""
    if value.device != logits.device or value.requires_grad or value.layout != torch.strided:
        return NotImplemented
    builder = Builder(logits)
    builder.leaf(leaf := Shared(), value)
    return builder.lazy(Constant(leaf, logits.width), like, logits.axis, False)
