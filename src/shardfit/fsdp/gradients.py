"""Autograd for a sharded weight that is used outside its unit, or is named as the input of a gradient."""

import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardfit import torch_private
from shardfit.distributed.fingerprint import fingerprint
from shardfit.distributed.store_barrier import vote
from shardfit.fsdp import consensus, full_copies, gradient_sync, local_shards, unused_params
from shardfit.fsdp.activity import activity
from shardfit.fsdp.set_data import require_unchanged
from shardfit.fsdp.shard_record import ShardedTensor, ShardRecord
from shardfit.spec.errors import ShardfitError
from shardfit.spec.frames import script_line


def run_hooks(record: ShardRecord, part: torch.Tensor) -> torch.Tensor:
    """DDP's hooks see a gradient's sum. If it comes in parts, each corrects what has been passed on."""
    if not record.hooks:
        return part
    key, hooked = (torch_private.backward_pass_id(), record), activity().hooked
    earlier, passed_on = hooked.get(key, (None, None))
    total = part if earlier is None else earlier + part
    result = total.clone() if record.is_used_outside else total
    for hook in list(record.hooks.values()):
        result = result if (changed := hook(result)) is None else changed
    if record.is_used_outside:
        hooked[key] = total, result.clone()
        torch_private.call_after_backward(lambda: hooked.pop(key, None) and None)
    return result if passed_on is None else (result - passed_on).to(part.dtype)


def full_tensor_for(shard: ShardedTensor, together: bool) -> torch.Tensor:
    """What an operator gets in place of a shard."""
    activity().uses += 1
    tracks = shard.requires_grad and torch.is_grad_enabled()
    if together and tracks:
        gathered: torch.Tensor = Gather.apply(shard)
        return gathered
    full = full_copies.fetch(shard, together)
    if tracks:
        problem = f"the loss uses {shard.record.name}, which only some ranks read, so its gradient cannot be averaged"
        return _refusing_backward(full, f"{problem}. Use it on every rank")
    if shard.cut_from_graph and torch.is_grad_enabled():
        problem = f"the loss depends on what {shard.cut_from_graph} wrote into {shard.record.name}, which is sharded"
        return _refusing_backward(full, f"{problem}. Write `a = a + b` in place of `a += b`")
    return full


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: ShardedTensor) -> torch.Tensor:
        ctx.shard, shard.record.rebound, shard.record.is_used_outside = shard, None, True
        return full_copies.fetch(shard, together=True)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        shard = ctx.shard
        gradient_sync.begin_backward()
        full_copies.settle([shard.record])
        require_unchanged(shard)
        if id(shard) in (collected := activity().collected):
            collected[id(shard)].append(run_hooks(shard.record, gradient))
            return None
        return _average(shard, gradient)


