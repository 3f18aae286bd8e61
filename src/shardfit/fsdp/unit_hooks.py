"""Hooks around FSDP's own, which keep a unit's gathering out of the script's sight.

They run in this order: `before`, FSDP gathers, `entered`, the module, `leaving`, FSDP frees or keeps, `left`.

A rank that evaluates without the others leaves FSDP out, and runs each unit on weights that they serve.
"""

import dataclasses
import weakref
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import torch
from torch import nn

from shardfit import torch_private
from shardfit.distributed.context import context
from shardfit.distributed.store_barrier import Priority
from shardfit.fsdp import full_copies, gradient_sync
from shardfit.fsdp.activity import activity
from shardfit.fsdp.double_backward import DoubleBackward
from shardfit.fsdp.exec_order import ExecOrder
from shardfit.fsdp.gradients import run_hooks
from shardfit.fsdp.private_copies import barrier_before_use, require_shared
from shardfit.fsdp.set_data import require_unchanged
from shardfit.fsdp.shard_server import shard_server
from shardfit.fsdp.sharded_parameter import ShardedParameter
from shardfit.fsdp.slots import Slots, place, replacements
from shardfit.fsdp.state_dict import Snapshots
from shardfit.fsdp.unit_writes import UnitWrites, has_saved_views
from shardfit.fsdp.unused_params import UnusedParams, barrier
from shardfit.models.encoding import encode_like


