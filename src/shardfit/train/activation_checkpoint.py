"""`--recompute`: a block keeps only its inputs, and runs again in the backward pass.

The second run must see what the first saw, and leave no trace. So it gets copies of what a block changes as it runs:
transformers' key-value cache, and buffers such as running statistics. torch restores the random state.
"""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardfit import torch_private


def recomputed(block: nn.Module, call: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    """`call(*args, **kwargs)`. Only the checkpoint holds the tensors among those, so that they can be offloaded."""
    given: dict[int | str, Any] = {**dict(enumerate(args)), **kwargs}
    tensors = {key: value for key, value in given.items() if isinstance(value, torch.Tensor)}
    keys, positional = list(tensors), len(args)
    others = {key: None if key in tensors else value for key, value in given.items()}
    as_before = _copy_caches(others)
    buffers = [buffer for part in block.modules() for buffer in torch_private.own_persistent_buffers(part)]
    before, runs = [buffer.clone() for buffer in buffers], itertools.count()

    def call_with(rest: dict[Any, Any], values: tuple[torch.Tensor, ...]) -> object:
        named = rest | dict(zip(keys, values, strict=True))
        return call(*[named.pop(index) for index in range(positional)], **named)

    def run(*values: torch.Tensor) -> object:
        if next(runs) == 0:
            return call_with(others, values)
        now = [buffer.data for buffer in buffers]
        for buffer, value in zip(buffers, before, strict=True):
            buffer.data = value.clone()
        try:
            return call_with(_copy_caches(as_before), values)
        finally:
            for buffer, value in zip(buffers, now, strict=True):
                buffer.data = value

    return checkpoint(run, *tensors.values(), use_reentrant=False)


def cached_tensors(value: object, in_cache: bool = False) -> Iterator[torch.Tensor]:
    """Those of the key-value caches among a block's arguments."""
    if isinstance(value, torch.Tensor) and in_cache:
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from cached_tensors(item, in_cache)
    elif _is_cache(value):
        yield from cached_tensors(vars(value), True)


def _is_cache(value: object) -> bool:
    return any(kind.__module__ == "transformers.cache_utils" for kind in type(value).__mro__)


def _copy_caches(value: Any) -> Any:
    """A copy that shares its tensors: a growing cache replaces them, and does not write to them."""
    if type(value) in (list, tuple):
        return type(value)(map(_copy_caches, value))
    if type(value) is dict:
        return {key: _copy_caches(item) for key, item in value.items()}
    if _is_cache(value):
        value = copy.copy(value)
        vars(value).update(_copy_caches(vars(value)))
    return value