class _Refuse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, full_params: list[torch.Tensor], problem: str) -> torch.Tensor:
        ctx.problem = problem
        return full_params[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        raise ShardfitError(f"{ctx.problem}, or use --layout replicate.")


def _refusing_backward(full: torch.Tensor, problem: str) -> torch.Tensor:
    result: torch.Tensor = _Refuse.apply(torch.empty(0, requires_grad=True), [full], problem)
    return result


def _average(shard: ShardedTensor, gradient: torch.Tensor) -> DTensor:
    record = shard.record
    consensus.barrier_for("average the gradient of", [shard])
    if record.shard is not shard:  # DDP knows nothing of it
        if not vote(f"average the gradient of {record.name}", fingerprint(gradient)):
            raise ShardfitError(
                f"{script_line()} takes a gradient for a tensor that was made from a sharded weight, and it differs "
                "between the ranks. Make that tensor from weight.detach().clone(), or use --layout replicate."
            )
    else:
        gradient = run_hooks(record, gradient)
        unused_params.note_gradient_outside_unit(record)
        # A penalty on the weights alone may have a backward pass of its own, and is the same on every rank.
        is_same = record.sync and record.sync.is_bypassed and vote("compare gradients", fingerprint(gradient))
        gradient_sync.note_gradient(record.sync, may_differ=not is_same)
    if shard.grad is not None:  # FSDP may still be adding to that gradient on a stream of its own
        torch.get_device_module(gradient.device).synchronize(gradient.device)
    return local_shards.average(gradient, shard)


def average_stray_gradients(shard: ShardedTensor) -> None:
    """For a gradient that reaches a weight by no way of ours, as from TorchScript or an extension."""
    if shard.dtype.is_floating_point or shard.dtype.is_complex:
        torch_private.register_leaf_hook(shard, functools.partial(_average_stray, weakref.ref(shard)))


def _average_stray(leaf: "weakref.ref[ShardedTensor]", gradient: Any) -> DTensor | None:
    shard = leaf()
    if shard is None or gradient is None or type(gradient) is DTensor or id(shard) in activity().collected:
        return None
    if shard.record.device:
        raise ShardfitError(
            f"{shard.record.name} is offloaded, and gets a gradient from code that shardfit cannot follow. "
            "Give that code `weight * 1` in place of the weight, or use --offload none."
        )
    return _average(shard, gradient.as_plain_tensor() if hasattr(gradient, "as_plain_tensor") else gradient)


def require_returned_gradients(result: Any, full_params: dict[ShardRecord, torch.Tensor], uses_others: bool) -> None:
    """Of an autograd function, which has got gathered copies in place of weights.

    Adding to `.grad` reaches only the copy. If it `uses_others`, such as the module of these weights, the copy has no
    part in what it computes, and so has no gradient.
    """
    node = next((leaf.grad_fn for leaf in torch_private.leaves(result) if getattr(leaf, "grad_fn", None)), None)
    tracked, line = {record.name: full for record, full in full_params.items() if full.requires_grad}, script_line()

    edges = [edge for edge, _ in node.next_functions] if node else []

    def check(returned: tuple[torch.Tensor | None, ...], given: object) -> None:
        while tracked:
            name, full = tracked.popitem()
            if uses_others and any(
                edge is full.grad_fn and own is None for edge, own in zip(edges, returned, strict=True)
            ):
                raise ShardfitError(
                    f"the autograd function at {line} is given {name}, which is sharded, and reaches it by another "
                    "way. Use torch.utils.checkpoint for recomputing, or use --layout replicate."
                )
            with warnings.catch_warnings(action="ignore"):  # that it is no leaf
                if full.grad is not None:
                    raise ShardfitError(
                        f"the autograd function at {line} sets the .grad of {name} itself, which is sharded. "
                        "Return that gradient from backward(), or use --layout replicate."
                    )

    if node and tracked:
        node.register_hook(check)


def backward_for(backward: Callable[..., None], args: Any, kwargs: dict[str, Any]) -> None:
    """`torch.autograd.backward(inputs=...)`. Inside its unit, a weight is another tensor to autograd."""
    if inputs := kwargs.get("inputs"):
        in_units = [each for each in map(_unit_tensor, inputs) if each is not None]
        kwargs = {**kwargs, "inputs": [*map(_edge_of, inputs), *in_units]}
    backward(*torch_private.map_only(DTensor, torch.clone, args), **kwargs)


def grad_for(grad: Callable[..., Any], outputs: Any, inputs: Any, **options: Any) -> tuple[torch.Tensor | None, ...]:
    """`torch.autograd.grad`. As under DDP, it gives this rank's own gradients, whole."""
    shards: dict[int, Any] = {id(each): each for each in inputs if isinstance(each, DTensor)}
    in_units = {key: tensor for key, shard in shards.items() if (tensor := _unit_tensor(shard)) is not None}
    if in_units and (options["create_graph"] or options["is_grads_batched"]):
        raise ShardfitError(
            f"{script_line()} takes a differentiable or batched gradient for {shards[min(in_units)].record.name}, "
            "which is sharded. Use --layout replicate."
        )
    collected = activity().collected
    collected.update({key: [] for key in shards})
    try:
        lenient = {**options, "allow_unused": True, "materialize_grads": False}
        outputs = torch_private.map_only(DTensor, torch.clone, outputs)
        found = grad(outputs, (*map(_edge_of, inputs), *in_units.values()), **lenient)
        parts = dict(collected)
    finally:
        collected.clear()
    for key, gradient in zip(in_units, found[len(inputs) :], strict=True):
        parts[key].append(gradient)
    results = []
    for each, gradient in zip(inputs, found, strict=False):
        if id(each) in shards:
            own = [part.to(each.dtype) for part in (gradient, *parts[id(each)]) if part is not None]
            gradient = sum(own[1:], own[0]) if own else None
        if gradient is None and options["materialize_grads"]:
            gradient = torch.zeros(each.shape, dtype=each.dtype, device=each.device)
        if gradient is None and not options["allow_unused"]:
            raise RuntimeError("One of the differentiated Tensors was not used in the graph. Set allow_unused=True.")
        results.append(gradient)
    return tuple(results)


def _edge_of(tensor: Any) -> Any:
    """It stands for a shard, and does not lead back to `__torch_function__`."""
    with torch_private.without_subclass_functions():
        return torch.autograd.graph.get_gradient_edge(tensor) if isinstance(tensor, DTensor) else tensor


def _unit_tensor(tensor: Any) -> torch.Tensor | None:
    is_weight = isinstance(tensor, DTensor) and tensor.record.shard is tensor  # type: ignore[attr-defined]
    full = tensor.record.unit_tensor() if is_weight else None
    return full if full is not None and full.requires_grad else None
