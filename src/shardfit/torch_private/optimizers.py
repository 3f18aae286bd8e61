"""An optimizer's step, and the hooks that torch puts around it."""

from typing import Any


def has_own_step(optimizer: Any) -> bool:
    """Whether its class's step is torch's wrapper, which calls the hooks, around a step that calls none."""
    step = type(optimizer).step
    is_wrapper = hasattr(step, "__code__") and step.__code__.co_filename.endswith("/torch/optim/optimizer.py")
    return is_wrapper and hasattr(step, "hooked") and not hasattr(step.__wrapped__, "hooked")


def step_without_hooks(optimizer: Any) -> None:
    """For one that `has_own_step`."""
    type(optimizer).step.__wrapped__(optimizer)


def count_step_pre_hooks(optimizer: Any) -> int:
    return len(optimizer._optimizer_step_pre_hooks)


def prepend_step_post_hook(optimizer: Any, hook: Any) -> None:
    optimizer._optimizer_step_post_hooks.move_to_end(optimizer.register_step_post_hook(hook).id, last=False)
