"""The loss of `--task dpo`. It holds the tensors that TRL's `DPOTrainer` holds, and needs no TRL."""

import contextlib
from typing import Any

import torch
from torch import nn


def dpo_loss(policy: nn.Module, reference: nn.Module | None, unwrapped: Any, tokens: torch.Tensor) -> torch.Tensor:
    """`tokens` has the chosen rows, and then the rejected ones.

    Without a `reference`, that is the policy with its adapter turned off. It runs while the policy's graph is held.
    """
    scores = _log_probabilities(policy, tokens)
    with torch.no_grad(), unwrapped.disable_adapter() if reference is None else contextlib.nullcontext():
        baseline = _log_probabilities(unwrapped if reference is None else reference, tokens)
    chosen, rejected = (scores - baseline).chunk(2)
    return -nn.functional.logsigmoid(chosen - rejected).mean()


def _log_probabilities(model: nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    logits: torch.Tensor = model(input_ids=tokens, use_cache=False).logits[:, :-1]
    return logits.float().log_softmax(-1).gather(-1, tokens[:, 1:, None]).sum((1, 2))
