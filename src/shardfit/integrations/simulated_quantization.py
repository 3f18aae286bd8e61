"""bitsandbytes' quantized layers in a simulation. Their own code runs; this supplies the memory of their kernels."""

import functools
import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from shardfit.lazy.lazy_tensor import lazy_parameter
from shardfit.lazy.quantized import lazy_weight
from shardfit.models.codec import DATA
from shardfit.models.encoding import encoding_of, take_apart
from shardfit.patching.import_hooks import after_import
from shardfit.patching.patcher import Patcher
from shardfit.simulate.context import SimulatedContext
from shardfit.simulate.fake_storage import fake_like

_FUSED_ROWS = 4  # up to which every GPU multiplies without a dequantized weight. For more, that depends on the card


def simulate_quantization(simulation: SimulatedContext) -> None:
    after_import("bitsandbytes", functools.partial(_imitate_kernels, simulation))


def blank_twin(weight: torch.Tensor, layer: nn.Module, device: torch.device) -> nn.Parameter:
    """A lazy weight in the same format, which refers to no real memory. `weight` is left taken apart."""
    take_apart(weight, layer)
    encoding = encoding_of(weight)
    assert encoding
    parts = {
        name: lazy_parameter(_Blank(tuple(part.shape), part.dtype), device, False)
        for name, part in {DATA: weight, **encoding.parts}.items()
    }
    return lazy_weight(encoding.with_parts(parts), parts[DATA])


@dataclass(frozen=True)
class _Blank:
    shape: tuple[int, ...]
    dtype: torch.dtype
    divisible: bool = True

    def read(self, start: int, stop: int, device: torch.device) -> torch.Tensor:
        meta = torch.empty((stop - start, *self.shape[1:]) if self.shape else (), dtype=self.dtype, device="meta")
        return fake_like(meta, device)


def _imitate_kernels(simulation: SimulatedContext, bitsandbytes: Any) -> None:
    kernels: dict[str, Any] = {
        "gemm_4bit": functools.partial(_multiply_4bit, _FUSED_ROWS if simulation.architecture else 0),
        "int8_vectorwise_quant": _quantize_rows,
        "int8_mixed_scaled_mm": _multiply_with_outliers,
        "int8_scaled_mm": _multiply_8bit,
    }
    for name, kernel in kernels.items():
        if operator := getattr(torch.ops.bitsandbytes, name, None):
            simulation.mode.composites[operator.default] = kernel
    if simulation.architecture:  # whose device looks like a CPU to the layers
        patcher, functions = Patcher(), importlib.import_module("bitsandbytes.autograd._functions")
        patcher.set(functions, "MatMul8bitFp", functions.MatMul8bitLt)
        patcher.set(bitsandbytes.nn.modules, "_convert_weight_packed_for_cpu", lambda data, state: (data, state))


def _multiply_4bit(
    fused_rows: int,
    rows: torch.Tensor,
    packed: torch.Tensor,
    shape: Sequence[int],
    scales: torch.Tensor,
    blocksize: int,
    quant_type: str,
    bias: torch.Tensor | None = None,
    quantized_scales: torch.Tensor | None = None,
    *_: object,
) -> torch.Tensor:
    """The whole weight is dequantized into the type of the rows, after its scales if those are quantized too."""
    if rows.numel() <= fused_rows * rows.shape[-1]:
        return rows.new_empty(*rows.shape[:-1], shape[0])
    if quantized_scales is not None:
        centred = quantized_scales.float()
        scales = centred + 1
    weight = torch.ops.bitsandbytes.dequantize_4bit.default(packed, scales, blocksize, quant_type, shape, rows.dtype)
    return torch.nn.functional.linear(rows, weight, bias)


def _quantize_rows(rows: torch.Tensor, threshold: float = 0.0) -> tuple[torch.Tensor | None, ...]:
    """No column is taken to hold outliers. In a real run a few do, and are multiplied apart."""
    quantized, scales = rows.to(torch.int8), rows.new_ones(rows.shape[:-1], dtype=torch.float32)
    if not threshold:
        return quantized, scales, None
    rows.abs().ge(threshold)
    return quantized, scales, rows.new_empty(0, dtype=torch.int64)


def _multiply_with_outliers(
    rows: torch.Tensor,
    quantized: torch.Tensor,
    weight: torch.Tensor,
    row_scales: torch.Tensor,
    scales: torch.Tensor,
    outliers: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    return _multiply_8bit(quantized, weight, row_scales, scales, bias, rows.dtype), rows.new_empty(0)


def _multiply_8bit(
    rows: torch.Tensor,
    weight: torch.Tensor,
    row_scales: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """It sums in 32-bit integers, and scales those to float16."""
    sums = torch.ops.bitsandbytes.int8_linear_matmul.default(rows, weight)
    scaled: torch.Tensor = sums.half()
    return scaled.to(dtype or torch.float16)
