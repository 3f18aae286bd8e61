"""Keeping chunked logits away from the Triton kernel that TRL's `selective_log_softmax` uses on a GPU."""

from types import ModuleType
from typing import Any

from torch import Tensor

from shardfit.patching.patcher import Function, Patcher
from shardfit.train.chunked_logits.lazy_logits import LazyLogits


def patch_kernel(patcher: Patcher, utils: ModuleType) -> None:
    if hasattr(utils, "_fused_logprob_entropy"):  # not without Triton, nor in older releases
        patcher.wrap(utils, "_fused_logprob_entropy", _call_kernel)


def _call_kernel(original: Function, logits: Tensor, *args: Any, **kwargs: Any) -> object:
    is_known = len(args) == 1 and kwargs.keys() <= {"temperature", "row_mask"}
    if is_known and isinstance(logits, LazyLogits) and logits.is_lazy:
        return _by_chunks(logits, *args, **kwargs)
    return original(logits, *args, **kwargs)


def _by_chunks(
    logits: Tensor, index: Tensor, temperature: float = 1.0, row_mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Log-probabilities and entropies. Unlike TRL's torch code, the kernel is in float32 and skips masked rows."""
    is_masked = index.new_zeros(index.shape).bool() if row_mask is None else row_mask == 0
    all_words = (logits.float() if temperature == 1 else logits.float() / temperature).log_softmax(-1)
    picked = all_words.gather(-1, index.long().masked_fill(is_masked, 0).unsqueeze(-1)).squeeze(-1)
    entropy = -(all_words.exp() * all_words).sum(-1)
    return picked.masked_fill(is_masked, 0), entropy.masked_fill(is_masked, 0)
