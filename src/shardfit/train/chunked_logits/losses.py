"""The losses of `torch.nn.functional`. Each passes all but its first two arguments to `__torch_function__` by name."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardfit.fsdp.op_categories import names
from shardfit.patching.patcher import Function
from shardfit.train.chunked_logits import fused
from shardfit.train.chunked_logits.builder import Builder, can_broadcast_to
from shardfit.train.chunked_logits.elementwise import elementwise
from shardfit.train.chunked_logits.expression import Expression, PerRow, Shared
from shardfit.train.chunked_logits.lazy_logits import LazyLogits
from shardfit.train.chunked_logits.reductions import sum_of_all

_CLASS_LOSSES = names("cross_entropy nll_loss")
_CROSS_ENTROPIES = names("binary_cross_entropy binary_cross_entropy_with_logits")
LOSSES = _CLASS_LOSSES | _CROSS_ENTROPIES | names("kl_div mse_loss l1_loss smooth_l1_loss huber_loss soft_margin_loss")


def loss(name: str, func: Function, input: Tensor, target: Tensor, **options: Any) -> Any:
    reduction, averages, reduces = (options.pop(key, None) for key in ("reduction", "size_average", "reduce"))
    if averages is not None or reduces is not None:  # the older way to say it
        reduction = "none" if reduces not in (None, True) else "mean" if averages in (None, True) else "sum"
    if reduction not in ("none", "sum", "mean") and (name, reduction) != ("kl_div", "batchmean"):
        return NotImplemented
    if name in _CLASS_LOSSES:
        return _class_loss(func, input, target, reduction, options)
    if options.get("weight") is not None and name not in _CROSS_ENTROPIES:  # their means differ in what they divide by
        return NotImplemented
    terms = elementwise(name, functools.partial(func, reduction="none"), (input, target), options)
    if terms is NotImplemented or reduction == "none":
        return terms
    count = {"sum": 1, "mean": terms.numel(), "batchmean": len(input) if input.ndim else 1}[reduction]
    total = sum_of_all(terms, is_loss=True) if isinstance(terms, LazyLogits) else terms.sum(dtype=torch.float64)
    return (total / count).to(terms.dtype)


def _class_loss(func: Function, input: Tensor, target: Tensor, reduction: str, options: dict[str, Any]) -> Any:
    weight = options.pop("weight")
    if not isinstance(input, LazyLogits) or input.axis != min(1, input.like.ndim - 1) or isinstance(weight, LazyLogits):
        return NotImplemented
    builder, has_classes = Builder(input), not target.is_floating_point()
    targets: Expression
    if has_classes and type(target) is Tensor and target.shape == input.leading_shape:
        targets = builder.leaf(PerRow(), target.reshape(-1).clone())
    elif not has_classes and target.shape == input.like.shape and can_broadcast_to(input, target):
        targets = builder.node_for(target)
    else:
        return NotImplemented
    weights = None if weight is None else builder.leaf(Shared(), torch.clone(weight))
    node = builder.call(func, [input, targets], {**options, "weight": weights, "reduction": "none"})
    probe = builder.probe(node)

    logits = input.matrix.node if func is F.cross_entropy else input.matrix.node.before_log_softmax()
    is_plain = has_classes and not options.get("label_smoothing") and probe.dtype == input.dtype
    if is_fused := logits is not None and is_plain:
        assert logits is not None
        classes = builder.call(_counted_classes, [targets, options["ignore_index"]])
        picked = fused.LogProbability(logits, classes)
        node = builder.call(_negated, [picked, classes, targets, weights])
    if reduction == "none":
        return builder.unflattened(builder.evaluate(node, probe.requires_grad, is_fused)[0])

    total = builder.total(node, probe.requires_grad, is_fused)
    if reduction == "mean" and has_classes:
        counted = target != options["ignore_index"]
        count = counted.sum() if weight is None else (weight[target * counted] * counted).sum(dtype=total.dtype)
        # If no target counts, torch gives NaN with a gradient of 0.
        total = total / torch.where(count == 0, 1, count) + torch.where(count == 0, torch.nan, 0)
    elif reduction == "mean":
        total = total / input.matrix.length
    return total.to(probe.dtype)


def _counted_classes(targets: Tensor, ignored: int) -> Tensor:
    """An ignored target becomes another class."""
    return targets.long().masked_fill(targets == ignored, int(ignored == 0)).unsqueeze(1)


def _negated(picked: Tensor, classes: Tensor, targets: Tensor, weights: Tensor | None) -> Tensor:
    losses = (-picked if weights is None else -picked * weights[classes]).squeeze(1).to(picked.dtype)
    return losses.masked_fill(classes.squeeze(1) != targets, 0)
