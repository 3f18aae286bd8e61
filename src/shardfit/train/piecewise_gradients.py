"""Taking gradients a few rows at a time, as chunked logits and tiling do."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor


def gradients_of(
    outputs: Sequence[Tensor], gradients: Sequence[Tensor | None], inputs: list[Tensor], create_graph: bool = False
) -> list[Tensor | None]:
    """`torch.autograd.grad`, where any output or input may have no gradient."""
    pairs = [
        (out, given) for out, given in zip(outputs, gradients, strict=True) if out.requires_grad and given is not None
    ]
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    if not pairs or not wanted:
        return [None] * len(inputs)
    starts, seeds = [out for out, _ in pairs], [given for _, given in pairs]
    found = iter(torch.autograd.grad(starts, wanted, seeds, create_graph=create_graph, allow_unused=True))
    return [next(found) if tensor.requires_grad else None for tensor in inputs]


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """A sum over all rows is in float32 at least, as that inside one matrix product would be."""
    return torch.promote_types(dtype, torch.float32)


@contextlib.contextmanager
def own_graph() -> Iterator[None]:
    """For a graph that is used at once, and is none of a surrounding checkpoint's or offload's business."""
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        yield
