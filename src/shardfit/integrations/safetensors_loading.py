"""safetensors' `load_file` maps its file and takes no memory, unless the script asks it to read."""

import os
from types import ModuleType
from typing import Any

import torch

from shardfit.distributed.context import context
from shardfit.lazy.file_tensors import on_storage
from shardfit.lazy.own_weights import STEP, OwnWeights, is_large_host_tensor
from shardfit.patching.patcher import Function, Patcher


def patch_load_file(patcher: Patcher, module: ModuleType) -> None:
    def load_file(original: Function, filename: Any, device: object = "cpu", **kwargs: object) -> object:
        own, is_read = context().find(OwnWeights), kwargs.get("backend") == "pread" and device == "cpu"
        size = os.path.getsize(filename) if is_read and os.path.isfile(filename) else 0
        if not own or size < STEP or not own.sends_to_files(size):
            return original(filename, device, **kwargs)
        with module.safe_open(filename, framework="pt", **kwargs) as file:
            return {name: _in_file(own, file.get_tensor(name)) for name in file.offset_keys()}

    patcher.wrap(module, "load_file", load_file)


def _in_file(own: OwnWeights, tensor: torch.Tensor) -> torch.Tensor:
    return on_storage(own.in_file(tensor.untyped_storage()), tensor) if is_large_host_tensor(tensor) else tensor
