"""The entries that a quantized layer adds to a state dict. Its library saves them, and cannot load them again."""

from typing import Any

import torch
from torch import nn

from shardfit.models.codec import DATA, codec_for
from shardfit.models.encoding import encoding_of, is_quantized, parts_of


def metadata_keys(model: nn.Module, state: dict[str, Any]) -> set[str]:
    """Of the entries that hold settings as text. Their length varies with the rounding of a number in them."""
    codecs = {encoding.codec if (encoding := encoding_of(w)) else codec_for(w) for w in model.parameters()}
    return {key for codec in codecs if codec for key in state if codec.is_metadata(key)}


def load_and_remove_entries(model: nn.Module, state: dict[str, Any]) -> None:
    """`state` is the model's own, with the saved values. The small parts are loaded, since some entries are copies."""
    for path, layer in model.named_modules(remove_duplicate=False):
        own, prefix = dict(layer.named_parameters(recurse=False)), f"{path}." if path else ""
        for weight in filter(is_quantized, own.values()):
            encoding = encoding_of(weight)
            codec = encoding.codec if encoding else codec_for(weight)
            if codec is None or (not encoding and codec.obstacle(weight)):
                continue
            keys = [key for key in state if key.startswith(prefix) and key.removeprefix(prefix) not in own]
            saved = codec.deserialize(weight, weight.detach(), {k.removeprefix(prefix): state.pop(k) for k in keys})
            for name, part in (parts_of(weight) if encoding else codec.flatten(weight, layer).parts).items():
                if name not in (DATA, *codec.sharded_parts):
                    with torch.no_grad():
                        part.copy_(saved.parts[name])
