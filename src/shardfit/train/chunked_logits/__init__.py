"""`--logits chunked`: the output head gives a lazy tensor, and losses over it run a chunk of tokens at a time.

- `expression.py` computes any rows of such a tensor from the head's input and weight, and the gradients of those.
- `lazy_logits.py` is the tensor that the script gets. It makes the full tensor for any use that `operations.py` lacks.
- `operations.py` has the torch functions that treat each token on its own.
"""

import functools
import itertools
from collections.abc import Callable
from typing import TypeGuard

import torch
from torch import nn

from shardfit import torch_private
from shardfit.models.adapter import adapter_for
from shardfit.spec.parallel_plan import ParallelPlan
from shardfit.train.chunked_logits.operations import project

IsWanted = Callable[[nn.Linear, torch.Tensor], bool]  # for one call of a head's layer, with its input


def apply(model: nn.Module, plan: ParallelPlan, is_wanted: IsWanted | None = None) -> int:
    """Returns the number of heads. Without `is_wanted`, every call is chunked."""
    heads = _heads(model)
    for layer in itertools.chain(*heads):
        if isinstance(vars(layer).get("forward"), _Forward | None):
            vars(layer)["forward"] = _Forward(_forward, layer, is_wanted)
    return len(heads)


def head_layers(model: nn.Module) -> list[nn.Linear]:
    """Those that can be chunked."""
    return list(itertools.chain(*_heads(model)))


def _heads(model: nn.Module) -> list[list[nn.Linear]]:
    """One with an adapter, such as LoRA, has several layers as wide as the vocabulary."""
    found = []
    for head in {adapter_for(module).head(module) for module in model.modules()}:
        if layers := [part for part in head.modules() if _is_plain_linear(part)] if head is not None else []:
            vocabulary = max(layer.out_features for layer in layers)
            found.append([layer for layer in layers if layer.out_features == vocabulary])
    return found


def _is_plain_linear(module: nn.Module) -> TypeGuard[nn.Linear]:
    """Not one that has a kernel of its own, as a quantized one has."""
    return type(module).forward is nn.Linear.forward


class _Forward(functools.partial[torch.Tensor]):
    def __reduce__(self) -> tuple[object, ...]:
        """A copy of the model, or a pickled one, has nothing of shardfit's."""
        return functools.partial, (nn.Linear.forward, self.args[0])


@torch.compiler.disable
def _forward(layer: nn.Linear, is_wanted: IsWanted | None, input: torch.Tensor) -> torch.Tensor:
    """Lazy logits hold a copy of the weight, so they only pay if they are larger than that."""
    is_large = input.numel() > layer.in_features**2 and layer.out_features > layer.in_features
    is_plain = type(input) is torch.Tensor and torch_private.has_storage(input) and not torch.jit.is_tracing()
    if is_large and is_plain and (is_wanted is None or is_wanted(layer, input)):
        return project(input, layer.weight, layer.bias)
    return nn.Linear.forward(layer, input)
