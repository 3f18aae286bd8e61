"""The codecs of bitsandbytes' 4-bit and 8-bit weights. They import it only for a model that has such weights."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from shardfit.models.codec import DATA, FlatWeight, ParameterCodec

_NESTED_BLOCK = 256  # scales that share a scale, under double quantization
_CPU_KERNEL_ROWS = 32


def _is_instance(weight: torch.Tensor, name: str) -> bool:
    return any((kind.__module__, kind.__name__) == ("bitsandbytes.nn.modules", name) for kind in type(weight).__mro__)


def _meta(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _blocks(count: int, size: int) -> int:
    return -(-count // size)


class _QuantSpec(NamedTuple):
    """Of a `QuantState`, all but its tensors."""

    shape: torch.Size
    dtype: torch.dtype
    blocksize: int
    quant_type: str
    nested_blocksize: int | None = None
    nested_dtype: torch.dtype | None = None


class FourBitCodec(ParameterCodec):
    """NF4 and FP4: two values to a byte, and a scale for each block of values."""

    sharded_parts = ("absmax",)
    tensor_attributes = ("quant_state",)

    def owns(self, weight: torch.Tensor) -> bool:
        return _is_instance(weight, "Params4bit")

    def obstacle(self, weight: Any) -> str | None:
        if not weight.is_meta and weight.quant_state is None:
            return "bitsandbytes quantizes it only when it is moved to its device"
        if getattr(weight.quant_state, "packing_format_for_cpu", False):
            return "bitsandbytes repacked it for the CPU when it was evaluated, before it was prepared"
        return "it is a 4-bit weight that requires a gradient" if weight.requires_grad else None

    def flatten(self, weight: Any, layer: nn.Module | None) -> FlatWeight:
        return _flat_4bit(weight, weight.detach(), weight.quant_state)

    def unflatten(self, parts: Mapping[str, torch.Tensor], spec: _QuantSpec) -> dict[str, object]:
        from bitsandbytes.functional import QuantState

        nested = None
        if spec.nested_blocksize:
            nested = QuantState(
                parts["nested_absmax"], None, parts["nested_code"], spec.nested_blocksize, dtype=spec.nested_dtype
            )
        settings = spec.shape, parts["code"], spec.blocksize, spec.quant_type, spec.dtype
        return {"quant_state": QuantState(parts["absmax"], *settings, offset=parts.get("offset"), state2=nested)}

    def describe(self, empty: Any, values: torch.Tensor) -> FlatWeight:
        blocks, storage = _blocks(values.numel(), empty.blocksize), empty.quant_storage
        data = _meta(_blocks(values.numel(), 2 * storage.itemsize), 1, dtype=storage)
        parts = {"absmax": _meta(blocks), "code": _meta(16)}
        spec = _QuantSpec(values.shape, values.dtype, empty.blocksize, empty.quant_type)
        if empty.compress_statistics:
            parts.update(absmax=_meta(blocks, dtype=torch.uint8), offset=_meta(), nested_code=_meta(256))
            parts.update(nested_absmax=_meta(_blocks(blocks, _NESTED_BLOCK)))
            spec = spec._replace(nested_blocksize=_NESTED_BLOCK, nested_dtype=torch.float32)
        return _flat_4bit(empty, data, self.unflatten(parts, spec)["quant_state"])

    def quantize(self, empty: Any, values: torch.Tensor) -> Mapping[str, torch.Tensor]:
        from bitsandbytes.functional import quantize_4bit

        names = "blocksize", "compress_statistics", "quant_type", "quant_storage"
        return _flat_4bit(empty, *quantize_4bit(values, **{name: getattr(empty, name) for name in names})).parts

    def deserialize(self, empty: Any, data: torch.Tensor, saved: Mapping[str, torch.Tensor]) -> FlatWeight:
        from bitsandbytes.functional import QuantState

        return _flat_4bit(empty, data, QuantState.from_dict(dict(saved), data.device))

    def is_metadata(self, key: str) -> bool:
        return "quant_state.bitsandbytes__" in key

    def bind(self, layer: Any, weight: Any) -> None:
        layer.quant_state = state = None if weight is None else weight.quant_state
        if state is not None and (state.shape[0] % _CPU_KERNEL_ROWS or state.shape[-1] % state.blocksize):
            layer.support_avx512bf16_for_cpu = False  # it would repack the weight for a kernel that refuses this shape


def _flat_4bit(weight: Any, data: torch.Tensor, state: Any) -> FlatWeight:
    parts = {DATA: data, "absmax": state.absmax, "code": state.code}
    spec = _QuantSpec(state.shape, state.dtype, state.blocksize, state.quant_type)
    if state.nested:
        parts.update(offset=state.offset, nested_absmax=state.state2.absmax, nested_code=state.state2.code)
        spec = spec._replace(nested_blocksize=state.state2.blocksize, nested_dtype=state.state2.dtype)
    attributes = {
        "blocksize": state.blocksize,
        "compress_statistics": state.nested,
        "quant_type": state.quant_type,
        "quant_storage": data.dtype,
        "bnb_quantized": True,
        "module": weight.module,
    }
    return FlatWeight(parts, attributes, spec)


class EightBitCodec(ParameterCodec):
    """LLM.int8(): a byte for each value, and a scale for each row."""

    sharded_parts = ()
    tensor_attributes = ("CB", "SCB")

    def owns(self, weight: torch.Tensor) -> bool:
        return _is_instance(weight, "Int8Params")

    def obstacle(self, weight: Any) -> str | None:
        if weight.has_fp16_weights:
            return "it has llm_int8_has_fp16_weight, with which a layer quantizes its weight as it runs"
        if not weight.is_meta and weight.dtype is not torch.int8:
            return "bitsandbytes quantizes it only when it is moved to its device"
        return None

    def flatten(self, weight: Any, layer: Any) -> FlatWeight:
        """A layer takes the scales from its weight when it first runs."""
        scales = layer.state.SCB if weight.SCB is None and layer is not None else weight.SCB
        return _flat_8bit(weight.detach(), scales)

    def unflatten(self, parts: Mapping[str, torch.Tensor], spec: None) -> dict[str, object]:
        return {"CB": parts[DATA], "SCB": parts["SCB"]}

    def describe(self, empty: Any, values: torch.Tensor) -> FlatWeight:
        return _flat_8bit(_meta(*values.shape, dtype=torch.int8), _meta(len(values)))

    def quantize(self, empty: Any, values: torch.Tensor) -> Mapping[str, torch.Tensor]:
        from bitsandbytes.functional import int8_vectorwise_quant

        return _flat_8bit(*int8_vectorwise_quant(values.half())[:2]).parts

    def deserialize(self, empty: Any, data: torch.Tensor, saved: Mapping[str, torch.Tensor]) -> FlatWeight:
        return _flat_8bit(data, saved["SCB"])

    def is_metadata(self, key: str) -> bool:
        return key.endswith("weight_format")

    def bind(self, layer: Any, weight: Any) -> None:
        """With a new state object, since a backward pass reads the weight from that of its own forward pass."""
        if hasattr(layer, "state"):
            layer.state = copy.copy(layer.state)
            layer.state.reset_grads()


def _flat_8bit(data: torch.Tensor, scales: torch.Tensor | None) -> FlatWeight:
    return FlatWeight({DATA: data} | ({} if scales is None else {"SCB": scales}), {"has_fp16_weights": False})
