"""A model's modules outside its blocks, such as the final norm, are tiled when the block before them was."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from shardfit import torch_private
from shardfit.distributed.context import context
from shardfit.models.adapter import adapter_for
from shardfit.models.blocks import has_forward
from shardfit.patching.patcher import AppliedPatches
from shardfit.patching.torch_patches import INNER_CHECKPOINTS
from shardfit.train.tiling import tiled


class ModelTiling:
    """It refers to no module, since the model's modules refer to it."""

    def __init__(self) -> None:
        self.watcher: Callable[[nn.Module], None] | None = None  # is given each block after a tiled call
        self._tokens = 0  # of the latest call of a block, if that was tiled

    def after_block(self, block: nn.Module, arguments: Iterable[object], was_tiled: bool) -> None:
        """Call in a forward pass."""
        self._tokens = _tokens_in(arguments) if was_tiled else 0
        if was_tiled and self.watcher:
            self.watcher(block)

    def wrap(self, module: nn.Module) -> None:
        torch_private.wrap_call(module, functools.partial(self._call, weakref.ref(module)))

    @torch_private.not_compiled_alone
    def _call(self, module: Callable[[], Any], call: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
        if torch_private.is_capturing_graphs() or not 0 < self._tokens <= _tokens_in((*args, *kwargs.values())):
            return call(*args, **kwargs)
        if torch_private.in_checkpoint() or torch_private.in_backward_pass():  # whose two runs must agree
            return call(*args, **kwargs)
        tiling, surround = functools.partial(tiled, module()), torch_private.surround_checkpointed
        with (
            tiling(),
            context().get(AppliedPatches).applying(INNER_CHECKPOINTS, surround, contextlib.nullcontext, tiling),
        ):
            return call(*args, **kwargs)


class _ModelTilings(weakref.WeakKeyDictionary[nn.Module, ModelTiling]):
    """A component of the context."""


def tiling_of(model: nn.Module) -> ModelTiling:
    return context().get(_ModelTilings).setdefault(model, ModelTiling())


def modules_outside(model: nn.Module, blocks: list[nn.Module]) -> list[nn.Module]:
    """The outermost ones that have weights and contain no block. The head is left to chunked logits."""
    excluded = {*blocks, *(adapter_for(module).head(module) for module in model.modules())}

    def find(module: nn.Module) -> list[nn.Module]:
        if module in excluded or next(module.parameters(), None) is None:
            return []
        if has_forward(module) and excluded.isdisjoint(module.modules()):
            return [module]
        return [inner for child in module.children() for inner in find(child)]

    return find(model)


def _tokens_in(arguments: Iterable[object]) -> int:
    """Of the first tensor of floats."""
    for value in arguments:
        if type(value) is torch.Tensor and value.is_floating_point() and value.ndim > 1 and not value.is_nested:
            return value.shape[:-1].numel()
    return 0
