"""transformers' and TRL's own options for offloading activations. Both fail on a CPU rank, and know of no disk."""

from __future__ import annotations

import contextlib
import sys
from contextlib import AbstractContextManager
from types import ModuleType
from typing import TYPE_CHECKING

from shardfit.distributed.context import context
from shardfit.distributed.devices import is_host
from shardfit.integrations import patches
from shardfit.offload.settings import OffloadSettings
from shardfit.patching.patcher import AppliedPatches, Function, Patcher
from shardfit.simulate.context import current_simulation
from shardfit.spec.notices import announce

if TYPE_CHECKING:  # this module is imported while transformers is
    from transformers import Trainer

_ON_CPU_RANKS = "has no effect on CPU ranks, whose activations are on the host. Use --offload-activations disk"


def patch_checkpoint_offload(patcher: Patcher, modeling_utils: ModuleType) -> None:
    """`offload=True` of transformers' checkpointing stays its own on a GPU, unless --offload-activations is given."""
    noted: set[str] = set()

    def save_on_cpu(original: Function, pin_memory: bool, device_type: str) -> AbstractContextManager[object]:
        simulation = current_simulation()
        if where := context().get(OffloadSettings).activations:
            note = f"--offload-activations {where} takes the place of transformers' offload=True"
        elif is_host(simulation.device) if simulation else device_type == "cpu":
            note = f"transformers' offload=True {_ON_CPU_RANKS}"
        else:
            hooks: AbstractContextManager[object] = original(pin_memory, device_type)
            return hooks
        if note not in noted:
            noted.add(note)
            announce(f"note: {note}")
        return contextlib.nullcontext()

    if hasattr(modeling_utils, "save_on_cpu"):
        patcher.wrap(modeling_utils, "save_on_cpu", save_on_cpu)


def disable_trl_offload(kind: type) -> None:
    """For a new subclass of Trainer. `ask_for_trl_offload` takes its place."""
    module = sys.modules[kind.__module__] if kind.__module__.startswith("trl.") else None
    if hasattr(module, "get_act_offloading_ctx_manager"):
        patcher = context().get(AppliedPatches).patcher(patches.TRL_OFFLOAD)
        patcher.set(module, "get_act_offloading_ctx_manager", lambda *_, **__: contextlib.nullcontext())


def ask_for_trl_offload(trainer: Trainer) -> None:
    """Read a TRL trainer's `activation_offloading` as `--offload-activations cpu`."""
    if not getattr(trainer.args, "activation_offloading", False):
        return
    accelerator, option = trainer.accelerator, "TRL's activation_offloading"
    if where := accelerator._request.techniques.get("offload_activations"):
        announce(f"note: --offload-activations {where} takes the place of {option}")
    elif is_host(accelerator.device):
        announce(f"note: {option} {_ON_CPU_RANKS}")
    else:
        accelerator._request = accelerator._request.with_flags({"offload_activations": "cpu"})
        announce(f"note: {option} is read as --offload-activations cpu")
