"""Knowing when DDP would leave each rank with a gradient of its own.

DDP averages in the first backward pass after a forward pass of its wrapper outside `no_sync()`. A sharded model
averages in every backward pass, unless it has room to keep the gradients whole. The sums are the same once DDP has
caught up. Until then, whatever depends on a gradient's values is refused.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from shardfit import torch_private
from shardfit.distributed.context import context
from shardfit.fsdp import double_backward, full_copies
from shardfit.fsdp.shard_record import ShardRecord
from shardfit.spec.errors import ShardfitError
from shardfit.spec.frames import script_line

_NO_SYNC = (
    "its last backward pass was under no_sync(), as in local SGD or between the steps of accumulate(). "
    "Do this only when accelerator.sync_gradients is true and outside no_sync()"
)
_UNWRAPPED = (
    "its last backward pass followed no new call of the prepared model. "
    "Call the model that prepare() returned before each backward pass, or add up the losses for a single one"
)
_CAST = "{} changed a weight's type or storage after prepare(), and DDP then stops averaging. Do that before prepare()"
_LEFT_OUT = "its weight was frozen at prepare(), or in evaluation_mode, and DDP leaves it out. Call prepare() again"
_IN_HOOK = "it is not averaged until the backward pass has ended. Do this after backward()"


class _Gradients:
    def __init__(self) -> None:
        self.unsynced = WeakIdKeyDictionary()  # for those that are not sharded, the reason
        # During a backward pass: the models that it has given gradients, and whether those may differ between ranks.
        self.reached: dict[GradientSync, bool] | None = None


class GradientSync:
    """Of a prepared model, and of any that shares weights with it."""

    def __init__(self, weights: list[Any], engine: str | None, has_wrapper: bool) -> None:
        """`engine` is that of the config. FSDP averages unless told not to, and DeepSpeed's step is its own."""
        several = dist.get_world_size() > 1
        self._honours_no_sync = several and engine != "DeepSpeed"
        self.is_ddp = several and not engine
        self.cast_at = ""  # a line
        self._is_expected = self._was_skipped = False
        self._has_unsynced = True  # an earlier wrapper's may have left some
        self._last_reason: str | None = None
        self._successor: GradientSync | None = None
        self._is_averaged: dict[torch.Tensor, bool] = {}  # by DDP, for each weight
        for earlier in {weight.record.sync for weight in weights if hasattr(weight, "record")} - {None}:
            earlier._successor, self._is_averaged = self, self._is_averaged | earlier._is_averaged
        for weight in weights:
            self._is_averaged[weight] = self._is_averaged.get(weight) or (has_wrapper and weight.requires_grad)
        self._is_averaged = dict(sorted(self._is_averaged.items(), key=lambda item: _label_of(item[0])))
        for weight in self._is_averaged:
            if hasattr(weight, "record"):
                weight.record.sync = self

    @property
    def latest(self) -> "GradientSync":
        return self._successor.latest if self._successor else self

    def after_forward(self, averages: bool) -> None:
        """Of a wrapper, with gradients."""
        self._is_expected |= averages
        self._was_skipped = not averages

    @property
    def is_accumulating(self) -> bool:
        """Whether the running backward pass is under `no_sync()`."""
        return self._was_skipped and not self._is_expected

    @property
    def pending_reason(self) -> str | None:
        """Why DDP would not average in the running backward pass."""
        if self.cast_at and self.is_ddp:
            return _CAST.format(self.cast_at)
        if self.is_accumulating:
            return _NO_SYNC if self._honours_no_sync else None
        return _UNWRAPPED if self.is_ddp and not self._is_expected else None

    @property
    def is_bypassed(self) -> bool:
        return self.pending_reason is _UNWRAPPED

    def _end_backward(self, may_differ: bool) -> None:
        self._last_reason, self._is_expected = self.pending_reason, False
        self._mark_gradients(self._last_reason, may_differ)

    def after_late_reduction(self) -> None:
        """Of gradients that the last backward passes have left unreduced. A collective."""
        self._mark_gradients(self._last_reason, may_differ=True)

    def _mark_gradients(self, reason: str | None, may_differ: bool) -> None:
        found = [
            (gradient, is_averaged) for w, is_averaged in self._is_averaged.items() if (gradient := w.grad) is not None
        ]
        gradients = [gradient for gradient, _ in found]
        if may_differ and (reason or self._has_unsynced):
            self._has_unsynced = reason is not None
            _mark(gradients, reason)
        if may_differ and self.is_ddp:
            _mark([gradient for gradient, is_averaged in found if not is_averaged], _LEFT_OUT)
        _after_accumulating([gradient for gradient in gradients if isinstance(gradient, DTensor)])


def _label_of(weight: Any) -> str:
    return str(weight.record.label) if hasattr(weight, "record") else ""


def begin_backward() -> None:
    """From a backward pass, as early as can be: one that runs inside another must not be taken for the outer one."""
    if (state := context().get(_Gradients)).reached is None:
        state.reached = {}
        torch_private.call_after_backward(_end_backward, rounds=4)  # after FSDP's reductions, and unused_params.py
        double_backward.hold_units()


def note_gradient(sync: GradientSync | None, may_differ: bool = True) -> None:
    begin_backward()
    if sync and (reached := context().get(_Gradients).reached) is not None:
        reached[sync.latest] = may_differ or reached.get(sync.latest, False)


def forget_failed_backward() -> None:
    if not torch_private.in_backward_pass():
        context().get(_Gradients).reached = None
        double_backward.forget_units()


def _end_backward() -> None:
    state = context().get(_Gradients)
    reached, state.reached = state.reached or {}, None
    for sync, may_differ in reached.items():
        sync._end_backward(may_differ)


def _mark(gradients: list[Any], reason: str | None) -> None:
    for gradient in gradients:
        if isinstance(gradient, DTensor):
            gradient.record.unsynced = reason  # type: ignore[attr-defined]
        else:
            context().get(_Gradients).unsynced[gradient] = reason


def _after_accumulating(gradients: list[Any]) -> None:
    for gradient in gradients:
        if gradient.record.private is not None:
            raise ShardfitError(
                f"a backward pass adds to {gradient.record.name}, which {gradient.record.copy.line} has given other "
                f"values on each rank. {full_copies.SAME_ON_EVERY_RANK}"
            )
    full_copies.refresh_together(gradients)


def unsynced_reason(tensor: Any) -> str | None:
    if not isinstance(tensor, DTensor):
        return context().get(_Gradients).unsynced.get(tensor) if isinstance(tensor, torch.Tensor) else None
    weight: ShardRecord = tensor.record  # type: ignore[attr-defined]
    sync = weight.gradient_of and weight.gradient_of.sync
    return _IN_HOOK if sync and sync.is_ddp and torch_private.in_backward_pass() else weight.unsynced


def require_averaged(tensors: Iterable[Any], action: str) -> None:
    for tensor in tensors:
        if reason := unsynced_reason(tensor):
            name = tensor.record.name if hasattr(tensor, "record") else "a gradient"
            raise ShardfitError(
                f"{script_line()} {action} {name}, which under DDP is each rank's own here, and on sharded ranks is "
                f"the average: {reason}, or use --layout replicate."
            )
