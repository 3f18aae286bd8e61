"""The calls of blocks between two backward passes, whichever models they belong to.

A step may run several forward passes before its backward pass, as preference tuning does. The first must leave room for
the others, so the calls of the last step stand for those that are still to come.
"""

import weakref
from typing import Generic, NamedTuple, TypeVar

import torch

from shardfit import torch_private
from shardfit.memory.per_pass.block_costs import BlockInputs
from shardfit.train.block_calls import BlockSetting

B = TypeVar("B")
_MOST_CALLS = 4096  # of a step whose end cannot be seen


class LoggedCall(NamedTuple, Generic[B]):
    block: B
    inputs: BlockInputs
    setting: BlockSetting


class _Graph:
    """A hook that lives as long as the step's graph."""

    has_run = False

    def __call__(self, gradients: object) -> None:
        self.has_run = True


class StepLog(Generic[B]):
    """A component of the context."""

    def __init__(self) -> None:
        self.calls: list[LoggedCall[B]] = []
        self.kept = self.kept_by_call = 0  # estimated bytes, of all calls so far and of one like the latest
        self.roomy_for: BlockInputs | None = None  # the rest of the step fits, if its blocks get these inputs
        self.is_unannounced = False
        self._previous: list[LoggedCall[B]] = []
        self._graph: weakref.ref[_Graph] | None = None

    def before_call(self, block: B) -> None:
        if self._graph:
            has_ended = (graph := self._graph()) is None or graph.has_run
        else:  # reentrant checkpoints show no graph
            has_ended = bool(self.calls) and self.calls[0].block is block
        if has_ended or len(self.calls) >= _MOST_CALLS:
            self._previous, self.calls = self.calls, []
            self.kept, self.roomy_for, self._graph = 0, None, None

    def after_call(self, call: LoggedCall[B], output: object) -> None:
        self.calls.append(call)
        self.kept += self.kept_by_call
        for leaf in () if self._graph else torch_private.leaves(output):
            if isinstance(leaf, torch.Tensor) and leaf.grad_fn:
                leaf.grad_fn.register_prehook(graph := _Graph())
                self._graph = weakref.ref(graph)
                break

    def in_last_step(self, block: B) -> list[LoggedCall[B]]:
        """Its calls from this one on, if this step has gone the same way so far."""
        rest = self._previous[len(self.calls) :]
        return rest if rest and rest[0].block is block else []
