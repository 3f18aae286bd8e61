"""A matrix with one row for each token, as an expression from which any of its rows can be computed alone.

An expression holds no tensor. Its leaves are keys into `Values`, so that autograd can save and free the tensors as it
does any operator's.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardfit import torch_private
from shardfit.train.piecewise_gradients import gradients_of, sum_dtype

_PARTS = 8  # in which a 16-bit gradient is added to its float32 sum, so that it never takes a weight's memory


class Expression:
    depth = 0
    is_scratch = False  # its value is new memory that no backward pass reads, so its only user may overwrite it
    is_pointwise = False  # each entry follows from the same entry of the logits, so some columns can be computed alone

    def compute(self, chunk: "Evaluation", rows: Tensor) -> Any:
        raise NotImplementedError

    def before_log_softmax(self) -> "Expression | None":
        """The expression of which this one is the log-softmax, if it is one."""
        return None


Values = Mapping["Leaf", Tensor]


class Leaf(Expression):
    def __init__(self, is_pointwise: bool = False) -> None:
        self.is_pointwise = is_pointwise
        self.gradient_sum: GradientSum | None = None


class Shared(Leaf):
    """A tensor that is the same for every row."""

    def compute(self, chunk: "Evaluation", rows: Tensor) -> Tensor:
        return chunk.tracked(chunk.values[self], lambda gradient: chunk.sum_for(self).add_(gradient))


class PerRow(Leaf):
    """A tensor with an entry for each row."""

    def compute(self, chunk: "Evaluation", rows: Tensor) -> Tensor:
        value = chunk.values[self].index_select(0, rows)
        return chunk.tracked(value, lambda gradient: chunk.sum_for(self).index_add_(0, rows, gradient))


class Dependency(Leaf):
    """An empty tensor that is never read. Through it, a backward pass visits a lazy tensor's node, and its hooks."""


class EarlyGradients(dict[Leaf, Tensor]):
    """Those that a loss has taken in its forward pass, and holds until its backward pass."""


class GradientSum:
    """One sum for all uses of a head's input or weight in a backward pass, where autograd would take one from each."""

    def __init__(self, device: torch.device) -> None:
        self._queue, self._by_pass = _queue_of(device), dict[int, Tensor]()
        self.early: weakref.ref[EarlyGradients] | None = None

    def accepts(self, device: torch.device) -> bool:
        """Only autograd orders the work of different streams."""
        return _queue_of(device) == self._queue

    def take(self) -> Tensor | None:
        return self._by_pass.pop(torch_private.backward_pass_id(), None)

    def add(self, gradient: Tensor) -> None:
        earlier, key = self.take(), torch_private.backward_pass_id()
        self._by_pass[key] = gradient if earlier is None else earlier.add_(gradient)
        torch_private.call_after_backward(functools.partial(self._drop, key))  # if the pass does not want it

    def _drop(self, key: int) -> None:
        self._by_pass.pop(key, None)


def _queue_of(device: torch.device) -> object:
    return torch.cuda.current_stream(device) if device.type == "cuda" else device


class _SameEntries(Expression):
    def __init__(self, source: Expression) -> None:
        self.source, self.depth = source, source.depth + 1
        self.is_scratch, self.is_pointwise = source.is_scratch, source.is_pointwise


class Selection(_SameEntries):
    """The rows of another expression, in another order or only some of them."""

    def __init__(self, source: Expression, positions: PerRow) -> None:
        super().__init__(source)
        self.positions = positions

    def compute(self, chunk: "Evaluation", rows: Tensor) -> Any:
        return chunk.value_of(self.source, chunk.value_of(self.positions, rows))

    def before_log_softmax(self) -> Expression | None:
        return (inner := self.source.before_log_softmax()) and Selection(inner, self.positions)


class Detached(_SameEntries):
    def compute(self, chunk: "Evaluation", rows: Tensor) -> Any:
        return chunk.value_of(self.source, rows).detach()

    def before_log_softmax(self) -> Expression | None:
        return (inner := self.source.before_log_softmax()) and Detached(inner)


class Concatenation(Expression):
    """The rows of several expressions, one after the other."""

    def __init__(self, parts: Sequence[Expression], lengths: Sequence[int]) -> None:
        self.parts, self.lengths, self.depth = parts, lengths, max(part.depth for part in parts) + 1

    def compute(self, chunk: "Evaluation", rows: Tensor) -> Tensor:
        places, values, start = [], [], 0
        for part, length in zip(self.parts, self.lengths, strict=True):
            place = ((rows >= start) & (rows < start + length)).nonzero().squeeze(1)
            if len(place) or not len(rows):
                places.append(place)
                values.append(chunk.value_of(part, rows[place] - start))
            start += length
        return values[0] if len(values) == 1 else torch.cat(values).index_select(0, torch.cat(places).argsort())


class Constant(Expression):
    def __init__(self, value: Shared, width: int) -> None:
        self.value, self.width = value, width

    def compute(self, chunk: "Evaluation", rows: Tensor) -> Tensor:
        return chunk.values[self.value].repeat(len(rows), self.width)


