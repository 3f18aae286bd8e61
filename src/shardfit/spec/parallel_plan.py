"""What is done to a model: the `ParallelPlan`, the table of techniques, and what the user asked for.

A plan is a layout, from the table in `layout.py`, and a value for each *technique*. A technique saves memory, costs
time and keeps the result. Each is one field of `ParallelPlan`, declared with its row. The flags, the arguments of
`Accelerator` and `plan`, the search, plan files, the nodes' comparison, the banner and the advice all read the rows.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from shardfit.spec.layout import AUTO, LAYOUTS, REPLICATE, Layout

# "optimizer" comes from DeepSpeed's offload_optimizer alone, "all" from offload_param or fsdp_offload_params.
# "optimizer-disk" and "disk" are the same two in files.
Offload = Literal["none", "optimizer", "all", "optimizer-disk", "disk"]
Value = str | bool | int
DISK = "disk"  # a value that needs a folder


@dataclass(frozen=True)
class Technique:
    words: tuple[str, ...]  # the flag's values: off, then on, then any dearer ones
    values: tuple[Value, ...]  # what each is in a plan. A config may ask for one between off and on
    cost: int  # in time, relative to the others. The search adds the cheapest first
    noun: str  # in messages
    config_noun: str  # in messages about a config that asks for it
    help: str  # what `on` does
    advice: str  # why it helps a job that ran out of memory
    label: str = ""  # in the name of a plan, around any value but "all"
    counts_blocks: bool = False  # the flag also takes a number of blocks, which lies between off and on
    frees: tuple[str, ...] = ()  # the kinds of memory, if all of them are made in a forward pass
    per_pass: bool = False  # it changes no collective, so a rank may choose it alone, for each forward pass
    needs_training: bool = False  # it does nothing for a model that only evaluates
    to_host: bool = False  # it moves tensors from the device to the host, unless its value is `DISK`
    needs_sharding: bool = False
    needs: str | None = None  # a technique on whose work it builds, and which it turns on unless that is named
    # The file in `train` whose `apply(model, plan)` changes a model before it is sharded, and counts its `part`s.
    module: str | None = None
    part: str = "block"
    applied: str = ""  # as in "3 blocks of GPT2Model recomputed"
    name: str = ""  # of its field, from which it is filled in

    @property
    def flag(self) -> str:
        return f"--{self.name.replace('_', '-')}"

    @property
    def off(self) -> str:
        return self.words[0]

    @property
    def on(self) -> str:
        return self.words[1]

    @property
    def choices(self) -> str:
        """As help shows them."""
        return "|".join((*self.words, "N") if self.counts_blocks else self.words)

    def value_of(self, word: str) -> Value:
        return self.values[self.words.index(word)] if word in self.words else int(word)

    def value_in(self, plan: "ParallelPlan") -> Value:
        value: Value = getattr(plan, self.name)
        return value

    def word_in(self, plan: "ParallelPlan") -> str:
        """The plan's value as the flag has it. Compare these and not the values, since 1 == True."""
        value = self.value_in(plan)
        if type(value) is int:
            return str(value) if value else self.off
        return self.words[self.values.index(value)] if value in self.values else str(value)

    def is_on(self, plan: "ParallelPlan") -> bool:
        return self.word_in(plan) != self.off

    def is_fully_on(self, plan: "ParallelPlan") -> bool:
        return self.word_in(plan) in self.words[1:]

    def fills_host(self, plan: "ParallelPlan") -> bool:
        return self.to_host and self.is_on(plan) and not self.fills_disk(plan)

    def fills_disk(self, plan: "ParallelPlan") -> bool:
        return self.word_in(plan).endswith(DISK)

    def label_in(self, plan: "ParallelPlan") -> str:
        value, name = self.value_in(plan), self.flag.removeprefix("--")
        return name if value is True or value == "all" else (self.label or f"{{}} {name}").format(value)


def _row(technique: Technique) -> Any:
    return field(default=technique.values[0], metadata={"technique": technique})


