"""Running a module on rows that have a shape and no memory, and stopping it before it does what tiles would change.

What depends on the rows is not computed. What does not, such as a cast of a weight, is. Each tensor gets a *formula*: a
number that stands for the operators and arguments that led to it, the number of rows left out. If a run on all rows and
a run on a tile end in the same formulas, then the module has not gone by how many there are.
"""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardfit import torch_private
from shardfit.simulate.shapes import Result, infer_results
from shardfit.spec.errors import ShardfitError
from shardfit.spec.frames import script_line
from shardfit.torch_private import Operator
from shardfit.train.tiling import rules
from shardfit.train.tiling.call import has_own_operators
from shardfit.train.tiling.routing import Routing
from shardfit.train.tiling.rows import NotRowWiseError, Operation, Piece, Rows, Unusable, require

aten = torch.ops.aten
_PURE_LIBRARIES = ("aten", "prim", "bitsandbytes")  # whose operators declare their writes and their randomness
_READS = frozenset(("tolist", "numpy", "__array__", "__dlpack__", "__repr__", "__format__"))
_GRAPH_ACCESS = frozenset(("register_hook", "register_post_accumulate_grad_hook", "retain_grad", "backward", "grad"))
_MEMORY_ACCESS = frozenset(("data_ptr", "untyped_storage", "storage"))
_MOST_LITERALS = 256  # of a tensor that the module makes from Python's numbers


class ShapeOnly(Tensor):
    __torch_function__ = torch_private.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, *call: Any, **named: Any) -> Any:
        raise ShardfitError(
            f"{script_line()} uses a tensor that a module kept while shardfit tried whether it can be tiled, and that "
            "has no values. Keep it in an attribute of the module, or use --tile none."
        )


@dataclass(eq=False)
class Memory:
    """What a tensor shares with its views."""

    size: int = 0  # in bytes, if it depends on the rows
    is_own: bool = True  # made during this run
    last_write: int | None = None  # its formula


@dataclass
class TensorFacts:
    tensor: Tensor
    kind: Any  # None if it does not depend on the rows
    formula: int
    memory: Memory