class Projection(Expression):
    """A linear layer. Its weight's gradient is summed in place, where autograd would make one for each chunk."""

    is_scratch = is_pointwise = True

    def __init__(self, has_bias: bool) -> None:
        self.input, self.weight, self.bias = PerRow(), Shared(), Shared() if has_bias else None

    def compute(self, chunk: "Evaluation", rows: Tensor) -> Tensor:
        input, weight = chunk.value_of(self.input, rows), chunk.values[self.weight]
        bias = chunk.value_of(self.bias, rows) if self.bias else None
        with autocast_as(input.device.type, None):
            if chunk.columns is not None:
                return self._entries(chunk, chunk.columns, input, bias)
            if chunk.sums is None or not weight.requires_grad:
                return torch.nn.functional.linear(input, weight, bias)
            output = torch.nn.functional.linear(input, weight.detach(), bias)

        def add(gradient: Tensor) -> None:
            if (total := chunk.sum_for(self.weight)).dtype == gradient.dtype:
                total.addmm_(gradient.T, input)
            else:
                for part, columns in zip(total.chunk(_PARTS), gradient.chunk(_PARTS, 1), strict=True):
                    part.add_(columns.T @ input)

        chunk.consumers.append((output if output.requires_grad else output.requires_grad_(), add))
        return output

    def _entries(self, chunk: "Evaluation", columns: Tensor, input: Tensor, bias: Tensor | None) -> Tensor:
        def add(gradient: Tensor) -> None:
            total = chunk.sum_for(self.weight)
            total.index_put_((columns,), gradient.to(total.dtype), accumulate=True)

        weights = chunk.tracked(chunk.values[self.weight][columns], add)
        output = torch.bmm(weights, input.unsqueeze(2)).squeeze(2)
        if bias is None:
            return output
        wide = torch.promote_types(bias.dtype, torch.float32)  # in which the gradients of equal columns are summed
        return (output + bias.to(wide)[columns]).to(output.dtype)


class Call(Expression):
    """A torch function that treats each row on its own. It runs under the modes that were on when it was written."""

    def __init__(self, func: Callable[..., Any], args: Sequence[object], kwargs: Mapping[str, object], device: str):
        self._func, self._args, self._kwargs = func, tuple(args), dict(kwargs)
        self._device, self._autocast, self._has_grad = device, _autocast_dtype(device), torch.is_grad_enabled()
        self.sources = [value for value in (*args, *kwargs.values()) if isinstance(value, Expression)]
        self.depth = max((source.depth for source in self.sources), default=0) + 1

    def compute(self, chunk: "Evaluation", rows: Tensor) -> Any:
        values = {id(source): chunk.value_of(source, rows) for source in self.sources}
        args = [values.get(id(value), value) for value in self._args]
        kwargs = {name: values.get(id(value), value) for name, value in self._kwargs.items()}
        with autocast_as(self._device, self._autocast), torch.set_grad_enabled(self._has_grad and chunk.has_grad):
            return self._func(*args, **kwargs)


class LogSoftmax(Expression):
    def __init__(self, source: Expression) -> None:
        self.source, self.depth = source, source.depth + 1

    def compute(self, chunk: "Evaluation", rows: Tensor) -> Tensor:
        value: Tensor = chunk.value_of(self.source, rows)
        with autocast_as(value.device.type, None):
            return value.log_softmax(-1)

    def before_log_softmax(self) -> Expression:
        return self.source


def _autocast_dtype(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def autocast_as(device: str, dtype: torch.dtype | None) -> contextlib.AbstractContextManager[object]:
    """Without a type, it is off."""
    if dtype is None and not torch.is_autocast_enabled(device):
        return contextlib.nullcontext()
    return torch.autocast(device, dtype, enabled=dtype is not None, cache_enabled=False)


class Evaluation:
    """One evaluation of an expression, in which no node is computed twice for the same rows."""

    def __init__(self, values: Values, sums: dict[Leaf, Tensor] | None = None) -> None:
        """With `sums`, the graph ends at the leaves, and `add_gradients` adds their gradients there."""
        self.values, self.sums, self.has_grad = values, sums, torch.is_grad_enabled()
        self.consumers: list[tuple[Tensor, Callable[[Tensor], object]]] = []
        self.columns: Tensor | None = None  # for each row, the only ones that a pointwise expression is to compute
        self._known: dict[tuple[Expression, int], tuple[Any, Tensor]] = {}

    def evaluate(self, node: Expression, rows: Tensor) -> tuple[Tensor, ...]:
        try:
            result = self.value_of(node, rows)
        finally:
            self._known.clear()
        return (result,) if isinstance(result, Tensor) else tuple(result)

    def value_of(self, node: Expression, rows: Tensor) -> Any:
        if (key := (node, id(rows))) not in self._known:
            self._known[key] = node.compute(self, rows), rows  # which keeps the id from being used again
        return self._known[key][0]

    def tracked(self, value: Tensor, consume: Callable[[Tensor], object]) -> Tensor:
        if self.sums is not None and value.requires_grad:
            self.consumers.append((value := value.detach().requires_grad_(), consume))
        return value

    def sum_for(self, leaf: Leaf) -> Tensor:
        """A sum over all rows is in float32 at least, as that inside one matrix product would be."""
        assert self.sums is not None
        if leaf not in self.sums:
            like = self.values[leaf]
            dtype = sum_dtype(like.dtype) if isinstance(leaf, Shared) else like.dtype
            self.sums[leaf] = like.new_zeros(like.shape, dtype=dtype)
        return self.sums[leaf]

    def add_gradients(self, outputs: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> None:
        consumers, self.consumers = self.consumers, []
        found = gradients_of(outputs, gradients, [tensor for tensor, _ in consumers])
        with torch.no_grad():
            for (_, consume), gradient in zip(consumers, found, strict=True):
                if gradient is not None:
                    consume(gradient)