@dataclass(frozen=True, eq=False)
class ParallelPlan:
    layout: str = REPLICATE.name
    offload: Offload = _row(
        Technique(
            words=("none", "cpu", DISK),
            values=("none", "all", DISK),
            cost=20,
            noun="offload",
            config_noun="CPU offload",
            help="keeps shards and optimizer state on the host, and disk in --offload-dir",
            advice="optimizer state and shards lie on the host",
            to_host=True,
            needs_sharding=True,  # FSDP moves the shards, and `MasterWeights` the optimizer's state
        )
    )
    recompute: bool | int = _row(  # none, all, or so many blocks of each model
        Technique(
            words=("none", "all"),
            values=(False, True),
            cost=10,
            noun="recomputation",
            config_noun="activation checkpointing",
            help="recomputes each block in the backward pass, and N the first N",
            advice="keeps fewer activations",
            label="recompute {}",
            counts_blocks=True,
            frees=("activations", "cache"),
            per_pass=True,
            needs_training=True,
            applied="recomputed",
        )
    )
    logits: Literal["whole", "chunked"] = _row(
        Technique(
            words=("whole", "chunked"),
            values=("whole", "chunked"),
            cost=1,
            noun="chunking of the logits",
            config_noun="chunked logits",
            help="computes a loss over the vocabulary a few tokens at a time",
            advice="a language model keeps no logits",
            frees=("logits",),
            per_pass=True,
            module="chunked_logits",
            part="head",
            applied="chunked",
        )
    )
    tile: bool = _row(
        Technique(
            words=("none", "all"),
            values=(False, True),
            cost=15,
            noun="tiling",
            config_noun="tiling",
            help="runs a block's row-wise parts, such as MLPs and norms, a slice at a time",
            advice="an MLP keeps no hidden states",
            frees=("activations",),
            per_pass=True,
            applied="tiled",
        )
    )
    offload_activations: Literal["none", "cpu", "disk"] = _row(
        Technique(
            words=("none", "cpu", DISK),
            values=("none", "cpu", DISK),
            cost=12,
            noun="offload of activations",
            config_noun="offloaded activations",
            help="keeps the inputs of recomputed blocks on the host, and disk in --offload-dir",
            advice="the inputs of recomputed blocks lie on the host",
            label="{} activation offload",
            frees=("activations",),
            per_pass=True,
            needs_training=True,
            to_host=True,
            needs="recompute",
            applied="offloaded",
        )
    )

    @property
    def sharding(self) -> Layout:
        return LAYOUTS[self.layout]

    @property
    def shards_on_host(self) -> bool:
        """Those of the weights and gradients, in its memory or its files. Any offload puts optimizer state there."""
        return self.offloads_all and self.sharding.sharded

    @property
    def offloads_all(self) -> bool:
        """Under a sharded layout, more than the optimizer's state."""
        return self.offload in ("all", DISK)

    @property
    def offloads_to_disk(self) -> bool:
        """All that it offloads of weights, gradients and optimizer state."""
        return self.offload.endswith(DISK)

    def recomputed_blocks(self, total: int) -> int:
        """How many of a model's blocks are recomputed, from the first on."""
        return total if self.recompute is True else min(int(self.recompute), total)

    @property
    def flags(self) -> dict[str, str]:
        """Those that ask for this plan, by name. A value that only a config can ask for is left to the config."""
        words = {technique: technique.word_in(self) for technique in TECHNIQUES}
        typed = {each.name: word for each, word in words.items() if word in each.words or word.isdigit()}
        return {"layout": self.layout, **typed}

    def with_values(self, values: Mapping[str, Any]) -> "ParallelPlan":
        return dataclasses.replace(self, **values)

    def adding(self, techniques: Iterable[Technique]) -> "ParallelPlan":
        return self.with_values({technique.name: technique.values[1] for technique in techniques})

    def without(self, techniques: Iterable[Technique]) -> "ParallelPlan":
        return self.with_values({technique.name: technique.values[0] for technique in techniques})

    def differences(self, other: "ParallelPlan") -> list[Technique]:
        """The techniques that the two plans set differently, cheapest first."""
        return [technique for technique in BY_COST if technique.word_in(self) != technique.word_in(other)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ParallelPlan) and self.layout == other.layout and not self.differences(other)

    def __hash__(self) -> int:
        return hash((self.layout, *(technique.word_in(self) for technique in TECHNIQUES)))

    def __str__(self) -> str:
        return " + ".join([self.layout, *(technique.label_in(self) for technique in BY_COST if technique.is_on(self))])


TECHNIQUES: tuple[Technique, ...] = tuple(
    dataclasses.replace(each.metadata["technique"], name=each.name)
    for each in dataclasses.fields(ParallelPlan)
    if each.metadata
)
BY_COST = tuple(sorted(TECHNIQUES, key=lambda technique: technique.cost))
TECHNIQUE_NAMES = tuple(technique.name for technique in TECHNIQUES)


@dataclass(frozen=True)
class ParallelRequest:
    """What the flags or the script ask for. What they leave open is the config's, or is chosen by `auto`."""

    layout: str = AUTO
    host_memory: int | None = None  # a budget that is not given is what the machine has free
    device_memory: tuple[int, ...] = ()  # one for all ranks, one per rank of a node, or one per rank
    techniques: Mapping[str, str] = field(default_factory=dict)  # the values of the flags that were given, by name
    offload_dir: str | None = None  # absolute. Nothing is offloaded to disk without it

    def over(self, configured: ParallelPlan) -> ParallelPlan:
        """A config's plan with what is asked for here in its place. `auto` starts from it."""
        values = {t.name: t.value_of(self.techniques[t.name]) for t in TECHNIQUES if t.name in self.techniques}
        plan = configured.with_values(values if self.layout == AUTO else {**values, "layout": self.layout})
        needed = {technique.needs for technique in TECHNIQUES if technique.is_on(plan)} - values.keys()
        return plan.adding(each for each in TECHNIQUES if each.name in needed and not each.is_on(plan))

    def with_flags(self, flags: Mapping[str, Any]) -> "ParallelRequest":
        return dataclasses.replace(self, **group_techniques(flags, self.techniques))

    def as_flags(self) -> dict[str, Any]:
        """By name, with None for a technique that is left open."""
        others = {name: value for name, value in vars(self).items() if name != "techniques"}
        return others | {name: self.techniques.get(name) for name in TECHNIQUE_NAMES}


def group_techniques(flags: Mapping[str, Any], earlier: Mapping[str, str] | None = None) -> dict[str, Any]:
    """Flags by name, as the arguments of a class that keeps those of the techniques in its field `techniques`."""
    given = {name: flags[name] for name in TECHNIQUE_NAMES if flags.get(name) is not None}
    others = {name: value for name, value in flags.items() if name not in TECHNIQUE_NAMES}
    return {**others, "techniques": {**(earlier or {}), **given}}


def flag_names(kind: type) -> list[str]:
    """The fields of such a class, with the techniques' names in the place of `techniques`."""
    names = [each.name for each in dataclasses.fields(kind)]
    place = names.index("techniques")
    return [*names[:place], *TECHNIQUE_NAMES, *names[place + 1 :]]
