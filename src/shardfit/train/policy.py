"""What a config asks of the engine. Its rules on precision hold under every layout.

| Style | The script's weights | Computed in | The optimizer updates |
| --- | --- | --- | --- |
| DDP | as loaded | autocast | the weights |
| FSDP with mixed precision | float32, if trained | 16 bits, and autocast | the weights |
| DeepSpeed | 16 bits if it says so, else as loaded | the weights' type | float32 masters |
"""

import os
from dataclasses import dataclass

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecision, MixedPrecisionPolicy

from shardfit import torch_private
from shardfit.fsdp.wrap_policy import is_shardable
from shardfit.models.encoding import is_quantized
from shardfit.spec.parallel_plan import ParallelPlan
from shardfit.spec.training import DeepSpeed, Training

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
HALF = (torch.bfloat16, torch.float16)
_STRICT_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.LayerNorm, nn.GroupNorm, nn.MultiheadAttention)


@dataclass(frozen=True)
class TrainingPolicy:
    base_plan: ParallelPlan = ParallelPlan()  # from which flags and `auto` start
    weights_dtype: torch.dtype | None = None
    trained_in_float32: bool = False
    masters: bool = False  # for trained weights that have 16 bits
    gather_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    tolerates_unused_weights: bool = False
    ranks_may_diverge: bool = False  # the script has set DDP's `find_unused_parameters`
    casts_inputs: bool = False
    offload_dir: str | None = None  # unless --offload-dir names one
    engine: str | None = None  # "DeepSpeed" or "FSDP": whose outside a prepared model has

    @classmethod
    def of_deepspeed(cls, spec: DeepSpeed, casts_inputs: bool) -> "TrainingPolicy":
        dtype = DTYPES.get(spec.precision or "no")
        return cls(
            spec.plan,
            weights_dtype=dtype,
            masters=bool(dtype or spec.stage),
            reduce_dtype=DTYPES.get(spec.communication_dtype or "no"),
            tolerates_unused_weights=True,
            casts_inputs=casts_inputs and spec.precision == "fp16",
            offload_dir=spec.nvme_path and os.path.abspath(os.path.expanduser(spec.nvme_path)),
            engine="DeepSpeed",
        )

    @classmethod
    def of_fsdp(
        cls, training: Training, mixed_precision: str, dtypes: MixedPrecision | MixedPrecisionPolicy | None
    ) -> "TrainingPolicy":
        return cls(
            training.plan,
            trained_in_float32=mixed_precision != "no",
            masters=mixed_precision != "no",
            gather_dtype=dtypes.param_dtype if dtypes else None,
            reduce_dtype=dtypes.reduce_dtype if dtypes else None,
            tolerates_unused_weights=True,
            engine="FSDP",
        )


def apply_precision(model: nn.Module, policy: TrainingPolicy, evaluation_mode: bool) -> None:
    """Give a model's weights the types that the policy says. It reads no lazy weight."""
    for weight in filter(is_shardable, model.parameters()):
        if is_quantized(weight):
            continue
        if policy.weights_dtype and weight.dtype in (*HALF, torch.float32):
            weight.data = weight.data.to(policy.weights_dtype)
        elif policy.trained_in_float32 and weight.requires_grad and weight.dtype in HALF and not evaluation_mode:
            weight.data = weight.data.float()
    if policy.weights_dtype:
        for module in model.modules():
            if getattr(module, "track_running_stats", False):  # its kernel wants them in the weights' type
                module.to(policy.weights_dtype)
            if isinstance(module, _STRICT_LAYERS):  # which would raise on float32, such as a buffer brings in
                module.register_forward_pre_hook(CastInputs(policy.weights_dtype), with_kwargs=True)
        if policy.casts_inputs:
            model.register_forward_pre_hook(CastInputs(policy.weights_dtype), with_kwargs=True)


@dataclass(frozen=True)
class CastInputs:
    dtype: torch.dtype

    def __call__(
        self, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> tuple[tuple[object, ...], dict[str, object]]:
        def cast(value: object) -> object:
            if type(value) in (list, tuple, dict):
                return torch_private.map_only(torch.Tensor, cast, value)
            return value.to(self.dtype) if isinstance(value, torch.Tensor) and value.is_floating_point() else value

        return tuple(map(cast, args)), {name: cast(value) for name, value in kwargs.items()}
