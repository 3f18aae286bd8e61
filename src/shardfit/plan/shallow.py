"""Shallow copies of a job's models, whose traces give that of the full depth in a fraction of the time."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from shardfit.plan.models import Source
from shardfit.spec.parallel_plan import ParallelPlan

_BASE_PERIODS = 3  # a first block, a last one, and one between them
_BASE_RUN = 2  # blocks of each sort, where only the first N are recomputed
_LEAST_SAVING = 2  # the full depth, over that of all copies together


class Copy(NamedTuple):
    depth: int
    plan: ParallelPlan


class Copies(NamedTuple):
    base: Copy
    shallower: list[tuple[Copy, int]]  # each with how many more times the full model has the blocks that it lacks


def copies_for(sources: Sequence[Source], plan: ParallelPlan) -> Copies | None:
    """None if the models differ in depth, or if their copies would save little."""
    depth = vars(sources[0].text).get(_depth_key(sources[0]))
    if type(depth) is not int or any(source.config.is_encoder_decoder for source in sources):
        return None
    if any(vars(source.text).get(_depth_key(source)) != depth for source in sources):
        return None
    lists = [values for source in sources for values in _per_layer(source).values()]
    period = next((n for n in range(1, depth) if all(values[n:] == values[:-n] for values in lists)), depth)
    if 0 < (recomputed := plan.recomputed_blocks(depth)) < depth:
        found = _of_two_runs(plan, recomputed, depth - recomputed) if period == 1 else None
    else:
        base, plan = _BASE_PERIODS * period + depth % period, plan.with_values({"recompute": bool(recomputed)})
        found = Copies(Copy(base, plan), [(Copy(base - period, plan), (depth - base) // period)])
    if found and _LEAST_SAVING * (found.base.depth + sum(each.depth for each, _ in found.shallower)) <= depth:
        return found
    return None


def with_depth(source: Source, depth: int) -> Source:
    per_layer, short = _per_layer(source), dataclasses.replace(source, config=copy.deepcopy(source.config), is_cut=True)
    vars(short.text).update({name: values[:depth] for name, values in per_layer.items()}, **{_depth_key(source): depth})
    return short


def _of_two_runs(plan: ParallelPlan, recomputed: int, plain: int) -> Copies:
    def of(first: int, rest: int) -> Copy:
        return Copy(first + rest, plan.with_values({"recompute": first}))

    first, rest = min(recomputed, _BASE_RUN), min(plain, _BASE_RUN)
    shallower = [(of(first - 1, rest), recomputed - first), (of(first, rest - 1), plain - rest)]
    return Copies(of(first, rest), [(each, times) for each, times in shallower if times])


def _depth_key(source: Source) -> str:
    return str(source.text.attribute_map.get("num_hidden_layers", "num_hidden_layers"))


def _per_layer(source: Source) -> dict[str, Sequence[object]]:
    """The settings that have a value for each layer, such as its kind of attention."""
    settings = vars(source.text)
    depth = settings[_depth_key(source)]
    return {name: value for name, value in settings.items() if isinstance(value, list | tuple) and len(value) == depth}
