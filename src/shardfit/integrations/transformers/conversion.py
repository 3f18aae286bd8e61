"""From a checkpoint's tensors to a model's lazy weights, through transformers' own conversion."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from shardfit.integrations.transformers import quantization
from shardfit.lazy.lazy_tensor import LazyStorage, lazy_parameter, resolved_device
from shardfit.lazy.materialize import load_when_run
from shardfit.lazy.sources import Stored
from shardfit.lazy.tracing import Traced
from shardfit.lazy.weight_files import NotLazyError
from shardfit.spec.errors import CheckpointError

if TYPE_CHECKING:
    from transformers.modeling_utils import LoadStateDictConfig

Loader = Callable[..., Any]  # transformers' `_load_pretrained_model`
_SAME_ORIGIN = "Check that config.json and all the weights belong together"


def load_lazily(load: Loader, model: nn.Module, tensors: Mapping[str, Stored], load_config: LoadStateDictConfig) -> Any:
    """Run the conversion on traced tensors, then put a lazy weight in place of each result."""
    cpu = torch.device("cpu")
    # A module is handed its extra state itself, and may do anything with it.
    traced = {
        name: LazyStorage(stored, cpu).peek() if name.endswith("_extra_state") else Traced.of(stored)
        for name, stored in tensors.items()
    }
    for stored in tensors.values():
        stored.file.may_map = not load_config.disable_mmap
    device = resolved_device(next(iter((load_config.device_map or {"": cpu}).values())))
    with quantization.deferred(model, load_config, device):
        result = _convert(load, model, traced, load_config, load_config.hf_quantizer)
        _make_lazy(model, device)
        _require_converted(load, model, tensors, load_config, result[0])
    load_when_run(model)
    return result


def _require_converted(
    load: Loader, model: nn.Module, tensors: Mapping[str, Stored], load_config: LoadStateDictConfig, report: Any
) -> None:
    if report.mismatched_keys and not load_config.ignore_mismatched_sizes:
        raise _mismatch(load, model, tensors, load_config, report.mismatched_keys)
    for name, text in report.conversion_errors.items():  # transformers keeps only the text of an exception
        if misfit := re.search(rf"\.{CheckpointError.__name__}: (.*)", text):
            raise CheckpointError(f"{misfit[1]} to make {name}. {_SAME_ORIGIN}.")
    if report.conversion_errors:
        raise NotLazyError("transformers' conversion of its weights needs their values")


def _make_lazy(model: nn.Module, device: torch.device) -> None:
    for module in model.modules():
        own = [*module.named_parameters("", False, False), *module.named_buffers("", False, False)]
        for name, tensor in own:
            if isinstance(tensor, Traced):
                if isinstance(tensor, nn.Parameter):
                    value: Any = lazy_parameter(tensor.source, device, tensor.requires_grad)
                else:
                    value = LazyStorage(tensor.source, device).peek()
                value._is_hf_initialized = True
                setattr(module, name, value)


def refuse_absent(load: Loader, model: nn.Module, absent: Mapping[str, str], load_config: LoadStateDictConfig) -> None:
    """Refuse a shard that lacks a tensor which the model needs: transformers would fill in random numbers.

    An index that only lists more than is needed, such as a tied weight or a buffer of an older version, is harmless.
    """
    for name, path in absent.items():
        if _targets(load, model, name, load_config) - getattr(model, "all_tied_weights_keys", {}).keys():
            raise CheckpointError(
                f"{path} does not match the checkpoint's index, which places {name} in it. "
                "The shard or the index may be from another checkpoint: download or copy both again."
            )


@contextlib.contextmanager
def without_progress_bars() -> Iterator[None]:
    from transformers.utils import logging

    previous = logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **{**kwargs, "disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)


def _convert(
    load: Loader,
    model: nn.Module,
    tensors: Mapping[str, torch.Tensor],
    load_config: LoadStateDictConfig,
    quantizer: Any = None,
) -> Any:
    with without_progress_bars(), torch.inference_mode(False), torch.no_grad():
        return load(model, tensors, None, dataclasses.replace(load_config, device_map=None, hf_quantizer=quantizer))


def _targets(load: Loader, model: nn.Module, name: str, load_config: LoadStateDictConfig) -> set[str]:
    """The weights that a tensor of the checkpoint goes into. The probe has a shape that none of them accepts."""
    report = _convert(load, model, {name: torch.empty((0,) * 7, device="cpu")}, load_config)[0]
    return {target for target, _, _ in report.mismatched_keys} | set(report.conversion_errors)


def _mismatch(
    load: Loader,
    model: nn.Module,
    tensors: Mapping[str, Stored],
    load_config: LoadStateDictConfig,
    mismatched: set[tuple[str, torch.Size, torch.Size]],
) -> CheckpointError:
    name, found, wanted = min(mismatched)
    indices = re.findall(r"\d+", name)

    def likeness(key: str) -> tuple[bool, bool, int]:
        same_indices = re.findall(r"\d+", key)[: len(indices)] == indices
        return same_indices, tensors[key].shape == tuple(found), len(set(key.split(".")) & set(name.split(".")))

    # The key may have been renamed or fused. Asking transformers is slow, so the likeliest keys go first.
    keys = sorted(tensors, key=likeness, reverse=True)
    key = next((key for key in keys if name in _targets(load, model, key, load_config)), keys[0])
    return CheckpointError(
        f"{tensors[key].file.path} does not match the model: {name} has shape {list(found)} there, and "
        f"{type(model).__name__} needs {list(wanted)}. {_SAME_ORIGIN}, "
        "or pass ignore_mismatched_sizes=True to initialise such weights anew."
    )
