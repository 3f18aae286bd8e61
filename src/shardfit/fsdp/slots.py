"""The places in modules where a weight stands. FSDP fills them as it pleases, and would undo a script's own change."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from shardfit import torch_private
from shardfit.spec.errors import ShardfitError
from shardfit.spec.frames import script_line

Slots = list[tuple[nn.Module, str]]
DELETED: Any = object()


def place(tensor: torch.Tensor, slots: Slots) -> None:
    for module, name in slots:
        if tensor is DELETED:
            torch_private.own_parameters(module).pop(name, None)
        elif type(module).__setattr__ is nn.Module.__setattr__ or not isinstance(tensor, nn.Parameter):
            torch_private.own_parameters(module)[name] = tensor
        else:  # such as an RNN, which keeps a list of its weights
            setattr(module, name, tensor)


def replacements(weights: Iterable[tuple[Any, Slots]], may_replace: bool) -> list[tuple[Any, Slots]]:
    """What the script has put in the place of each weight. To evaluate with those is right, and to train is not."""
    found = []
    for shard, slots in weights:
        for module, name in slots:
            standing = torch_private.own_parameters(module).get(name, DELETED)
            if standing is shard or (standing is not None and standing is shard.record.unit_tensor()):
                continue
            if hasattr(type(standing), "stands_for_shard") and standing.shard is shard:
                continue
            if not may_replace:
                raise ShardfitError(
                    f"{script_line()} runs a model in which {shard.record.name} has been replaced or removed since "
                    "prepare(), as by an assignment, assign=True, functional_call or a parametrization. Make that "
                    "change before prepare(), copy the values in with `weight.data.copy_()`, or use --layout replicate."
                )
            found.append((standing, [(module, name)]))
    return found
