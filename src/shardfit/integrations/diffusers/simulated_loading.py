"""diffusers' `from_pretrained` in a simulation: no weight is downloaded, and a folder need not have any."""

import inspect
import json
from pathlib import Path
from types import ModuleType
from typing import Any

from shardfit.integrations.diffusers.pretrained import has_known_loader
from shardfit.patching.patcher import Function, Patcher
from shardfit.simulate.checkpoint_io import empty_checkpoint
from shardfit.spec.errors import NO_FORECAST, UntraceableError

_ABSENT = "absent.safetensors"  # stands for weights that are not on this machine
_WEIGHT_FILES = ["*.safetensors", "*.bin", "*.ckpt", "*.pt", "*.msgpack", "*.onnx", "*.onnx_data", "*.flashpack"]


def simulate_loading(modeling_utils: ModuleType) -> None:
    """Where there are no weights, the config gives their shapes. Call after shardfit's patch of `from_pretrained`."""
    patcher = Patcher()
    if not has_known_loader(modeling_utils):
        patcher.wrap(modeling_utils.ModelMixin, "from_pretrained", _refuse)
        return
    patcher.wrap(modeling_utils, "_fetch_index_file", _find_index_locally)
    patcher.wrap(modeling_utils, "_fetch_index_file_legacy", _find_index_locally)
    patcher.wrap(modeling_utils, "_get_model_file", _find_locally)
    patcher.wrap(modeling_utils, "load_state_dict", _open_if_present)
    patcher.wrap(modeling_utils.ModelMixin, "_load_pretrained_model", _load)


def download_no_weights(pipeline_utils: ModuleType) -> None:
    def download(original: Function, *args: object, ignore_patterns: Any = None, **kwargs: object) -> object:
        return original(*args, ignore_patterns=[*(ignore_patterns or ()), *_WEIGHT_FILES], **kwargs)

    Patcher().wrap(pipeline_utils, "snapshot_download", download)


def _refuse(original: Function, /, *args: object, **kwargs: object) -> object:
    raise UntraceableError(f"this release of diffusers cannot load a model without reading its weights. {NO_FORECAST}")


def _find_index_locally(original: Function, **kwargs: object) -> Path | None:
    """Only one whose shards are all there."""
    index: Path | None = original(**{**kwargs, "local_files_only": True})
    if index is None or not index.is_file():
        return None
    shards = set(json.loads(index.read_bytes())["weight_map"].values())
    return index if all((index.parent / name).is_file() for name in shards) else None


def _find_locally(original: Function, *args: object, **kwargs: object) -> object:
    try:
        return original(*args, **{**kwargs, "local_files_only": True})
    except OSError:
        return _ABSENT


def _open_if_present(original: Function, path: str, *args: object, **kwargs: object) -> object:
    return {} if path == _ABSENT else original(path, *args, **kwargs)


def _load(original: Function, /, *args: object, **kwargs: object) -> object:
    call = inspect.signature(original).bind(*args, **kwargs)
    given = call.arguments
    if given.get("hf_quantizer") is not None:
        raise UntraceableError(f"a quantized model of diffusers cannot be traced. {NO_FORECAST}")
    if given["resolved_model_file"] != [_ABSENT]:
        return original(*args, **kwargs)
    with empty_checkpoint(given["model"], None) as path:
        given.update(state_dict=None, resolved_model_file=[path], loaded_keys=list(given["model"].state_dict()))
        return original(*call.args, **call.kwargs)
