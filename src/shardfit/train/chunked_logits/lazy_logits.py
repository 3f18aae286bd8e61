"""A tensor of logits that has no memory until something needs all of them at once.

To autograd it is an ordinary result of the head, with a correct backward pass. So whatever gets hold of it, by any way,
sees the right values and gives the right gradients. The functions of `operations.py` go past it, to its expression.
Their backward pass still visits its node, with no gradient, so hooks run when and as often as for an ordinary tensor.
"""

import contextlib
import hashlib
import math
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from shardfit import torch_private
from shardfit.distributed.context import context
from shardfit.spec.errors import ShardfitError
from shardfit.spec.frames import calling_line, script_line
from shardfit.spec.job import current_assignment
from shardfit.spec.notices import announce, say
from shardfit.spec.sizes import format_size
from shardfit.train.chunked_logits.expression import Dependency, Leaf
from shardfit.train.chunked_logits.matrix import Matrix, saved_values

# For each leaf of an expression: its tensor, and how often that had been written to.
Operands = dict[Leaf, tuple[Tensor, int]]
# The `axis` of a view that has no dimension for the vocabulary, such as `x[..., 5]` or `x.view(-1)`.
NO_AXIS = -1
_HOOKS_PASSES = ("torch.distributed.", "shardfit.")  # their hooks learn when a backward pass begins, and read nothing


@dataclass
class Storage:
    """What logits and their views have in common."""

    values: Tensor | None = None  # once they have been computed, with the first tensor's shape and strides
    full: Tensor | None = None  # the same memory, as autograd knows it
    was_bypassed: bool = False  # something with a gradient was computed, and not from `full`
    is_watched: bool = False  # the script wants the gradient of `full`
    views: list["weakref.ref[LazyLogits]"] = field(default_factory=list)
    partial_writes: int = 0


class Window(NamedTuple):
    """The part of the first tensor's matrix that a view shows."""

    rows: Tensor | None  # None for all, in their order
    columns: range


class _Reported(set[str]):
    """A component of the context: what has been noted, such as each line that needs the whole logits."""


