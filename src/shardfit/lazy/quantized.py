"""Lazy quantized weights: quantized when they are read, or read by slices from a checkpoint that is quantized.

A format may take statistics over a whole weight, so a rank quantizes all of one, and keeps its rows of the result.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import nn

from shardfit.distributed.context import context
from shardfit.distributed.devices import is_host
from shardfit.lazy.lazy_tensor import LazyStorage, lazy_parameter, leave_unread
from shardfit.lazy.sources import Stored, TensorSource
from shardfit.models.codec import DATA, FlatWeight, ParameterCodec, codec_for
from shardfit.models.encoding import Encoding, encode


class _Quantization:
    """Of one weight. Its small parts are kept, and its large ones until they are read or another weight is."""

    def __init__(self, codec: ParameterCodec, empty: torch.Tensor, values: TensorSource, device: torch.device) -> None:
        self._codec, self._empty, self._values, self._device = codec, empty, values, device
        self._large = (DATA, *codec.sharded_parts)
        self._parts: dict[str, torch.Tensor] = {}
        self.flat = codec.describe(empty, torch.empty(values.shape, dtype=values.dtype, device="meta"))

    def __repr__(self) -> str:
        """Ranks compare sources by this."""
        return f"Quantization({self._values!r}, {self.flat.spec!r})"

    def take(self, name: str, device: torch.device) -> torch.Tensor:
        if name not in self._parts:
            context().get(_LastQuantization).replace(self)
            # Kernels round differently, so it is quantized on the kind of device that it was loaded for.
            where = device if is_host(device) == is_host(self._device) else self._device
            with torch.inference_mode(False), torch.no_grad():
                self._parts = dict(self._codec.quantize(self._empty, LazyStorage(self._values, where).peek()))
        return self._parts.pop(name) if name in self._large else self._parts[name].clone()

    def drop_large_parts(self) -> None:
        self._parts = {name: part for name, part in self._parts.items() if name not in self._large}


class _LastQuantization:
    _last: _Quantization | None = None

    def replace(self, quantization: _Quantization) -> None:
        if self._last:
            self._last.drop_large_parts()
        self._last = quantization


@dataclass(frozen=True)
class _QuantizedPart:
    quantization: _Quantization
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    divisible: bool = False

    def read(self, start: int, stop: int, device: torch.device) -> torch.Tensor:
        part = self.quantization.take(self.name, device)
        return (part[start:stop] if self.shape else part).to(device)


def quantize_lazily(layer: nn.Module, name: str, values: TensorSource, device: torch.device) -> nn.Parameter:
    """The weight to put in place of the layer's empty one, which must have a codec."""
    empty = getattr(layer, name)
    codec = codec_for(empty)
    assert codec
    quantization = _Quantization(codec, empty, values, device)
    parts = {
        part: lazy_parameter(_QuantizedPart(quantization, part, tuple(like.shape), like.dtype), device, False)
        for part, like in quantization.flat.parts.items()
    }
    flat = FlatWeight(parts, quantization.flat.attributes, quantization.flat.spec)
    return lazy_weight(Encoding.of(codec, type(empty), flat, layer), parts[DATA])


def deserialize_lazily(
    layer: nn.Module, name: str, saved: Mapping[str, TensorSource], device: torch.device
) -> nn.Parameter:
    """The same from a quantized checkpoint. `saved` has the weight's tensors, by their keys within the layer."""
    empty = getattr(layer, name)
    codec = codec_for(empty)
    assert codec
    tensors = {
        key: _read_now(source) if codec.is_metadata(key) else lazy_parameter(source, device, False)
        for key, source in saved.items()
    }
    flat = codec.deserialize(empty, tensors.pop(name), tensors)
    return lazy_weight(Encoding.of(codec, type(empty), flat, layer), flat.parts[DATA])


def lazy_weight(encoding: Encoding, data: torch.Tensor) -> nn.Parameter:
    for part in encoding.parts.values():
        leave_unread(part)  # they are counted with their weight
    weight: nn.Parameter = encode(data, encoding)
    return weight


def _read_now(source: TensorSource) -> torch.Tensor:
    """Also in a simulation, which reads no weights."""
    assert isinstance(source, Stored)
    size = torch.Size(source.shape).numel() * source.dtype.itemsize
    return source.file.read(source.offset, size).view(source.dtype).view(source.shape)
