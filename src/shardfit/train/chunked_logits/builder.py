"""Making the expression of a result from those of an operation's arguments."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardfit import torch_private
from shardfit.patching.patcher import Function
from shardfit.train.chunked_logits.expression import (
    Call,
    Detached,
    Evaluation,
    Expression,
    Leaf,
    PerRow,
    Selection,
    Shared,
)
from shardfit.train.chunked_logits.lazy_logits import LazyLogits, Operands, Window, tensors_of
from shardfit.train.chunked_logits.matrix import Evaluate, Matrix, Sum


class Builder:
    """Gathers the operands of a new expression. Unless a length is given, its rows are those of `logits`."""

    def __init__(self, logits: LazyLogits, length: int | None = None) -> None:
        self.logits, self._sources = logits, list[LazyLogits]()
        self._length = logits.matrix.length if length is None else length
        self.operands: Operands = {}

    def node_for(self, tensor: Tensor) -> Expression:
        """For one that is lazy like the logits, or that can be broadcast to their leading dimensions."""
        if isinstance(tensor, LazyLogits):
            self._sources.append(tensor)
            for leaf, operand in (tensor.current_operands() | tensor.dependency).items():
                if leaf not in self.operands or operand[0].requires_grad:  # a detached one's expression blocks it
                    self.operands[leaf] = operand
            return tensor.matrix.node
        if not tensor.ndim:
            return self.leaf(Shared(is_pointwise=True), torch.clone(tensor))
        tensor = tensor[(None,) * (self.logits.like.ndim - tensor.ndim)].movedim(self.logits.axis, -1)
        width = tensor.shape[-1]
        tensor = tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]  # if it is expanded
        if type(tensor) is not Tensor or tensor.numel() < self.logits.like.numel():
            tensor = torch.clone(tensor)  # such as a learnt temperature, which a step changes
        rows = tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])
        if len(rows) == 1 and rows.requires_grad:  # whose gradient is a sum over all rows
            node: Expression = self.leaf(Shared(width == 1), rows)
            return self.call(_for_each_row, [node, self.row_numbers(), width])
        node = self.leaf(PerRow(width == 1), rows)
        if tensor.shape[:-1] != self.logits.leading_shape:
            node = self.selection(node, positions(tensor.shape[:-1], tensor.device).expand(self.logits.leading_shape))
        return node if rows.shape[1] == width else self.call(Tensor.expand, [node, -1, width])

    def row_numbers(self) -> Expression:
        return self.leaf(PerRow(), torch.arange(self._length, device=self.logits.matrix.device))

    def leaf(self, leaf: Leaf, tensor: Tensor) -> Leaf:
        self.operands[leaf] = kept(tensor)
        return leaf

    def selection(self, source: Expression, rows: Tensor) -> Expression:
        self.leaf(leaf := PerRow(), rows.reshape(-1))
        return Selection(source, leaf)

    def part(self, source: Expression, rows: Tensor | None, columns: slice | None) -> Expression:
        node = source if rows is None else self.selection(source, rows)
        return node if columns is None else self.call(Tensor.__getitem__, [node, (slice(None), columns)])

    def call(self, func: Function, args: Sequence[object], kwargs: Mapping[str, object] | None = None) -> Call:
        """Tensors among the arguments become the rows of them that a chunk needs."""
        args = [self.node_for(value) if isinstance(value, Tensor) else value for value in args]
        kwargs = {
            key: self.node_for(each) if isinstance(each, Tensor) else each for key, each in (kwargs or {}).items()
        }
        return Call(func, args, kwargs, self.logits.matrix.device.type)

    def probe(self, node: Expression, count: int = 0) -> Any:
        """The result for so many rows, which has the type, the device and the width of the real one."""
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda _: torch.empty(0)):
            rows = torch.arange(min(count, self._length), device=self.logits.matrix.device)
            result = Evaluation(tensors_of(self.operands)).value_of(node, rows)
        if any(getattr(part, "requires_grad", False) for part in (result if isinstance(result, tuple) else [result])):
            for source in self._sources:
                source.memory.was_bypassed = True
        return result

    def matrix(self, node: Expression, is_fused: bool = False) -> Matrix:
        """LoRA's own logits have a small hidden size, and their sum with the head's has the head's."""
        shape = max((each.matrix.head_shape for each in (self.logits, *self._sources)), key=math.prod)
        return dataclasses.replace(
            self.logits.matrix, node=node, length=self._length, head_shape=shape, is_fused=is_fused
        )

    def finish(self, node: Expression, has_grad: bool) -> tuple[Matrix, Operands]:
        if has_grad or not any(value.requires_grad for value, _ in self.operands.values()):
            return self.matrix(node), self.operands
        detached = {leaf: (value.detach(), count) for leaf, (value, count) in self.operands.items()}
        return self.matrix(Detached(node)), detached

    def lazy(self, node: Expression, like: Tensor, axis: int, has_grad: bool, window: Window | None = None) -> Tensor:
        """With a window, it is a view of the logits."""
        result = self.logits.of(*self.finish(node, has_grad), like, axis, window and (self.logits, window))
        # A few rows that a script keeps would each hold a copy of the head's weight.
        return result.values_for(None) if window is None and not has_grad and result.is_small else result

    def evaluate(self, node: Expression, has_grad: bool, is_fused: bool = False) -> tuple[Tensor, ...]:
        matrix, values = self.matrix(node, is_fused), tensors_of(self.operands)
        return Evaluate.apply(matrix, list(values), *values.values()) if has_grad else matrix.compute(values)

    def total(self, node: Expression, has_grad: bool, is_fused: bool = False) -> Tensor:
        """In float32 at least."""
        values = tensors_of(self.operands)
        if has_grad and Sum.suits(values):
            total: Tensor = Sum.apply(self.matrix(node, is_fused), list(values), *values.values())
            return total
        (rows,) = self.evaluate(node, has_grad, is_fused)
        return rows.sum(dtype=wide(rows.dtype))

    def unflattened(self, rows: Tensor) -> Tensor:
        """A copy, since a script may write to it, and autograd refuses that for a view of a function's result."""
        result = rows.view((*self.logits.leading_shape, *rows.shape[1:]))
        result = result if rows.ndim == 1 else result.movedim(-1, self.logits.axis)
        return result.clone(memory_format=torch.contiguous_format)


