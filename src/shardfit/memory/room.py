"""Whether a sharded model may spend spare memory on fewer collectives, and how much there is."""

import torch

from shardfit.distributed.context import context
from shardfit.distributed.ranks import communicator
from shardfit.fsdp.spare_memory import Room
from shardfit.memory.budgets import Budgets
from shardfit.memory.candidates import Decision
from shardfit.memory.estimates import certain_bytes
from shardfit.spec.layout import AUTO
from shardfit.spec.parallel_plan import TECHNIQUES, ParallelRequest


def room_for(request: ParallelRequest, decision: Decision, device: torch.device) -> Room | None:
    """A layout that is named holds no more than it says. A simulation is to find what the job needs."""
    plan, candidates, is_auto = decision.choice.plan, decision.candidates, request.layout == AUTO
    if not communicator().compares_values or not (is_auto or plan.sharding.full_during_step):
        return None
    resident = max(1, certain_bytes(candidates.job(plan), candidates.topology))
    waiting = candidates.waiting.weights  # which may yet be loaded
    # What chooses these for each forward pass also finds when a batch needs the memory back.
    is_watched = any(each.per_pass and each.name not in request.techniques for each in TECHNIQUES)
    # A plan that goes beyond the config's was chosen for lack of memory.
    in_training = is_auto and is_watched and plan == decision.given
    return Room(lambda: context().get(Budgets).free(request, device, resident) - waiting, in_training, is_auto)