class Formulas:
    """For the runs that are to be compared."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._outside: list[Tensor] = []  # so that no other tensor gets the id of one

    def of(self, *terms: Hashable) -> int:
        return self._numbers.setdefault(terms, len(self._numbers))

    def of_outside(self, tensor: Tensor) -> int:
        self._outside.append(tensor)
        return self.of("outside", id(tensor))


class Tracer(torch_private.DispatchMode):
    """Of one run."""

    def __init__(self, module: nn.Module, formulas: Formulas, leaves: Sequence[Tensor], has_grad: bool) -> None:
        """`leaves` are all tensors that may get a gradient, the rows aside."""
        super().__init__()
        self.known = {id(t): TensorFacts(t, None, formulas.of_outside(t), Memory(is_own=False)) for t in leaves}
        self.in_backward = False
        self._modules, self._formulas, self._has_grad = set(module.modules()), formulas, has_grad
        self._routing = Routing(self._is_range, self.formula)
        self._ranges: set[int] = set()
        self._refusal: str | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        def before_call(module: nn.Module, args: object) -> None:
            with self.checking():
                require(module in self._modules or torch_private.runs_only_forward(module), "calls a module with hooks")

        with nn.modules.module.register_module_forward_pre_hook(before_call), _MethodGuard(self), self:
            yield
        require(self._refusal is None, str(self._refusal))  # which the module has caught

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._refusal = str(error)
            raise

    def add(self, like: Tensor, device: torch.device, kind: object, formula: int, memory: Memory) -> Tensor:
        tensor = torch_private.make_wrapper(ShapeOnly, like, device)
        torch_private.forbid_data_pointer(tensor)
        self.known[id(tensor)] = TensorFacts(tensor, kind, formula, memory)
        return tensor

    def traced(self, tensor: Tensor) -> TensorFacts:
        if id(tensor) not in self.known:
            require(not has_own_operators(type(tensor)), "uses a sharded or lazy tensor")
            require(not (self._has_grad and tensor.requires_grad), "trains a tensor that is no weight of its own")
            self.known[id(tensor)] = TensorFacts(tensor, None, self._formulas.of_outside(tensor), Memory(is_own=False))
        return self.known[id(tensor)]

    def formula(self, tensor: Tensor) -> int:
        traced = self.traced(tensor)
        write = traced.memory.last_write
        return traced.formula if write is None else self._formulas.of("written", traced.formula, write)

    def is_cast(self, value: Tensor, source: Tensor) -> bool:
        detached = self._formulas.of(aten.detach.default, (("self", self.formula(source)),))
        arguments = torch_private.named_arguments(aten._to_copy.default, (), {"dtype": value.dtype}) | {
            "self": detached
        }
        return self.formula(value) == self._formulas.of(aten._to_copy.default, tuple(arguments.items()))

    def __torch_dispatch__(self, op: Operator, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "profiler":
            return op(*args, **kwargs or {})
        with self.checking():
            return self._run(op, args, kwargs or {})

    def _run(self, op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        require(torch.Tag.nondeterministic_seeded not in op.tags, "draws random numbers, as dropout does")
        require(torch.Tag.data_dependent_output not in op.tags, "reads a value")
        require(torch.Tag.inplace_view not in op.tags, "changes a shape in place")
        if op is aten.lift_fresh.default:
            require(args[0].numel() <= _MOST_LITERALS, "makes a tensor from outside data")
            literal = self._formulas.of("literal", repr(args[0].tolist()), args[0].dtype)
            self.known[id(args[0])] = TensorFacts(args[0], None, literal, Memory())
        elif op.overloadpacket.__name__.startswith("new_"):  # which take only the type and the device
            args = (self._empty(args[0]), *args[1:])
        arguments = torch_private.named_arguments(op, args, kwargs)
        operands = [self.traced(leaf) for leaf in torch_private.leaves(arguments) if isinstance(leaf, Tensor)]
        aliased = [value for value, is_written in torch_private.aliased_arguments(op, args, kwargs) if is_written]
        written = [self.traced(leaf) for leaf in torch_private.leaves(aliased) if leaf is not None]
        require(all(target.memory.is_own for target in written), "writes to its input, a weight or a buffer")
        if all(operand.kind is None for operand in operands):
            return self._compute(op, args, kwargs, self._apply(op, arguments), operands, written)
        is_in_place = written == [] or (len(written) == 1 and written[0] is operands[0] and "out" not in arguments)
        require(is_in_place and all(target.kind is not None for target in written), "writes rows to another tensor")
        with torch_private.without_dispatch_modes():
            return self._follow(op, args, kwargs, arguments, operands)

    def _empty(self, like: Tensor) -> Tensor:
        tensor = torch.empty(0, dtype=like.dtype, device=like.device)
        self.known[id(tensor)] = TensorFacts(tensor, None, self._formulas.of("empty", like.dtype), Memory())
        return tensor

    def _apply(self, op: Operator, arguments: dict[str, Any]) -> int:
        def term(value: Any) -> Hashable:
            if isinstance(value, list | tuple):
                return tuple(map(term, value))
            return self.formula(value) if isinstance(value, Tensor) else value

        return self._formulas.of(op, tuple((name, term(value)) for name, value in arguments.items()))

    def _compute(
        self,
        op: Operator,
        args: Any,
        kwargs: Any,
        formula: int,
        operands: list[TensorFacts],
        written: list[TensorFacts],
    ) -> Any:
        require(op.namespace in _PURE_LIBRARIES, f"runs {op.name()}")
        require(torch.Tag.dynamic_output_shape not in op.tags or op is aten.index.Tensor, "reads a value")
        results = op(*args, **kwargs)
        for target in written:
            target.memory.last_write = formula
        for number, result in enumerate(torch_private.leaves(results)):
            if isinstance(result, Tensor) and id(result) not in self.known:
                is_view = op.is_view or op is aten._unsafe_view.default
                own = self._formulas.of(formula, number) if number else formula
                self.known[id(result)] = TensorFacts(result, None, own, operands[0].memory if is_view else Memory())
        if op is aten.arange.default or (op is aten.detach.default and self._is_range(args[0])):
            self._ranges.add(formula)
        return results

    def _is_range(self, tensor: Tensor) -> bool:
        return self.formula(tensor) in self._ranges

    def _follow(
        self, op: Operator, args: Any, kwargs: Any, arguments: dict[str, Any], operands: list[TensorFacts]
    ) -> Any:
        results = infer_results(op, args, kwargs)
        if results is None:
            raise NotRowWiseError(f"runs {op.name()}, whose shape depends on values")
        name = op.name().partition(".")[0].removeprefix("aten::").removesuffix("_")
        shapes = [tuple(result.like.shape) for result in results.tensors()]
        operation = Operation(name, arguments, [(o.tensor, o.kind) for o in operands], shapes, self.in_backward)
        kinds: Any = self._routing.follow(operation)
        kinds = kinds or rules.rule_for(operation, torch.Tag.pointwise in op.tags)(operation)
        kinds = kinds if isinstance(kinds, list) else [kinds] * len(shapes)
        device = kwargs.get("device") or next(operand.tensor.device for operand in operands if operand.kind)
        each = iter(zip(kinds, self._formulas_of(op, operation, kinds), strict=True))

        def make(result: Result) -> Tensor:
            kind, formula = next(each)
            if result.is_source and not op.is_view:
                return self._overwrite(operands[0], kind, formula, name)
            memory = Memory(result.like.nbytes) if result.source is None else operands[0].memory
            like = torch.empty_strided(result.like.shape, result.like.stride, dtype=result.like.dtype, device="meta")
            return self.add(like, device, kind, formula, memory)

        made = results.build(make)
        self._routing.note_result(operation, torch_private.leaves(made)[0])
        return made

    def _formulas_of(self, op: Operator, operation: Operation, kinds: list[Any]) -> list[int]:
        (first, of_first), arguments, name = operation.operands[0], operation.arguments, operation.name
        changes_order = getattr(kinds[0], "order", None) != getattr(of_first, "order", None)
        if name in rules.SPLITS and (changes_order or len(kinds) == 1):
            return [self.traced(first).formula] * len(kinds)
        if name == "clone" or (name == "cat" and (changes_order or len(operation.operands) == 1)):
            formulas = {self.formula(tensor) for tensor, _ in operation.operands}
            require(len(formulas) == 1, "treats its pieces differently")
            return [formulas.pop()]
        if name in (*rules.RESHAPES, "expand") and isinstance(kinds[0], Rows):
            shape = tuple(None if dim == kinds[0].dim else size for dim, size in enumerate(operation.shapes[0]))
            return [self._formulas.of(name == "expand", self.formula(first), shape, arguments.get("dtype"))]
        if name == "index_put" and self._is_range(
            arguments["values"]
        ):  # as long as the rows, which routing has checked
            arguments = arguments | {"values": None}
        formula = self._apply(op, arguments)
        return [self._formulas.of(formula, number) for number in range(len(kinds))]

    def _overwrite(self, target: TensorFacts, kind: object, formula: int, name: str) -> Tensor:
        require(not isinstance(getattr(kind, "order", None), Piece), "writes to some of the rows")
        if kind != target.kind:
            require(name in ("index_copy", "index_put"), "writes to other rows")
            for view in self.known.values():
                if view.memory is target.memory:
                    view.kind = Unusable()
        target.kind, target.memory.last_write = kind, formula
        return target.tensor


class _MethodGuard(TorchFunctionMode):
    """For what is done to a tensor without an operator, and for classes that would act before one is reached."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Sequence[Any], args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        with self._tracer.checking():
            require(name not in _READS and name not in _GRAPH_ACCESS, f"calls {name}")
            require(name not in _MEMORY_ACCESS or not isinstance(args[0], ShapeOnly), "runs a kernel of its own")
            require(not any(has_own_operators(kind) for kind in types if kind is not ShapeOnly), "uses a shard")
            if name == "__set__":  # bitsandbytes' layers cast their frozen bias, which a real call would do as well
                is_cast = isinstance(args[1], Tensor) and self._tracer.is_cast(args[1], args[0])
                require(is_cast and func.__self__ is Tensor.data and not args[0].requires_grad, "changes a tensor")
        return func(*args, **kwargs or {})
