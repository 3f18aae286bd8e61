"""Quantized weights that are lazy or sharded, and that their library takes for its own.

Such an *encoded* weight is its packed values: a lazy, sharded or gathered tensor like any other weight. Its `Encoding`
holds the other parts, outside the model, which so has the parameters that it has without shardfit. The weight reports
its library's class, and makes attributes such as `quant_state` from the parts whenever they are read.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, SupportsIndex

import torch
from torch import nn

from shardfit import torch_private
from shardfit.models.codec import DATA, FlatWeight, ParameterCodec, codec_for

_ENCODING = "encoding"
_set_class = vars(object)["__class__"].__set__


@dataclass(eq=False)
class Encoding:
    codec: ParameterCodec
    kind: type  # the library's class
    attributes: Mapping[str, object]
    spec: Any
    layer: nn.Module | None
    holder: nn.Module  # whose parameters are the parts besides the data. It is in no model

    @classmethod
    def of(cls, codec: ParameterCodec, kind: type, flat: FlatWeight, layer: nn.Module | None) -> "Encoding":
        return cls(codec, kind, flat.attributes, flat.spec, layer, _holder_of(flat.parts))

    @property
    def parts(self) -> dict[str, torch.Tensor]:
        return torch_private.own_parameters(self.holder)

    def with_parts(self, parts: Mapping[str, torch.Tensor]) -> "Encoding":
        return dataclasses.replace(self, holder=_holder_of(parts))

    def decode(self, parts: Mapping[str, torch.Tensor], weight: torch.Tensor | None = None) -> nn.Parameter:
        """The library's own weight, on the memory of these ordinary tensors. A `weight` that is given becomes it."""
        made: Any = parts[DATA].detach() if weight is None else weight  # by an operator, which a tracer can follow
        _set_class(made, self.kind)
        vars(made).pop(_ENCODING, None)
        vars(made).update(self.attributes, **self.codec.unflatten(parts, self.spec))
        return made  # type: ignore[no-any-return]


def _holder_of(parts: Mapping[str, torch.Tensor]) -> nn.Module:
    holder = nn.Module()
    with torch.inference_mode(False):
        for name, part in parts.items():
            if name != DATA:
                holder.register_parameter(name, part if isinstance(part, nn.Parameter) else nn.Parameter(part, False))
    return holder


class _Encoded:
    """Comes before the tensor's class in that of an encoded weight."""

    __slots__ = ()

    def __new__(cls, *args: Any, encoding: Encoding | None = None, **kwargs: Any) -> Any:
        """`type(weight)(values, **vars(weight))`, by which Accelerate moves a weight, gives the library's own."""
        if encoding is None:
            return super().__new__(cls, *args, **kwargs)
        parts = {name: _plain(part) for name, part in {DATA: args[0], **encoding.parts}.items()}
        given = {name: value for name, value in kwargs.items() if name in (*encoding.attributes, "requires_grad")}
        return encoding.kind(parts[DATA], *args[1:], **given, **encoding.codec.unflatten(parts, encoding.spec))

    def __getattr__(self: Any, name: str) -> object:
        encoding = encoding_of(self)
        if encoding and name in encoding.codec.tensor_attributes:
            value = encoding.codec.unflatten(parts := parts_of(self), encoding.spec)[name]
            if isinstance(value, torch.Tensor):
                return value
            return _watched(value, functools.partial(_assign, self, name, value, parts))
        if encoding and isinstance(derived := getattr(encoding.kind, name, None), property):
            return derived.__get__(SimpleNamespace(**encoding.codec.unflatten(parts_of(self), encoding.spec)))
        raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")

    def __setattr__(self: Any, name: str, value: object) -> None:
        if (encoding := encoding_of(self)) and name in encoding.codec.tensor_attributes and value is not None:
            _assign(self, name, value, parts_of(self))
        else:
            super().__setattr__(name, value)

    def to(self: Any, *args: Any, **kwargs: Any) -> Any:
        """As the library's, which gives a quantized weight."""
        moved, encoding = torch.Tensor.to(self, *args, **kwargs), vars(self)[_ENCODING]
        if moved is self:
            return moved
        return encode(nn.Parameter(moved, False) if type(moved) is torch.Tensor else moved, encoding)

    def cpu(self) -> Any:
        return self.to("cpu")

    def cuda(self, device: object = None, non_blocking: bool = False) -> Any:
        return self.to("cuda" if device is None else device, non_blocking=non_blocking)

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        """A lazy one stays so, and any other gives the library's own."""
        encoding: Encoding = vars(self)[_ENCODING]
        layer = memo.get(id(encoding.layer))
        attributes = {name: layer if value is encoding.layer else value for name, value in encoding.attributes.items()}
        twin = dataclasses.replace(encoding, attributes=attributes, layer=layer)
        data = super().__deepcopy__(memo)  # type: ignore[misc]
        if hasattr(data, "as_plain_tensor"):
            return encode(
                data, twin.with_parts({name: copy.deepcopy(part.detach()) for name, part in twin.parts.items()})
            )
        parts = {name: _plain(part).to(data.device, copy=True) for name, part in encoding.parts.items()}
        return twin.decode({DATA: _plain(data), **parts})

    def __reduce_ex__(self: Any, protocol: SupportsIndex) -> Any:
        return decoded(self).__reduce_ex__(protocol)


