"""A module's tables of weights and hooks, and how it is called."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from shardfit.patching.patcher import Patcher

F = TypeVar("F", bound=Callable[..., Any])
DDP_HAS_ITERATED = "_static_graph_delay_allreduce_enqueued"


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's table of parameters, with every name of a tied one, and None for an absent one."""
    return module._parameters


def own_buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def has_parameter_table(module: nn.Module) -> bool:
    """A class that pickles only part of itself may restore it later."""
    return "_parameters" in vars(module)


def own_persistent_buffers(module: nn.Module) -> list[torch.Tensor]:
    skipped = module._non_persistent_buffers_set
    return [buffer for name, buffer in module._buffers.items() if buffer is not None and name not in skipped]


def ignored_by_ddp(module: nn.Module) -> set[str]:
    """The names of the weights and buffers that DDP is to leave as each rank has them."""
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def remove_forward_pre_hook(module: nn.Module, hook: Callable[..., Any]) -> None:
    """Remove a hook without its handle, which a copy of the module does not have."""
    for key in [key for key, registered in module._forward_pre_hooks.items() if registered is hook]:
        del module._forward_pre_hooks[key]


def hook_tables(attributes: dict[str, Any]) -> dict[str, dict[int, object]]:
    """Those of a module's attributes that hold hooks, or something about each hook, by its id."""
    return {name: table for name, table in attributes.items() if "_hooks" in name and isinstance(table, dict)}


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Those that run before the module and those that run after it."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def parses_module_to(func: object) -> bool:
    """Whether this is the function to which `Module.to` hands its arguments."""
    return getattr(func, "__name__", "") == "_parse_to"


def replace_apply(module: nn.Module, replacement: Callable[..., nn.Module]) -> None:
    """Replace what `to()`, `half()` and their kin call on this module."""
    vars(module)["_apply"] = replacement


def after_converting(patcher: Patcher, callback: Callable[[nn.Module], None]) -> None:
    """Call it for each module, innermost first, once `to()`, `half()` or their kin have replaced its own tensors."""

    def apply(original: Callable[..., nn.Module], module: nn.Module, *args: object, **kwargs: object) -> nn.Module:
        result = original(module, *args, **kwargs)
        callback(module)
        return result

    patcher.wrap(nn.Module, "_apply", apply)


def apply_to_tensors(module: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor], recurse: bool) -> None:
    nn.Module._apply(module, convert, recurse)


def wrap_call(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """Have `module(...)` run `wrapper(call, ...)`, outside its hooks. A copy of the module is not wrapped."""
    call = module._compiled_call_impl or functools.partial(_call, weakref.ref(module))
    module._compiled_call_impl = functools.partial(wrapper, call)


def not_compiled_alone(function: F) -> F:
    """torch.compile may trace through it, but makes no graph that starts with it. Every block would need its own."""
    frames = torch._C._dynamo.eval_frame
    frames.set_code_exec_strategy(
        function.__code__, frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    )
    return function


@not_compiled_alone
def is_capturing_graphs() -> bool:
    """Under torch.compile, also between two of its graphs, or under torch.jit.trace."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    return torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None


@not_compiled_alone
def _call(module: "weakref.ref[Any]", /, *args: object, **kwargs: object) -> object:
    """A module that referred to itself would keep its weights until the next collection."""
    return module()._call_impl(*args, **kwargs)  # type: ignore[union-attr]


def keep_call_in_graphs(module: nn.Module) -> None:
    """torch.compile goes straight to the `forward` of a module without hooks, past what `wrap_call` has added."""
    module.register_forward_pre_hook({}.get)  # it returns the arguments, and a pickle of it names nothing of ours


def after_replicating(patcher: Patcher, adjust: Callable[[nn.Module], None]) -> None:
    """Have `adjust` called on each shallow copy of a module that DataParallel makes."""

    def replicate(original: Callable[[nn.Module], nn.Module], module: nn.Module) -> nn.Module:
        adjust(replica := original(module))
        return replica

    patcher.wrap(nn.Module, "_replicate_for_data_parallel", replicate)


def forbids_graph_breaks() -> bool:
    """For a function that `torch.compile` runs while it traces: whether it was given `fullgraph=True`."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer = InstructionTranslator.current_tx()
    return bool(tracer.one_graph or tracer.error_on_graph_break)


def saved_learning_rates(scheduler_state: dict[str, Any]) -> list[float] | None:
    """What `get_last_lr()` gave when a scheduler's state dict was made."""
    return scheduler_state.get("_last_lr")


def runs_only_forward(module: nn.Module) -> bool:
    """Whether a call of the module has no hook of its own, for either pass, and is neither wrapped nor compiled."""
    hooks = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return not any(hooks) and module._compiled_call_impl is None


class ObservingHook(functools.partial[None]):
    """A simulation's hook on every module. The real run does not have it."""


def has_global_hooks() -> bool:
    """Whether the job has hooks that run for every module."""
    torchs = nn.modules.module
    forward = *torchs._global_forward_pre_hooks.values(), *torchs._global_forward_hooks.values()
    has_backward = bool(torchs._global_backward_pre_hooks or torchs._global_backward_hooks)
    return has_backward or any(not isinstance(hook, ObservingHook) for hook in forward)
