"""Weights that have not been read yet, and that a script cannot tell from real ones.

A `LazyTensor` has a shape, a dtype and a device, but no storage. It and its aliases (`.data`, `.detach()`, its entry
in a state dict) have one `LazyStorage`. That holds a `TensorSource` until the value is needed for good, then the value.

- Casting, moving and cloning give a new `LazyStorage`, and read nothing.
- An operator that only reads gets a copy that is dropped again, so that a checksum over a model does not load it.
- An operator that writes or makes a view gets the stored value, so that every alias sees the write.
- A weight that is streamed (see lazy/streaming.py) is kept only for a write. Its views are lazy too.
"""

import copy
import math
import secrets
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, SupportsIndex

import torch
from torch import nn

from shardfit import torch_private
from shardfit.distributed.context import context
from shardfit.distributed.devices import is_host
from shardfit.lazy import streaming
from shardfit.lazy.own_weights import OwnWeights, is_pinned, new_value
from shardfit.lazy.sources import Stored, TensorSource, cast, files_of, read_into, same_values
from shardfit.models.codec import DATA
from shardfit.models.encoding import decoded, encoding_of, plain_parts
from shardfit.patching import torch_patches
from shardfit.patching.patcher import AppliedPatches
from shardfit.torch_private import Operator

aten = torch.ops.aten
_PASSING_READS = 16  # a weight that is read more often than this is in use, and is kept
_SHAPE_ONLY = (
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like, aten.randn_like),
    *(aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full),
)
_CONVERSIONS = (aten.to, aten.type_as, aten.contiguous, aten.pad, aten._has_compatible_shallow_copy_type)
_OVERWRITES = (aten.copy_, aten.fill_, aten.zero_, aten.normal_, aten.uniform_)


class _Parameters(weakref.WeakValueDictionary[int, torch.Tensor]):
    """The lazy ones, by id."""


class _Clones(weakref.WeakSet["LazyStorage"]):
    """Those that the script has made of unread weights, as for a moving average."""


class LazyStorage:
    def __init__(self, content: TensorSource | torch.Tensor, device: torch.device, is_streamed: bool = False) -> None:
        self.content = content
        self.device = device
        self.is_streamed = is_streamed
        self._reads = 0

    def keep(self, done: Callable[[int], None] | None = None) -> torch.Tensor:
        if not isinstance(self.content, torch.Tensor):
            with torch.inference_mode(False):
                mapped = self.content.map() if isinstance(self.content, Stored) and is_host(self.device) else None
                self.content = self._read(self.content, done) if mapped is None else mapped
        return self.content

    def peek(self) -> torch.Tensor:
        if self.is_streamed and not isinstance(self.content, torch.Tensor):
            return streaming.borrow(self.content, self.device)
        self._reads += 1
        if isinstance(self.content, torch.Tensor) or self._reads > _PASSING_READS:
            return self.keep()
        return self._read(self.content)

    def keep_for_saving(self) -> torch.Tensor:
        """Saving asks for the memory of all weights at once. Those that are streamed to a device stay off it."""
        if not self.is_streamed or is_host(self.device) or isinstance(self.content, torch.Tensor):
            return self.keep()
        if not isinstance(self.content, _InMemory):
            self.content = _InMemory(LazyStorage(self.content, torch.device("cpu")).keep())
        return self.content.values

    def _read(self, source: TensorSource, done: Callable[[int], None] | None = None) -> torch.Tensor:
        value = torch.empty(source.shape, dtype=source.dtype, device=self.device)
        read_into(value, source, done=done)
        return value


class _ViewStorage(LazyStorage):
    """Of a view of a streamed weight. Its content is a meta tensor with the view's shape, strides and offset."""

    content: torch.Tensor

    def __init__(self, like: torch.Tensor, base: LazyStorage) -> None:
        super().__init__(like, base.device)
        self.base = base

    def keep(self, done: Callable[[int], None] | None = None) -> torch.Tensor:
        return streaming.view_like(self.base.keep(done), self.content)

    def peek(self) -> torch.Tensor:
        if isinstance(self.base.content, torch.Tensor):
            return self.keep()
        return streaming.borrow_view(self.base.content, self.device, self.content)


def unread_source(tensor: object) -> TensorSource | None:
    """The source of a weight that nothing has loaded or changed."""
    if isinstance(tensor, LazyTensor) and not isinstance(tensor.lazy_storage.content, torch.Tensor):
        return tensor.lazy_storage.content
    return None


