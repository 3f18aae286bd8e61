"""The plans that the flags and the config leave open, as steps that each add one layout or technique to a plan."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field

from shardfit.spec.layout import AUTO, LAYOUTS, PIPELINE, REPLICATE, ZERO3, Topology, fastest_first
from shardfit.spec.parallel_plan import BY_COST, DISK, TECHNIQUES, ParallelPlan, ParallelRequest, Technique, Value
from shardfit.spec.usage import KINDS

SHARDING_COST = 5  # on the scale of `Technique.cost`
_STATE = ("weights", "gradients", "optimizer", "buffers")


@dataclass(frozen=True)
class SearchStep:
    technique: Technique | None  # or None for the next layout
    plan: ParallelPlan  # to which it leads
    relieves: tuple[str, ...]  # the kinds of memory of which it takes some away
    fills_host: bool = False
    empties_host: bool = False  # it moves to disk what the plan had moved to the host


@dataclass(frozen=True)
class SearchSpace:
    start: ParallelPlan
    layouts: tuple[str, ...] = ()  # that are open, from the start's on
    options: Mapping[Technique, tuple[Value, ...]] = field(default_factory=dict)  # past the start's, cheapest first

    @property
    def smallest(self) -> ParallelPlan:
        """The plan that needs least."""
        plan = self.start
        while steps := self.steps_from(plan):
            plan = steps[0].plan
        return plan

    def steps_from(self, plan: ParallelPlan) -> list[SearchStep]:
        """Cheapest first."""
        steps = []
        if plan.layout in self.layouts[:-1]:
            after = dataclasses.replace(plan, layout=self.layouts[self.layouts.index(plan.layout) + 1])
            steps.append(SearchStep(None, after, KINDS if after.layout == PIPELINE.name else _STATE))
        for technique, values in self.options.items():
            taken = values.index(technique.value_in(plan)) + 1 if technique.is_fully_on(plan) else 0
            if values[taken:]:
                after = self.with_value(plan, technique, values[taken])
                moves = technique.fills_host(after), technique.fills_host(plan) and values[taken] == DISK
                steps.append(SearchStep(technique, after, technique.frees or _STATE, *moves))
        return sorted(steps, key=lambda step: step.technique.cost if step.technique else SHARDING_COST)

    def with_value(self, plan: ParallelPlan, technique: Technique, value: Value) -> ParallelPlan:
        plan = plan.with_values({technique.name: value})
        if not technique.needs_sharding:
            return plan
        last = self.layouts[-1]
        return dataclasses.replace(
            plan, layout=ZERO3.name if needs_sharding(plan) and not LAYOUTS[last].sharded else last
        )

    def starting_at(self, plan: ParallelPlan) -> "SearchSpace":
        """For a plan that its steps lead to."""
        layouts = self.layouts[self.layouts.index(plan.layout) :] if plan.layout in self.layouts else (plan.layout,)
        options = {each: values for each, values in self.options.items() if not each.is_fully_on(plan)}
        return SearchSpace(plan, layouts, options)


def open_space(
    layouts: list[str],
    given: ParallelPlan,
    request: ParallelRequest,
    *,
    trains: bool,
    can_offload: bool,
    on_host: bool,
) -> SearchSpace:
    """A flag that was given is obeyed, and with a layout that was named there is no search.

    Args:
        can_offload: whether state may go to the host. A CPU rank's then only leaves its `--device-memory`.
        on_host: the ranks compute there, so that activations can only go to disk.
    """
    start, options = dataclasses.replace(given, layout=layouts[0]), {}
    for technique in BY_COST if request.layout == AUTO else ():
        values = [value for value in technique.values[1:] if value != DISK or request.offload_dir]
        if technique.fills_disk(given) or (technique.to_host and (on_host if technique.frees else not can_offload)):
            values = [value for value in values if value == DISK]
        is_open = technique.name not in request.techniques and not technique.is_fully_on(given)
        if values and is_open and (trains or not technique.needs_training):
            options[technique] = tuple(values)
    return SearchSpace(start, tuple(layouts), options)


def relieved(before: ParallelPlan, after: ParallelPlan) -> set[str]:
    """The kinds of memory of which `after` may hold less."""
    kinds = {kind for each in before.differences(after) if each.is_on(after) for kind in each.frees or _STATE}
    return kinds if before.layout == after.layout else kinds | set(_STATE)


def needs_sharding(plan: ParallelPlan) -> bool:
    return any(each.needs_sharding and each.is_fully_on(plan) for each in TECHNIQUES)


def layouts_to_try(given: ParallelPlan, topology: Topology) -> list[str]:
    """For `auto`, fastest first, from the config's layout on."""
    order = [layout.name for layout in fastest_first(topology)]
    if given.layout == REPLICATE.name and not needs_sharding(given):
        return order
    least = ZERO3.name if given.layout == REPLICATE.name else given.layout
    return [least, *order[order.index(least) + 1 :]] if least in order else [least]
