"""TRL in a simulation: its Triton kernels, and the parts that need real weights."""

from types import ModuleType
from typing import Any, NoReturn

import torch

from shardfit.patching.import_hooks import after_import
from shardfit.patching.patcher import Patcher
from shardfit.simulate.context import SimulatedContext
from shardfit.spec.errors import UntraceableError


def simulate_trl(simulation: SimulatedContext) -> None:
    patcher = Patcher()
    if simulation.architecture:
        after_import("trl.kernels.chunked_logprob", _imitate_triton)
    after_import("trl.trainer.dpo_trainer", _skip_precomputing)
    after_import("trl.generation.vllm_client", lambda module: patcher.set(module.VLLMClient, "__init__", _refuse_vllm))
    after_import(
        "trl.generation.vllm_generation", lambda module: patcher.set(module.VLLMGeneration, "__init__", _refuse_vllm)
    )


def _imitate_triton(kernels: ModuleType) -> None:
    """On a GPU each tile of logits is reduced in place. The CPU's code would add several float32 copies of it."""

    def fold(tile: torch.Tensor, *sums: object, **_: object) -> None:
        for each in sums:
            if isinstance(each, torch.Tensor) and each.is_floating_point():
                each.fill_(1).add_(tile[:, 0])  # finite, and known to be a guess

    patcher = Patcher()
    patcher.set(kernels, "_forward_tile", fold)
    for name in ("_backward_tile", "_addmm_fp32"):
        patcher.set(kernels, name, lambda *args, **kwargs: None)


def _skip_precomputing(module: Any) -> None:
    """`precompute_ref_log_probs` hashes every weight, runs every row, and leaves the results in a cache on disk."""

    def with_zeros(trainer: object, dataset: Any, *args: object, **kwargs: object) -> object:
        for name in ("ref_chosen_logps", "ref_rejected_logps"):
            dataset = dataset.add_column(name, [0.0] * len(dataset))
        return dataset

    patcher = Patcher()
    patcher.set(module, "hash_module", lambda model: "")
    patcher.set(module.DPOTrainer, "_precompute_ref_logps", with_zeros)


def _refuse_vllm(*args: object, **kwargs: object) -> NoReturn:
    """It would load the real weights, or send the fake ones to the user's server."""
    raise UntraceableError(
        "vLLM cannot be rehearsed. Rehearse with use_vllm=False, and leave vLLM its vllm_gpu_memory_utilization."
    )
