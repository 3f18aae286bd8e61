"""The patches by which `OwnWeights` learns of each weight that a script builds, copies, casts, moves or loads."""

import contextlib
import os
import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook as on_module
from torch.nn.modules.module import register_module_parameter_registration_hook as on_parameter
from torch.optim.optimizer import register_optimizer_step_pre_hook as on_step
from torch.utils.serialization import config

from shardfit import torch_private
from shardfit.distributed.context import context
from shardfit.distributed.devices import is_host
from shardfit.lazy.materialize import make_weights_lazy
from shardfit.lazy.own_weights import SMALLEST, STEP, OwnWeights, in_files, is_large_host_tensor, is_pinned, new_value
from shardfit.machine.allocator import trim_heap
from shardfit.memory.budgets import Budgets, request_from
from shardfit.patching import torch_patches
from shardfit.patching.patcher import AppliedPatches, Function, Patcher
from shardfit.spec.capacity import Budget


class _Loading(threading.local):
    """A component of the context: whether this thread is in a `torch.load` whose storages go to files."""

    to_files = False


def watch_weights(patcher: Patcher) -> None:
    context().get(OwnWeights)
    patcher.enter_context(on_parameter(_before_parameter))
    patcher.enter_context(on_module(_before_module))
    patcher.enter_context(on_step(_before_step))
    patcher.wrap(nn.Module, "__setstate__", _set_state)
    torch_private.after_converting(patcher, _after_change)
    patcher.wrap(nn.Module, "to", _to)
    patcher.wrap(nn.Module, "cuda", _cuda)
    patcher.wrap(torch.serialization, "load", _load)
    patcher.set(torch, "load", torch.serialization.load)  # one object, or it could not be pickled
    torch_private.replace_loaded_storages(patcher, _loaded)


def hand_over(models: Iterable[nn.Module]) -> None:
    """`prepare()` places these from here on."""
    if own := context().find(OwnWeights):
        own.hand_over(models)
        context().get(AppliedPatches).undo(torch_patches.PARAMETER_DATA)


def _before_step(optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
    if not torch.compiler.is_compiling() and (own := context().find(OwnWeights)):
        own.before_step(optimizer)
        context().get(AppliedPatches).undo(torch_patches.PARAMETER_DATA)


def _check() -> OwnWeights:
    (own := context().get(OwnWeights)).check()
    if own.is_near:  # and no sooner, since it slows each use of `.data`
        context().get(AppliedPatches).apply(torch_patches.PARAMETER_DATA, _watch_data)
    return own


def _before_parameter(module: nn.Module, name: str, weight: nn.Parameter) -> None:
    """The new weight waits for the next check. By then the tensor that it was made from is gone."""
    if not torch.compiler.is_compiling():
        _check().add(module, [weight])


def _before_module(module: nn.Module, name: str, part: nn.Module) -> None:
    if not torch.compiler.is_compiling():
        _check()


def _after_change(module: nn.Module) -> None:
    if not torch.compiler.is_compiling():
        context().get(OwnWeights).add(module, torch_private.own_parameters(module).values())
        _check()


def _set_state(original: Function, module: nn.Module, state: object) -> None:
    """`copy.deepcopy` calls this for each module, as soon as it has copied that one's weights."""
    original(module, state)
    if torch_private.has_parameter_table(module):
        _after_change(module)


def _watch_data(patcher: Patcher) -> None:
    def data(weight: nn.Parameter) -> Any:
        return super(nn.Parameter, weight).data

    def assign(weight: nn.Parameter, value: torch.Tensor) -> None:
        descriptor: Any = torch.Tensor.data  # which may be patched too
        descriptor.__set__(weight, value)
        if not torch.compiler.is_compiling() and (module := context().get(OwnWeights).owner_of(weight)) is not None:
            _check().add(module, [weight])

    patcher.set(nn.Parameter, "data", property(data, assign))


def _to(original: Function, module: nn.Module, /, *args: object, **kwargs: object) -> object:
    target = {name: value for name, value in kwargs.items() if name != "memory_format"}
    _before_moving(module, lambda probe: probe.to(*args, **target))
    return original(module, *args, **kwargs)


def _cuda(original: Function, module: nn.Module, /, *args: object, **kwargs: object) -> object:
    _before_moving(module, lambda probe: probe.cuda(*args, **kwargs))
    return original(module, *args, **kwargs)


def _before_moving(module: nn.Module, move: Function) -> None:
    """Weights that lie in files, or that the device has no room for, go there only when they are needed."""
    if torch.compiler.is_compiling() or not context().get(OwnWeights).watches(module):
        return
    weights = [weight for weight in module.parameters() if is_large_host_tensor(weight) and not is_pinned(weight)]
    is_in_files = bool(in_files(weights))
    if not is_in_files and sum(weight.nbytes for weight in weights) < STEP:
        return
    try:
        moved = move(torch.empty(0, dtype=weights[0].dtype, device="cpu"))
    except (TypeError, RuntimeError, AssertionError):
        return  # the call itself will say what is wrong with its arguments
    if is_host(moved.device) or moved.device.type not in ("cpu", "cuda"):
        return
    size = sum(weight.numel() for weight in weights) * moved.element_size()
    if is_in_files or not Budget(context().get(Budgets).free(request_from(), moved.device)).is_comfortable(size):
        for weight in weights:
            if weight.is_contiguous() and torch_private.storage_users(weight) > 1:  # a move parts it from its aliases
                torch_private.set_data(weight, new_value(weight, weight.device).copy_(weight.detach()))
        make_weights_lazy(module)


def _load(original: Function, f: Any, *args: object, **kwargs: object) -> object:
    """The file is copied, and not mapped: scripts go on to save over the checkpoint that they have resumed from."""
    loading, size = context().get(_Loading), _size_of(f)
    is_mapped = config.load.mmap if kwargs.get("mmap") is None else kwargs["mmap"]
    may_move = size >= STEP and not is_mapped and str(args[0] if args else kwargs.get("map_location")) != "meta"
    outer, loading.to_files = loading.to_files, may_move and context().get(OwnWeights).sends_to_files(size)
    try:
        return original(f, *args, **kwargs)
    finally:
        if loading.to_files:
            trim_heap()
        loading.to_files = outer


def _size_of(file: Any) -> int:
    """0 for what is not a file on a disk."""
    with contextlib.suppress(OSError, AttributeError, ValueError):
        return os.stat(file if isinstance(file, str | os.PathLike) else file.fileno()).st_size
    return 0


def _loaded(storage: Any) -> Any:
    is_large = type(storage) is torch.UntypedStorage and is_host(storage.device) and storage.nbytes() >= SMALLEST
    return context().get(OwnWeights).in_file(storage) if context().get(_Loading).to_files and is_large else storage
