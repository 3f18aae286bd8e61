"""What must hold for a step on sharded weights to give each rank what its own step would give under DDP."""

from typing import Any

import torch
from torch import optim

from shardfit.distributed.fingerprint import digest, fingerprints
from shardfit.distributed.store_barrier import vote
from shardfit.fsdp import full_copies, local_shards
from shardfit.fsdp.activity import Step
from shardfit.fsdp.private_copies import barrier_before_use
from shardfit.fsdp.sharded_parameter import ShardedParameter
from shardfit.spec.errors import ShardfitError
from shardfit.spec.frames import script_line

_SCALER_VALUES = ("grad_scale", "found_inf")


def barrier_before_step(optimizer: optim.Optimizer, weights: list[torch.Tensor]) -> None:
    """A store barrier. The ranks must have the same weights, gradients, state and settings."""
    gradients = [weight.grad for weight in weights]
    state = [value for weight in weights for value in optimizer.state.get(weight, {}).values()]
    settings: dict[str, Any] = {
        f"{name} of group {number}": value
        for number, group in enumerate(optimizer.param_groups)
        for name, value in group.items()
        if isinstance(value, float) or name == "betas"
    }
    labels = [each.record.label if isinstance(each, ShardedParameter) else each is None for each in gradients]
    settings["which weights have a gradient"] = f"set {digest(labels):08x}"
    shards = [each for each in (*weights, *gradients, *state) if isinstance(each, ShardedParameter)]
    barrier_before_use(shards, "step an optimizer", settings=settings)


def require_same_writes(step: Step) -> None:
    """At the end of a step that has written by ways of its own. A store barrier, unless it is elementwise."""
    full_copies.settle()
    if not step.is_elementwise and not vote("end an optimizer's step", step.writes):
        raise ShardfitError(
            f"the optimizer's step at {script_line()} has not written the same on every rank, as when it uses random "
            f"numbers or this rank's loss. {full_copies.SAME_ON_EVERY_RANK}"
        )


def require_same_replicas(weights: list[torch.Tensor]) -> None:
    """Of replicated weights whose masters are cut over the ranks, so that each rank steps some rows for all."""
    marks = fingerprints([tensor for weight in weights for tensor in (weight, weight.grad) if tensor is not None])
    if not vote("step an offloaded optimizer", digest(marks)):
        raise ShardfitError(
            f"{script_line()} steps an optimizer whose weights or gradients differ between the ranks, as after "
            "no_sync(), and the ranks hold one offloaded state between them. Use --offload none."
        )


def move_scalars_to_rows(optimizer: optim.Optimizer, weights: list[torch.Tensor]) -> None:
    """For torch's kernels on offloaded rows. torch itself would read the loss scale before its copy has arrived."""
    on_host = [weight for weight in weights if local_shards.held(weight).is_cpu]
    for name in _SCALER_VALUES if on_host else ():
        if isinstance(value := getattr(optimizer, name, None), torch.Tensor):
            setattr(optimizer, name, value.cpu())
    for weight in on_host:
        state = optimizer.state.get(weight, {})
        state.update({name: v.cpu() for name, v in state.items() if type(v) is torch.Tensor and not v.is_cpu})
