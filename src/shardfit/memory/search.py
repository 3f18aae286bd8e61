"""The plans that `auto` may choose, from the fastest on, and trying them with no more traces than it takes."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterable
from typing import Protocol, TypeVar

from shardfit.simulate.fork import in_order
from shardfit.spec.layout import AUTO, LAYOUTS, REPLICATE, ZERO3, Topology, fastest_first
from shardfit.spec.parallel_plan import BY_COST, TECHNIQUES, ParallelPlan, ParallelRequest, Technique

_WORTH_THE_TIME = 0.98  # of the load of a faster plan


class Tried(Protocol):
    @property
    def plan(self) -> ParallelPlan: ...

    @property
    def fits(self) -> bool: ...

    @property
    def load(self) -> float:
        """Of the fullest device or host, with every allowance. Up to 1 there is room."""

    def load_without(self, kinds: Collection[str]) -> float: ...


T = TypeVar("T", bound=Tried)


def needs_sharding(plan: ParallelPlan) -> bool:
    return any(each.needs_sharding and each.value_in(plan) == each.values[1] for each in TECHNIQUES)


def layouts_to_try(given: ParallelPlan, topology: Topology) -> list[str]:
    """For `auto`, fastest first, from the config's layout on."""
    order = [layout.name for layout in fastest_first(topology)]
    if given.layout == REPLICATE.name and not needs_sharding(given):
        return order
    least = ZERO3.name if given.layout == REPLICATE.name else given.layout
    return [least, *order[order.index(least) + 1 :]] if least in order else [least]


def candidate_plans(
    layouts: list[str], given: ParallelPlan, request: ParallelRequest, trains: bool, can_offload: bool
) -> list[ParallelPlan]:
    """Fastest first: every layout, then those again with each technique added. A flag that was given is obeyed.

    A technique is tried alone before it is combined with the cheaper ones.
    """
    additions: list[list[Technique]] = [[]]
    for technique in BY_COST:
        is_open = request.layout == AUTO and technique.name not in request.techniques
        applies = (trains or not technique.needs_training) and (can_offload or not technique.to_host)
        if technique.name in ("tile", "offload_activations"):
            continue
        if is_open and applies and given.adding([technique]) != given:
            additions += [[*cheaper, technique] for cheaper in additions]
    most_sharded = layouts[-1] if LAYOUTS[layouts[-1]].sharded else ZERO3.name
    return [
        dataclasses.replace(given.adding(added), layout=layout)
        for added in additions
        for layout in ([most_sharded] if any(technique.needs_sharding for technique in added) else layouts)
    ]


def try_in_order(plans: Iterable[ParallelPlan], judge: Callable[[ParallelPlan], T], in_parallel: bool) -> list[T]:
    """All that were tried. They end with the first that has room, if one has."""
    tried: dict[ParallelPlan, T] = {}
    for _, alike in itertools.groupby(plans, lambda plan: [each.value_in(plan) for each in TECHNIQUES]):
        calls = [functools.partial(judge, plan) for plan in alike if _may_help(plan, tried)]
        with contextlib.closing(in_order(calls) if in_parallel else (call() for call in calls)) as results:
            for result in results:
                tried[result.plan] = result
                if result.load <= 1:
                    return list(tried.values())
    return list(tried.values())


def best(tried: list[T]) -> T:
    """The one with room; or else the fastest of those that come nearest to having it."""
    candidates = [each for each in tried if each.fits] or tried
    least = min(each.load for each in candidates)
    return next(each for each in candidates if each.load <= (1 if least <= 1 else least / _WORTH_THE_TIME))


def _may_help(plan: ParallelPlan, tried: dict[ParallelPlan, T]) -> bool:
    """Techniques that free some kinds of memory are tried only if, without all of that, a plan could come nearest."""
    freeing = [each for each in TECHNIQUES if each.frees and each.is_on(plan)]
    for size in range(1, len(freeing) + 1):
        for added in itertools.combinations(freeing, size):
            if plain := tried.get(plan.without(added)):
                least = plain.load_without([kind for each in added for kind in each.frees])
                if least > max(1, _WORTH_THE_TIME * min(each.load for each in tried.values())):
                    return False
    return True
