"""Functions of each token's whole row, such as `softmax`, `gather` and `sum`, and reductions that include the rows.

A result that is about as wide as the vocabulary is lazy again. Any other is computed at once.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardfit.fsdp.op_categories import names
from shardfit.patching.patcher import Function
from shardfit.train.chunked_logits import fused, views
from shardfit.train.chunked_logits.builder import (
    Builder,
    has_rows_of,
    is_permuted,
    tensors_among,
    tracks_gradient,
    wide,
)
from shardfit.train.chunked_logits.elementwise import cast, elementwise
from shardfit.train.chunked_logits.expression import Expression, LogSoftmax, Shared
from shardfit.train.chunked_logits.lazy_logits import LazyLogits

_LOG_SOFTMAXES = names("log_softmax special_log_softmax")
_SOFTMAXES = _LOG_SOFTMAXES | names("softmax special_softmax softmin")
_SUMS = names("sum mean nansum")
_IN_STEPS = names("any all amax amin logsumexp")  # over several dimensions, they can be taken over one at a time
_SPREADS = names("std var std_mean var_mean")  # which warn if they get no rows
_BY_COLUMN_NUMBERS = names("index_select index_fill")
_ONE_INDEX_PER_ENTRY = names("gather scatter scatter_add")  # which do not broadcast it
# Where `dim` stands among the arguments.
ALONG_A_DIMENSION = {
    **dict.fromkeys(_SOFTMAXES | _SUMS | _IN_STEPS | _SPREADS | _BY_COLUMN_NUMBERS | _ONE_INDEX_PER_ENTRY, 1),
    **dict.fromkeys(names("special_logsumexp max min argmax argmin prod count_nonzero"), 1),
    **dict.fromkeys(names("median nanmean sort argsort cumsum cumprod logcumsumexp"), 1),
    **dict.fromkeys(names("topk kthvalue take_along_dim norm linalg_vector_norm normalize cosine_similarity"), 2),
    **dict.fromkeys(names("linalg_norm linalg_vecdot"), 2),
    **views.REARRANGEMENTS,
}
_DEFAULT_DIM = {"topk": -1, "kthvalue": -1, "sort": -1, "argsort": -1, "linalg_vecdot": -1, "cosine_similarity": 1}


def along_a_dimension(name: str, func: Function, args: list[Any], kwargs: dict[str, Any]) -> Any:
    logits, place = args[0], ALONG_A_DIMENSION[name]
    key = "axis" if "axis" in kwargs else "dims" if name in ("flip", "roll") else "dim"
    dim = args[place] if len(args) > place else kwargs.get(key, _DEFAULT_DIM.get(name))
    if dim is None and name in _SOFTMAXES and logits.like.ndim == 2:  # as `F.softmax` takes it
        dim = 1
    if dim is None and len(args) == 1 and kwargs.keys() <= {"dtype"} and name in _SUMS:
        return _sum_of_all(name, func, logits, kwargs)
    if dim is None:
        return _over_all(name, func, logits, args[1:], kwargs)
    dims, ndim = list(dim) if isinstance(dim, list | tuple) else [dim], logits.like.ndim
    if name == "flip":
        dims += args[place + 1 :]
    if not dims or not all(type(each) is int and -ndim <= each < ndim for each in dims):
        return NotImplemented
    dims = [each % ndim for each in dims]
    if logits.axis not in dims:
        return _over_tokens(name, func, dims, place, key, args, kwargs)
    if len(dims) > 1:
        return _in_steps(name, func, logits, args[1:], kwargs)
    _set_dim(args, kwargs, place, key, -1 if type(dim) is int else [-1])
    if name == "gather" and len(tensors := tensors_among(args[1:], kwargs)) == 1 and "sparse_grad" not in kwargs:
        return _gather(logits, tensors[0])
    return row_function(name, func, args, kwargs)


def _set_dim(args: list[Any], kwargs: dict[str, Any], place: int, key: str, dim: object) -> None:
    if len(args) > place:
        args[place] = dim
    else:
        kwargs[key] = dim


def row_function(name: str, func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """One that takes a matrix of rows as it takes the logits, which are its first argument."""
    logits, builder = args[0], Builder(args[0])
    others = tensors_among(args[1:], kwargs)
    if name in _BY_COLUMN_NUMBERS or name in ("layer_norm", "rms_norm"):
        if any(isinstance(tensor, LazyLogits) for tensor in others):
            return NotImplemented
        shared = {id(tensor): builder.leaf(Shared(), torch.clone(tensor)) for tensor in others}
        args = [shared.get(id(value), value) for value in args]
        kwargs = {key: shared.get(id(value), value) for key, value in kwargs.items()}
    elif not all(_is_for_each_row(name, logits, tensor) for tensor in others):
        return NotImplemented
    node = builder.call(func, args, kwargs)
    probe = builder.probe(node, count=int(name in _SPREADS))
    outputs = [probe] if isinstance(probe, Tensor) else list(probe)
    has_grad = outputs[0].requires_grad
    if name in _SOFTMAXES:
        softmax: Expression = node
        if name in _LOG_SOFTMAXES:
            softmax = LogSoftmax(cast(builder, logits.matrix.node, logits.dtype, probe.dtype))
        return builder.lazy(softmax, logits.like.new_empty(logits.like.shape, dtype=probe.dtype), logits.axis, has_grad)
    if name == "logsumexp" and logits.dtype == wide(logits.dtype):
        (rows,) = builder.evaluate(fused.LogSumExp(logits.matrix.node), has_grad, is_fused=True)
        return builder.unflattened(rows if probe.ndim == 2 else rows.squeeze(1))
    if outputs[0].ndim == 1 or outputs[0].shape[1] <= max(1, logits.width // 2):
        results = [builder.unflattened(rows) for rows in builder.evaluate(node, has_grad)]
    elif logits.is_by_rows and not is_permuted(logits.like):
        nodes = [node] if len(outputs) == 1 else [builder.call(operator.getitem, [node, n]) for n in (0, 1)]
        likes = [logits.like.new_empty((*logits.leading_shape, each.shape[1]), dtype=each.dtype) for each in outputs]
        parts = zip(nodes, likes, outputs, strict=True)
        results = [builder.lazy(own, like, logits.axis, output.requires_grad) for own, like, output in parts]
    else:
        return NotImplemented
    return results[0] if isinstance(probe, Tensor) else type(probe)(results)


def einsum(equation: object, *operands: Any) -> Any:
    """The dot product of each token's rows, as in `btv,btv->bt`."""
    given, _, result = str(equation).replace(" ", "").partition("->")
    first, second, *more = *given.split(","), None
    is_by_rows = first == second and first[-1:].isalpha() and first[:-1] == result != "" and first[-1] not in result
    if not is_by_rows or len(more) != 1 or len(tensors := tensors_among(operands)) != 2:
        return NotImplemented
    logits, other = sorted(tensors, key=lambda tensor: not isinstance(tensor, LazyLogits))
    if not isinstance(logits, LazyLogits) or not logits.is_by_rows or logits.shape != other.shape:
        return NotImplemented
    if "..." not in first and len(first) != logits.like.ndim:
        return NotImplemented
    return row_function("einsum", functools.partial(torch.einsum, "nv,nv->n"), [logits, other], {})


