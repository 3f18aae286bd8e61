"""Run unchanged Hugging Face Accelerate scripts within the memory that is there."""

import importlib
from typing import TYPE_CHECKING, Any

from shardfit.distributed.context import context
from shardfit.lazy.residency import Residency
from shardfit.models.adapter import ModelAdapter, ModelAdapters
from shardfit.models.codec import ParameterCodec, ParameterCodecs
from shardfit.spec.release import VERSION

if TYPE_CHECKING:
    from torch import nn

    from shardfit.distributed.node_lock import one_rank_at_a_time
    from shardfit.inference.generate import generate_batches
    from shardfit.integrations.accelerate.accelerator import Accelerator
    from shardfit.integrations.transformers.loading import load
    from shardfit.plan.api import plan
    from shardfit.spec.errors import CheckpointError, DoesNotFitError, ShardfitError, UsageError

__version__ = VERSION
__all__ = [
    "Accelerator",
    "CheckpointError",
    "DoesNotFitError",
    "ShardfitError",
    "UsageError",
    "generate_batches",
    "load",
    "one_rank_at_a_time",
    "plan",
]

# Names are imported on first use: the command line and the workers' bootstrap must not pay for torch.
_HOMES = {
    "Accelerator": "integrations.accelerate.accelerator",
    "generate_batches": "inference.generate",
    "load": "integrations.transformers.loading",
    "one_rank_at_a_time": "distributed.node_lock",
    "plan": "plan.api",
}


def _model_adapters() -> list[ModelAdapter]:
    """One for each model library. They are passed in from here, because lower layers cannot import `integrations`."""
    from shardfit.integrations.diffusers.adapter import DiffusersAdapter
    from shardfit.integrations.transformers.adapter import TransformersAdapter

    return [DiffusersAdapter(), TransformersAdapter()]


def _may_load(module: "nn.Module") -> bool:
    from shardfit.memory.registry import registry

    return registry().may_load(module)


def _parameter_codecs() -> list[ParameterCodec]:
    """One for each quantization format."""
    from shardfit.integrations.bitsandbytes_codecs import EightBitCodec, FourBitCodec

    return [FourBitCodec(), EightBitCodec()]


context().provide(ModelAdapters, ModelAdapters(_model_adapters))
context().provide(Residency, Residency(_may_load))
context().provide(ParameterCodecs, ParameterCodecs(_parameter_codecs))


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'shardfit' has no attribute {name!r}")
    if name in _HOMES:
        importlib.import_module("shardfit.machine.versions").require_supported_versions()
    return getattr(importlib.import_module(f"shardfit.{_HOMES.get(name, 'spec.errors')}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
