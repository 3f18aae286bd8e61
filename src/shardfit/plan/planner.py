"""Outcomes of one job: each is a trace in a process of its own, set against the hardware."""

import dataclasses
import functools
import importlib
import importlib.util
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardfit.plan.models import Source, context_of
from shardfit.plan.traces import trace_generation, trace_training
from shardfit.simulate.fork import isolated
from shardfit.spec.errors import UntraceableError, UsageError
from shardfit.spec.forecast import Outcome, assess
from shardfit.spec.hardware import Hardware
from shardfit.spec.optimizers import OPTIMIZERS
from shardfit.spec.parallel_plan import ParallelPlan
from shardfit.spec.work import Work

_UNUSED_WEIGHTS = "Expected to have finished reduction"  # DDP's words


@dataclass(frozen=True)
class Planner:
    work: Work
    sources: Sequence[Source]
    hardware: Hardware
    variables: Mapping[str, str]

    def __post_init__(self) -> None:
        if self.work.lora_rank:
            importlib.import_module("peft")  # once, and not in every trace
        if quantized := [source.name for source in self.sources if source.is_quantized or self.work.quantize]:
            if not importlib.util.find_spec("bitsandbytes"):
                raise UsageError(f"planning {quantized[0]} quantized needs bitsandbytes: pip install bitsandbytes")
            importlib.import_module("bitsandbytes")
        if self.work.trains:
            importlib.import_module(OPTIMIZERS[self.work.optimizer].library)

    def outcome(self, plan: ParallelPlan) -> Outcome:
        trace = trace_generation if self.work.task == "generate" else trace_training
        try:
            traced = isolated(functools.partial(trace, self.work, self.sources, self.hardware, self.variables, plan))
        except UntraceableError as error:
            if not self.work.leaves_weights_unused and _UNUSED_WEIGHTS in str(error):
                return self.changed(leaves_weights_unused=True).outcome(plan)
            if self.work.tokens > (context := context_of(self.sources) or math.inf):
                raise UsageError(
                    f"the model takes {context} tokens, and fails on {self.work.tokens}. Give a smaller --seq-len."
                ) from error
            raise
        return assess(*traced, self.hardware)

    def changed(self, **changes: Any) -> "Planner":
        return dataclasses.replace(self, work=dataclasses.replace(self.work, **changes))