def side_by_side(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    """`cat` along the vocabulary, as where a student's is padded to its teacher's."""
    logits = max((each for each in tensors if isinstance(each, LazyLogits)), key=lambda each: each.width)
    if not logits.is_by_rows or dim not in (-1, logits.axis):
        return NotImplemented
    if any(tensor.shape[:-1] != logits.leading_shape or not tensor.ndim for tensor in tensors):
        return NotImplemented
    return row_function("cat", lambda _, *parts: torch.cat(parts, -1), [logits, *tensors], {})


def _is_for_each_row(name: str, logits: LazyLogits, tensor: Tensor) -> bool:
    if name in _ONE_INDEX_PER_ENTRY and tensor.ndim:
        shape = tensor.shape
        return shape[: logits.axis] + shape[logits.axis + 1 :] == logits.leading_shape and has_rows_of(logits, tensor)
    return name not in views.REARRANGEMENTS and has_rows_of(logits, tensor)


def _gather(logits: LazyLogits, index: Tensor) -> Any:
    if index.ndim != logits.like.ndim:
        return NotImplemented
    sizes = [logits.width if axis == logits.axis else size for axis, size in enumerate(index.shape)]
    if list(logits.like.shape) != sizes and all(map(operator.le, sizes, logits.like.shape)):
        return logits[tuple(map(slice, sizes))].gather(logits.axis, index)  # an index may cover only the first tokens
    source, count = logits.matrix.node, index.shape[logits.axis]
    before = source.before_log_softmax() if count == 1 else None
    is_sparse = source.is_pointwise and count * logits.matrix.head_shape[1] <= logits.width
    is_plain = type(index) is Tensor and index.dtype == torch.int64 and _is_for_each_row("gather", logits, index)
    if not is_plain or not (before or is_sparse):
        return row_function("gather", torch.gather, [logits, -1, index], {})
    builder = Builder(logits)
    builder.node_for(logits)
    columns = builder.node_for(index)
    node = fused.LogProbability(before, columns) if before else fused.Entries(source, columns)
    return builder.unflattened(builder.evaluate(node, builder.probe(node).requires_grad, is_fused=True)[0])


def _over_tokens(
    name: str, func: Function, dims: list[int], place: int, key: str, args: list[Any], kwargs: dict[str, Any]
) -> Any:
    logits, others = args[0], tensors_among(args[1:], kwargs)
    if name in views.REARRANGEMENTS:
        return views.rearranged(func, logits, args[1:], kwargs)
    if name in ("gather", "take_along_dim") and len(others) == 1 and type(index := others[0]) is Tensor:
        is_broadcast = name == "take_along_dim" and index.shape[-1:] == (1,)
        if is_broadcast or (index.shape[-1:] == (logits.width,) and not index.stride(-1)):
            first_column = [index[..., :1] if value is index else value for value in args[1:]]
            named = {each: index[..., :1] if value is index else value for each, value in kwargs.items()}
            return views.rearranged(func, logits, first_column, named)
    if name == "index_fill" and len(args) == 4 and len(others) == 1 and logits.like.is_contiguous():
        shape = [size if axis in dims else 1 for axis, size in enumerate(logits.like.shape)]
        is_filled = torch.zeros(shape, dtype=torch.bool, device=logits.device).index_fill_(dims[0], args[2], True)
        return logits.masked_fill(is_filled, args[3])
    keeps_dim = any(each is True for each in args[place + 1 :]) or kwargs.get("keepdim")
    if name in _SUMS | _IN_STEPS and logits.stacked and dims == [logits.stacked[0]] and not keeps_dim:
        logits.memory.was_bypassed |= tracks_gradient(logits)
        _set_dim(args, kwargs, place, key, 0)
        rest = args[1:]
        return elementwise(name, lambda *parts: func(torch.stack(parts), *rest, **kwargs), logits.stacked[1], {})
    return NotImplemented


def _in_steps(name: str, func: Function, logits: LazyLogits, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A reduction over the vocabulary and other dimensions."""
    if name in _SUMS and logits.is_floating_point():
        dtype = _type_of_sum(func, logits, kwargs)
        rows = func(logits, logits.axis, keepdim=True, dtype=wide(dtype))
        return func(rows, *args, **kwargs | {"dtype": rows.dtype}).to(dtype)
    # The gradient of a maximum is divided evenly among all entries that reach it.
    if name in _SUMS or (name in _IN_STEPS and (name == "logsumexp" or not tracks_gradient(logits))):
        options = {"dtype": kwargs["dtype"]} if "dtype" in kwargs else {}
        if name != "mean":
            return func(func(logits, logits.axis, keepdim=True, **options), *args, **kwargs)
    return NotImplemented


def _type_of_sum(func: Function, logits: LazyLogits, kwargs: dict[str, Any]) -> torch.dtype:
    """Autocast may widen it."""
    dtype: torch.dtype = kwargs.get("dtype") or func(logits.new_zeros(1)).dtype
    return dtype


def _sum_of_all(name: str, func: Function, logits: LazyLogits, kwargs: dict[str, Any]) -> Any:
    if not logits.is_floating_point() or name == "nansum":
        return _in_steps(name, func, logits, (), kwargs)
    # The mean of the logits themselves is for a log. That of anything more is taken for a loss.
    total = sum_of_all(logits, is_loss=not logits.matrix.node.is_pointwise)
    return (total / logits.like.numel() if name == "mean" else total).to(_type_of_sum(func, logits, kwargs))


def sum_of_all(logits: LazyLogits, is_loss: bool) -> Tensor:
    """In float32 at least. The gradients of a loss are taken in the same pass."""
    builder = Builder(logits)
    node = builder.call(torch.sum, [logits, -1], {"dtype": wide(logits.dtype)})
    has_grad = builder.probe(node).requires_grad
    return builder.total(node, has_grad) if is_loss else builder.evaluate(node, has_grad)[0].sum()


def _over_all(name: str, func: Function, logits: LazyLogits, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    options = {key: value for key, value in kwargs.items() if value is not None and value is not False}
    if args or options not in ({}, {"p": "fro"}, {"p": 2}) or not logits.like.numel():
        return NotImplemented
    if name in ("any", "all"):
        return func(func(logits, logits.axis))
    if name == "count_nonzero":
        return func(logits, logits.axis).sum()
    if name in ("max", "min", "amax", "amin"):
        return _extreme(torch.amax if name.endswith("max") else torch.amin, logits)
    if name in ("norm", "std", "var") and logits.is_floating_point() and not kwargs.keys() & {"unbiased", "correction"}:
        dtype, values = func(logits.new_zeros(2)).dtype, logits.to(wide(logits.dtype))
        if name == "norm":
            return torch.linalg.vector_norm(torch.linalg.vector_norm(values, 2, logits.axis)).to(dtype)
        variances, means = torch.var_mean(values, logits.axis, correction=0)
        count = math.prod(logits.like.shape)
        variance = (variances.mean() + means.var(correction=0)) * count / (count - 1)
        return (variance if name == "var" else variance.sqrt()).to(dtype)
    return NotImplemented


def _extreme(func: Function, logits: LazyLogits) -> Tensor:
    """Its gradient is divided evenly among all entries that reach it."""
    rows: Tensor = func(logits, logits.axis)
    extreme: Tensor = func(rows.detach())
    if not rows.requires_grad:
        return extreme
    counts = (logits == extreme).sum(logits.axis)
    zeros = (rows - rows.detach()).nan_to_num(0, 0, 0) * (counts / counts.sum().clamp(min=1))
    return extreme + zeros.sum().to(extreme.dtype)
