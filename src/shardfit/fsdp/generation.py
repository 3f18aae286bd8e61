"""`generate` on a sharded model. With room, the ranks gather it once, and each then generates at its own pace."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from shardfit.distributed.context import context
from shardfit.distributed.store_barrier import Priority, try_barrier, vote
from shardfit.fsdp import full_copies, unused_params
from shardfit.fsdp.activity import activity
from shardfit.fsdp.private_copies import barrier_before_use
from shardfit.fsdp.sharded_parameter import ShardedParameter
from shardfit.fsdp.spare_memory import SpareMemory
from shardfit.fsdp.unit_hooks import AllUnits, UnitHooks
from shardfit.models.adapter import adapter_for
from shardfit.models.encoding import sharded_parts


@dataclass
class ShardedGeneration:
    """Of one model."""

    name: str  # the same on every rank
    shards: Sequence[ShardedParameter]
    unused: unused_params.UnusedParams | None
    spare: SpareMemory | None  # if it may stay gathered

    def generate(self, module: nn.Module, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`module` is the model, or the part of it that has this method."""
        own_pace = {**kwargs, "synced_gpus": False}
        if activity().running_units or activity().alone:
            return generate(*args, **(own_pace if activity().alone else kwargs))
        if not barrier_before_use(self.shards, "generate", Priority.EVALUATE, self.name):
            with _alone():
                return generate(*args, **own_pace)
        if self.spare is None or activity().in_pass:
            return generate(*args, **kwargs)

        units, loose = _weights_of(module)
        weights = sum(shard.nbytes for shard in (*loose, *(shard for unit in units for shard in unit.shards)))
        cache = adapter_for(module).generation.cache_bytes(module, (args, kwargs))
        has_assistant = any(isinstance(value, nn.Module) for value in (*args, *kwargs.values()))  # sharded, perhaps
        fits = not has_assistant and self.spare.has_room_to_generate(weights, cache)
        if not (vote("gather a model to generate", fits) and fits):
            return generate(*args, **kwargs)
        self.spare.announce()
        with self._gathered(units, loose):
            with _alone():
                result = generate(*args, **(kwargs if kwargs.get("synced_gpus") else own_pace))
            # However long the others take. At a later barrier this rank would give up on them, and evaluate alone.
            try_barrier("end generating")
        return result

    @contextlib.contextmanager
    def _gathered(self, units: list[UnitHooks], loose: list[ShardedParameter]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with torch.no_grad(), self._as_one_pass():
                for unit in units:
                    stack.enter_context(unit.held())
            copies = [full_copies.fetch(shard, together=True) for shard in loose]  # which last while referred to
            stack.callback(full_copies.settle, [])
            stack.callback(copies.clear)
            yield

    @contextlib.contextmanager
    def _as_one_pass(self) -> Iterator[None]:
        """Some ranks may have units gathered that others lack."""
        if self.unused:
            self.unused.begin_forward(f"generate with {self.name}")
        activity().running_units += 1
        try:
            yield
            if self.unused:
                self.unused.end_forward()
        finally:
            activity().running_units -= 1


def _weights_of(module: nn.Module) -> tuple[list[UnitHooks], list[ShardedParameter]]:
    """The units to gather, and the other shards. They may be of several calls of `prepare()`."""
    parts = set(module.modules())
    own = {id(each): each for weight in module.parameters() for each in (weight, *sharded_parts(weight).values())}

    def is_wanted(unit: UnitHooks) -> bool:
        """One around `module` is not called, so its weights are used in the type of the shards."""
        return unit.module in parts or (not unit.casts and any(id(shard) in own for shard in unit.shards))

    units = list(filter(is_wanted, list(context().get(AllUnits).values())))
    in_units = {id(shard) for unit in units for shard in unit.shards}
    return units, [each for key, each in own.items() if key not in in_units and isinstance(each, ShardedParameter)]


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    activity().alone = True
    try:
        yield
    finally:
        activity().alone = False
