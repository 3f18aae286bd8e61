"""Shallow copies of a job's models, whose traces give that of the full depth in a fraction of the time."""

import copy
import dataclasses
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from shardfit.fsdp.wrap_policy import find_units
from shardfit.plan.models import Source
from shardfit.spec.parallel_plan import ParallelPlan

_BASE_PERIODS = 3  # a first block, a last one, and one between them
_BASE_RUN = 2  # blocks of each sort, where only the first N are recomputed
_LEAST_SAVING = 2  # the full depth, over that of all copies together
_CHECKED = 2  # more blocks of each sort, in the copy that checks the others


class Copy(NamedTuple):
    depth: int
    plan: ParallelPlan


class Copies(NamedTuple):
    base: Copy
    shallower: list[tuple[Copy, int]]  # each with how many more times the full model has the blocks that it lacks

    def deeper(self) -> tuple[Copy, list[int]]:
        """A copy between the base and the full model, and its own numbers for `shallower`."""
        times = [min(count, _CHECKED) for _, count in self.shallower]
        depth, plan = self.base
        for (other, _), count in zip(self.shallower, times, strict=True):
            depth += count * (self.base.depth - other.depth)
            if more := count * (self.base.plan.recompute - other.plan.recompute):
                plan = plan.with_values({"recompute": plan.recompute + more})
        return Copy(depth, plan), times


def copies_for(sources: Sequence[Source], plan: ParallelPlan) -> Copies | None:
    """None if the models differ in depth, or if their copies would save little."""
    depth = vars(sources[0].text).get(_depth_key(sources[0]))
    if type(depth) is not int or any(source.config.is_encoder_decoder for source in sources):
        return None
    if any(vars(source.text).get(_depth_key(source)) != depth for source in sources):
        return None
    period = _period(sources)
    if 0 < (recomputed := plan.recomputed_blocks(depth)) < depth:
        found = _of_two_runs(plan, recomputed, depth - recomputed) if period == 1 else None
    else:
        base, plan = _BASE_PERIODS * period + depth % period, plan.with_values({"recompute": bool(recomputed)})
        found = Copies(Copy(base, plan), [(Copy(base - period, plan), (depth - base) // period)])
    if found and _LEAST_SAVING * (found.base.depth + sum(each.depth for each, _ in found.shallower)) <= depth:
        return found
    return None


def depth_of(source: Source) -> int:
    """Of a model that has copies."""
    return int(vars(source.text)[_depth_key(source)])


def with_depth(source: Source, depth: int) -> Source:
    per_layer, short = _per_layer(source), dataclasses.replace(source, config=copy.deepcopy(source.config), is_cut=True)
    vars(short.text).update({name: values[:depth] for name, values in per_layer.items()}, **{_depth_key(source): depth})
    return short


def repeats_its_copy(sources: Sequence[Source], depth: int, is_sharded: bool = False) -> bool:
    """Whether the full models' blocks are those of their copies of this depth, over and over.

    That goes by how they are built: classes, shapes and settings. A number may also count up with the block's own.
    Sharded models must also have the same units, although a layer may be one only in the smaller model.
    """
    period = _period(sources)
    for source in sources:
        model, shallow = _built(source), _built(with_depth(source, depth))
        full, short = _facts_of_blocks(model, depth_of(source)), _facts_of_blocks(shallow, depth)
        if not full or full.keys() != short.keys() or (is_sharded and _unit_names(model) != _unit_names(shallow)):
            return False
        for key, values in full.items():
            counts_up = type(values[0]) is int and values == list(range(values[0], values[0] + len(values)))
            if values[:depth] != short[key] or not (counts_up or values[period:] == values[:-period]):
                return False
    return True


def _built(source: Source) -> nn.Module:
    """In 16 bits, in which the fewest layers are large enough to be units at any depth."""
    with torch.device("meta"):
        model: nn.Module = source.model_class(copy.deepcopy(source.config))
    return model.to(torch.bfloat16)


def _unit_names(model: nn.Module) -> set[str]:
    """Without their numbers."""
    units = {unit.module for unit in find_units(model).units}
    return {re.sub(r"\d+", "", name) for name, module in model.named_modules() if module in units}


def _facts_of_blocks(model: nn.Module, depth: int) -> dict[tuple[str, ...], list[object]]:
    """Each fact about a block, with its value in every block of each list that is as long as the model is deep."""
    found: dict[tuple[str, ...], list[object]] = {}
    for path, blocks in model.named_modules():
        for number, block in enumerate(blocks if isinstance(blocks, nn.ModuleList) and len(blocks) == depth else ()):
            for name, module in block.named_modules():
                tensors = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
                for key, value in (*vars(module).items(), *tensors, ("", type(module))):
                    found.setdefault((path, name, key), [None] * depth)[number] = _bearing_on_memory(value)
    return found


def _bearing_on_memory(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype, value.requires_grad
    if isinstance(value, float):  # a rate of dropout or a scale, which may rise with the depth
        return value != 0
    return value if isinstance(value, int | str | type | None) else type(value)


def _period(sources: Sequence[Source]) -> int:
    """After so many layers, the configs' settings for each layer repeat."""
    depth = depth_of(sources[0])
    lists = [values for source in sources for values in _per_layer(source).values()]
    return next((n for n in range(1, depth) if all(values[n:] == values[:-n] for values in lists)), depth)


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