def loaded_value(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor behind a lazy one that has been loaded. Any other is returned as it is."""
    content = tensor.lazy_storage.content if isinstance(tensor, LazyTensor) else tensor
    return content if isinstance(content, torch.Tensor) and not content.is_meta else tensor


def lazy_parameter(source: TensorSource, device: torch.device, requires_grad: bool) -> nn.Parameter:
    context().get(AppliedPatches).apply(torch_patches.TENSOR_DATA, torch_private.convert_assigned_data)
    parameter = nn.Parameter(_stand_in(LazyStorage(source, device)), requires_grad)
    context().get(_Parameters)[id(parameter)] = parameter
    return parameter


class _InMemory:
    """The source of a weight that the script has built on the host."""

    divisible = True

    def __init__(self, values: torch.Tensor) -> None:
        self.values, self._name = values, secrets.token_hex(8)
        self.shape, self.dtype = tuple(values.shape), values.dtype

    def __repr__(self) -> str:
        """Ranks compare sources by this, and may have drawn different values."""
        return f"InMemory({self._name})"

    def read(self, start: int, stop: int, device: torch.device) -> torch.Tensor:
        return (self.values[start:stop] if self.shape else self.values).to(device, copy=True)


def make_lazy(parameter: torch.Tensor, source: TensorSource | None = None) -> bool:
    """Turn an ordinary parameter on the host into a lazy one, so that to move it copies nothing yet.

    Given a `source` that has its values, it may lie on any device, and its memory is freed.
    """
    is_ordinary = type(parameter) is nn.Parameter and parameter.layout == torch.strided and parameter.is_contiguous()
    is_known_to_autograd = parameter.grad is not None or any(torch_private.gradient_hooks(parameter))
    if not is_ordinary or not (source or is_host(parameter.device)) or is_known_to_autograd:
        return False
    if not source and is_pinned(parameter):
        return False
    stand_in = lazy_parameter(source or _InMemory(parameter.data), parameter.device, parameter.requires_grad)
    if not torch_private.become(parameter, stand_in):
        return False
    vars(parameter).update(vars(stand_in))
    context().get(_Parameters)[id(parameter)] = parameter
    return True


def lazy_parameters() -> list[torch.Tensor]:
    """Those that are still alive, read or not. They count against the budget before they reach `prepare()`."""
    return list(context().get(_Parameters).values())


def unread_clone_bytes(weights: Iterable[torch.Tensor]) -> int:
    """Of the clones that take no memory yet, and that have not become one of `weights`."""
    clones = set(context().get(_Clones)) - {w.lazy_storage for w in weights if isinstance(w, LazyTensor)}
    sources = [clone.content for clone in clones if not isinstance(clone.content, torch.Tensor)]
    return sum(math.prod(source.shape) * source.dtype.itemsize for source in sources)


def leave_unread(parameter: torch.Tensor) -> None:
    """Another rank runs this weight, so it counts against no budget here."""
    context().get(_Parameters).pop(id(parameter), None)


def materialize_parameter(parameter: "LazyTensor", done: Callable[[int], None] | None = None) -> None:
    """Load a parameter and turn the same object into an ordinary one, so that optimizers need not be told."""
    value = parameter.lazy_storage.keep(done)
    if encoding_of(parameter):
        _materialize_quantized(parameter)
        return
    with torch.inference_mode(False):
        real = nn.Parameter(value, parameter.requires_grad)
    if not isinstance(parameter, nn.Parameter):
        return  # `torch.func.functional_call` has put it in a parameter's place for one call
    if parameter.grad is not None or any(torch_private.gradient_hooks(parameter)):
        return  # autograd already knows this tensor; it stays a stand-in, which is slower and as right
    if torch_private.become(parameter, real):
        del parameter.lazy_storage
        vars(parameter).pop(torch_private.PARAMETER_MARK, None)


def _materialize_quantized(weight: "LazyTensor") -> None:
    """It becomes a weight of its library's own class. If a view refers to it, such a weight takes its place."""
    encoding = encoding_of(weight)
    assert encoding
    with torch.inference_mode(False):
        real, parts = decoded(weight), plain_parts(weight)
        ordinary = nn.Parameter(parts[DATA], False)
    if torch_private.become(weight, ordinary):
        del weight.lazy_storage
        vars(weight).pop(torch_private.PARAMETER_MARK, None)
        real = encoding.decode(parts, weight)
    if encoding.layer is not None:
        own = torch_private.own_parameters(encoding.layer)
        own.update({name: real for name, standing in own.items() if standing is weight})
        encoding.codec.bind(encoding.layer, real)


def _on_value(name: str) -> Callable[..., Any]:
    """A method that goes straight to a tensor's memory, and so past `__torch_dispatch__`."""

    def method(self: "LazyTensor", *args: Any, **kwargs: Any) -> Any:
        return getattr(self.lazy_storage.keep(), name)(*args, **kwargs)

    return method


class LazyTensor(torch.Tensor):
    lazy_storage: LazyStorage
    __torch_function__ = torch_private.NO_TORCH_FUNCTION

    def __new__(cls, data: Any = None, requires_grad: bool = True, **_: object) -> Any:
        """Libraries replace a parameter with `type(old)(value)`."""
        return nn.Parameter(data, requires_grad)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: Operator, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (result := _without_reading(op, args, kwargs)) is not None:
            return result
        if op.is_view and (result := _view_of_streamed(op, args, kwargs)) is not None:
            return result
        # Inference mode skips autograd, which is what reduces `to`, `contiguous` and the like to simpler operators.
        if torch.is_inference_mode_enabled() and op.overloadpacket in _CONVERSIONS:
            return op.decompose(*args, **kwargs)
        if op.overloadpacket in _OVERWRITES and isinstance(args[0], LazyTensor) and unread_source(args[0]):
            return _overwrite(op, args, kwargs)
        aliased = list(torch_private.aliased_arguments(op, args, kwargs))
        # Operators from outside aten, the collectives among them, do not always declare what they write.
        declared = op.namespace == "aten" and op.overloadpacket is not aten.set_
        kept = torch_private.leaves([value for value, _ in aliased] if declared else (args, kwargs))
        for tensor in kept:
            if isinstance(tensor, LazyTensor):
                tensor.lazy_storage.keep()
        if torch.Tag.inplace_view in op.tags and isinstance(args[0], LazyTensor):
            args[0].data = op(args[0].as_plain_tensor(), *_values(args[1:]), **_values(kwargs))
            return args[0]
        return op(*_values(args), **_values(kwargs))

    @property
    def data(self) -> torch.Tensor:
        return _stand_in(self.lazy_storage)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if not isinstance(value, LazyTensor) and hasattr(value, "as_plain_tensor"):
            value = value.as_plain_tensor()
        lazy_storage = (
            value.lazy_storage if isinstance(value, LazyTensor) else LazyStorage(value.detach(), value.device)
        )
        torch_private.set_data(self, _stand_in(lazy_storage))
        self.lazy_storage = lazy_storage

    def as_plain_tensor(self) -> torch.Tensor:
        return self.lazy_storage.keep().detach()

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        source = unread_source(self)
        if source is None:
            return copy.deepcopy(self._as_ordinary(self.lazy_storage.keep()), memo)
        if isinstance(self, nn.Parameter):
            return lazy_parameter(source, self.device, self.requires_grad)
        return _stand_in(LazyStorage(source, self.device)).requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self._as_ordinary(self.lazy_storage.keep_for_saving()).__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._as_ordinary(self.lazy_storage.peek()))

    def __format__(self, format_spec: str) -> str:
        return format(self._as_ordinary(self.lazy_storage.peek()), format_spec)

    def numpy(self, *, force: bool = False) -> Any:
        return self._as_ordinary(self.lazy_storage.keep()).numpy(force=force)

    def tolist(self) -> Any:
        return self.lazy_storage.peek().tolist()

    def _as_ordinary(self, value: torch.Tensor) -> torch.Tensor:
        if isinstance(self, nn.Parameter):
            return nn.Parameter(value, self.requires_grad)
        return value.detach().requires_grad_(self.requires_grad)

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.lazy_storage.keep_for_saving().untyped_storage()

    data_ptr = _on_value("data_ptr")
    apply_ = _on_value("apply_")
    __dlpack__ = _on_value("__dlpack__")


