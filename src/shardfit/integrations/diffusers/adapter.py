"""The adapter of diffusers. Asking it about another library's model does not import diffusers."""

import contextlib
import json
import os
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardfit.distributed.context import context
from shardfit.integrations import patches
from shardfit.integrations.diffusers.pretrained import patch_loading
from shardfit.integrations.transformers import loading, pretrained
from shardfit.integrations.transformers.adapter import as_json
from shardfit.lazy.materialize import unread_bytes
from shardfit.models.adapter import Description, ModelAdapter, SavedWeights
from shardfit.patching.patcher import AppliedPatches
from shardfit.spec.errors import UsageError

_PIPELINE_INDEX, _CONFIG, _WEIGHTS = "model_index.json", "config.json", "diffusion_pytorch_model{suffix}.safetensors"


class DiffusersAdapter(ModelAdapter):
    def can_load(self, name_or_path: str | os.PathLike[str], model_class: Any) -> bool:
        if model_class:
            return any(base.__module__.startswith("diffusers.") for base in getattr(model_class, "__mro__", ()))
        folder = Path(name_or_path)
        with contextlib.suppress(OSError):
            return (folder / _PIPELINE_INDEX).is_file() or b'"_diffusers_version"' in (folder / _CONFIG).read_bytes()
        return False

    def load(self, name_or_path: str | os.PathLike[str], model_class: Any, **kwargs: Any) -> Any:
        diffusers = _import_diffusers(f"{name_or_path} was saved by diffusers, and loading it")
        from diffusers.models import modeling_utils
        from transformers import modeling_utils as transformers_utils

        if not model_class:
            is_pipeline = Path(name_or_path, _PIPELINE_INDEX).is_file() and not kwargs.get("subfolder")
            model_class = diffusers.DiffusionPipeline if is_pipeline else diffusers.AutoModel
        is_model = model_class is diffusers.AutoModel or issubclass(model_class, nn.Module)
        if not is_model and kwargs.get("device_map") == "auto":
            raise UsageError(
                'a pipeline takes no layout, budget or device_map="auto". Load it without, and move it with '
                ".to(device): a model of it that has no room there is streamed."
            )
        is_left_to_us = is_model and loading.is_left_to_us(kwargs.get("device_map"), kwargs.get("offload_folder"))
        if is_left_to_us:
            kwargs["device_map"] = loading.own_device()
        applied = context().get(AppliedPatches)
        with (
            applied.applying(patches.DIFFUSERS_LOADING, patch_loading, modeling_utils),
            applied.applying(patches.LAZY_LOADING, pretrained.patch_loading, transformers_utils),  # its text encoders
        ):
            result = model_class.from_pretrained(os.fspath(name_or_path), **kwargs)
        if is_left_to_us and unread_bytes(model := result[0] if isinstance(result, tuple) else result):
            loading.place_when_run(model, kwargs.get("max_memory"))
        return result

    def matches(self, module: nn.Module) -> bool:
        return any(base.__module__ == "diffusers.models.modeling_utils" for base in type(module).__mro__)

    def block_classes(self, model: nn.Module) -> Collection[str]:
        """The innermost of those declared. A U-Net also names its stages, each of which is much of the model."""
        declared = {*(getattr(model, "_no_split_modules", None) or ()), *getattr(model, "_repeated_blocks", ())}
        found = [module for module in model.modules() if type(module).__name__ in declared]
        outer = {
            type(module).__name__
            for module in found
            if any(type(inner).__name__ in declared - {type(module).__name__} for inner in module.modules())
        }
        return declared - outer

    def describe(self, model: Any) -> Description:
        """Its config, which names its class, and its LoRA adapters. The keys are part of the checkpoint format."""
        if not hasattr(type(model), "to_json_string"):  # a list of models, such as of ControlNets
            return {}
        adapters = vars(model).get("peft_config") or {}
        return {
            "diffusers_config": model.to_json_string(),
            "adapters": {name: json.dumps(each.to_dict(), default=as_json) for name, each in adapters.items()},
        }

    def can_export(self, description: Description) -> bool:
        return "diffusers_config" in description

    def export(self, description: Description, weights: SavedWeights, folder: Path, max_shard_size: int) -> None:
        from huggingface_hub import save_torch_state_dict

        if description["adapters"] and (model := _empty_model(description)) is not None:
            _export_adapters(model, description["adapters"], weights, folder)
            return
        with weights.full() as state:
            save_torch_state_dict(state, folder, filename_pattern=_WEIGHTS, max_shard_size=max_shard_size)
        (folder / _CONFIG).write_text(description["diffusers_config"], encoding="utf-8")


def _import_diffusers(purpose: str) -> Any:
    try:
        import diffusers
    except ImportError:
        raise UsageError(f"{purpose} needs diffusers: pip install diffusers") from None
    return diffusers


def _empty_model(description: Description) -> Any:
    """None for a class that diffusers does not have: no code of the user's or from a hub is run."""
    diffusers = _import_diffusers("the checkpoint holds a LoRA adapter of a diffusers model, and exporting it")
    config = json.loads(description["diffusers_config"])
    kind = getattr(diffusers, config["_class_name"], None)
    if diffusers.ModelMixin not in getattr(kind, "__mro__", ()):
        return None
    from accelerate import init_empty_weights

    with init_empty_weights(), warnings.catch_warnings(action="ignore"):
        return kind.from_config(config)  # type: ignore[union-attr]


def _export_adapters(model: Any, adapters: dict[str, str], weights: SavedWeights, folder: Path) -> None:
    """As `save_lora_adapter` does. With several, each but PEFT's default goes into a folder of its name."""
    try:
        import peft
    except ImportError:
        raise UsageError("the checkpoint holds an adapter, and exporting one needs PEFT: pip install peft") from None

    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        for name, text in adapters.items():
            # Some initialisations need the base weights' values.
            config: Any = peft.PeftConfig.from_peft_type(**json.loads(text))
            initialisation, config.init_lora_weights = getattr(config, "init_lora_weights", True), True
            model.add_adapter(config, name)
            config.init_lora_weights = initialisation
    model.requires_grad_(False).load_state_dict(weights.lazy(), strict=False, assign=True)
    for name in adapters:
        model.save_lora_adapter(folder / name if adapters.keys() - {name} and name != "default" else folder, name)
