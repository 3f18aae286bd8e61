"""`--logits chunked`: the output head gives a lazy tensor, and losses over it run a chunk of tokens at a time.

- `heads.py` finds a model's heads, and `interception.py` puts off their product with the weight.
- `lazy_logits.py` is the tensor that stands for the result. It makes the full tensor when something needs that.
- `expression.py` computes any rows of it from the head's input and weight, `matrix.py` all of them by chunks, and
  `fused.py` the commonest reductions.
- `operations.py` hands each torch function to `views.py`, `elementwise.py`, `reductions.py`, `losses.py` or
  `writes.py`. They make the result's expression with `builder.py`.
"""

from torch import nn

from shardfit.spec.parallel_plan import ParallelPlan
from shardfit.train.chunked_logits.heads import Head, head_layers, why_not
from shardfit.train.chunked_logits.interception import IsWanted, intercept, remove

__all__ = ["Head", "IsWanted", "apply", "head_layers", "remove", "why_not"]


def apply(model: nn.Module, plan: ParallelPlan, is_wanted: IsWanted | None = None) -> int:
    """Returns the number of heads. `is_wanted` is asked for each call of one, and by default every call is chunked."""
    heads = head_layers(model)
    for head in heads:
        intercept(head, is_wanted or (lambda head, input: True))
    return len(heads)
