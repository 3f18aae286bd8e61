"""Evaluating an expression a chunk of rows at a time, and the autograd functions that do so."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardfit import torch_private
from shardfit.distributed.repeats import alike
from shardfit.train.chunked_logits.expression import (
    EarlyGradients,
    Evaluation,
    Expression,
    GradientSum,
    Leaf,
    Values,
    autocast_as,
)
from shardfit.train.piecewise_gradients import gradients_of, own_graph

_LEAST_ROWS = 16  # of a chunk
_MOST_CHUNKS = 512  # more would save little memory, and each costs time


@dataclass(frozen=True)
class Matrix:
    node: Expression
    length: int
    head_shape: tuple[int, int]  # the vocabulary and the hidden size
    device: torch.device
    is_fused: bool = False  # it takes one buffer for a chunk, where separate operators take several

    def chunks(self) -> Iterator[tuple[slice, Tensor]]:
        """Together, a chunk's buffers take about as much as the head's gradient. Smaller ones would cost time."""
        step = max(_LEAST_ROWS, self.head_shape[1] // (2 if self.is_fused else 4), -(-self.length // _MOST_CHUNKS))
        for start in alike(range(0, max(1, self.length), step)):
            stop = min(start + step, self.length)
            yield slice(start, stop), torch.arange(start, stop, device=self.device)

    @torch.no_grad()
    def compute(self, values: Values) -> tuple[Tensor, ...]:
        outputs: tuple[Tensor, ...] = ()
        for place, rows in self.chunks():
            parts = Evaluation(values).evaluate(self.node, rows)
            outputs = outputs or tuple(part.new_empty((self.length, *part.shape[1:])) for part in parts)
            for output, part in zip(outputs, parts, strict=True):
                output[place] = part
            del parts, part
        return outputs

    def backward(self, values: Values, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        """For each of `values`."""
        if torch.is_grad_enabled():  # a gradient of this gradient needs the graph of all rows
            # Through aliases, since one leaf may follow from another, which autograd then accounts for itself.
            aliases = {leaf: value.view_as(value) for leaf, value in values.items()}
            outputs = Evaluation(aliases).evaluate(self.node, torch.arange(self.length, device=self.device))
            return gradients_of(outputs, gradients, list(aliases.values()), create_graph=True)
        earlier = ((leaf, shared.take()) for leaf in values if (shared := _shared_sum(leaf, self.device)))
        sums = {leaf: total for leaf, total in earlier if total is not None}
        with _own_graph(self.device):
            for place, rows in self.chunks():
                chunk = Evaluation(values, sums)
                chunk.add_gradients(chunk.evaluate(self.node, rows), [g if g is None else g[place] for g in gradients])
        return _hand_over(sums, values)


def _shared_sum(leaf: Leaf, device: torch.device) -> GradientSum | None:
    return leaf.gradient_sum if leaf.gradient_sum and leaf.gradient_sum.accepts(device) else None


def _gradient_sums(values: Values) -> list[GradientSum]:
    return [leaf.gradient_sum for leaf, value in values.items() if leaf.gradient_sum and value.requires_grad]


def _hand_over(sums: dict[Leaf, Tensor], values: Values) -> list[Tensor | None]:
    for leaf in list(sums):
        if shared := _shared_sum(leaf, values[leaf].device):
            shared.add(sums.pop(leaf))
    return [sums.pop(leaf).to(value.dtype) if leaf in sums else None for leaf, value in values.items()]


def saved_values(ctx: Any) -> Values:
    return dict(zip(ctx.leaves, ctx.saved_tensors, strict=True))


class SummedLeaf(torch.autograd.Function):
    """The tensor of a leaf. Its backward pass runs after those of all its uses, and passes on their `GradientSum`."""

    @staticmethod
    def forward(ctx: Any, leaf: Leaf, value: Tensor) -> Tensor:
        ctx.sum, ctx.dtype = GradientSum(value.device), value.dtype
        leaf.gradient_sum = ctx.sum
        ctx.set_materialize_grads(False)
        return value.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, Tensor | None]:
        if (total := ctx.sum.take()) is None:
            return None, gradient
        return None, (total if gradient is None else total.add_(gradient)).to(ctx.dtype)


class Evaluate(torch.autograd.Function):
    """All rows of a matrix. The backward pass computes each chunk again."""

    @staticmethod
    def forward(ctx: Any, matrix: Matrix, leaves: list[Leaf], *values: Tensor) -> tuple[Tensor, ...]:
        ctx.matrix, ctx.leaves = matrix, leaves
        ctx.save_for_backward(*values)
        ctx.set_materialize_grads(False)
        return matrix.compute(dict(zip(leaves, values, strict=True)))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        if all(gradient is None for gradient in gradients):
            return (None,) * (2 + len(ctx.leaves))
        return None, None, *ctx.matrix.backward(saved_values(ctx), gradients)


class Sum(torch.autograd.Function):
    """The sum of a number for each row. It takes the gradients as it goes, so that no chunk is computed twice."""

    @staticmethod
    def suits(values: Values) -> bool:
        """Its gradients are as large as the head's weight and input, however few its rows.

        So a loop of losses holds them for the first alone, and a checkpoint, which is to hold nothing, for none.
        float16's gradients need the loss scale first, or they would underflow.
        """
        if torch_private.in_checkpoint() or any(value.dtype == torch.float16 for value in values.values()):
            return False
        return all(shared.early is None or shared.early() is None for shared in _gradient_sums(values))

    @staticmethod
    def forward(ctx: Any, matrix: Matrix, leaves: list[Leaf], *values: Tensor) -> Tensor:
        ctx.matrix, ctx.leaves, ctx.sums, parts = matrix, leaves, EarlyGradients(), []
        for shared in _gradient_sums(dict(zip(leaves, values, strict=True))):
            shared.early = weakref.ref(ctx.sums)
        ctx.save_for_backward(*values)
        ctx.set_materialize_grads(False)
        with _own_graph(matrix.device):
            for _, rows in matrix.chunks():
                chunk = Evaluation(dict(zip(leaves, values, strict=True)), ctx.sums)
                (output,) = chunk.evaluate(matrix.node, rows)
                chunk.add_gradients([output], [torch.ones_like(output)])
                parts.append(output.detach())
                del output
        ctx.dtype = parts[0].dtype
        return torch.cat(parts).sum(dtype=torch.promote_types(ctx.dtype, torch.float32))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        sums, ctx.sums = ctx.sums, None
        if gradient is None:
            return (None,) * (2 + len(ctx.leaves))
        values = saved_values(ctx)
        if sums is None or torch.is_grad_enabled():  # after `retain_graph=True`, or for `create_graph=True`
            return None, None, *ctx.matrix.backward(values, [gradient.to(ctx.dtype).expand(ctx.matrix.length)])
        for leaf in sums:
            sums[leaf].mul_(gradient.to(sums[leaf].device))
        return None, None, *_hand_over(sums, values)


@contextlib.contextmanager
def _own_graph(device: torch.device) -> Iterator[None]:
    """A chunk's graph is used at once, and is none of a surrounding checkpoint's, offload's or autocast's business."""
    with own_graph(), autocast_as(device.type, None):
        yield
