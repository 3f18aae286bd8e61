"""The lazy logits that a script gets, and which of its operations need no more than a chunk of them at a time.

The functions that this module calls give NotImplemented for a use that needs all rows at once.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardfit import torch_private
from shardfit.distributed.context import context
from shardfit.fsdp.full_ops import apply_function
from shardfit.fsdp.op_categories import EXPORTS, attribute_name, names
from shardfit.patching import torch_patches
from shardfit.patching.patcher import AppliedPatches, Function, Patcher
from shardfit.train.chunked_logits import elementwise, losses, reductions, views, writes
from shardfit.train.chunked_logits.builder import kept, tensors_among
from shardfit.train.chunked_logits.expression import Call, PerRow, Projection
from shardfit.train.chunked_logits.lazy_logits import NO_AXIS, LazyLogits, Operands
from shardfit.train.chunked_logits.matrix import Matrix, SummedLeaf

_DEEPEST = 100  # expression. A loop that goes on extending one would reach Python's limit on recursion

_ABOUT_THE_TENSOR = names(
    "size dim ndimension numel nelement stride storage_offset element_size is_floating_point is_complex is_contiguous "
    "is_inference get_device __len__ shape dtype device ndim layout requires_grad grad_fn is_leaf is_cuda is_signed "
    "is_cpu is_meta is_sparse is_nested is_quantized is_mkldnn is_mps is_xpu itemsize nbytes _base retains_grad"
)
_FROM_TYPE_AND_DEVICE = names("new_zeros new_ones new_full new_empty new_tensor")
_FROM_THE_SHAPE: dict[str, Function] = {
    "expand_as": Tensor.expand,
    "view_as": Tensor.view,
    "reshape_as": Tensor.reshape,
}
_ON_THE_LAST_DIMENSION = {"layer_norm": 1, "rms_norm": 1, "pad": 2}  # if their second argument has this length
_ABOUT_THE_GRADIENT = names("retain_grad register_hook grad backward")


class ChunkedLogits(LazyLogits):
    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        if is_attribute := name == "__get__":
            name = attribute_name(func)
        if name in _ABOUT_THE_TENSOR and _lazy_among(args, kwargs)[0].memory.full is None:
            with torch_private.without_subclass_functions():
                return func(*args, **kwargs)
        if not args and "input" in kwargs:
            args, kwargs = (kwargs["input"],), {key: value for key, value in kwargs.items() if key != "input"}
        if name in ("to", "type_as") and len(args) > 1 and isinstance(args[1], LazyLogits):
            return func(args[0], args[1].new_empty(0), *args[2:], **kwargs)
        if name in _FROM_THE_SHAPE and len(args) == 2:
            return _FROM_THE_SHAPE[name](args[0], args[1].shape)
        if name in _FROM_TYPE_AND_DEVICE and len(ours := _lazy_among(args, kwargs)) == 1 and ours[0] is args[0]:
            return func(torch.empty(0, dtype=ours[0].dtype, device=ours[0].device), *args[1:], **kwargs)

        is_ordinary = torch_private.is_operator(func) and kwargs.get("out") is None and not kwargs.get("inplace")
        if is_ordinary and not torch_private.in_transform() and any(map(_can_extend, _lazy_among(args, kwargs))):
            args, kwargs = torch_private.map_only(
                LazyLogits, lambda tensor: tensor if _can_extend(tensor) else tensor.full(name), (args, kwargs)
            )
            result = _by_chunks(name, func, args, kwargs)
            if result is NotImplemented and not is_attribute and name not in _ABOUT_THE_GRADIENT | EXPORTS:
                result = _on_copies(name, func, args, kwargs)
            if result is not NotImplemented:
                return result

        if name in _ABOUT_THE_GRADIENT and not is_attribute:
            watched = args[1] if name == "grad" else kwargs.get("inputs") if name == "backward" else args[0]
            torch_private.map_only(LazyLogits, LazyLogits.watch_gradient, watched)
        elif name == "__set__" and attribute_name(func) == "data" and isinstance(args[0], LazyLogits):
            args[0].require_no_views()
        with torch_private.outside_transforms():
            args, kwargs = torch_private.map_only(LazyLogits, lambda tensor: tensor.full(name), (args, kwargs))
        return func(*args, **kwargs)


def _lazy_among(*arguments: object) -> list[LazyLogits]:
    return [tensor for tensor in tensors_among(arguments) if isinstance(tensor, LazyLogits)]


def _can_extend(logits: LazyLogits) -> bool:
    return logits.is_lazy and logits.matrix.node.depth < _DEEPEST


def _by_chunks(name: str, func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    logits = args[0] if args and isinstance(args[0], LazyLogits) else None
    if logits is not None and (result := _view(name, func, logits, args[1:], kwargs)) is not NotImplemented:
        return result
    if name == "broadcast_tensors":
        shape = torch.broadcast_shapes(*(tensor.shape for tensor in args))
        return tuple(tensor if tensor.shape == shape else tensor.expand(shape) for tensor in args)
    if name == "__setitem__" and logits is not None:
        return writes.set_item(*args)
    if any(tensor.axis == NO_AXIS for tensor in _lazy_among(args, kwargs)):
        is_flat = logits is not None and logits.width > 1 and len(args) == 1 and not kwargs
        return func(args[0].view(-1, args[0].width)) if is_flat and name in ("sum", "mean") else NotImplemented
    if name in losses.LOSSES and func is getattr(F, name):
        return losses.loss(name, func, *args, **kwargs)
    if name in elementwise.ELEMENTWISE or (name in ("max", "min") and len(tensors_among(args, kwargs)) == 2):
        return elementwise.elementwise(name, func, args, kwargs)
    if name in ("stack", "cat", "concat") and args and kwargs.keys() <= {"dim"}:
        result = NotImplemented if name == "stack" else reductions.side_by_side(*args, **kwargs)
        return views.joined(name, *args, **kwargs) if result is NotImplemented else result
    if name == "einsum" and not kwargs:
        return reductions.einsum(*args)
    return NotImplemented if logits is None else _method(name, func, logits, args[1:], kwargs)


def _view(name: str, func: Function, logits: LazyLogits, args: Any, kwargs: dict[str, Any]) -> Any:
    if name == "__getitem__":
        return views.index(logits, *args)
    if name in views.STRIDED_VIEWS:
        return views.strided_view(func, logits, args, kwargs)
    if name in views.RESHAPES:
        return views.reshape(func, logits, args, kwargs)
    return elementwise.detach(logits) if name in ("detach", "data") else NotImplemented


def _method(name: str, func: Function, logits: LazyLogits, args: Any, kwargs: dict[str, Any]) -> Any:
    if name in reductions.ALONG_A_DIMENSION:
        return reductions.along_a_dimension(name, func, [logits, *args], dict(kwargs))
    if name in elementwise.CONVERSIONS and not _lazy_among(args, kwargs):
        return elementwise.convert(func, logits, args, kwargs)
    if name in elementwise.FILLED and "memory_format" not in kwargs:
        value = func(logits.new_empty(()), *args, **kwargs)
        return elementwise.filled(logits, value, torch.empty_like(logits.like, dtype=value.dtype))
    if name == "masked_select":
        return views.masked_select(logits, *args, **kwargs)
    if new_values := writes.out_of_place(name):
        return writes.write(new_values, logits, *args, **kwargs)
    if not logits.is_by_rows or not args or not isinstance(args[0], Sequence):
        return NotImplemented
    if _ON_THE_LAST_DIMENSION.get(name) == len(args[0]) and kwargs.get("mode", "constant") == "constant":
        return reductions.row_function(name, func, [logits, *args], kwargs)
    return NotImplemented


def _on_copies(name: str, func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Any function that only reads a small view, such as the last token's row, gets a copy of that alone."""
    small = {id(view): view for view in _lazy_among(args, kwargs) if view.is_small and not view.first.is_small}
    is_write = name.endswith("_") and (not name.endswith("__") or name.startswith(("__i", "__set")))
    if not small or (is_write and any(id(tensor) in small for tensor in tensors_among(args[:1]))):
        return NotImplemented
    copies = {key: views.copy_of(view) for key, view in small.items()}
    writes_before = [torch_private.write_count(copy) for copy in copies.values()]
    args, kwargs = torch_private.map_only(LazyLogits, lambda tensor: copies.get(id(tensor), tensor), (args, kwargs))
    result = func(*args, **kwargs)
    if writes_before != [torch_private.write_count(copy) for copy in copies.values()]:
        return NotImplemented
    originals = {id(copy): small[key] for key, copy in copies.items() if "memory_format" not in kwargs}
    result = (
        torch_private.map_only(Tensor, lambda t: originals.get(id(t), t), result) if tensors_among(result) else result
    )
    made = [tensor for tensor in tensors_among(result) if type(tensor) is Tensor and torch_private.has_storage(tensor)]
    is_view = set(map(torch_private.storage_id, made)) & set(map(torch_private.storage_id, copies.values()))
    return NotImplemented if is_view else result