class UnitHooks:
    def __init__(
        self,
        module: Any,
        is_root: bool,
        keep: bool,
        first_use: Callable[[], None],
        name: str,
        of_model: list[ShardedParameter],
    ) -> None:
        """Call before `fully_shard`. With `keep`, FSDP holds the weights whole until the backward pass.

        `name` is the unit's on every rank, and `of_model` are the shards of all units.
        """
        self._module, self._name, self._of_model = module, name, of_model
        self._exec_order = ExecOrder()
        self._went_alone = self._in_place = False
        self._is_root, self._keep = is_root, keep
        self._first_use: Callable[[], None] | None = first_use
        self._unused: UnusedParams | None = None
        self._weights: list[tuple[ShardedParameter, Slots]] = []
        self._full_params: list[torch.Tensor] = []  # FSDP reuses these tensors, and only frees their storage
        self._watched: set[int] = set()
        self._own_writes = self._lone_writes = UnitWrites([], [], name)
        self._second_order = DoubleBackward(module, self._gather_for_backward)
        self._replacements: list[tuple[Any, Slots]] = []
        self._writes = activity().writes
        module.register_forward_pre_hook(self._entered, prepend=True, with_kwargs=True)
        module.register_forward_hook(self._leaving)

    def attach(
        self, weights: list[tuple[ShardedParameter, Slots]], unused: UnusedParams | None, in_place: bool
    ) -> None:
        """Call after `fully_shard`."""
        self._weights, self._unused, self._in_place = weights, unused, in_place
        torch_private.skip_fsdp_when(self._module, lambda: activity().alone)
        self._module.register_forward_pre_hook(self._before, prepend=True)
        self._module.register_forward_hook(self._left, always_call=True)
        if weights:
            torch_private.call_before_backward(self._module, self._before_backward)
        if self._keep and weights:
            torch_private.stay_unsharded_in_state_dicts(self._module)
        if unused and weights:
            unused.join(self._module, [shard for shard, _ in weights], lambda: self._full_params, self._lend_shards)
        if weights:
            torch_private.call_before_reducing(self._module, self._before_reducing)
            torch_private.put_off_reducing_when(self._module, lambda: self._second_order.is_held)

    @torch.compiler.disable
    def _before(self, module: Any, args: Any) -> None:
        activity().running_units += 1
        activity().uses += 1
        if _is_in_shared_forward_pass() and activity().running_units == 1:
            activity().running_units = 0  # what the script has written so far was written outside any pass
            try:
                activity().alone = self._went_alone = not self._all_ranks_run()
            finally:
                activity().running_units = 1
            activity().exec_order, activity().ends_in_barrier = self._exec_order, False
            self._exec_order.begin()
        elif _is_in_shared_forward_pass() and not self._unused:
            activity().exec_order.reach(f"run {self._name}")
        self._replacements = replacements(self._weights, may_replace=not torch.is_grad_enabled())
        shards = [shard for shard, _ in self._weights]
        if activity().alone:
            values = context().get(Snapshots).take(shards)
            full_params = [
                nn.Parameter(value.to(shard.device), False) for shard, value in zip(shards, values, strict=True)
            ]
            for (shard, slots), full in zip(self._weights, full_params, strict=True):
                place(encode_like(full, shard), slots)
            self._lone_writes = UnitWrites(shards, full_params, self._name)
            return
        for shard in shards:
            if shard.record.copy:  # of a model that runs inside another, or that writes to another unit's weights
                full_copies.settle([shard.record])
                require_shared(shard)
        for shard, slots in self._weights if self._replacements else ():
            place(shard, slots)
        if not torch_private.in_backward_pass():
            self._own_writes.abandon()
        if self._writes != activity().writes:
            self._follow_dtypes()
            if self._keep and not self._first_use:
                module.reshard()  # it may still be whole from a forward pass that had no backward pass
        if self._unused:
            self._unused.enter(module)
        if self._first_use:
            # FSDP's lasting buffers must not be inference tensors, or the model could never be trained.
            with torch.inference_mode(False), torch.no_grad():
                self._first_use()
                module.unshard()
            self._first_use = None
        if self._in_place and not torch_private.in_backward_pass():
            module.unshard()
        self._writes = activity().writes

    def _all_ranks_run(self) -> bool:
        shard_server().end_failed_step()
        gradient_sync.forget_failed_backward()
        if not torch.is_grad_enabled():
            return barrier_before_use(self._of_model, "evaluate a sharded model", Priority.EVALUATE, self._name)
        fix = "To evaluate on one rank, do so under torch.no_grad(). "
        return barrier_before_use(self._of_model, "run a sharded model with gradients", detail=self._name, fix=fix)

    def _lend_shards(self, stay_gathered: bool) -> None:
        """Take part in a gathering that only other ranks want, and leave the unit as it was."""
        self._follow_dtypes()
        standing = self._standing()
        with torch.inference_mode(False), torch.no_grad():
            if self._first_use:
                self._first_use()
            self._module.reshard()
            self._module.unshard()
            if not stay_gathered:
                self._module.reshard()
        for tensor, (_, slots) in zip(standing, self._weights, strict=True):
            place(tensor, slots)

    def _standing(self) -> list[torch.Tensor]:
        """What the module has in the place of each weight."""
        return [torch_private.own_parameters(slots[0][0])[slots[0][1]] for _, slots in self._weights]

    def _follow_dtypes(self) -> None:
        if any(shard.record.has_new_rows for shard, _ in self._weights):
            self._module.reshard()
            torch_private.adopt_new_dtypes(self._module)
            self._full_params, self._watched = [], set()
            for shard, _ in self._weights:
                shard.record.has_new_rows = False
                for alias in shard.record.aliases.values():  # FSDP may have padded the rows
                    torch_private.set_local_tensor(alias, torch_private.local_tensor(shard))

    @torch.compiler.disable
    def _entered(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if activity().alone:
            self._lone_writes.begin(module.training)
            self._place_replacements()
            return None
        if not self._full_params:
            self._take_full_params()
        for (shard, slots), full in zip(self._weights, self._full_params, strict=True):
            vars(encode_like(full, shard)).update(shard.own_attributes())
            if torch.is_grad_enabled():
                shard.record.rebound = None
            if self._keep:
                place(full.requires_grad_(shard.requires_grad), slots)
        self._hook_gradients()
        self._own_writes.begin(module.training)
        self._place_replacements()
        return tuple(map(self._taken_in, args)), {name: self._taken_in(value) for name, value in kwargs.items()}

    def _hook_gradients(self) -> None:
        for index, ((shard, _), full) in enumerate(zip(self._weights, self._full_params, strict=True)):
            if (self._is_root or shard.record.hooks) and full.requires_grad and index not in self._watched:
                self._watched.add(index)
                full.register_hook(self._gradient_hook(shard))

    def _take_full_params(self) -> None:
        shards, self._full_params = [shard for shard, _ in self._weights], self._standing()
        self._own_writes = UnitWrites(shards, self._full_params, self._name)
        for shard, full, memory in zip(shards, self._full_params, self._own_writes.memories, strict=True):
            shard.record.unit_tensor, shard.record.unit_memory = weakref.ref(full), memory

    def _place_replacements(self) -> None:
        for tensor, slots in self._replacements:
            place(tensor, slots)

    def _taken_in(self, value: Any) -> Any:
        value = writable(value)  # FSDP passes the inputs on as views that autograd forbids writing to
        if self._weights and isinstance(value, torch.Tensor) and value.grad_fn:
            value.register_hook(self._second_order.watch)
        return value

    @torch.compiler.disable
    def _gather_for_backward(self, gradient: torch.Tensor | None = None) -> None:
        torch_private.reduce_at_end_of_backward(self._module)
        if self._unused:
            self._unused.barrier_after_backward()
            self._unused.enter(self._module)
        if self._weights:
            self._module.unshard()

    def _before_backward(self) -> None:
        for (shard, slots), full in zip(self._weights, self._full_params, strict=True):
            if shard.record.copy or shard.record.rebound:
                full_copies.settle([shard.record])
                if shard.record.private is not None or has_saved_views(full):
                    require_unchanged(shard)
            if self._keep:  # for a forward pass that is recomputed inside the unit's hooks
                place(full, slots)
        self._hook_gradients()
        self._second_order.before_backward()
        self._own_writes.begin(self._module.training)

    def _before_reducing(self) -> None:
        self._own_writes.end()
        if any(full.grad is not None for full in self._full_params):
            gradient_sync.note_gradient(self._weights[0][0].record.sync)

    def _gradient_hook(self, shard: ShardedParameter) -> Callable[[torch.Tensor], torch.Tensor]:
        def hook(gradient: torch.Tensor) -> torch.Tensor:
            if self._is_root:  # whose output may be an object that FSDP cannot look into
                torch_private.reduce_at_end_of_backward(self._module)
                if self._unused:
                    self._unused.barrier_after_backward()
            return run_hooks(shard.record, gradient)

        return hook

    @torch.compiler.disable
    def _leaving(self, module: Any, args: Any, output: Any) -> Any:
        if activity().alone:
            self._lone_writes.end()
        else:
            self._own_writes.end()
            if torch_private.in_backward_pass():
                self._own_writes.begin(module.training)
            if not self._replacements:
                replacements(self._weights, may_replace=False)
        output = handed_out(output, self._full_params)
        if self._unused and not activity().alone:
            for tensor in tensors_in(output):  # before FSDP's own hooks, which would gather unannounced
                if tensor.grad_fn:
                    tensor.register_hook(self._gather_for_backward)
        if _is_in_shared_forward_pass() and activity().running_units == 1:
            for tensor in tensors_in(output):
                if tensor.grad_fn:
                    tensor.register_hook(lambda _: gradient_sync.begin_backward())
            if self._unused:
                barrier("end a forward pass")
            self._exec_order.end()
        return output

    @torch.compiler.disable
    def _left(self, module: Any, args: Any, output: Any) -> None:
        activity().running_units -= 1
        alone, activity().alone = activity().alone, activity().alone and not self._went_alone
        self._went_alone = False
        if self._keep and not alone and not torch.is_grad_enabled():
            module.reshard()
        elif self._keep or alone:
            # The script must find the shards, for `model.zero_grad()` between forward and backward, say.
            for shard, slots in self._weights:
                place(shard, slots)
        self._place_replacements()
        self._replacements = []
        if alone:
            self._lone_writes = UnitWrites([], [], self._name)


def _is_in_shared_forward_pass() -> bool:
    """Not in one that this rank runs alone, or that a backward pass runs again."""
    return not activity().alone and not torch_private.in_backward_pass()


def handed_out(output: Any, weights: Sequence[torch.Tensor]) -> Any:
    storages = {torch_private.storage_id(weight) for weight in weights}

    def detached_from_unit(value: Any) -> Any:
        if type(value) not in (torch.Tensor, nn.Parameter) or not torch_private.has_storage(value):
            return value
        # A view of a weight would outlive its storage. Writing to any other view would drop FSDP's hook.
        return value.clone() if torch_private.storage_id(value) in storages else writable(value)

    if isinstance(output, MutableMapping):
        for key, value in list(output.items()):
            if (changed := detached_from_unit(value)) is not value:
                output[key] = changed
        return output
    if type(output) in (tuple, list):
        return type(output)(map(detached_from_unit, output))
    return detached_from_unit(output)


def writable(value: Any) -> Any:
    is_view = type(value) is torch.Tensor and value.requires_grad and torch_private.view_base(value) is not None
    return torch_private.as_non_view(value) if is_view and torch.is_grad_enabled() else value


def tensors_in(value: Any) -> list[torch.Tensor]:
    """As FSDP finds them."""
    found = []
    for leaf in torch_private.leaves(value):
        if isinstance(leaf, torch.Tensor):
            found.append(leaf)
        elif dataclasses.is_dataclass(leaf):
            found += tensors_in([getattr(leaf, field.name, None) for field in dataclasses.fields(leaf)])
    return found
