"""Layers whose quantized weight is sharded. Their library's code runs on its own class, and cannot tell.

The packed values and the large scales are frozen weights of the layer's unit. Each call gets a weight that is a view of
the gathered ones. What a backward pass keeps of that is freed and gathered again with the unit, as any saved weight is.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardfit import torch_private
from shardfit.fsdp.sharded_parameter import ShardedParameter
from shardfit.models.codec import DATA, FlatWeight
from shardfit.models.encoding import Encoding, decoded, encode, encoding_of, parts_of
from shardfit.spec.errors import ShardfitError
from shardfit.spec.frames import calling_line, script_line


def adapt_layer(layer: nn.Module) -> None:
    """Call once its weights are sharded."""
    if any(map(encoding_of, layer.parameters(recurse=False))) and "register_parameter" not in vars(layer):
        if "forward" in vars(layer):  # another library's wrapper
            vars(layer)["forward"] = functools.wraps(layer.forward)(functools.partial(_run, layer, layer.forward))
        else:  # a method, which tiling may call again
            vars(layer)["forward"] = types.MethodType(_forward, layer)
        vars(layer)["register_parameter"] = functools.partial(_register_parameter, layer, set())


def _forward(layer: nn.Module, /, *args: object, **kwargs: object) -> object:
    return _run(layer, functools.partial(type(layer).forward, layer), *args, **kwargs)


@torch.compiler.disable
def _run(layer: nn.Module, forward: Callable[..., Any], /, *args: object, **kwargs: object) -> object:
    """The library may rebind its weight, and leave it in the layer's state. Neither outlasts the call."""
    own = torch_private.own_parameters(layer)
    encoded = [(name, w, encoding) for name, w in own.items() if w is not None and (encoding := encoding_of(w))]
    try:
        for name, weight, encoding in encoded:
            own[name] = decoded(weight)
            encoding.codec.bind(layer, own[name])
        return forward(*args, **kwargs)
    finally:
        for name, weight, encoding in encoded:
            own[name] = weight
            encoding.codec.bind(layer, None)


def _register_parameter(layer: nn.Module, replaced: set[str], name: str, new: Any) -> None:
    """`layer.weight = new`. Merging an adapter quantizes a new weight, whose values then go to the shards."""
    shard: Any = torch_private.own_parameters(layer).get(name)
    encoding = encoding_of(shard) if isinstance(shard, ShardedParameter) else None
    if new is shard and name in replaced and calling_line() == script_line():  # not a library's own doing
        raise ShardfitError(
            f"{script_line()} puts back {shard.record.name}, which has had the new values since it was replaced. "
            "Keep a copy.deepcopy() of the weight, or use --layout replicate."
        )
    if new is not shard and encoding and (flat := _flatten_alike(new, shard, encoding)):
        for part, value in flat.parts.items():
            if part == DATA or part in encoding.codec.sharded_parts:
                (shard if part == DATA else encoding.parts[part]).data = value
            else:
                encoding.parts[part] = nn.Parameter(value.to(shard.device), False)
        encoding.spec = flat.spec
        encode(shard, encoding)  # libraries change the old weight's attributes to make the new one
        encoding.codec.bind(layer, None)
        replaced.add(name)
    else:
        type(layer).register_parameter(layer, name, new)


def _flatten_alike(new: Any, shard: Any, encoding: Encoding) -> FlatWeight | None:
    """The parts of a weight, if they can take the place of the shard's."""
    new = decoded(new) if new is not None and encoding_of(new) else new
    if new is None or not encoding.codec.owns(new) or encoding.codec.obstacle(new):
        return None
    flat = encoding.codec.flatten(new, None)
    old, given = (
        {name: (part.shape, part.dtype) for name, part in each.items()} for each in (parts_of(shard), flat.parts)
    )
    return flat if old == given else None
