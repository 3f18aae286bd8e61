"""Finding and checking a model's `config.json`. Imports no torch, so that a mistake is named at once."""

import json
import os
import re
from typing import Any

from shardfit.config.findings import plain
from shardfit.spec.errors import UsageError

MOST_CONFIG_BYTES = 16 * 2**20
MOST_LAYERS = 2048
_BITSANDBYTES = "bitsandbytes"
_MOST_SIZE = 2**24
_LAYERS = re.compile(r"(num|n)_(hidden_)?layers?|(en|de)coder_layers")
_SIZES = re.compile(r"(hidden|vocab)_size|n_embd|d_model|num_(attention|key_value)_heads|n_heads?|num_labels")


def model_name(typed: str) -> str:
    """A folder or a hub id. People also name the file itself, or paste the address of the model's page."""
    name = re.sub(r"^https://(huggingface|hf)\.co/([^/]+/[^/?#]+).*", r"\2", os.path.expanduser(typed))
    is_file = os.path.isfile(name) and os.path.basename(name) == "config.json"
    return (os.path.dirname(name) or ".") if is_file else name


def read_config(name: str, revision: str | None = None) -> dict[str, Any]:
    shown = plain(name)
    if os.path.isdir(name):
        path = os.path.join(name, "config.json")
        if not os.path.isfile(path):
            is_adapter = os.path.isfile(f"{name}/adapter_config.json")
            fix = "plan its base model with --lora-rank" if is_adapter else "name one that has"
            raise UsageError(f"the folder {shown} has no config.json: {fix}.")
    elif name.startswith(("/", ".")) or name.count("/") > 1 or os.path.exists(name):
        raise UsageError(f"{shown} is no folder (working folder: {os.getcwd()}). Name a model's folder, or a hub id.")
    else:
        path = _download(name, revision)
    try:
        with open(path, "rb") as file:
            data = file.read(MOST_CONFIG_BYTES + 1)
        if len(data) > MOST_CONFIG_BYTES:
            raise ValueError(f"it is above the limit of {MOST_CONFIG_BYTES // 2**20} MiB")
        written = json.loads(data.decode())  # as strictly as transformers, which the job itself will use
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(
            f"{plain(path)} cannot be read as JSON: {plain(str(error)[:200])}. "
            "transformers takes only strict JSON, in UTF-8 without a byte order mark."
        ) from None
    if not isinstance(written, dict):
        raise UsageError(f"{plain(path)} is not a model's config: it holds no keys.")
    _check(written, shown)
    return written


def _check(written: dict[str, Any], shown: str) -> None:
    """Some config classes make a list as long as the number of layers, so an absurd one must not reach them."""
    parts = [written]
    for part in parts:  # which grows by the configs of towers, such as text_config
        if (method := _quantization_method(part)) not in (None, _BITSANDBYTES):
            raise UsageError(
                f"{shown} is quantized with {plain(method)}, and only bitsandbytes' kernels can be traced. "
                "Plan the model that it was made from, with --quantize for a format of about that size."
            )
        parts += [value for key, value in part.items() if key.endswith("_config") and isinstance(value, dict)]
        for key, size in part.items():
            most = MOST_LAYERS if _LAYERS.fullmatch(key) else _MOST_SIZE if _SIZES.fullmatch(key) else None
            # A tower, or one half of an encoder-decoder, may be left empty.
            least = int(part is written and not key.endswith(("coder_layers", "labels")))
            if most and isinstance(size, int) and not least <= size <= most:
                raise UsageError(f"the config.json of {shown} gives {key} as {size}, which no model has. Correct it.")


def _quantization_method(part: dict[str, Any]) -> str | None:
    if not (settings := part.get("quantization_config")):
        return None
    settings = settings if isinstance(settings, dict) else {}
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")  # older configs name no method
    return _BITSANDBYTES if is_bitsandbytes else str(settings.get("quant_method", "an unnamed method"))


def _download(name: str, revision: str | None) -> str:
    from huggingface_hub import errors, hf_hub_download

    try:
        return str(hf_hub_download(name, "config.json", revision=revision))
    except errors.RevisionNotFoundError:
        cause = "is not on the hub. Give --revision a branch, tag or commit that the model has"
    except errors.GatedRepoError:
        cause = "is gated. Accept its terms on the hub and run `hf auth login`"
    except errors.LocalEntryNotFoundError:
        cause = "is neither a folder nor in the cache, and the hub does not give it. Check the name and the connection"
    except errors.EntryNotFoundError:
        cause = "has no config.json on the hub. For an adapter, plan its base model with --lora-rank"
    except (OSError, ValueError):
        cause = "is neither a folder nor a model on the hub. Check the name, run `hf auth login` if it is private"
    shown = f"{name} at the revision {revision}" if revision else name
    raise UsageError(f"{plain(shown)} {cause}, or name a folder that holds its config.json.")
