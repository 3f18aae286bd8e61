"""Each call of a block runs under a `BlockSetting`: recomputed or not, with its input offloaded or not, tiled or not.

A plan gives each block one. A `Chooser` may give a call another, since no collective depends on it.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import nn

from shardfit import torch_private
from shardfit.distributed.context import context
from shardfit.fsdp.wrap_policy import find_units
from shardfit.patching.patcher import AppliedPatches
from shardfit.patching.torch_patches import INNER_CHECKPOINTS
from shardfit.spec.parallel_plan import ParallelPlan, Technique
from shardfit.train import activation_offload, tiling
from shardfit.train.activation_checkpoint import recomputed
from shardfit.train.tiling.whole_model import ModelTiling, modules_outside, tiling_of


class BlockSetting(NamedTuple):
    recompute: bool = False
    offload_activations: Literal["none", "cpu", "disk"] = "none"
    tile: bool = False


PLAIN = BlockSetting()
_MOST_SHAPES = 256  # that one block is called with in a step


@dataclass(slots=True)
class BlockCall:
    block: nn.Module
    index: int  # among its model's blocks
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    planned: BlockSetting
    is_enclosed: bool  # in a checkpoint of the model's
    on_save: Callable[[torch.Tensor], None] | None = None  # is shown what the first run saves in a checkpoint
    blocks: int = 1  # of its model
    may_write: bool = False  # to its hidden states

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [value for value in (*self.args, *self.kwargs.values()) if isinstance(value, torch.Tensor)]

    @property
    def is_checkpointed(self) -> bool:
        """By the model itself, around the call or inside it."""
        return self.is_enclosed or (self.block.training and vars(self.block).get("gradient_checkpointing") is True)


class Chooser(Protocol):
    def __call__(self, call: BlockCall, run: Callable[[BlockSetting], object]) -> object:
        """Runs a call of a forward pass, once."""


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """Before sharding. They are the outermost units that have parts."""
    units = [unit.module for unit in find_units(model).units if not unit.is_root]
    blocks = [unit for unit in units if next(unit.children(), None) is not None]
    inner = {part for block in blocks for part in list(block.modules())[1:]}
    return [block for block in blocks if block not in inner]


def planned_settings(plan: ParallelPlan, blocks: int) -> list[BlockSetting]:
    first = plan.recomputed_blocks(blocks)
    offloaded = first or blocks  # where none is recomputed, the model has checkpoints of its own
    return [
        BlockSetting(index < first, plan.offload_activations if index < offloaded else "none", plan.tile)
        for index in range(blocks)
    ]


def count_with(technique: Technique, settings: Iterable[BlockSetting]) -> int:
    return sum(getattr(setting, technique.name) != technique.values[0] for setting in settings)


def install(model: nn.Module, blocks: list[nn.Module], plan: ParallelPlan, chooser: Chooser | None) -> None:
    """A block that an earlier model has too keeps that model's setting."""
    wrapped, tiles = context().get(_WrappedBlocks), tiling_of(model)
    for index, (block, planned) in enumerate(zip(blocks, planned_settings(plan, len(blocks)), strict=True)):
        if block not in wrapped and (chooser or planned != PLAIN):
            wrapped.add(block)
            torch_private.wrap_call(block, _Wrapper(block, index, len(blocks), planned, chooser, tiles).call)
            if planned != PLAIN:
                torch_private.keep_call_in_graphs(block)
    for module in modules_outside(model, blocks) if blocks and (chooser or plan.tile) else ():
        if module not in wrapped:
            wrapped.add(module)
            tiles.wrap(module)


class _WrappedBlocks(weakref.WeakSet[nn.Module]):
    """A component of the context."""


