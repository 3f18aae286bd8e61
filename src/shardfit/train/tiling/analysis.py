"""Whether one call of a module gives the same in tiles, whether that is worth it, and in how many."""

import contextlib
import gc
import itertools
import random
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from shardfit import torch_private
from shardfit.train.generator_state import GeneratorState, rewind
from shardfit.train.piecewise_gradients import own_graph, sum_dtype
from shardfit.train.tiling.call import ModuleCall, Slot
from shardfit.train.tiling.module_state import ModuleState, is_constant
from shardfit.train.tiling.rows import NotRowWiseError, Rows, Total, require
from shardfit.train.tiling.tiles import Output, Tiling
from shardfit.train.tiling.tracer import Formulas, Memory, ShapeOnly, TensorFacts, Tracer

NOTHING_TO_SAVE = "holds little beside its input and its output"
_LEAST_VECTORS = 16  # of a tile
_MOST_TILES = 16  # more would save little beside the rest of a block, and each costs time, in a trace too


@dataclass(frozen=True)
class Obstacle:
    """Why a call runs whole."""

    reason: str  # completes "the module ..."
    saves_too_little: bool = False  # of an MLP or a norm that could be tiled


def most_tiles(inputs: Sequence[Tensor]) -> int:
    """A tile has half as many vectors as each has numbers, or reading the weights would cost more than using them."""
    if not inputs or (main := max(inputs, key=Tensor.numel)).ndim < 2 or not main.numel():
        return 0
    vectors, width = main.numel() // main.shape[-1], main.shape[-1]
    return min(_MOST_TILES, vectors // max(_LEAST_VECTORS, width // 2), max(main.shape[:-1]) // 2)


def analyze(call: ModuleCall, tensors: list[Tensor]) -> Tiling | Obstacle:
    """The module and the random state are left as they were."""
    made: list[weakref.ref[Tensor]] = []
    with torch.inference_mode(False), torch.compiler.set_stance("force_eager"):
        leaves = [
            t.detach().requires_grad_() if call.has_grad and t.requires_grad else t if n < call.inputs else None
            for n, t in enumerate(tensors)
        ]
        with call.using(leaves):
            state = ModuleState(call.module)
            try:
                require(not state.has_iterator, "holds an iterator")
                with _without_randomness(state.generators):
                    verdict = _Analysis(call, leaves, made).decide()
            except NotRowWiseError as error:
                verdict = Obstacle(str(error))
            except Exception as error:  # if it is no fault of the analysis, the real call will raise it again
                verdict = Obstacle(f"raises {type(error).__name__} on a tile or on a tensor without values")
            finally:
                has_kept_tensors = _are_alive(made)
                state.restore()
    if has_kept_tensors:
        _remove_from_lists(made)
        return Obstacle("keeps a tensor")
    return verdict


@dataclass
class _Run:
    result: Any  # with a `Slot` for each tensor
    outputs: list[Output]
    has_gradient: tuple[bool, ...]
    formulas: list[int]
    temporary_bytes: int


class _Analysis:
    def __init__(self, call: ModuleCall, leaves: list[Tensor | None], made: list[weakref.ref[Tensor]]) -> None:
        self._call, self._leaves, self._made, self._formulas = call, leaves, made, Formulas()
        self._inputs = [leaf for leaf in leaves[: call.inputs] if leaf is not None]
        main = max(self._inputs, key=Tensor.numel)
        self._length = max(main.shape[:-1])
        dim = max(d for d in range(main.ndim - 1) if main.shape[d] == self._length)
        self._dims = [_dimension_of_rows(tensor, self._length, dim) for tensor in self._inputs]
        self._dims += [None] * (len(leaves) - call.inputs)

    def decide(self) -> Tiling | Obstacle:
        whole = self._run(self._length)
        input_bytes = sum(t.nbytes for t, dim in zip(self._inputs, self._dims, strict=False) if dim is not None)
        output_bytes = sum(output.like.nbytes for output in whole.outputs)
        sum_bytes = sum(
            leaf.numel() * sum_dtype(leaf.dtype).itemsize
            for leaf, dim, has_gradient in zip(self._leaves, self._dims, whole.has_gradient, strict=True)
            if leaf is not None and dim is None and has_gradient
        )
        if whole.temporary_bytes <= max(input_bytes + output_bytes, sum_bytes):
            has_weights = len(self._leaves) > self._call.inputs
            return Obstacle(NOTHING_TO_SAVE, saves_too_little=has_weights and whole.temporary_bytes > 0)
        # A tile's temporary tensors then take about as much as the whole input.
        count = min(most_tiles(self._inputs), -(-whole.temporary_bytes // input_bytes))
        edges = [self._length * number // count for number in range(count + 1)]
        tiles = [(start, stop - start) for start, stop in itertools.pairwise(edges)]
        # What the first run has set, as a flag for a warning, any call would. Later runs must change nothing.
        state = ModuleState(self._call.module)
        for length in {length for _, length in tiles}:
            tile = self._run(length)
            require(not state.has_changed(), "writes to an attribute or a variable")
            is_same = (tile.formulas, tile.has_gradient) == (whole.formulas, whole.has_gradient)
            require(is_same and repr(tile.result) == repr(whole.result), "depends on the number of rows")
            require(_per_row(tile.outputs) == _per_row(whole.outputs), "depends on the number of rows")
        return Tiling(tiles, self._dims, whole.has_gradient, whole.outputs, whole.result)

    def _run(self, length: int) -> _Run:
        shared = [leaf for leaf, dim in zip(self._leaves, self._dims, strict=True) if leaf is not None and dim is None]
        tracer = Tracer(self._call.module, self._formulas, shared, self._call.has_grad)
        try:
            tensors = [self._stand_in(tracer, number, length) for number in range(len(self._leaves))]
            with own_graph(), tracer.watching():
                result = self._call.run(tensors)
            return self._describe(tracer, tensors, result)
        finally:
            self._made += [weakref.ref(t.tensor) for t in tracer.known.values() if isinstance(t.tensor, ShapeOnly)]
            tracer.known.clear()

    def _stand_in(self, tracer: Tracer, number: int, length: int) -> Tensor | None:
        leaf, dim = self._leaves[number], self._dims[number]
        if leaf is None or dim is None:
            return leaf
        like = torch.empty_like(_on_meta(leaf).narrow(dim, 0, length))
        formula = self._formulas.of("input", number)
        tensor = tracer.add(like, leaf.device, Rows(dim, length), formula, Memory(is_own=False))
        return tensor.requires_grad_(leaf.requires_grad)

    def _describe(self, tracer: Tracer, tensors: list[Tensor | None], result: object) -> _Run:
        returned = torch_private.leaves(result)
        require(all(isinstance(value, ShapeOnly) or is_constant(value) for value in returned), "returns more than rows")
        found = [tracer.traced(value) for value in returned if isinstance(value, Tensor)]
        require(all(isinstance(t.kind, Rows) and t.kind.order is None for t in found), "returns more than rows")
        memories = {traced.memory for traced in found if traced.memory.is_own}
        require(found and len(memories) == len(found), "returns an input, or a tensor twice")
        temporary = {traced.memory for traced in tracer.known.values()} - memories
        outputs = [
            Output(torch.empty_like(_on_meta(t.tensor)), t.tensor.device, t.kind, t.tensor.requires_grad) for t in found
        ]
        nodes = _graph_of([traced.tensor for traced in found])
        reached = {id(getattr(node, "variable", None)) for node in nodes}
        formulas = [tracer.formula(traced.tensor) for traced in found]
        formulas += self._check_custom_gradients(tracer, [n for n in nodes if isinstance(n, BackwardCFunction)])
        numbers = itertools.count()
        template = torch_private.map_only(Tensor, lambda _: Slot(next(numbers)), result)
        has_gradient = tuple(tensor is not None and id(tensor) in reached for tensor in tensors)
        return _Run(template, outputs, has_gradient, formulas, sum(memory.size for memory in temporary))

    def _check_custom_gradients(self, tracer: Tracer, nodes: list[Any]) -> list[int]:
        """An autograd function's `backward` is free to mix rows that its `forward` keeps apart."""
        known, formulas, tracer.in_backward = list(tracer.known.values()), [], True
        for node in nodes:
            results = [traced for traced in known if traced.tensor.grad_fn is node]
            require(results, "overwrites the result of an autograd function")
            gradients = {traced.tensor.output_nr: self._gradient_of(tracer, traced) for traced in results}
            with torch.no_grad(), tracer.watching():
                returned = torch_private.leaves(torch_private.run_custom_backward(node, gradients))
            for gradient in (value for value in returned if isinstance(value, Tensor)):
                require(isinstance(tracer.traced(gradient).kind, Rows | Total), "has a gradient for each call")
                formulas.append(tracer.formula(gradient))
        return sorted(set(formulas))

    def _gradient_of(self, tracer: Tracer, traced: TensorFacts) -> Tensor:
        formula, like = self._formulas.of("gradient", traced.formula), torch.empty_like(_on_meta(traced.tensor))
        return tracer.add(like, traced.tensor.device, traced.kind or Total(), formula, Memory())


def _dimension_of_rows(tensor: Tensor, length: int, usual: int) -> int | None:
    """A guess. If it is wrong, the runs will not agree."""
    dims = [dim for dim, size in enumerate(tensor.shape) if size == length]
    return usual if usual in dims else next(iter(dims), None)


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _per_row(outputs: list[Output]) -> list[object]:
    return [(o.by_row(o.like).select(o.rows.dim + 1, 0).shape, o.rows.dim, o.requires_grad) for o in outputs]


def _graph_of(outputs: list[Tensor]) -> list[Any]:
    nodes: dict[Any, None] = {}
    waiting: list[Any] = [output.grad_fn for output in outputs]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes[node] = None
            waiting += [following for following, _ in node.next_functions]
    return list(nodes)


@contextlib.contextmanager
def _without_randomness(generators: list[object]) -> Iterator[None]:
    """torch's is refused before it is drawn. Python's and NumPy's can only be put back."""
    states = [GeneratorState(generator) for generator in (random, np.random, *generators)]
    try:
        yield
    finally:
        has_moved = rewind(states)
    require(not has_moved, "draws random numbers")


def _are_alive(made: list[weakref.ref[Tensor]]) -> bool:
    if any(reference() is not None for reference in made):
        gc.collect()
    return any(reference() is not None for reference in made)


def _remove_from_lists(made: list[weakref.ref[Tensor]]) -> None:
    """Take back what the module has appended to a list that `ModuleState` does not reach."""
    if kept := tuple(tensor for reference in made if (tensor := reference()) is not None):
        records = tuple(holder for holder in gc.get_referrers(*kept) if type(holder) is tuple)
        unwanted = set(map(id, (*kept, *records)))
        for holder in gc.get_referrers(*kept, *records):
            if isinstance(holder, list):
                holder[:] = [item for item in holder if id(item) not in unwanted]
