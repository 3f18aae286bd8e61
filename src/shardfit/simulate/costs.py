"""Counting what takes a step's time: its arithmetic, by torch's flop formulas, and the bytes that it moves.

No rank of a real job imports this file, since the formulas import Triton.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.flop_counter import flop_registry

from shardfit import torch_private
from shardfit.simulate.fake_mode import Handler
from shardfit.simulate.fake_storage import GPU
from shardfit.simulate.memory_tracker import tracker
from shardfit.simulate.shapes import scan
from shardfit.torch_private import Operator

aten = torch.ops.aten
# Operators without a formula, and one that does the same arithmetic.
_COUNTED_AS = {
    aten.addmm_: aten.addmm,
    aten.baddbmm_: aten.baddbmm,
    aten._scaled_dot_product_flash_attention_for_cpu: aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: aten._scaled_dot_product_flash_attention_backward,
}


def counting(op: Operator, handler: Handler) -> Handler:
    """`handler`, which also counts the operator's cost if it has one."""
    packet = _COUNTED_AS.get(op.overloadpacket, op.overloadpacket)
    if packet in (aten.copy_, aten._to_copy):
        return functools.partial(_count_copy, handler)
    if op.namespace == "c10d":
        return functools.partial(_count_collective, handler)
    formula = _grouped_product_flops if packet is aten._grouped_mm else flop_registry.get(packet)
    return functools.partial(_count_flops, formula, {}, handler) if formula else handler


def _count_flops(
    formula: Callable[..., int], known: dict[object, int], handler: Handler, op: Operator, args: Any, kwargs: Any
) -> Any:
    result = handler(op, args, kwargs)
    if (key := scan(args, [])) not in known:
        given = _with_all_heads(args) if "scaled_dot_product" in op.name() else args
        known[key] = formula(*given, **kwargs, out_val=result)
    log = tracker()
    log.spend("flops", known[key])
    # In the backward pass, whatever builds a graph or runs a module does the work of a forward pass again.
    if log.phase == "backward" and (log.open_modules or torch.is_grad_enabled()):
        log.spend("extra_flops", known[key])
    return result


def _with_all_heads(args: Sequence[object]) -> list[object]:
    """Before torch 2.13, the formulas of attention take no keys and values that several heads share."""
    tensors = [value for value in args if isinstance(value, torch.Tensor) and value.ndim == 4]
    heads = tensors[0].shape[1]
    shapes = {id(each): (each.shape[0], heads, *each.shape[2:]) for each in tensors}
    return [shapes.get(id(value), value) for value in args]


def _grouped_product_flops(left: torch.Tensor, right: torch.Tensor, *_: object, **__: object) -> int:
    """Each element of `left` meets one row of its own group, unless only `right` is cut into groups of columns."""
    groups = len(left) if left.ndim > right.ndim else 1
    return 2 * left.numel() // groups * right.shape[-1]


def _count_copy(handler: Handler, op: Operator, args: Any, kwargs: Any) -> Any:
    result = handler(op, args, kwargs)
    source = args[0] if op.overloadpacket is aten._to_copy else args[1]
    if isinstance(source, torch.Tensor) and (source.device == GPU) != (result.device == GPU) and not result.is_meta:
        tracker().spend("host_bytes", result.nbytes)
    return result


def _count_collective(handler: Handler, op: Operator, args: Any, kwargs: Any) -> Any:
    """What a rank sends around a ring: the full tensor less its own part, and for an all-reduce twice that."""
    group = next((value for value in args if isinstance(value, torch.ScriptObject)), None)
    if group is not None:
        ranks = dist.ProcessGroup.unbox(group).size()
        sizes = [[leaf.nbytes for leaf in torch_private.leaves(arg) if isinstance(leaf, torch.Tensor)] for arg in args]
        rounds = 2 if "allreduce" in op.name() else 1
        tracker().spend("network_bytes", rounds * max(map(sum, sizes)) * (ranks - 1) // ranks)
    return handler(op, args, kwargs)
