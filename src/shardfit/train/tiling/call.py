"""One call of a module's `forward`, as a function of a list of tensors: its arguments, then its weights and buffers."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardfit import torch_private
from shardfit.train.tiling.module_state import is_constant


@dataclass(frozen=True)
class Slot:
    """Stands for a tensor of a list."""

    index: int


@dataclass(frozen=True)
class ModuleCall:
    """It holds none of the arguments' tensors, so that autograd can save and free them as it does any operator's."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: int  # how many of the tensors are arguments
    places: list[tuple[dict[str, Any], str, int]]  # where each weight or buffer stands. A tied one has several
    has_grad: bool
    autocast: tuple[tuple[str, torch.dtype, bool], ...]
    signature: tuple[object, ...]  # all that a verdict depends on, the module's state aside

    @classmethod
    def of(cls, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple["ModuleCall", list[Tensor]]:
        tensors: dict[int, tuple[Slot, Tensor]] = {}

        def slot(tensor: Tensor) -> Slot:
            return tensors.setdefault(id(tensor), (Slot(len(tensors)), tensor))[0]

        args, kwargs = torch_private.map_only(Tensor, slot, (args, kwargs))
        inputs = [tensor for _, tensor in tensors.values()]
        getters = torch_private.own_parameters, torch_private.own_buffer_table
        tables = [table_of(inner) for inner in module.modules() for table_of in getters]
        places = [(table, name, slot(w).index) for table in tables for name, w in table.items() if w is not None]
        devices = sorted({"cpu", *(tensor.device.type for tensor in inputs)})
        autocast = tuple((kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in devices)
        shapes = tuple((t.shape, t.stride(), t.dtype, t.device, t.requires_grad) for t in inputs)
        has_grad, ties = torch.is_grad_enabled(), tuple(index for *_, index in places)
        signature = repr((args, kwargs)), shapes, ties, has_grad, autocast, module.training
        call = cls(module, args, kwargs, len(inputs), places, has_grad, autocast, signature)
        return call, [tensor for _, tensor in tensors.values()]

    @contextlib.contextmanager
    def using(self, tensors: Sequence[Tensor | None]) -> Iterator[None]:
        """Put other tensors in the place of the weights, so that no gradient reaches those or their hooks."""
        places = [(table, name, tensors[index]) for table, name, index in self.places if tensors[index] is not None]
        before = [(table, name, table[name]) for table, name, _ in places]
        try:
            for table, name, tensor in places:
                vars(tensor).update(vars(table[name]))  # for code that looks at a weight's attributes or class
                vars(tensor)[torch_private.PARAMETER_MARK] = isinstance(table[name], nn.Parameter)
                table[name] = tensor
            yield
        finally:
            for table, name, tensor in before:
                table[name] = tensor

    def run(self, tensors: Sequence[Tensor | None]) -> Any:
        """On these arguments, under the modes of the original call."""
        args, kwargs = torch_private.map_only(Slot, lambda slot: tensors[slot.index], (self.args, self.kwargs))
        with contextlib.ExitStack() as modes:
            for settings in self.autocast:
                modes.enter_context(torch.autocast(*settings, cache_enabled=False))
            modes.enter_context(torch.set_grad_enabled(self.has_grad))
            return self.module.forward(*args, **kwargs)


def is_plain_argument(value: object) -> bool:
    """Not what a module could change, such as a list or a key-value cache."""
    if type(value) is tuple:
        return all(map(is_plain_argument, value))
    if type(value) is Tensor or type(value) is nn.Parameter:
        return torch_private.has_storage(value) and not value.is_nested and not value.is_meta
    return is_constant(value)


def is_plain_weight(tensor: Tensor) -> bool:
    """Not a sharded or lazy one. A frozen one may be of a class that only adds attributes, as a quantized one is."""
    if type(tensor) in (Tensor, nn.Parameter):
        return torch_private.has_storage(tensor)
    return not has_own_operators(type(tensor)) and not tensor.requires_grad


def has_own_operators(kind: type[Tensor]) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
