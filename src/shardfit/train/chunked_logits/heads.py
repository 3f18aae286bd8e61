"""Finding the layers that give a model's logits."""

import inspect
from typing import NamedTuple

from torch import nn

from shardfit.models.adapter import adapter_for
from shardfit.models.blocks import BlockFinder, has_forward

_PRODUCTS = {"linear", "matmul", "mm", "T", "t", "transpose"}


class Head(NamedTuple):
    module: nn.Module  # whose forward pass projects to the vocabulary
    out_features: int
    in_features: int
    is_layer: bool = True  # or else the module is a model, which multiplies by its embedding's weight


def head_layers(model: nn.Module) -> list[Head]:
    """Those that can be chunked."""
    return [head for head in _find(model) if not _obstacle(head)]


def why_not(model: nn.Module) -> str:
    """For a model that has no head that can be chunked."""
    for head in _find(model):
        return f"its head {_obstacle(head)}"
    return (
        "it has no output head. get_output_embeddings() names none, and no layer outside its blocks has an output for "
        "each word of an embedding"
    )


def _obstacle(head: Head) -> str | None:
    if head.out_features <= head.in_features:
        return f"has only {head.out_features:,} outputs for {head.in_features:,} inputs, so its logits are small"
    for layer in head.module.modules() if head.is_layer else ():
        if any(not weight.is_floating_point() for weight in layer.parameters(recurse=False)):
            return f"is quantized, and runs a kernel of its own ({type(layer).__name__})"
    return None


def _find(model: nn.Module) -> list[Head]:
    """As the model's library declares them, or else by the model's structure."""
    declared = dict.fromkeys(adapter_for(module).head(module) for module in model.modules())
    layers = [layer for head in declared if isinstance(head, nn.Module) for layer in _callable_parts(head)]
    if heads := [Head(layer, *widths) for layer in layers if (widths := _widths(layer))]:
        return heads
    outside = _outside_blocks(model, BlockFinder(model))
    embeddings = [module for module in outside if isinstance(module, nn.Embedding)]
    words = {embedding.num_embeddings for embedding in embeddings}
    linear = [layer for layer in outside if isinstance(layer, nn.Linear) and layer.out_features in words]
    heads = [Head(layer, layer.out_features, layer.in_features) for layer in linear]
    if not all(map(_obstacle, heads)) or not embeddings:
        return heads
    widest = max(embeddings, key=lambda embedding: embedding.num_embeddings)
    for module in outside:
        if module is not widest and widest in module.modules() and _multiplies_by_a_weight(type(module)):
            return [Head(module, widest.num_embeddings, widest.embedding_dim, is_layer=False)]
    return heads


def _callable_parts(module: nn.Module) -> list[nn.Module]:
    return [module] if has_forward(module) else [part for child in module.children() for part in _callable_parts(child)]


def _widths(layer: nn.Module) -> tuple[int, int] | None:
    """Of its widest projection. One with an adapter, such as LoRA, has several."""
    found = []
    for part in layer.modules():
        if isinstance(part, nn.Linear):
            found.append((part.out_features, part.in_features))
        elif type(part) is not nn.Embedding:
            shapes = [weight.shape for weight in part.parameters(recurse=False) if weight.ndim == 2]
            found += [(max(shape), min(shape)) for shape in shapes]
    return max(found, default=None)


def _outside_blocks(module: nn.Module, blocks: BlockFinder) -> list[nn.Module]:
    found = [module]
    for child in module.children():
        if not (any(child.children()) and (blocks.is_declared(child) or blocks.is_block(child, module))):
            found += _outside_blocks(child, blocks)
    return found


def _multiplies_by_a_weight(kind: type[nn.Module]) -> bool:
    """By the names in `forward` and in the methods that it calls. A wrong yes only costs a little time."""

    def names_in(name: str) -> set[str]:
        method = inspect.getattr_static(kind, name, None)
        return set(inspect.unwrap(method).__code__.co_names) if inspect.isfunction(method) else set()

    own = names_in("forward")
    return any("weight" in names and names & _PRODUCTS for names in (own, *map(names_in, own - set(dir(nn.Module)))))
