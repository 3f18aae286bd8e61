"""Making a head give lazy logits. Its own code runs, and the product with the vocabulary's weight is put off."""

import copy
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardfit import torch_private
from shardfit.distributed.context import context
from shardfit.lazy.lazy_tensor import LazyTensor
from shardfit.patching import torch_patches
from shardfit.patching.patcher import AppliedPatches, Function
from shardfit.train.chunked_logits.heads import Head
from shardfit.train.chunked_logits.lazy_logits import LazyLogits, note_once
from shardfit.train.chunked_logits.operations import project

IsWanted = Callable[[Head, Tensor], bool]
_MATRIX_PRODUCTS = (torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__)


def intercept(head: Head, is_wanted: IsWanted) -> None:
    """A later call replaces `is_wanted`."""
    known = context().get(_Gates)
    if gate := known.get(head.module):
        gate.is_wanted = is_wanted
        return
    known[head.module] = gate = _Gate(head, is_wanted)
    if head.is_layer:
        context().get(AppliedPatches).apply(torch_patches.REPLICAS, torch_private.after_replicating, _own_forward)
        vars(head.module)["forward"] = _Forward(_call_layer, gate, vars(head.module).get("forward"))
    else:  # Accelerate and TRL replace and inspect a model's `forward`
        torch_private.wrap_call(head.module, functools.partial(_call_model, gate))


def remove(model: nn.Module) -> None:
    """Its heads give whole logits again."""
    known = context().get(_Gates)
    for module in filter(known.__contains__, model.modules()):
        if not isinstance(forward := vars(module).get("forward"), _Forward):  # something else has wrapped it since
            known[module].is_wanted = lambda head, input: False
            continue
        del known[module], vars(module)["forward"]
        if (earlier := forward.args[1]) is not None:
            vars(module)["forward"] = earlier


class _Gate:
    """Decides for each call of a head. It refers to the module weakly, so that `del model` frees the weight at once."""

    def __init__(self, head: Head, is_wanted: IsWanted) -> None:
        self.module, self.is_wanted = weakref.ref(head.module), is_wanted
        _, self.out_features, self.in_features, self.is_layer = head
        self._in_checkpoints: dict[torch.Size, bool] = {}

    def head(self, module: nn.Module | None = None) -> Head:
        module = self.module() if module is None else module
        assert module is not None
        return Head(module, self.out_features, self.in_features, self.is_layer)

    def is_large(self, input: object) -> bool:
        """Lazy logits hold a copy of the weight, so they only pay if they are larger than that."""
        return isinstance(input, Tensor) and input.numel() > self.in_features**2

    def chunks(self, input: object) -> bool:
        if type(input) is not Tensor or input.is_nested or input.is_meta or not self.is_large(input):
            return False
        if torch.jit.is_tracing() or torch_private.in_transform() or not torch_private.has_storage(input):
            return False
        if not torch_private.in_checkpoint() and not torch_private.in_backward_pass():
            return self.is_wanted(self.head(), input)
        if input.shape not in self._in_checkpoints:  # whose second run must save what its first did
            self._in_checkpoints[input.shape] = self.is_wanted(self.head(), input)
        return self._in_checkpoints[input.shape]


class _Gates(weakref.WeakKeyDictionary[nn.Module, _Gate]):
    """A component of the context."""


class _Forward(functools.partial[Any]):
    """A layer's `forward`. Its arguments are the gate, and any `forward` that the layer had been given before."""

    def __reduce__(self) -> tuple[object, ...]:
        """A pickled model has nothing of shardfit's."""
        gate, earlier = self.args
        return functools.partial, (earlier,) if earlier else (_forward_of(gate.module()), gate.module())

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Forward":
        """A copy, such as a reference model, is chunked like the original."""
        gate, earlier = self.args
        layer = copy.deepcopy(gate.module(), memo)
        context().get(_Gates)[layer] = own = _Gate(gate.head(layer), gate.is_wanted)
        return _Forward(_call_layer, own, copy.deepcopy(earlier, memo))