class _Wrapper:
    def __init__(
        self,
        block: nn.Module,
        index: int,
        blocks: int,
        planned: BlockSetting,
        chooser: Chooser | None,
        tiles: ModelTiling,
    ) -> None:
        self._block, self._index, self._planned, self._chooser = weakref.ref(block), index, planned, chooser
        self._is_plain, self._blocks, self._tiles = planned == PLAIN, blocks, tiles
        # A checkpoint of the model's calls the block again, and must then find the same operators. For each set of
        # input shapes: whether such calls were tiled, and how many of them have yet to be repeated.
        self._enclosed: dict[tuple[torch.Size, ...], tuple[bool, int]] = {}

    @torch_private.not_compiled_alone
    def call(self, call: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
        if not torch_private.is_capturing_graphs():
            return self._call(call, args, kwargs, self._chooser)
        return call(*args, **kwargs) if self._is_plain else self._call(call, args, kwargs, None)

    @torch.compiler.disable
    def _call(self, call: Callable[..., object], args: Any, kwargs: dict[str, Any], chooser: Chooser | None) -> object:
        block = self._block()
        assert block is not None
        given = BlockCall(block, self._index, args, kwargs, self._planned, False, blocks=self._blocks)
        # A reentrant checkpoint runs without a graph, on inputs that need a gradient.
        if torch.is_grad_enabled():
            given.is_enclosed = torch_private.in_checkpoint()
        elif block.training:
            given.is_enclosed = any(type(tensor) is torch.Tensor and tensor.requires_grad for tensor in given.tensors)
        if torch_private.in_backward_pass():
            if (shapes := _shapes(given)) not in self._enclosed:
                return _run(call, given, self._planned)
            tile, awaited = self._enclosed[shapes]
            self._enclosed[shapes] = tile, max(0, awaited - 1)
            return _run(call, given, BlockSetting(tile=tile))

        def run(setting: BlockSetting) -> object:
            output = _run(call, given, self._noted(given, setting) if given.is_enclosed else setting)
            self._tiles.after_block(block, (*args, *kwargs.values()), setting.tile)
            return output

        return chooser(given, run) if chooser else run(self._planned)

    def _noted(self, given: BlockCall, setting: BlockSetting) -> BlockSetting:
        tile, awaited = self._enclosed.pop(shapes := _shapes(given), (False, 0))
        tile = tile if awaited else setting.tile
        self._enclosed[shapes] = tile, awaited + torch.is_grad_enabled()  # a reentrant one takes any operators
        if len(self._enclosed) > _MOST_SHAPES:
            del self._enclosed[next(iter(self._enclosed))]
        return setting._replace(tile=tile)


def _shapes(given: BlockCall) -> tuple[torch.Size, ...]:
    return tuple(tensor.shape for tensor in given.tensors)


def _run(call: Callable[..., object], given: BlockCall, setting: BlockSetting) -> object:
    if setting.offload_activations == "none":
        activation_offload.finish()
    if setting == PLAIN and given.on_save is None:
        return call(*given.args, **given.kwargs)
    inside = _Inside(given, setting)
    try:
        if setting.recompute and torch.is_grad_enabled() and not given.is_checkpointed:
            checkpointed = functools.partial(inside.call, call, True)
            return recomputed(given.block, checkpointed, given.args, given.kwargs, given.may_write)
        return inside.call(call, given.is_enclosed, *given.args, **given.kwargs)
    finally:
        inside.end_first_run()


class _Inside:
    """What happens inside any checkpoint of one call: ours, or the model's around the call or within it."""

    def __init__(self, given: BlockCall, setting: BlockSetting) -> None:
        self._block, self._blocks, self._setting, self._on_save = given.block, given.blocks, setting, given.on_save

    def end_first_run(self) -> None:
        self._setting, self._on_save = BlockSetting(tile=self._setting.tile), None

    def call(self, call: Callable[..., object], is_in_checkpoint: bool, /, *args: object, **kwargs: object) -> object:
        patches, surround = context().get(AppliedPatches), torch_private.surround_checkpointed
        with (
            self._in_checkpoint() if is_in_checkpoint else self._watching(),
            self._tiling(),
            patches.applying(INNER_CHECKPOINTS, surround, self._in_checkpoint, self._tiling),
        ):
            return call(*args, **kwargs)

    @contextlib.contextmanager
    def _in_checkpoint(self) -> Iterator[None]:
        if (where := self._setting.offload_activations) != "none":
            activation_offload.offload(where, self._blocks)
        with self._watching():
            yield

    def _watching(self) -> contextlib.AbstractContextManager[object]:
        return torch_private.watching_saved_tensor_hooks(self._on_save) if self._on_save else contextlib.nullcontext()

    def _tiling(self) -> contextlib.AbstractContextManager[object]:
        return tiling.tiled(self._block) if self._setting.tile else contextlib.nullcontext()
