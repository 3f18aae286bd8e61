"""Tiling in a whole model: its modules outside the blocks, such as the final norm, and the note on an untiled MLP."""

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
from shardfit.spec.notices import announce
from shardfit.train.tiling import obstacles, parts, tiled
from shardfit.train.tiling.analysis import most_tiles


class ModelTiling:
    """It refers to no module, since the model's modules refer to it."""

    def __init__(self, name: str) -> None:
        self._name, self._looked_at, self._said = name, set[int](), set[str]()
        self.watcher: Callable[[nn.Module], None] | None = None  # is given each block after its first long tiled call
        self._tokens = 0  # of the latest call of a block, if that was tiled

    def after_block(self, block: nn.Module, arguments: Iterable[object], was_tiled: bool) -> None:
        """Call in a forward pass."""
        hidden = _first_floats(arguments) if was_tiled else []
        self._tokens = _tokens_of(hidden)
        if most_tiles(hidden) > 1 and block.training and id(block) not in self._looked_at:
            self._looked_at.add(id(block))
            if self.watcher:
                self.watcher(block)
            self._say_if_mlp_is_whole(block)

    def _say_if_mlp_is_whole(self, block: nn.Module) -> None:
        """It is the module with the largest weight."""
        sizes = {name: weight.numel() for name, weight in block.named_parameters()}
        path = max(sizes, key=sizes.__getitem__, default="").split(".")
        names, found = [".".join(path[:length]) for length in range(len(path))], obstacles(block)
        name = next((name for name in names[1:] if name in found), None)
        if name is None or name in self._said or (set(names) & set(parts(block))) - set(found):
            return
        if not (found[name].saves_too_little and name != names[-1]):  # on this batch
            self._said.add(name)
            announce(f"note: in the blocks of {self._name}, {name} is not tiled: it {found[name].reason}")

    def wrap(self, module: nn.Module) -> None:
        """Have a module outside the blocks tiled whenever the block before it was, if it gets as many tokens."""
        torch_private.wrap_call(module, functools.partial(self._call, weakref.ref(module)))

    @torch_private.not_compiled_alone
    def _call(self, module: Callable[[], Any], call: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
        if torch_private.is_capturing_graphs() or not 0 < self._tokens <= _tokens_of(
            _first_floats((*args, *kwargs.values()))
        ):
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
    return context().get(_ModelTilings).setdefault(model, ModelTiling(type(model).__name__))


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


def _first_floats(arguments: Iterable[object]) -> list[torch.Tensor]:
    """The hidden states, or nothing."""
    tensors = [value for value in arguments if type(value) is torch.Tensor and not value.is_nested]
    return [tensor for tensor in tensors if tensor.is_floating_point() and tensor.ndim > 1][:1]


def _tokens_of(tensors: list[torch.Tensor]) -> int:
    return sum(tensor.shape[:-1].numel() for tensor in tensors)