def _stand_in(lazy_storage: LazyStorage) -> LazyTensor:
    like = lazy_storage.content
    if not isinstance(like, torch.Tensor):
        like = torch.empty(like.shape, dtype=like.dtype, device="meta")
    tensor = torch_private.make_wrapper(LazyTensor, like, lazy_storage.device)
    tensor.lazy_storage = lazy_storage
    if lazy_storage.is_streamed or isinstance(lazy_storage, _ViewStorage):
        torch_private.forbid_data_pointer(tensor)
    return tensor


def _values(arguments: Any) -> Any:
    return torch_private.map_only(LazyTensor, lambda tensor: tensor.lazy_storage.peek(), arguments)


def _without_reading(op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    """The operator's result if it needs no weight to be read, else None."""
    packet, tensor = op.overloadpacket, args[0] if args else None
    if not isinstance(tensor, LazyTensor):
        return None
    if packet in (aten.detach, aten.alias):  # even once it is loaded: `nn.Parameter` insists on the same class
        return _stand_in(tensor.lazy_storage)
    if (source := unread_source(tensor)) is None:
        return None
    if packet in _SHAPE_ONLY and "out" not in kwargs:
        return op(torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape), *args[1:], **kwargs)
    pads_nothing = packet is aten.constant_pad_nd and not any(args[1])  # as `tie_weights` does to a bias
    if (pads_nothing or packet in (aten._to_copy, aten.clone)) and _keeps_layout(kwargs):
        dtype, device = kwargs.get("dtype") or tensor.dtype, kwargs.get("device") or tensor.device
        if device.type == "meta":
            return torch.empty(tensor.shape, dtype=dtype, device=device)
        derived = LazyStorage(cast(source, dtype), resolved_device(device), tensor.lazy_storage.is_streamed)
        if packet is aten.clone or tensor.lazy_storage in context().get(_Clones):
            context().get(_Clones).add(derived)
        return _stand_in(derived)
    if packet in (aten.copy_, aten.equal) and (other := unread_source(args[1])) and math.prod(other.shape):
        if packet is aten.equal:
            return same_values(source, other)
        if other.shape == source.shape:
            tensor.lazy_storage.content = cast(other, tensor.dtype)
            return tensor
    return None