class _LatestHead:
    """A component of the context: the weight of the latest lazy logits, for as long as anything uses those."""

    weight: "weakref.ref[Tensor] | None" = None


def project(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear`, later. It copies the weight, which FSDP frees and a step changes while the logits may still be used."""
    device, given = input.device, [input, weight, *([] if bias is None else [bias])]
    if torch.is_autocast_enabled(device.type) and all(tensor.dtype != torch.float64 for tensor in given):
        dtype = torch.get_autocast_dtype(device.type)
    elif len({tensor.dtype for tensor in given}) == 1:
        dtype = input.dtype
    else:
        return F.linear(input, weight, bias)  # which names the mismatch
    vocabulary, width = weight.shape
    if input.shape[-1] != width or weight.device != device or (bias is not None and bias.shape != (vocabulary,)):
        return F.linear(input, weight, bias)
    applied = context().get(AppliedPatches)
    applied.apply(torch_patches.LAZY_LOGITS, torch_private.keep_out_of_graphs, ChunkedLogits)
    applied.apply(torch_patches.ONE_HOT, _patch_one_hot)
    applied.apply(torch_patches.TENSOR_DATA, torch_private.convert_assigned_data)
    applied.apply(torch_patches.AUTOGRAD_FUNCTIONS, torch_private.intercept_autograd_functions, apply_function)

    node, operands = Projection(has_bias=bias is not None), Operands()
    # Autograd would save this input, and so forbids writing to it.
    is_saved = torch.is_grad_enabled() and weight.requires_grad and not input.is_leaf
    for leaf, tensor in ((node.input, input.reshape(-1, width)), (node.weight, weight), (node.bias, bias)):
        if leaf and tensor is not None:
            tensor = tensor.to(dtype, copy=not (is_saved and leaf is node.input))
            operands[leaf] = kept(SummedLeaf.apply(leaf, tensor) if tensor.requires_grad else tensor)
    context().get(_LatestHead).weight = weakref.ref(operands[node.weight][0])
    matrix = Matrix(node, input.numel() // width, (vocabulary, width), device)
    like = torch.empty((*input.shape[:-1], vocabulary), dtype=dtype, device="meta")
    return ChunkedLogits.of(matrix, operands, like, input.ndim - 1)


def _patch_one_hot(patcher: Patcher) -> None:
    patcher.wrap(F, "one_hot", _one_hot)


def _one_hot(original: Function, input: Tensor, num_classes: int = -1) -> Any:
    """Targets for lazy logits would be twice as large as those."""
    if torch.compiler.is_compiling() or torch_private.in_transform() or torch.jit.is_tracing():
        return original(input, num_classes)
    latest = context().get(_LatestHead).weight
    weight = None if latest is None else latest()
    if weight is None or type(input) is not Tensor or input.dtype != torch.int64 or input.device != weight.device:
        return original(input, num_classes)
    vocabulary, width = weight.shape
    if type(num_classes) is not int or num_classes != vocabulary or input.numel() <= width:
        return original(input, num_classes)
    node = Call(original, [classes := PerRow(), vocabulary], {}, input.device.type)
    matrix = Matrix(node, input.numel(), (vocabulary, width), input.device)
    like = torch.empty((*input.shape, vocabulary), dtype=torch.int64, device="meta")
    return ChunkedLogits.of(matrix, {classes: kept(input.flatten().clone())}, like, input.ndim)
