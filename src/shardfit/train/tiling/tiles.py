"""Running a call a tile at a time. Only its arguments are saved, and the backward pass runs each tile again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardfit import torch_private
from shardfit.distributed.repeats import alike
from shardfit.spec.errors import ShardfitError
from shardfit.train.generator_state import GeneratorState, rewind
from shardfit.train.piecewise_gradients import gradients_of, own_graph, sum_dtype
from shardfit.train.tiling.call import ModuleCall, Slot
from shardfit.train.tiling.module_state import ModuleState
from shardfit.train.tiling.rows import Rows

_LARGEST_STATE = 2**16  # elements. A larger frozen tensor is a table or a matrix
Tile = tuple[int, int]  # its first row, and how many it has


@dataclass(frozen=True)
class Output:
    like: Tensor  # on the meta device
    device: torch.device
    rows: Rows
    requires_grad: bool

    def empty(self) -> Tensor:
        return torch.empty_strided(self.like.shape, self.like.stride(), dtype=self.like.dtype, device=self.device)

    def by_row(self, tensor: Tensor) -> Tensor:
        """With a dimension for the rows alone, after `rows.dim`. The module may have merged them with a batch."""
        return torch.unflatten(tensor, self.rows.dim, (-1, self.rows.count, self.rows.inner))

    def tile_of(self, tensor: Tensor, tile: Tile) -> Tensor:
        return self.by_row(tensor).narrow(self.rows.dim + 1, *tile)


@dataclass(frozen=True)
class Tiling:
    """How a call is tiled."""

    tiles: list[Tile]
    dims: list[int | None]  # for each tensor of the call: where its rows are, or None if every tile gets all of it
    has_gradient: tuple[bool, ...]
    outputs: list[Output]
    result: Any  # with a `Slot` for each output


def run_in_tiles(call: ModuleCall, tiling: Tiling, tensors: list[Tensor]) -> Any:
    """The result of the call, or None if it turns out to draw random numbers, and is to run whole."""
    needed = [_needed(tensor, n < call.inputs, tiling.has_gradient[n]) for n, tensor in enumerate(tensors)]
    # The outputs are filled only after the arguments have been saved. A checkpoint that recomputes a block stops at the
    # last tensor that is saved, so it never runs the block's last part.
    if any(tiling.has_gradient):
        outputs = _Tiled.apply(call, tiling, *needed)
    else:
        outputs = [output.empty() for output in tiling.outputs]
    leaves, generators = _leaves(needed, tiling.has_gradient), _torchs_random_state(tiling.outputs[0].device)
    # The module sees the modes and `requires_grad` of a whole call, and its graph keeps nothing.
    with call.using(leaves), torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda nothing: nothing):
        for tile in alike(tiling.tiles):
            _fill(call, tiling, outputs, _cut(tiling, leaves, tile), tile)
            if tile[0] == 0 and rewind(generators):  # by a setting that `ModuleState` does not reach
                return None
    return torch_private.map_only(Slot, lambda slot: outputs[slot.index], tiling.result)


def _torchs_random_state(device: torch.device) -> list[GeneratorState]:
    on_device = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [GeneratorState(generator) for generator in (torch.default_generator, *on_device)]


def _needed(tensor: Tensor, is_argument: bool, has_gradient: bool) -> Tensor | None:
    """What to save. A weight that gets no gradient must stay out of the graph, where DDP looks for unused ones."""
    if has_gradient or is_argument:
        return tensor if has_gradient else tensor.detach()
    # Other code may update a buffer or a frozen weight before the backward pass, as it does the bias of a router.
    is_state = type(tensor) in (Tensor, nn.Parameter) and tensor.numel() <= _LARGEST_STATE and not tensor.requires_grad
    return tensor.clone() if is_state else None


def _fill(
    call: ModuleCall, tiling: Tiling, outputs: Sequence[Tensor], tensors: list[Tensor | None], tile: Tile
) -> None:
    for output, whole, part in zip(tiling.outputs, outputs, _tensors_in(call.run(tensors)), strict=True):
        place = output.tile_of(whole.detach(), tile)
        if part.dtype != place.dtype or part.numel() != place.numel():
            raise ShardfitError(
                f"{type(call.module).__name__} gave a tile another type or shape than it did when it was analysed. "
                "Use --tile none."
            )
        place.copy_(part.detach().view(place.shape))


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: ModuleCall, tiling: Tiling, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        # The script may switch adapters or call eval() before the backward pass, and FSDP swaps the weights.
        ctx.call, ctx.tiling, ctx.state = call, tiling, ModuleState(call.module)
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        outputs = tuple(output.empty() for output in tiling.outputs)
        ctx.mark_non_differentiable(*(t for t, o in zip(outputs, tiling.outputs, strict=True) if not o.requires_grad))
        return outputs

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        call, tiling, tensors = ctx.call, ctx.tiling, ctx.saved_tensors
        with ctx.state.restored():
            backward = _backward_with_graph if torch.is_grad_enabled() else _backward_in_tiles
            return None, None, *backward(call, tiling, tensors, gradients)


def _backward_in_tiles(
    call: ModuleCall, tiling: Tiling, tensors: Sequence[Tensor | None], gradients: Sequence[Tensor | None]
) -> list[Tensor | None]:
    leaves = _leaves(tensors, tiling.has_gradient)
    sums: dict[int, Tensor] = {}
    with call.using(leaves):
        for tile in alike(tiling.tiles):
            _add_gradients(call, tiling, leaves, gradients, tile, sums)
    return [sums.pop(n).to(leaf.dtype) if leaf is not None and n in sums else None for n, leaf in enumerate(leaves)]


def _add_gradients(
    call: ModuleCall,
    tiling: Tiling,
    leaves: list[Tensor | None],
    gradients: Sequence[Tensor | None],
    tile: Tile,
    sums: dict[int, Tensor],
) -> None:
    tensors = _cut(tiling, leaves, tile)
    with own_graph():
        parts = _tensors_in(call.run(tensors))
    seeds = [
        None if gradient is None else output.tile_of(gradient, tile).reshape(part.shape)
        for output, gradient, part in zip(tiling.outputs, gradients, parts, strict=True)
    ]
    for number, gradient in _gradients(parts, seeds, tensors).items():
        whole, dim = leaves[number], tiling.dims[number]
        assert whole is not None
        if number not in sums:
            sums[number] = torch.zeros_like(whole, dtype=sum_dtype(whole.dtype) if dim is None else whole.dtype)
        if dim is None:
            sums[number].add_(gradient)
        else:
            sums[number].narrow(dim, *tile).copy_(gradient)


def _backward_with_graph(
    call: ModuleCall, tiling: Tiling, tensors: Sequence[Tensor | None], gradients: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """A gradient of this gradient needs the graph of all rows."""
    # Through aliases, since one tensor may follow from another, which autograd then accounts for itself.
    aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in tensors]
    with call.using(aliases):
        found = _gradients(_tensors_in(call.run(aliases)), gradients, aliases, create_graph=True)
    return [found.get(number) for number in range(len(tensors))]


def _gradients(
    outputs: list[Tensor], seeds: Sequence[Tensor | None], tensors: list[Tensor | None], create_graph: bool = False
) -> dict[int, Tensor]:
    given = {number: tensor for number, tensor in enumerate(tensors) if tensor is not None}
    found = gradients_of(outputs, seeds, list(given.values()), create_graph)
    return {number: gradient for number, gradient in zip(given, found, strict=True) if gradient is not None}


def _leaves(tensors: Sequence[Tensor | None], has_gradient: Sequence[bool]) -> list[Tensor | None]:
    return [
        None if tensor is None else tensor.detach().requires_grad_(wanted)
        for tensor, wanted in zip(tensors, has_gradient, strict=True)
    ]


def _cut(tiling: Tiling, leaves: list[Tensor | None], tile: Tile) -> list[Tensor | None]:
    def cut(leaf: Tensor, dim: int) -> Tensor:
        rows = leaf.detach().narrow(dim, *tile)
        # Without gaps, as the analysis has seen it, and with its dimensions in the same order in memory.
        return (rows if rows.is_contiguous() else rows.clone()).requires_grad_(leaf.requires_grad)

    return [
        leaf if leaf is None or dim is None else cut(leaf, dim) for leaf, dim in zip(leaves, tiling.dims, strict=True)
    ]


def _tensors_in(result: object) -> list[Tensor]:
    return [leaf for leaf in torch_private.leaves(result) if isinstance(leaf, Tensor)]
