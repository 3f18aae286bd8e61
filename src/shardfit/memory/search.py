"""The search for a plan with room, for `shardfit plan` and for `auto` at `prepare()`.

It adds the cheapest technique that relieves the largest part of the peak, until the job has room. Then it takes back
what a later technique has made needless, dearest first. The plans on that way are its *ladder*.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Iterable
from typing import Generic, Protocol, TypeVar

from shardfit.memory.search_space import SHARDING_COST, SearchSpace, SearchStep, needs_sharding, relieved
from shardfit.spec.forecast import Pressure
from shardfit.spec.parallel_plan import TECHNIQUES, ParallelPlan, Technique

_WORTH_THE_TIME = 0.98  # of the load of a faster plan
_NOTICEABLE = 0.01  # of a peak
_FAR_TOO_FULL = 1.5  # a load that no overlap between techniques would bring down to 1
_ROUNDING = 1e-6  # of a block
_FIRST_COUNT = 2  # of blocks. The first may differ from the others, as by an input that needs no gradient


class Tried(Protocol):
    @property
    def plan(self) -> ParallelPlan: ...

    @property
    def fits(self) -> bool: ...

    @property
    def load(self) -> float:
        """Of the fullest device or host, with every allowance. Up to 1 there is room."""

    @property
    def pressures(self) -> list[Pressure]: ...

    @property
    def blocks(self) -> int:
        """Of the model that has most."""

    def load_without(self, kinds: Collection[str]) -> float: ...


T = TypeVar("T", bound=Tried)


class Search(Generic[T]):
    def __init__(self, space: SearchSpace, judge: Callable[[ParallelPlan], T]) -> None:
        self._space, self._judge = space, judge
        self.tried: dict[ParallelPlan, T] = {}
        self.ladder: list[T] = []

    def run(self) -> T:
        """The plan with room, or else the one that comes nearest."""
        self._climb()
        if self.ladder[-1].load > 1:
            return nearest(self.tried.values())
        added = self.ladder[-1].plan.differences(self._space.start)
        for technique in sorted([None, *added], key=lambda each: each.cost if each else SHARDING_COST, reverse=True):
            now = self.ladder[-1]
            less = self._with_less_of(technique, now) if technique else self._with_less_sharding(now)
            if less is not now:
                self.ladder.append(less)
        return self.ladder[-1]

    def _look(self, plan: ParallelPlan) -> T:
        if plan not in self.tried:
            self.tried[plan] = self._judge(plan)
        return self.tried[plan]

    def _climb(self) -> None:
        self.ladder.append(now := self._look(self._space.start))
        too_large: list[Technique | None] = []  # for the host
        while now.load > 1:
            steps = [step for step in self._space.steps_from(now.plan) if step.technique not in too_large]
            if (step := _next_step(now, steps)) is None:
                break
            after = self._look(step.plan)
            has_disk = any(each.empties_host for each in self._space.steps_from(after.plan))
            if step.fills_host and _host_load(after) > max(1, _host_load(now)) and not has_disk:
                too_large.append(step.technique)
            else:
                self.ladder.append(now := after)
        for step in self._space.steps_from(now.plan) if now.load > 1 else ():
            if step.technique in too_large:  # the host may lack less than the device
                self._look(step.plan)

    def _with_less_of(self, technique: Technique, now: T) -> T:
        if any(each.needs == technique.name and each.is_on(now.plan) for each in TECHNIQUES):
            return now
        rungs = itertools.pairwise(self.ladder)
        relief = sum(a.load - b.load for a, b in rungs if technique in a.plan.differences(b.plan))
        if now.load + relief > _FAR_TOO_FULL and technique.frees and not technique.counts_blocks:
            return now
        values = [technique.value_in(self._space.start), *self._space.options[technique]]
        plans = [self._space.with_value(now.plan, technique, value) for value in values]
        for plan in plans[: plans.index(now.plan)]:
            if self._has_room(plan):
                return self._look(plan)
        return self._with_fewest_blocks(technique, now) if technique.counts_blocks else now

    def _with_less_sharding(self, now: T) -> T:
        layouts = self._space.layouts
        if now.plan.layout in layouts and not needs_sharding(now.plan):
            for layout in reversed(layouts[: layouts.index(now.plan.layout)]):
                if not self._has_room(plan := dataclasses.replace(now.plan, layout=layout)):
                    break
                now = self._look(plan)
        return now

    def _with_fewest_blocks(self, technique: Technique, every: T) -> T:
        """Blocks that are alike each free as much. So the line through two counts without room leads to the least."""
        too_few, enough, found = 0, every.blocks, every
        guess, load, freed = _FIRST_COUNT, math.inf, 0.0  # the load with too few, and what one block more takes off it
        while too_few + 1 < enough:
            count = min(guess, enough - 1)
            tried = self._look(every.plan.with_values({technique.name: count}))
            if tried.load <= 1:
                enough, found = count, tried
                spare = int((1 - tried.load) / freed + _ROUNDING) if 0 < freed < math.inf else count - too_few - 1
                if not spare:
                    break
                guess = max(too_few + 1, count - spare)
            else:
                too_few, load, freed = count, tried.load, (load - tried.load) / (count - too_few)
                guess = (
                    count + max(1, math.ceil((load - 1) / freed - _ROUNDING))
                    if freed > 0
                    else (count + 1 + enough) // 2
                )
        return found

    def _has_room(self, plan: ParallelPlan) -> bool:
        """It is not traced if another plan would have no room even without all that this one could relieve."""
        for other in self.tried.values() if plan not in self.tried else ():
            holds_more = any(each.fills_host(other.plan) for each in plan.differences(other.plan))
            if not holds_more and other.load_without(relieved(other.plan, plan)) > 1:
                return False
        return self._look(plan).load <= 1


def nearest(tried: Iterable[T]) -> T:
    """Among plans without room, from the fastest on: the fastest of those that come nearest to having it."""
    every = list(tried)
    candidates = [each for each in every if each.fits] or every
    least = min(each.load for each in candidates)
    return next(each for each in candidates if each.load <= least / _WORTH_THE_TIME)


def _next_step(now: Tried, steps: list[SearchStep]) -> SearchStep | None:
    """A dearer step waits while the cheaper ones could be enough together."""
    cheapest = (steps[:count] for count in range(1, len(steps) + 1))
    enough = next((some for some in cheapest if now.load_without({k for s in some for k in s.relieves}) <= 1), [])
    for place in sorted((place for place in now.pressures if place.load > 1), key=lambda place: -place.load):
        for allowed, least in ((enough, 0), (steps, _NOTICEABLE * sum(place.parts.values()))):
            sizes = {step: sum(place.parts[kind] for kind in step.relieves) for step in allowed if _helps(step, place)}
            if max(sizes.values(), default=0) > least:
                return max(sizes, key=sizes.__getitem__)
    return None


def _helps(step: SearchStep, place: Pressure) -> bool:
    if step.empties_host:
        return place.is_host
    return place.computes and not (step.fills_host and place.is_host)


def _host_load(tried: Tried) -> float:
    return max(place.load for place in tried.pressures if place.is_host)