def _assign(weight: torch.Tensor, name: str, value: object, shown: dict[str, torch.Tensor]) -> None:
    """Take a new or changed attribute into the parts. `shown` are those that it was made from."""
    if (encoding := encoding_of(weight)) is None:
        setattr(weight, name, value)  # it has been loaded since
        return
    vars(weight)[name] = value
    try:
        flat = encoding.codec.flatten(weight, None)
    finally:
        del vars(weight)[name]
    encoding.spec = flat.spec
    for key, part in flat.parts.items():
        if key not in shown:
            encoding.parts[key] = nn.Parameter(_plain(part), False)
        elif key != DATA and part is not shown[key] and part.device == weight.device:  # or it was only moved
            encoding.parts[key].data = part
        shown[key] = part


def _watched(state: Any, changed: Callable[[], None]) -> object:
    """The same attributes in an object that reports each assignment, as `weight.quant_state.dtype = ...`."""
    kind: Any = type(state)
    twin: Any = object.__new__(_watched_class(kind))
    object.__setattr__(twin, "__dict__", vars(state))
    object.__setattr__(twin, "report_change", changed)
    return twin


@functools.cache
def _watched_class(kind: type) -> type:
    def get(self: Any, name: str) -> object:
        value = object.__getattribute__(self, name)
        return _watched(value, self.report_change) if type(value) is kind else value

    def assign(self: Any, name: str, value: object) -> None:
        object.__setattr__(self, name, value)
        self.report_change()

    def reduce(self: Any, protocol: SupportsIndex) -> Any:
        return object.__new__, (kind,), vars(self)

    methods = {"__getattribute__": get, "__setattr__": assign, "__reduce_ex__": reduce}
    return type(kind.__name__, (kind,), {"__slots__": ("report_change",), **methods})


@functools.cache
def _encoded_class(base: type, kind: type) -> type:
    """Libraries look at `__class__`, as `isinstance` does. torch goes by the real type."""
    return type(kind.__name__, (_Encoded, base), {"__class__": property(lambda _: kind, _set_class)})


def encode(tensor: torch.Tensor, encoding: Encoding) -> Any:
    """Make a tensor of packed values an encoded weight, in place."""
    if not issubclass(type(tensor), _Encoded):
        _set_class(tensor, _encoded_class(type(tensor), encoding.kind))
    vars(tensor).update(encoding.attributes, **{_ENCODING: encoding})
    return tensor


def encode_like(tensor: torch.Tensor, weight: torch.Tensor) -> Any:
    """For a tensor that stands for any weight, as its shard or its gathered value does."""
    return encode(tensor, encoding) if (encoding := encoding_of(weight)) else tensor


def take_apart(weight: torch.Tensor, layer: nn.Module) -> None:
    """Make a weight of a library's own class an encoded one, in place. Any other stays as it is."""
    if not encoding_of(weight) and (codec := codec_for(weight)) and not codec.obstacle(weight):
        encoding = Encoding.of(codec, type(weight), codec.flatten(weight, layer), layer)
        for name in codec.tensor_attributes:
            vars(weight).pop(name, None)
        codec.bind(layer, None)
        _set_class(weight, nn.Parameter)
        encode(weight, encoding)


def encoding_of(weight: torch.Tensor) -> Encoding | None:
    return vars(weight).get(_ENCODING) if issubclass(type(weight), _Encoded) else None


def parts_of(weight: torch.Tensor) -> dict[str, torch.Tensor]:
    """Aliases of an encoded weight's, on its device. Nothing is read or gathered."""
    device, parts = weight.device, vars(weight)[_ENCODING].parts
    moved = {name: part.detach() if part.device == device else part.detach().to(device) for name, part in parts.items()}
    return {DATA: weight.detach(), **moved}


def decoded(weight: torch.Tensor) -> nn.Parameter:
    """The library's own weight for an encoded one. While its unit runs, it is a view of the gathered parts."""
    encoding: Encoding = vars(weight)[_ENCODING]
    return encoding.decode(plain_parts(weight))


def plain_parts(weight: torch.Tensor) -> dict[str, torch.Tensor]:
    """As ordinary tensors: those that are lazy are loaded, and those that are sharded are gathered."""
    return {name: _plain(part) for name, part in parts_of(weight).items()}


def _plain(part: torch.Tensor) -> torch.Tensor:
    plain: torch.Tensor = part.as_plain_tensor() if hasattr(part, "as_plain_tensor") else part.detach()
    return plain


def is_quantized(weight: torch.Tensor) -> bool:
    """In a format that has a codec. Its dtype is then that of its storage, and a cast would destroy it."""
    return bool(encoding_of(weight) or codec_for(weight))


def why_whole(weight: torch.Tensor) -> str | None:
    """Why a frozen weight of a library's own class cannot be sharded, if it cannot. It completes "because"."""
    if encoding_of(weight):
        return None
    if codec := codec_for(weight):
        return codec.obstacle(weight)
    return f"shardfit has no codec for {type(weight).__module__.partition('.')[0]}'s {type(weight).__name__}"


def sharded_parts(weight: torch.Tensor) -> dict[str, Any]:
    """Those besides its data that are sharded with a weight. Only an encoded one has any."""
    if (encoding := encoding_of(weight)) is None:
        return {}
    return {name: encoding.parts[name] for name in encoding.codec.sharded_parts}


def stored_tensors(weight: torch.Tensor) -> list[torch.Tensor]:
    """Any weight, and the other parts of a quantized one."""
    if type(weight) is nn.Parameter:
        return [weight]
    if encoding := encoding_of(weight):
        return [weight, *encoding.parts.values()]
    if (codec := codec_for(weight)) and not codec.obstacle(weight):
        return [weight, *(part for name, part in codec.flatten(weight, None).parts.items() if name != DATA)]
    return [weight]


def stored_bytes(weight: torch.Tensor) -> int:
    return sum(tensor.nbytes for tensor in stored_tensors(weight))