class LazyLogits(Tensor):
    matrix: Matrix  # its rows are in the order of this tensor's dimensions, less `axis`
    operands: Operands
    dependency: Operands  # empty, or the leaf by which a result depends on this tensor's node
    axis: int  # the vocabulary's
    like: Tensor  # on the meta device, with the strides of the tensor that this one stands for
    memory: Storage
    base: "LazyLogits | None"  # of a view
    window: Window
    stacked: "tuple[int, list[LazyLogits]] | None"  # the dimension and the parts of a result of `torch.stack`
    has_views = False
    _saved_tensor_hook: object
    _own_node: object
    _full: Tensor | None

    @classmethod
    def of(
        cls,
        matrix: Matrix,
        operands: Operands,
        like: Tensor,
        axis: int,
        view: "tuple[LazyLogits, Window] | None" = None,
    ) -> Self:
        """It needs a gradient if an operand does."""
        tensor = torch_private.make_wrapper(cls, like, matrix.device)
        if view is None:
            tensor.base, tensor.memory, tensor.window = None, Storage(), Window(None, range(like.shape[axis]))
        else:
            tensor.base, tensor.memory, tensor.window = view[0].first, view[0].memory, view[1]
            tensor.memory.views.append(weakref.ref(tensor))
        tensor.like, tensor.axis, tensor._full = like, axis, None
        tensor._saved_tensor_hook = torch_private.saved_tensor_hook()
        tensor.rewrite(matrix, operands)
        return tensor

    def rewrite(self, matrix: Matrix, operands: Operands) -> None:
        """Give it other values, and their history, as a write in place does."""
        self.matrix, self.dependency, self.stacked = matrix, {}, None
        self.operands = {leaf: operand for leaf, operand in operands.items() if not isinstance(leaf, Dependency)}
        if torch.is_grad_enabled() and any(value.requires_grad for value, _ in self.operands.values()):
            with torch_private.without_subclass_functions():
                _, empty = _StandIn.apply(self, list(operands), *tensors_of(operands).values())
            self.dependency = {Dependency(): (empty, 0)}
        self._own_node = _node_of(self)

    @property
    def first(self) -> "LazyLogits":
        return self if self.base is None else self.base

    @property
    def width(self) -> int:
        return len(self.window.columns)

    @property
    def leading_shape(self) -> torch.Size:
        return self.like.shape[: self.axis] + self.like.shape[self.axis + 1 :]

    @property
    def is_by_rows(self) -> bool:
        """Whether the vocabulary is its last dimension."""
        return self.axis != NO_AXIS and self.axis == self.like.ndim - 1

    @property
    def is_small(self) -> bool:
        """No larger than the copy of the head's weight that it holds."""
        return self.like.numel() <= math.prod(self.matrix.head_shape)

    @property
    def is_lazy(self) -> bool:
        """Not once an autograd function has returned it, since the expression knows nothing of that function.

        Nor in a checkpoint that began later: its second run must do the same, whatever has happened in between.
        """
        is_inside = torch_private.saved_tensor_hook() not in (None, self._saved_tensor_hook)
        return self.memory.values is None and _node_of(self) is self._own_node and not is_inside

    def current_operands(self) -> Operands:
        if any(torch_private.write_count(value) != count for value, count in self.operands.values()):
            _refuse("uses logits after a tensor that they are computed from was changed in place")
        return self.operands

    def full(self, reason: str) -> Tensor:
        """An ordinary tensor, which stands for this one from now on."""
        if _node_of(self) is not self._own_node:
            values = None if self.memory.values is None else self.values_for(reason)
            self.memory, self.base, self._full, self._own_node = Storage(values), None, None, _node_of(self)
        if self._full is None:
            first = self.first
            with torch.inference_mode(False), torch.enable_grad():
                if self.memory.full is None:
                    self.memory.full = _Link.apply(first, [first.values_for(reason)])
                full = self.memory.full if self._own_node or first is self else self.memory.full.detach()
                self._full = full if first is self else self._view_of(full)
        return self._full

    def values_for(self, reason: str | None) -> Tensor:
        """Outside autograd. With a reason, the script is told."""
        first = self.first
        if self.memory.values is None:
            if reason and not first.is_small:
                _report(first.like.nbytes, reason)
            with torch.inference_mode(False):
                values = first.shaped(first.matrix.compute(tensors_of(first.current_operands()))[0])
                if values.stride() != first.like.stride():
                    values = torch.empty_like(first.like, device=values.device).copy_(values)
            self.memory.values = values.data
            if first._own_node is None:
                first.operands = {}
        return self.memory.values if first is self else self._view_of(self.memory.values)

    def shaped(self, rows: Tensor) -> Tensor:
        """A view of its matrix's values that has its shape."""
        if self.axis == NO_AXIS:
            return rows.view(self.like.shape)
        return rows.view(*self.leading_shape, self.width).movedim(-1, self.axis)

    def _view_of(self, first: Tensor) -> Tensor:
        return first.as_strided(self.like.shape, self.like.stride(), self.like.storage_offset())

    @staticmethod
    @torch.compiler.disable
    def pass_to(function: type, apply: Callable[[Sequence[object]], Any], args: Sequence[object]) -> Any:
        """Apply an autograd function to arguments among which are lazy logits. It may hand them to any kernel."""
        if function in (_Link, _StandIn):
            return apply(args)
        # DDP only wants each of its outputs to depend on all of them, and gives back copies.
        lazy = {
            place: value
            for place, value in enumerate(args)
            if torch_private.is_ddps_sink(function) and isinstance(value, LazyLogits) and value.is_lazy
            if value.axis != NO_AXIS
        }
        given = [
            value.full(function.__name__) if isinstance(value, LazyLogits) and place not in lazy else value
            for place, value in enumerate(args)
        ]
        for place, logits in lazy.items():
            given[place] = next(iter(tensors_of(logits.dependency).values()), None)
        results = apply(given)
        if not lazy:
            return results
        results = list(results)
        for place, logits in lazy.items():
            if (empty := results[place - len(args)]) is not None:
                operands = logits.current_operands() | {Dependency(): (empty, 0)}
                logits.memory.was_bypassed = True
                results[place - len(args)] = logits.of(
                    logits.matrix, operands, torch.empty_like(logits.like), logits.axis
                )
            else:
                results[place - len(args)] = logits
        return tuple(results)

    def watch_gradient(self) -> None:
        """For a caller that wants it. Only what is computed from `full` adds to it."""
        is_bypassed = self.memory.was_bypassed or (self.has_views and self.base is not None)
        if is_bypassed and self._own_node is not None:
            _refuse("asks for the gradient of logits that have already been used")
        self.memory.is_watched = True

    def require_no_views(self) -> None:
        if self.has_views:
            _refuse("assigns `.data` of logits from which a view was taken")

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        handle: RemovableHandle
        if not sys._getframe(1).f_globals.get("__name__", "").startswith(_HOOKS_PASSES):
            self.watch_gradient()
            handle = self.full("register_hook").register_hook(hook)
            return handle
        with torch_private.without_subclass_functions():
            handle = Tensor.register_hook(self, hook)
        return handle

    def as_plain_tensor(self) -> Tensor:
        return self.full(".data =").detach()

    def as_subclass(self, cls: Any) -> Any:
        return self.full("as_subclass").as_subclass(cls)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For callers that pass by `__torch_function__`. Autograd has already recorded the operator."""

        def values(tensor: LazyLogits) -> Tensor:
            memory, full = tensor.memory, tensor.memory.full
            if full is not None and full.requires_grad and (memory.is_watched or torch_private.write_count(full)):
                _refuse("hands logits that have a hook, or were changed in place, to code such as TorchScript")
            memory.was_bypassed |= tensor._own_node is not None
            return tensor.values_for(op.overloadpacket.__name__)

        args, kwargs = torch_private.map_only(LazyLogits, values, (args, kwargs or {}))
        return op(*args, **kwargs)


class _StandIn(torch.autograd.Function):
    """Gives lazy logits their node, and returns them with the empty tensor of a `Dependency`."""

    @staticmethod
    def forward(ctx: Any, logits: LazyLogits, leaves: list[Leaf], *values: Tensor) -> tuple[Tensor, Tensor]:
        ctx.matrix, ctx.leaves, ctx.axis, ctx.width = logits.matrix, leaves, logits.axis, logits.width
        ctx.save_for_backward(*values)
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(logits)
        return logits, torch.empty(0, dtype=torch.float32, device=logits.matrix.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: Tensor | None) -> Any:
        if gradient is None:
            return (None,) * (2 + len(ctx.leaves))
        rows = (gradient if ctx.axis == NO_AXIS else gradient.movedim(ctx.axis, -1)).reshape(-1, ctx.width)
        return None, None, *ctx.matrix.backward(saved_values(ctx), [rows])


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: LazyLogits, values: list[Tensor]) -> Tensor:
        return values[0].data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def tensors_of(operands: Operands) -> dict[Leaf, Tensor]:
    return {leaf: value for leaf, (value, _) in operands.items()}


def _node_of(tensor: Tensor) -> object:
    with torch_private.without_subclass_functions():
        return tensor.grad_fn


def _report(size: int, reason: str) -> None:
    line = calling_line() or script_line()
    note_once(f"{line} needs the whole logits ({format_size(size)}), for {reason}. They are not chunked there", line)


def note_once(note: str, key: str | None = None) -> None:
    """Any rank may be the only one that chunks its logits. The first of a node to come here speaks."""
    if (key := key or note) in (reported := context().get(_Reported)):
        return
    reported.add(key)
    if (assignment := current_assignment()) is None:
        announce(f"note: {note}")
        return
    with contextlib.suppress(FileExistsError):
        Path(assignment.mailbox, f"logits-{hashlib.sha1(key.encode()).hexdigest()}").touch(exist_ok=False)
        say(f"note: {note}")


def _refuse(action: str) -> NoReturn:
    raise ShardfitError(f"{script_line()} {action}, and these logits are chunked. Use --logits whole.")
