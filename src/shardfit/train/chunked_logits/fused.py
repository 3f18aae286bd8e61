"""The reductions that most losses come to, in fewer passes over a chunk than torch's separate operators make.

Each is the only user of its source. It works in the source's memory where it may, and leaves its gradient there.
"""

from typing import Any

import torch
from torch import Tensor

from shardfit.train.chunked_logits.expression import Evaluation, Expression, autocast_as


class LogProbability(Expression):
    """`log_softmax(-1).gather(-1, index)`, for one index in each row."""

    def __init__(self, source: Expression, index: Expression) -> None:
        self.source, self.index = source, index

    def compute(self, chunk: Evaluation, rows: Tensor) -> Tensor:
        logits: Tensor = chunk.value_of(self.source, rows)
        index = chunk.value_of(self.index, rows)
        with autocast_as(logits.device.type, None):
            if _needs_whole_graph(chunk):
                return logits.log_softmax(-1).gather(-1, index)
            result: Tensor = _FusedLogProbability.apply(logits, index, self.source.is_scratch)
        return result


class LogSumExp(Expression):
    """For float32 or wider, and with a dimension of size 1 for the vocabulary."""

    def __init__(self, source: Expression) -> None:
        self.source = source

    def compute(self, chunk: Evaluation, rows: Tensor) -> Tensor:
        logits: Tensor = chunk.value_of(self.source, rows)
        if _needs_whole_graph(chunk):
            return logits.logsumexp(-1, keepdim=True)
        result: Tensor = _FusedLogSumExp.apply(logits, self.source.is_scratch)
        return result


class Entries(Expression):
    """`gather(-1, index)` of a pointwise expression. Its backward pass reads only those rows of the weight.

    The forward pass computes all columns: another kernel rounds otherwise, and a script may compare entry and row.
    """

    def __init__(self, source: Expression, index: Expression) -> None:
        self.source, self.index = source, index

    def compute(self, chunk: Evaluation, rows: Tensor) -> Any:
        index = chunk.value_of(self.index, rows)
        if chunk.sums is None:
            return chunk.value_of(self.source, rows).gather(-1, index)
        chunk.columns = index
        return chunk.value_of(self.source, rows)


def _needs_whole_graph(chunk: Evaluation) -> bool:
    """For a gradient of the gradient."""
    return chunk.has_grad and chunk.sums is None


def _buffer_for(logits: Tensor, is_scratch: bool) -> Tensor:
    return logits.detach() if is_scratch and logits.is_contiguous() else logits.new_empty(logits.shape)


class _FusedLogProbability(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, index: Tensor, is_scratch: bool) -> Tensor:
        all_columns = torch.log_softmax(logits.detach(), -1, out=_buffer_for(logits, is_scratch))
        picked = all_columns.gather(-1, index)
        ctx.save_for_backward(all_columns, index, picked)
        return picked

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        all_columns, index, picked = ctx.saved_tensors
        # In 16 bits, 1 - p would lose its digits for a token that is all but certain.
        return all_columns.exp_().scatter_(-1, index, picked.expm1()).mul_(-gradient), None, None


class _FusedLogSumExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, is_scratch: bool) -> Tensor:
        largest = logits.amax(-1, keepdim=True).nan_to_num(0, 0, 0)
        terms = torch.sub(logits.detach(), largest, out=_buffer_for(logits, is_scratch)).exp_()
        total = terms.sum(-1, keepdim=True)
        ctx.save_for_backward(terms, total)
        return total.log() + largest

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        terms, total = ctx.saved_tensors
        return terms.mul_(gradient / total), None
