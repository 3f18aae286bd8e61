"""A technique that the user has named, and that can do nothing for the job, is an error."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from shardfit.distributed.context import context
from shardfit.distributed.devices import is_host
from shardfit.spec.errors import UsageError
from shardfit.spec.notices import announce
from shardfit.spec.parallel_plan import ParallelRequest
from shardfit.train import activation_offload, chunked_logits, tiling
from shardfit.train.parallelize import Applied
from shardfit.train.tiling.whole_model import tiling_of

_NO_BLOCKS = "it has no repeated blocks, such as the layers in an nn.ModuleList or nn.Sequential"


@dataclass
class NamedTechniques:
    """A component of the context."""

    have_worked: set[str] = field(default_factory=set)  # for some model of the job
    errors: dict[str, str] = field(default_factory=dict)  # unless a model that is prepared later takes the technique
    awaited_offload: tuple[str, int] | None = None  # the flag's value, and the checkpoints met before `prepare()`
    has_parts: bool = False  # that can be tiled
    only_tried: set[str] = field(default_factory=set)  # a search has named them for its trace, and not the user

    def is_users(self, name: str, request: ParallelRequest) -> bool:
        return name in request.techniques and name not in self.only_tried


def require_applied(applied: Sequence[Applied], request: ParallelRequest, device: torch.device) -> None:
    """At `prepare()`. `require_effects` raises the errors. A frozen model is no reason for one."""
    named = context().get(NamedTechniques)
    named.have_worked |= {technique.name for technique, _, parts in applied if parts}
    for technique, model, blocks in applied:
        is_trainable = any(weight.requires_grad for weight in model.parameters())
        if is_trainable and named.is_users(technique.name, request) and technique.name not in named.have_worked:
            reason = chunked_logits.why_not(model) if technique.part == "head" else _NO_BLOCKS
            named.errors[technique.name] = (
                f"{technique.flag} {request.techniques[technique.name]} cannot be applied to {type(model).__name__}: "
                f"{reason}. Leave the flag out."
            )
        if is_trainable and technique.name == "tile" and named.is_users("tile", request):
            tiling_of(model).watcher = _SearchForParts(type(model).__name__, blocks).after_call
    if named.is_users("offload_activations", request) and request.techniques.get("recompute") == "none":
        is_on = any(technique.name == "offload_activations" for technique, _, _ in applied)
        place = request.techniques["offload_activations"]
        named.awaited_offload = (place, activation_offload.checkpoints_met()) if is_on else None
    if is_host(device) and request.techniques.get("offload_activations") == "cpu":
        announce("note: --offload-activations cpu saves nothing on CPU ranks. disk does, with --offload-dir")


def require_effects() -> None:
    """Before a backward pass. By then all models are prepared, and have shown any checkpoints of their own."""
    named = context().get(NamedTechniques)
    while named.errors:
        name, error = named.errors.popitem()
        if name not in named.have_worked:
            raise UsageError(error)
    if named.awaited_offload:
        (place, before), named.awaited_offload = named.awaited_offload, None
        if activation_offload.checkpoints_met() == before:
            raise UsageError(
                f"--offload-activations {place} has nothing to move: it takes the inputs of recomputed blocks, and the "
                "model has no gradient checkpointing of its own. Leave out --recompute none."
            )


class _SearchForParts:
    """A block's parts show only when it runs on enough rows."""

    def __init__(self, name: str, blocks: int) -> None:
        self._name, self._waiting = name, blocks

    def after_call(self, block: nn.Module) -> None:
        """Once for each block. A part that would save too little is no reason for an error."""
        named, found = context().get(NamedTechniques), tiling.obstacles(block)
        named.has_parts |= bool(tiling.parts(block)) or any(each.saves_too_little for each in found.values())
        self._waiting -= 1
        if self._waiting or named.has_parts:
            return
        inner = [name for name in found if name and not any(name.startswith(f"{outer}.") for outer in found)]
        reasons = "; ".join(f"{name or type(block).__name__} {found[name].reason}" for name in inner or found)
        raise UsageError(
            f"--tile all cannot be applied to {self._name}: no MLP or norm in its blocks treats each token on its own "
            f"({reasons or 'none is a module that takes only tensors and settings'}). Leave the flag out."
        )
