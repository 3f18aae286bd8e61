"""The cheapest settings under which the blocks that are still to run fit into the free memory.

They are tried in the order of their cost: recomputing ever more blocks, then offloading ever more of their inputs, then
the same with tiling. The earliest blocks go first, because the backward pass has freed the others when it reaches them.
"""

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from shardfit.memory.per_pass.block_costs import BlockCost
from shardfit.train.block_calls import BlockSetting

_WORTH_THE_TIME = 0.95  # where nothing fits: of the peak of a cheaper setting


class Allowed(NamedTuple):
    """The techniques that the user has left open, and that can work."""

    recompute: bool
    offload: Literal["none", "cpu", "disk"]
    tile: bool
    offload_room: float = math.inf  # bytes


class Upcoming(NamedTuple):
    cost: BlockCost
    tiled_cost: BlockCost
    least: BlockSetting  # by the flags, the config or the trace at `prepare()`
    is_checkpointed: bool  # by its model
    can_recompute: bool
    gradients: int  # that its backward pass adds

    def under(self, setting: BlockSetting) -> BlockCost:
        return self.tiled_cost if setting.tile else self.cost

    def kept(self, setting: BlockSetting) -> int:
        """From its forward pass to its backward pass."""
        cost = self.under(setting)
        if setting.recompute or self.is_checkpointed:
            return cost.lasting + cost.input * (setting.offload_activations == "none")
        return cost.lasting + cost.input + cost.saved


@dataclass(frozen=True)
class RestOfPass:
    calls: Sequence[Upcoming]
    after_blocks: int  # what the head and the loss take
    in_flight: int  # gathered weights, and the gradients of those outside the blocks

    def peak(self, settings: Sequence[BlockSetting]) -> int:
        """Above what the rank holds now."""
        peak, level, gradients = 0, 0, sum(call.gradients for call in self.calls)
        for call, setting in zip(self.calls, settings, strict=True):
            cost = call.under(setting)
            inputs = cost.input * (1 if setting.offload_activations == "none" else 2)  # one is fetched ahead
            peak = max(peak, level + inputs + cost.lasting + cost.saved + cost.scratch + gradients)
            level, gradients = level + call.kept(setting), gradients - call.gradients
        return max(peak, level + self.after_blocks) + self.in_flight

    def least(self) -> list[BlockSetting]:
        return [call.least for call in self.calls]

    def cheapest(self, room: int, allowed: Allowed) -> list[BlockSetting]:
        """If nothing fits, the cheapest of those that come nearest."""
        totals = list(itertools.accumulate(call.cost.input for call in self.calls))
        steps = len(self.calls) + (allowed.offload != "none") * bisect.bisect(totals, allowed.offload_room)
        tiles = (False, True) if allowed.tile else (False,)
        lowest = {tile: self.peak(self._settings(steps, tile, allowed)) for tile in tiles}
        target = room if min(lowest.values()) <= room else min(lowest.values()) / _WORTH_THE_TIME
        tile = lowest[False] > target
        step = bisect.bisect_left(
            range(steps),
            True,
            lo=len(self.calls) if tile else 0,
            key=lambda step: self.peak(self._settings(step, tile, allowed)) <= target,
        )
        return self._settings(step, tile, allowed)

    def _settings(self, step: int, tile: bool, allowed: Allowed) -> list[BlockSetting]:
        """Each step recomputes one more block, and when all are, offloads one more input."""
        settings = []
        for index, call in enumerate(self.calls):
            recompute, offload, _ = call.least
            recompute |= allowed.recompute and index < step and call.can_recompute and not call.is_checkpointed
            if offload == "none" and index < step - len(self.calls) and (recompute or call.is_checkpointed):
                offload = allowed.offload
            settings.append(BlockSetting(recompute, offload, tile or call.least.tile))
        return settings
