"""What a block reads besides its arguments, kept so that its second run is like its first and leaves no trace.

That is its modules' attributes, weights and hooks, which a script may change before the backward pass, as PEFT does to
an adapter's scale; and what the block changes itself: running statistics, recurrent state and random numbers.
"""

import collections
import contextlib
import operator
import random
from collections.abc import Iterator
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardfit import torch_private
from shardfit.train.generator_state import GENERATOR_TYPES, GeneratorState

_SMALL = 2**16  # elements. A larger tensor that is not saved with the model is a table or a mask, and stays as it is
_TABLES = (dict, collections.OrderedDict, list, set)


class BlockState:
    """Take it before the first run, and call `after_first_run`. torch's checkpoint keeps torch's own random state."""

    def __init__(self, block: nn.Module) -> None:
        self._tables: list[tuple[Any, Any]] = []
        generators: list[Any] = [random, np.random]
        written: dict[int, torch.Tensor] = {}
        for module in block.modules():
            attributes = vars(module)
            tables = [attributes, *(value for value in attributes.values() if type(value) in _TABLES)]
            weights = torch_private.own_parameters(module)
            # FSDP puts the gathered weights in their place for the backward pass.
            is_sharded = any(isinstance(weight, DTensor) for weight in weights.values())
            self._tables += [(table, _copy(table)) for table in tables if not (is_sharded and table is weights)]
            generators += [value for value in attributes.values() if isinstance(value, GENERATOR_TYPES)]
            others = (*module.buffers(recurse=False), *attributes.values())
            for tensor in (*torch_private.own_persistent_buffers(module), *filter(_may_be_state, others)):
                if not tensor.requires_grad:
                    written[id(tensor)] = tensor
        self._tensors = [(tensor, tensor.clone()) for tensor in written.values()]
        self._generators = list(map(GeneratorState, generators))

    def after_first_run(self) -> None:
        """A generator that the block has not drawn from is left to other threads."""
        self._generators = [state for state in self._generators if state.has_moved()]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as now:
            for table, contents in self._tables:
                now.callback(_fill, table, table.copy())
                _fill(table, contents)
            for tensor, value in self._tensors:
                now.callback(setattr, tensor, "data", tensor.data)
                tensor.data = value.clone()
            for state in self._generators:
                now.callback(GeneratorState(state.generator).restore)
                state.restore()
            yield


def _may_be_state(value: object) -> TypeGuard[torch.Tensor]:
    """Not a view of a gathered weight, whose memory has been freed."""
    if type(value) is not torch.Tensor or value.is_inference() or not torch_private.has_storage(value):
        return False
    return value.numel() <= _SMALL and value.untyped_storage().nbytes() > 0


def _copy(table: Any) -> Any:
    """Without the graphs of the tensors in it, which would tie each pass to the one before."""
    contents = table.copy()
    for key, value in table.items() if isinstance(table, dict) else ():
        if type(value) is torch.Tensor and value.grad_fn:
            contents[key] = value.detach().requires_grad_()
    return contents


def _fill(table: Any, contents: Any) -> None:
    if isinstance(table, list):
        table[:] = contents
    elif table or contents:
        if len(table) != len(contents) or not all(map(operator.is_, table, contents)):  # the order of hooks counts
            table.clear()
        table.update(contents)
