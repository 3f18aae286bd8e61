"""The methods of a sharded model that must know of its shards: `to`, `generate`, saving and loading."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed.fsdp
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from shardfit import fsdp, lazy, torch_private
from shardfit.fsdp.generation import ShardedGeneration
from shardfit.fsdp.quantized_layers import adapt_layer
from shardfit.fsdp.sharded_parameter import ShardedParameter
from shardfit.fsdp.spill import Spill
from shardfit.fsdp.state_dict import full_only
from shardfit.models.adapter import adapter_for
from shardfit.models.encoding import sharded_parts


def adapt_methods(model: nn.Module, generation: ShardedGeneration) -> None:
    for module in model.modules():
        if next(module.parameters(), None) is not None:
            torch_private.replace_apply(module, functools.partial(_convert, module))
        if hasattr(type(module), "generate") and "synced_gpus" in inspect.signature(module.generate).parameters:  # type: ignore[arg-type]
            _wrap(module, "generate", functools.partial(generation.generate, module))
        if hasattr(type(module), "save_pretrained"):
            _wrap(module, "save_pretrained", functools.partial(_save_pretrained, module))
        if hasattr(type(module), "load_adapter"):
            _wrap(module, "load_adapter", functools.partial(_load_adapter, module))
        adapt_layer(module)
        adapter_for(module).after_sharding(module)
        if isinstance(module, nn.RNNBase):
            # cuDNN would move the weights out of the storage that FSDP gathers into.
            vars(module)["flatten_parameters"] = lambda: None


def _wrap(module: nn.Module, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(module, name)
    vars(module)[name] = functools.wraps(original)(functools.partial(wrapper, original))


def _convert(module: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> nn.Module:
    """`to()` and its kin. A shard takes the new type, and stays on its device."""
    own = torch_private.own_parameters(module)
    shards = {name: weight for name, weight in own.items() if isinstance(weight, ShardedParameter)}
    own.update(dict.fromkeys(shards))
    try:
        torch_private.apply_to_tensors(module, convert, recurse)
    finally:
        own.update(shards)
    for shard in shards.values():
        if (dtype := convert(shard.new_empty([0] * shard.ndim)).dtype) != shard.dtype:
            shard.data = shard.detach().to(dtype)
    return module


def _save_pretrained(model: nn.Module, save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # Of a PEFT model's frozen weights an adapter's file can hold only biases and embeddings.
    adapters = set(getattr(model, "peft_config", None) or ())
    library = adapter_for(model)
    ends = [library.embedding(model), library.head(model)] if adapters else []
    embeddings = {id(weight) for layer in ends if layer is not None for weight in layer.parameters()}
    saved = {
        shard.record
        for name, weight in model.named_parameters()
        if isinstance(weight, ShardedParameter)
        and (
            not adapters
            or weight.requires_grad
            or weight.ndim < 2
            or id(weight) in embeddings
            or adapters & {*name.split(".")}
        )
        for shard in (weight, *sharded_parts(weight).values())
        if isinstance(shard, ShardedParameter)
    }
    size = sum(weight.nbytes for weight in model.parameters())
    # Prompt tuning runs its encoder to save it, which one rank can do alone only without gradients.
    with torch.no_grad(), full_only(lambda shard: shard.record in saved), Spill(2 * size):
        return save(*args, **kwargs)


def _load_adapter(model: nn.Module, load: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """PEFT replaces 16-bit weights by float32 ones, which no rank could save alone. The shards take their values."""
    tables = map(torch_private.own_parameters, model.modules())
    places = [
        (own, name, shard) for own in tables for name, shard in own.items() if isinstance(shard, ShardedParameter)
    ]
    result = load(*args, **kwargs)
    for own, name, shard in places:
        if isinstance(new := own.get(name), ShardedParameter) and not new.record.key and new.shape == shard.shape:
            own[name] = shard
            shard.data = new.detach()
    return result


_OUR_HOOKS = tuple(f"{package.__name__}." for package in (fsdp, lazy, torch_private, torch.distributed.fsdp))
_WRAPPED = ("forward", "generate", "save_pretrained", "load_adapter")


@contextlib.contextmanager
def left_out_of_copies(model: nn.Module) -> Iterator[None]:
    """Around the sharding of a model. Copies lack the attributes and classes that its modules get meanwhile."""
    before = {module: (type(module), dict(vars(module))) for module in model.modules()}
    yield
    for module, (kind, attributes) in before.items():
        if "__reduce_ex__" in attributes:  # a part of a model that was sharded earlier
            continue
        if type(module) is not kind or is_parametrized(module):
            vars(module)["__deepcopy__"] = None  # FSDP's refuses, and a parametrization's takes every attribute
        added = {"__reduce_ex__", *vars(module).keys() - attributes.keys()}
        methods = {name: value for name, value in attributes.items() if name in _WRAPPED}
        vars(module)["__reduce_ex__"] = functools.partial(_reduce, module, kind, added, methods)


def _reduce(module: nn.Module, kind: type[nn.Module], added: set[str], methods: dict[str, Any], protocol: int) -> Any:
    """Each shard gathers itself when its turn comes."""
    state: dict[str, Any] = (nn.Module if is_parametrized(module) else kind).__getstate__(module)
    state = {name: value for name, value in state.items() if name not in added} | methods
    # FSDP adds some of its hooks at the first forward pass, so they are told by their origin.
    tables = torch_private.hook_tables(state)
    ours = {key for table in tables.values() for key, hook in table.items() if _is_ours(hook)}
    for name, table in tables.items():
        state[name] = type(table)((key, hook) for key, hook in table.items() if key not in ours)
    return object.__new__, (kind,), state


def _is_ours(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(_OUR_HOOKS)