def _for_each_row(row: Tensor, rows: Tensor, width: int) -> Tensor:
    return row.expand(len(rows), width)


def kept(tensor: Tensor) -> tuple[Tensor, int]:
    """An inference tensor does not count its writes, and autograd cannot save one."""
    if tensor.is_inference():
        with torch.inference_mode(False):
            tensor = tensor.clone()
    return tensor, torch_private.write_count(tensor)


def positions(shape: Sequence[int], device: torch.device) -> Tensor:
    return torch.arange(math.prod(shape), device=device).view(shape)


def tensors_among(*arguments: object) -> list[Tensor]:
    return [leaf for leaf in torch_private.leaves(arguments) if isinstance(leaf, Tensor)]


def tracks_gradient(logits: LazyLogits) -> bool:
    return bool(logits.dependency) and torch.is_grad_enabled()


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def has_rows_of(logits: LazyLogits, tensor: Tensor) -> bool:
    """Whether `node_for` can give the tensor's part of each row, of whatever width."""
    if isinstance(tensor, LazyLogits):
        return (tensor.leading_shape, tensor.axis, tensor.device) == (logits.leading_shape, logits.axis, logits.device)
    if not tensor.ndim:
        return True
    if tensor.layout != torch.strided or tensor.device != logits.device or tensor.ndim > logits.like.ndim:
        return False
    shape = (1,) * (logits.like.ndim - tensor.ndim) + tensor.shape
    sizes = enumerate(zip(shape, logits.like.shape, strict=True))
    return all(axis == logits.axis or own in (1, size) for axis, (own, size) in sizes)


def can_broadcast_to(logits: LazyLogits, tensor: Tensor) -> bool:
    place = logits.axis - logits.like.ndim
    return has_rows_of(logits, tensor) and (tensor.ndim < -place or tensor.shape[place] in (1, logits.width))


def is_permuted(tensor: Tensor) -> bool:
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and stride]
    return strides != sorted(strides, reverse=True)
