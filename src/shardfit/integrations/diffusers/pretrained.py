"""diffusers' `from_pretrained` with lazy weights.

diffusers finds the files, builds the model, renames old keys and casts the weights with its own code, on lazy tensors
in place of the files' contents. A pipeline loads each of its models in this way, or through transformers.
"""

import inspect
import os
from collections.abc import Mapping
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import torch
from torch import nn

from shardfit.lazy.lazy_tensor import LazyTensor, lazy_parameter, resolved_device, unread_source
from shardfit.lazy.materialize import load_when_run, occupy_devices
from shardfit.lazy.weight_files import NotLazyError, announce_not_lazy, open_checkpoint
from shardfit.patching.patcher import Function, Patcher
from shardfit.spec.errors import CheckpointError
from shardfit.spec.notices import announce

_HOST = torch.device("cpu")
_LOADER_ARGUMENTS = {
    *("model", "state_dict", "resolved_model_file", "pretrained_model_name_or_path", "loaded_keys"),
    *("device_map", "low_cpu_mem_usage"),
}
# Inside a model's `from_pretrained`. Other loaders, such as that of LoRA files, also call `load_state_dict`.
_is_loading_model: ContextVar[bool] = ContextVar("is_loading_model", default=False)


def has_known_loader(modeling_utils: ModuleType) -> bool:
    """Before 0.33 diffusers took other arguments, and by default went past `_load_pretrained_model`."""
    loader = getattr(getattr(modeling_utils, "ModelMixin", None), "_load_pretrained_model", None)
    if not loader or not all(hasattr(modeling_utils, name) for name in ("load_state_dict", "_determine_device_map")):
        return False
    return inspect.signature(loader).parameters.keys() >= _LOADER_ARGUMENTS


def patch_loading(patcher: Patcher, modeling_utils: ModuleType) -> None:
    if not has_known_loader(modeling_utils):
        announce(
            "note: shardfit leaves this release of diffusers to load its models as usual, so every rank reads them "
            "whole. For lazy loading, run: pip install --upgrade diffusers"
        )
        return
    patcher.wrap(modeling_utils.ModelMixin, "from_pretrained", _from_pretrained)
    patcher.wrap(modeling_utils.ModelMixin, "_load_pretrained_model", _load_weights)
    patcher.wrap(modeling_utils, "load_state_dict", _open_file)
    patcher.wrap(modeling_utils, "_determine_device_map", _plan_devices)


def _from_pretrained(original: Function, /, *args: object, **kwargs: object) -> object:
    token = _is_loading_model.set(True)
    try:
        return original(*args, **kwargs)
    finally:
        _is_loading_model.reset(token)


def _open_file(original: Function, path: str, *args: object, **kwargs: object) -> object:
    """For a checkpoint of one file. That of several is opened by `_load_weights`."""
    # Some releases also pass a state dict that is already open, or a member of a DDUF archive.
    if _is_loading_model.get() and isinstance(path, str | os.PathLike) and not kwargs.get("dduf_entries"):
        try:
            return _open([path], may_map=not kwargs.get("disable_mmap"))
        except NotLazyError:
            pass
    return original(path, *args, **kwargs)


def _open(paths: list[str], may_map: bool) -> dict[str, torch.Tensor]:
    tensors = open_checkpoint(paths)
    for stored in tensors.values():
        stored.file.may_map = may_map
    return {name: lazy_parameter(stored, _HOST, requires_grad=False).data for name, stored in tensors.items()}


def _plan_devices(original: Function, model: nn.Module, device_map: object, *args: object, **kwargs: object) -> object:
    if isinstance(device_map, str):
        occupy_devices()  # "auto" and the like go by free memory
    return original(model, device_map, *args, **kwargs)


def _load_weights(original: Function, /, *args: object, **kwargs: object) -> object:
    call = inspect.signature(original).bind(*args, **kwargs)
    given = call.arguments
    model, state = given["model"], given["state_dict"]
    try:
        device = _lazy_device(given)
        if state is None or not _is_lazy(state):
            opened = _open(given["resolved_model_file"], may_map=not given.get("disable_mmap"))
            state = opened if state is None else state
    except NotLazyError as reason:
        if not given.get("tp_shard_specs"):  # with those, diffusers itself reads each rank's part
            announce_not_lazy(str(given["pretrained_model_name_or_path"]), str(reason))
        if state is not None and _is_lazy(state):
            state.update({name: value.as_plain_tensor() for name, value in state.items()})
        return original(*args, **kwargs)

    if absent := (set(given["loaded_keys"]) - state.keys()) & model.state_dict().keys():
        raise CheckpointError(
            f"the index of {given['pretrained_model_name_or_path']} lists {min(absent)}, which no shard holds. "
            "A shard or the index may be from another checkpoint: download or copy them again."
        )
    # With a map, diffusers would reserve the whole model's memory on the device. It moves the buffers there later.
    given.update(state_dict=state, device_map=None, offload_state_dict=False, is_parallel_loading_enabled=False)
    result = original(*call.args, **call.kwargs)
    _take_lazy_tensors(model, device)
    return result


def _is_lazy(state: Mapping[str, object]) -> bool:
    return all(isinstance(value, LazyTensor) for value in state.values())


def _lazy_device(given: Mapping[str, Any]) -> torch.device:
    """Where the weights are to go, by the arguments of `_load_pretrained_model`."""
    devices = list(dict.fromkeys((given.get("device_map") or {"": _HOST}).values()))
    if given.get("tp_shard_specs"):
        raise NotLazyError("diffusers shards it")
    if given.get("hf_quantizer") is not None:
        raise NotLazyError("it is quantized")
    if given.get("dduf_entries"):
        raise NotLazyError("it lies in a DDUF archive")
    if len(devices) > 1 or devices[0] == "disk":
        raise NotLazyError("its device map spreads or offloads it")
    if not given.get("low_cpu_mem_usage", True):
        raise NotLazyError("low_cpu_mem_usage is off")
    return resolved_device(devices[0])


def _take_lazy_tensors(model: nn.Module, device: torch.device) -> None:
    """Weights become lazy ones that count against the budget, and buffers are read."""
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if (source := unread_source(weight)) and device.type != "meta":
                setattr(module, name, lazy_parameter(source, device, weight.requires_grad))
        for name, buffer in list(module.named_buffers(recurse=False)):
            if isinstance(buffer, LazyTensor):
                setattr(module, name, buffer.lazy_storage.peek())
    load_when_run(model)
