"""Saying what `auto` has turned on for a forward pass. Each rank speaks for itself, and says each setting once."""

import os

from shardfit.distributed.context import context
from shardfit.memory.candidates import DecisionLog
from shardfit.spec.notices import count, say
from shardfit.spec.parallel_plan import BY_COST
from shardfit.spec.sizes import format_size


class PassNotices:
    """For one model. A technique is mentioned again only if it is applied to more parts than ever before."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._most: dict[str, int] = {}

    def say(self, parts: dict[str, int], shape: tuple[int, ...], free: int) -> None:
        """`parts` are by technique."""
        new = [each for each in BY_COST if parts.get(each.name, 0) > self._most.get(each.name, 0)]
        if not new:
            return
        self._most.update({each.name: parts[each.name] for each in new})
        lines = [
            f"{count(parts[each.name], each.part)} of {self._model} {each.applied} ({each.flag} {each.off} overrides)"
            for each in new
        ]
        batch, room = " x ".join(map(str, shape)), format_size(max(0, free))
        cause = f"a forward pass of {batch} needs more than the {room} that are free"
        context().get(DecisionLog).per_pass += lines
        say("\n  ".join([f"rank {os.environ.get('RANK', '0')}: {cause}, so it runs with", *lines]))