def _view_of_streamed(op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    """The lazy result of a view operator, or None if the weight is not streamed or has to be loaded for it."""
    tensor = args[0]
    if not isinstance(tensor, LazyTensor) or op.namespace != "aten":
        return None
    base = tensor.lazy_storage.base if isinstance(tensor.lazy_storage, _ViewStorage) else tensor.lazy_storage
    if not base.is_streamed or isinstance(base.content, torch.Tensor):
        return None
    if (result := op.decompose(*args, **kwargs)) is not NotImplemented:  # such as `reshape`, which may copy
        return result
    if any(isinstance(leaf, torch.Tensor) for leaf in torch_private.leaves((args[1:], kwargs))):
        return None
    views = streaming.views_on_meta(op, tensor, math.prod(base.content.shape), args[1:], kwargs)
    return torch_private.map_only(torch.Tensor, lambda like: _stand_in(_ViewStorage(like, base)), views)


def _overwrite(op: Operator, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
    """Write all of an unread weight, without reading what it replaces."""
    tensor: LazyTensor = args[0]
    # What `load_state_dict` brings from the host waits there, as the weight that it replaces did in its file.
    is_from_host = op.overloadpacket is aten.copy_ and isinstance(args[1], torch.Tensor) and is_host(args[1].device)
    waits = is_from_host and not is_host(tensor.device) and not is_pinned(args[1]) and _stays_on_host(tensor)
    with torch.inference_mode(False):
        value = new_value(tensor, torch.device("cpu") if waits else tensor.device)
    op(value, *_values(args[1:]), **_values(kwargs))
    tensor.lazy_storage.content = _InMemory(value) if waits else value
    return tensor


def _stays_on_host(tensor: LazyTensor) -> bool:
    source, own = unread_source(tensor), context().find(OwnWeights)
    return bool(own and source and (not files_of(source) or own.make_room(tensor.nbytes)))


def _keeps_layout(kwargs: dict[str, Any]) -> bool:
    plain_format = kwargs.get("memory_format") in (None, torch.preserve_format, torch.contiguous_format)
    return plain_format and kwargs.get("layout") in (None, torch.strided) and not kwargs.get("pin_memory")


def resolved_device(device: torch.device | str | int) -> torch.device:
    """The device that a tensor would report: `cuda` gains its index, and `cpu:0` loses it."""
    return torch.empty(0, device=device).device
