"""What this process is doing with its sharded weights at the moment."""

import sys
import threading
from dataclasses import dataclass, field
from types import FrameType
from weakref import WeakKeyDictionary

from torch import Tensor

from shardfit import torch_private
from shardfit.distributed.context import context
from shardfit.fsdp.exec_order import ExecOrder
from shardfit.fsdp.shard_record import ShardRecord


@dataclass
class Step:
    """An optimizer's step. All ranks have begun it. Unless it is elementwise, they compare their writes at its end."""

    frame: FrameType
    writer: object
    is_elementwise: bool  # the optimizer needs no rank's rows but its own
    outer: "Step | None"  # of an optimizer that steps this one
    writes: int = 0  # the sum of their digests
    thread: int = field(default_factory=threading.get_ident)

    def is_running(self) -> bool:
        """Not after an exception, which skips the hooks that end a step."""
        frame = sys._getframe() if self.thread == threading.get_ident() else sys._current_frames().get(self.thread)
        while frame and frame is not self.frame:
            frame = frame.f_back
        return frame is not None


@dataclass
class Activity:
    writes: int = 0  # rises whenever sharded weights may have changed, which outdates any gathered copy
    step: Step | None = None  # the last, if it has not ended
    uses: int = 0  # rises whenever a unit runs or a shard is gathered
    running_units: int = 0
    exec_order: ExecOrder = field(default_factory=ExecOrder)  # of the running forward pass
    alone: bool = False  # this rank runs a model without the others, on weights that they serve
    # The tensors that have a full copy, and those whose copy is to be filled again. Both are in the order of their
    # making, which is the same on ranks that run the same code.
    copied: WeakKeyDictionary[ShardRecord, None] = field(default_factory=WeakKeyDictionary)
    outdated: WeakKeyDictionary[ShardRecord, None] = field(default_factory=WeakKeyDictionary)
    addressed: WeakKeyDictionary[ShardRecord, int] = field(default_factory=WeakKeyDictionary)  # bytes; see data_ptr.py
    # While `torch.autograd.grad` runs: for each shard that it was asked about, this rank's own gradients so far.
    collected: dict[int, list[Tensor]] = field(default_factory=dict)
    # For each backward pass and weight: the sum of the gradient's parts so far, and what the hooks have made of it.
    hooked: dict[tuple[int, ShardRecord], tuple[Tensor, Tensor]] = field(default_factory=dict)

    @property
    def in_pass(self) -> bool:
        return bool(self.running_units) or torch_private.in_backward_pass()

    @property
    def running_step(self) -> Step | None:
        """One that writes as a script does. Not during a pass that its closure makes."""
        step = self.step
        return step if step and not step.is_elementwise and not self.in_pass and step.is_running() else None


def activity() -> Activity:
    return context().get(Activity)