def _forward_of(layer: nn.Module) -> Function:
    return type(layer).forward


def _own_forward(replica: nn.Module) -> None:
    """DataParallel copies a layer's attributes, and this one would run the original. It needs whole logits anyway."""
    if isinstance(forward := vars(replica).get("forward"), _Forward) and forward.args[1] is None:
        del vars(replica)["forward"]


def _call_layer(gate: _Gate, earlier: Function | None, *args: object, **kwargs: object) -> object:
    layer = gate.module()
    assert layer is not None
    call = functools.partial(_forward_of(layer), layer) if earlier is None else earlier
    input = (*args, *kwargs.values(), None)[0]
    if not gate.is_large(input) or (torch.compiler.is_dynamo_compiling() and _stays_in_graph()):
        return call(*args, **kwargs)
    return _outside_graph(gate, input, call, args, kwargs)


@torch.compiler.assume_constant_result
def _stays_in_graph() -> bool:
    if must_stay := torch_private.forbids_graph_breaks():
        note_once("logits are not chunked under torch.compile(fullgraph=True), since that would end the graph")
    return must_stay


@torch.compiler.disable
def _outside_graph(gate: _Gate, input: object, call: Function, args: Any, kwargs: dict[str, Any]) -> object:
    if not gate.chunks(input):
        return call(*args, **kwargs)

    def accepts(rows: Tensor, shape: tuple[int, ...]) -> bool:
        """Not a product that makes a weight, as DoRA's with an identity matrix does."""
        return shape[0] == gate.out_features and rows.shape[:-1] != (gate.in_features,)

    with _LazyProducts(accepts) as products:
        output = call(*args, **kwargs)
    if not products.count and not any(isinstance(leaf, LazyLogits) for leaf in torch_private.leaves(output)):
        note_once(f"the logits of {type(gate.module()).__name__} are not chunked: it runs a kernel of its own")
    return output


def _call_model(gate: _Gate, call: Function, *args: object, **kwargs: object) -> object:
    if torch.compiler.is_compiling():
        return call(*args, **kwargs)
    shape = gate.out_features, gate.in_features
    with _LazyProducts(lambda input, own: own == shape and gate.chunks(input)):
        return call(*args, **kwargs)


class _LazyProducts(TorchFunctionMode):
    """`accepts` gets a product's input, and the shape that its weight would have in `linear`."""

    def __init__(self, accepts: Callable[[Tensor, tuple[int, ...]], bool]) -> None:
        super().__init__()
        self._accepts, self.count = accepts, 0

    def __torch_function__(self, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and len(args) + len(kwargs.keys() & {"input", "weight"}) > 1:
            given: dict[str, Any] = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
            input, weight, bias = given["input"], given["weight"], given.get("bias")
        elif func in _MATRIX_PRODUCTS and len(args) == 2 and not kwargs:
            input, weight, bias = args[0], args[1], None
        else:
            return func(*args, **kwargs)
        if type(input) is not Tensor or not isinstance(weight, Tensor) or weight.ndim != 2:
            return func(*args, **kwargs)
        if not self._accepts(input, tuple(weight.shape if func is F.linear else reversed(weight.shape))):
            return func(*args, **kwargs)
        if all(each is None or type(each) in (Tensor, nn.Parameter, LazyTensor) for each in (weight, bias)):
            self.count += 1
            read: list[Any] = [each * 1 if isinstance(each, LazyTensor) else each for each in (weight, bias)]
            return project(input, read[0] if func is F.linear else read[0].T, read[1])
        # A sharded weight gathers itself exactly as it would for whole logits, and then comes here again.
        for kind in (kind for kind in types if kind is not Tensor and torch_private.has_subclass_functions()):
            with self:
                result = kind.__torch_function__(func, types, args, kwargs)  # type: ignore[attr-defined]
            if result is not NotImplemented:
                return result
        return func(*args, **kwargs)
