"""Dividing a model into units: the modules whose weights FSDP gathers together.

- Each block (see `BlockFinder`) is a unit, unless it is tiny. A declared one is a unit wherever it stands.
- A large layer outside the blocks, such as an embedding or a head, is a unit of its own, unless it is tied.
- The *root* takes the rest, and stays gathered from the forward pass to the backward pass.
- A *loose* weight belongs to no unit, because FSDP could not hold it. It is sharded too, and gathered at each use.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from shardfit import torch_private
from shardfit.fsdp.sharded_parameter import ReplacedParameter
from shardfit.lazy.lazy_tensor import LazyTensor
from shardfit.models.blocks import LARGE_LAYER, BlockFinder, bytes_of, has_forward
from shardfit.models.encoding import is_quantized, why_whole

_LARGE_BLOCK = 256 * 2**20  # worth dividing further, if it is also much of the model


@dataclass(eq=False)
class Unit:
    module: nn.Module
    is_root: bool
    parameters: list[nn.Parameter] = field(default_factory=list)


@dataclass
class WrapPlan:
    units: list[Unit]  # each after the units inside it
    loose: list[nn.Parameter]


def is_shardable(parameter: torch.Tensor) -> bool:
    """Not what is sharded already, nor a frozen weight whose class holds state that only a codec could keep."""
    if isinstance(parameter, DTensor | ReplacedParameter):
        return False
    return type(parameter) in (nn.Parameter, LazyTensor) or parameter.requires_grad or why_whole(parameter) is None


def find_units(model: nn.Module, ranks_may_diverge: bool = False) -> WrapPlan:
    """If ranks may run different layers, small ones stay in the root, where that does no harm."""
    return _WrapPolicy(model, ranks_may_diverge).plan()


class _WrapPolicy:
    def __init__(self, model: nn.Module, ranks_may_diverge: bool) -> None:
        self._model = model
        self._blocks = BlockFinder(model)
        self._owners = Counter(parameter for part in model.modules() for parameter in part.parameters(recurse=False))
        total = _bytes(model)
        self._smallest_block = LARGE_LAYER if ranks_may_diverge else total / 1000
        self._smallest_layer = LARGE_LAYER if ranks_may_diverge else min(LARGE_LAYER, total / 20)
        self._largest_block = max(_LARGE_BLOCK, total / 8)
        self._units: dict[nn.Module, Unit] = {}
        self._homes: dict[nn.Parameter, set[Unit | None]] = defaultdict(set)

    def plan(self) -> WrapPlan:
        self._visit(self._model, parent=None, home=None, closed=False)
        loose = []
        for parameter, homes in self._homes.items():
            home = homes.pop() if len(homes) == 1 else None
            has_type_for_unit = parameter.is_floating_point() or is_quantized(parameter)
            if home and parameter.ndim and parameter.numel() and has_type_for_unit:
                home.parameters.append(parameter)
            else:
                loose.append(parameter)
        for unit in self._units.values():
            loose += _take_minority_dtypes(unit)
        return WrapPlan([unit for unit in self._units.values() if unit.parameters or unit.is_root], loose)

    def _visit(self, module: nn.Module, parent: nn.Module | None, home: Unit | None, closed: bool) -> None:
        if isinstance(module, FSDPModule) or module in self._units:
            return
        unit = None
        if home is None or parent is None:
            if _can_be_root(module):
                unit = Unit(module, is_root=True)
        elif not closed and has_forward(module):
            declared = self._blocks.is_declared(module)
            if declared or self._is_block(module, parent) or self._is_large_layer(module):
                unit = Unit(module, is_root=False)
                closed = declared or _bytes(module) <= self._largest_block
        for parameter in module.parameters(recurse=False):
            if is_shardable(parameter):
                self._homes[parameter].add(unit or home)
        for child in module.children():
            self._visit(child, module, unit or home, closed)
        if unit:
            self._units[module] = unit

    def _is_block(self, module: nn.Module, parent: nn.Module) -> bool:
        return self._blocks.is_block(module, parent) and _bytes(module) >= max(1, self._smallest_block)

    def _is_large_layer(self, module: nn.Module) -> bool:
        own = list(module.parameters(recurse=False))
        untied = all(self._owners[parameter] == 1 for parameter in own)
        return untied and bytes_of(own) >= max(1, self._smallest_layer)


def slots_of(model: nn.Module) -> dict[nn.Parameter, list[tuple[nn.Module, str]]]:
    """Every place where each parameter stands. A tied one has several."""
    slots = defaultdict(list)
    for module in model.modules():
        for name, parameter in torch_private.own_parameters(module).items():
            if parameter is not None:
                slots[parameter].append((module, name))
    return dict(slots)


def _bytes(module: nn.Module) -> int:
    return bytes_of(module.parameters())


def _can_be_root(module: nn.Module) -> bool:
    """FSDP refuses bare containers, and a root above another one. Their children become roots instead."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict) and not has_forward(module):
        return False
    if hasattr(module, "get_compiler_config"):  # torch.compile's wrapper, which forwards attributes to the model
        return False
    return _bytes(module) > 0 and not any(isinstance(part, FSDPModule) for part in module.modules())


def _take_minority_dtypes(unit: Unit) -> list[nn.Parameter]:
    """FSDP reduces a unit's gradients in one buffer, so its trainable weights must share a dtype."""
    sizes: Counter[torch.dtype] = Counter()
    for parameter in unit.parameters:
        sizes[parameter.dtype] += parameter.nbytes * parameter.requires_grad
    main = max(sizes, key=sizes.__getitem__, default=None)
    taken = [parameter for parameter in unit.parameters if parameter.requires_grad and parameter.dtype != main]
    unit.parameters = [p for p in unit.parameters if not p.requires_grad or p.dtype == main]
    return taken
