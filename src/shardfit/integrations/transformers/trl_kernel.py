"""Keeping chunked logits away from the Triton kernel that TRL's `selective_log_softmax` uses on a GPU."""

from types import ModuleType

import torch

from shardfit.patching.patcher import Function, Patcher
from shardfit.train.chunked_logits.lazy_logits import LazyLogits


def patch_kernel_choice(patcher: Patcher, utils: ModuleType) -> None:
    if hasattr(utils, "_supports_trl_loss_kernel"):  # older releases have no such kernel
        patcher.wrap(utils, "_supports_trl_loss_kernel", _supports)


def _supports(original: Function, logits: torch.Tensor, *args: object, **kwargs: object) -> object:
    """For 16-bit logits the kernel gives float32, and TRL's torch code does not."""
    is_chunked = isinstance(logits, LazyLogits) and logits.is_lazy and logits.dtype == torch.float32
    return not is_chunked and original(logits, *args, **kwargs)
