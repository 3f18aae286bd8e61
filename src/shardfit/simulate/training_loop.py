"""The training loop that a forecast runs on fake tensors, where it does not have the script's own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from shardfit import torch_private
from shardfit.simulate.memory_tracker import tracker
from shardfit.simulate.phases import STEPS, blocks_of
from shardfit.spec.parallel_plan import Offload


def run_steps(
    accelerator: Any,
    models: Mapping[nn.Module, bool],
    optimizers: Sequence[Any],
    call: Callable[[nn.Module], Any],
    loss_only: bool,
) -> None:
    """`models` are prepared, and each maps to whether it is trained. `call` runs one on a batch."""
    outputs: list[Any] = []  # as a script's variable, they last until the next pass has made new ones
    for _ in range(STEPS * accelerator.gradient_accumulation_steps):
        with accelerator.accumulate(*models):
            outputs = [torch.set_grad_enabled(trained)(call)(model) for model, trained in models.items()]
            losses = [_loss_of(output) for output, trained in zip(outputs, models.values(), strict=True) if trained]
            if loss_only:
                outputs = []
            if losses:
                accelerator.backward(sum(losses[1:], losses[0]))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()


def mark_offloaded(models: Sequence[nn.Module], offload: Offload) -> None:
    """On a CPU rank, where no device tells what has left the rank's budget."""
    is_all = offload in ("all", "disk")
    shards = blocks_of(weight for model in models for weight in model.parameters()) if is_all else []
    steps = [(start, stop) for phase, start, stop in tracker().stretches() if phase == "step"]
    made = [block for start, stop in steps for block, change, _ in tracker().events[start:stop] if change > 0]
    reduced = [block for block, _, _ in tracker().events if block.is_reduced_gradient and is_all]
    for block in (*shards, *made, *reduced) if offload != "none" else ():
        block.offloaded = True


def _loss_of(output: Any) -> torch.Tensor:
    if isinstance(output, Mapping) and output.get("loss") is not None:
        loss: torch.Tensor = output["loss"]
        return loss.sum()
    tensors = [leaf for leaf in torch_private.leaves(output) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    return tensors[0].float().square().mean()
