"""bitsandbytes' optimizers in a simulation. Their own code makes the state; this supplies what lies outside torch."""

import functools
import importlib
from typing import Any

import torch

from shardfit.patching.import_hooks import after_import
from shardfit.patching.patcher import Patcher
from shardfit.simulate.context import SimulatedContext
from shardfit.simulate.fake_storage import CPU, GPU, fake_like
from shardfit.simulate.memory_tracker import DEVICE, tracker


def simulate_optimizers(simulation: SimulatedContext) -> None:
    imitate = _imitate_paging if simulation.architecture else functools.partial(_trace_cpu_kernels, simulation)
    after_import("bitsandbytes", imitate)


def _trace_cpu_kernels(simulation: SimulatedContext, bitsandbytes: object) -> None:
    """They are written in torch, and widen a weight's whole state. CUDA's take no memory."""
    kernels = importlib.import_module("bitsandbytes.backends.cpu.ops")
    for name in ("optimizer_update_32bit", "optimizer_update_8bit_blockwise"):
        simulation.mode.composites[getattr(torch.ops.bitsandbytes, name).default] = getattr(kernels, f"_{name}_cpu")


def _imitate_paging(bitsandbytes: Any) -> None:
    """The driver moves paged state to the host when the GPU is full, and back for each weight's update."""
    patcher, functional = Patcher(), bitsandbytes.functional
    for module in (bitsandbytes.optim.optimizer, bitsandbytes.optim.ademamix):
        patcher.set(module, "_PAGED_DEVICE_TYPES", (GPU.type,))
    patcher.set(functional, "get_paged", _paged)
    patcher.set(functional, "fill", lambda *args, **kwargs: None)
    patcher.set(bitsandbytes.optim.optimizer.Optimizer8bit, "prefetch_state", _prefetch)


def _paged(*shape: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    paged = fake_like(torch.empty(shape, dtype=dtype, device="meta"), CPU)
    vars(paged).update({"is_paged": True} if device == GPU else {})  # an offloaded weight's state is not paged
    return paged


def _prefetch(optimizer: torch.optim.Optimizer, weight: torch.Tensor) -> None:
    if size := sum(value.nbytes for value in optimizer.state[weight].values() if hasattr(value, "is_paged")):
        tracker().pass_through(size, DEVICE).kind = "optimizer"
