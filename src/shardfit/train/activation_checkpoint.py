"""`--recompute`: a block keeps only its inputs, and runs again in the backward pass.

The second run must see what the first saw, and leave no trace. So it gets a copy of transformers' key-value cache, and
the block's state as it was (`block_state.py`).
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardfit.train.block_state import BlockState


def recomputed(
    block: nn.Module, call: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any], may_write: bool
) -> object:
    """`call(*args, **kwargs)`. Only the checkpoint holds the tensors among those, so that they can be offloaded.

    If the block `may_write` to its hidden states, the checkpoint gets a copy of them.
    """
    given: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
    tensors = {key: value for key, value in given.items() if isinstance(value, torch.Tensor)}
    keys, positional = list(tensors), len(args)
    copied = [key for key, tensor in tensors.items() if may_write and tensor.is_floating_point()][:1]
    tensors |= {key: tensors[key].detach().clone().requires_grad_(tensors[key].requires_grad) for key in copied}
    others = _copy_caches({key: None if key in tensors else value for key, value in given.items()})
    state, first = BlockState(block), [given]  # which the graph must not keep: a cache in it refers to the graph

    def call_with(named: dict[Any, Any]) -> object:
        return call(*[named.pop(index) for index in range(positional)], **named)

    def run(*values: torch.Tensor) -> object:
        if first:
            return call_with(first.pop())
        again = {key: value.clone() if key in copied else value for key, value in zip(keys, values, strict=True)}
        with state.restored():
            return call_with(_copy_caches(others) | again)

    output = checkpoint(run, *tensors.values(), use_reentrant=False)
    state.after_first_run()
    return output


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
