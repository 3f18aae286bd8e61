"""From a hub id or a folder to a model's class and config. No weight is downloaded, and no remote code is run."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import nn
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from shardfit.config.findings import plain
from shardfit.integrations.transformers import generation
from shardfit.plan.model_config import model_name, read_config
from shardfit.simulate.fork import gist
from shardfit.spec.errors import UsageError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_DECODER, _SEQ2SEQ, _MASKED = (f"MODEL_FOR_{kind}_LM_MAPPING" for kind in ("CAUSAL", "SEQ_TO_SEQ_CAUSAL", "MASKED"))
_WITH_IMAGES, _HEADLESS = "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING", "MODEL_MAPPING"


@dataclass(frozen=True)
class Source:
    name: str
    model_class: type[PreTrainedModel]
    config: PreTrainedConfig
    context: int | None = None  # the most tokens that it takes, where its config says
    is_cut: bool = False  # its config has fewer layers than the saved one

    @property
    def text(self) -> PreTrainedConfig:
        return self.config.get_text_config(decoder=True)

    @property
    def dtype(self) -> torch.dtype | None:
        return next((part.dtype for part in (self.config, self.text) if isinstance(part.dtype, torch.dtype)), None)

    def type_name(self, asked: str | None) -> str | None:
        """Of its weights once loaded. None if only its files can tell."""
        return asked or (str(self.dtype).removeprefix("torch.") if self.dtype else None)

    @property
    def is_quantized(self) -> bool:
        return any(getattr(part, "quantization_config", None) for part in (self.config, self.text))

    @property
    def is_headless(self) -> bool:
        return self.model_class is _mapped(self.config, _HEADLESS) and not self.model_class.can_generate()


def context_of(sources: Sequence[Source]) -> int | None:
    """The most tokens that all of these take."""
    return min(filter(None, (source.context for source in sources)), default=None)


def find_model(name: str, to_generate: bool = False, revision: str | None = None) -> Source:
    name = model_name(name)
    _require_known_type(read_config(name, revision), plain(name))
    try:
        config = transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    except Exception as error:  # each config class validates in its own way
        text = " ".join(str(error).split())[:300]
        raise UsageError(f"the config.json of {plain(name)} is refused: {plain(text)}") from None
    model_class = _class_of(config, to_generate)
    if needed := _other_input(model_class, config):
        raise UsageError(
            f"{plain(name)} takes {needed}, and plan only makes rows of tokens. "
            "Use shardfit launch --rehearse with your script."
        )
    return Source(name, model_class, config, _context(name, model_class, config))


def unbuildable(name: str, error: Exception) -> UsageError:
    text = gist(error).partition(". Please request")[0]
    return UsageError(f"{plain(name)} cannot be built: {plain(text)}. Check its config.json, and the flags.")


def _require_known_type(written: dict[str, Any], shown: str) -> None:
    kind, own_code = written.get("model_type"), written.get("auto_map")
    is_known = isinstance(kind, str) and kind in CONFIG_MAPPING
    # Many repositories still hold the code of a class that transformers has since adopted, at times in other capitals.
    saved = _saved_name(written.get("architectures")).lower()
    if own_code and (not is_known or (saved and saved not in map(str.lower, dir(transformers)))):
        raise UsageError(
            f"{shown} needs code from its repository, which plan never runs. To run it, load the model with "
            "trust_remote_code=True in your script, and use shardfit launch --rehearse."
        )
    if kind is None:
        raise UsageError(
            f"the config.json of {shown} has no model_type, so it is no model of transformers. "
            "Use shardfit launch --rehearse with your script."
        )
    if not is_known:
        raise UsageError(
            f"{shown} has the model_type {kind!r}, which transformers {transformers.__version__} does not know. "
            "Check its config.json, or upgrade transformers."
        )


def _saved_name(architectures: object) -> str:
    return str(architectures[0]) if architectures and isinstance(architectures, list) else ""


def _mapped(config: PreTrainedConfig, *mappings: str) -> Any:
    tables = (getattr(transformers, name) for name in mappings)
    return next((table[type(config)] for table in tables if type(config) in table), None)


def _class_of(config: PreTrainedConfig, to_generate: bool) -> Any:
    """The class that it was saved from, or else the one with a language head."""
    saved = getattr(transformers, _saved_name(config.architectures), None)
    is_model = isinstance(saved, type) and issubclass(saved, transformers.PreTrainedModel)
    # The head of a decoder that ties it is in the checkpoint, even if that was saved without one.
    has_head = (
        getattr(config, "tie_word_embeddings", False) and _mapped(config, _DECODER) and not _mapped(config, _MASKED)
    )
    needs_head = to_generate or config.is_encoder_decoder or has_head
    fits_config = is_model and getattr(saved, "config_class", None) is type(config)
    if fits_config and not (needs_head and saved is _mapped(config, _HEADLESS)):
        return saved
    # transformers also has a decoder for most encoders, and for the second half of an encoder-decoder.
    heads = [_SEQ2SEQ] * bool(config.is_encoder_decoder) + [_MASKED] * (not getattr(config, "is_decoder", False))
    if found := _mapped(config, *heads, _DECODER, _WITH_IMAGES, _SEQ2SEQ, _HEADLESS) or (is_model and saved):
        return found[0] if isinstance(found, tuple) else found
    raise UsageError(f"transformers has no model for a config of the type {config.model_type}. Name the whole model.")


def _other_input(model_class: type[PreTrainedModel], config: PreTrainedConfig) -> str | None:
    if model_class.main_input_name != "input_ids":
        return str(model_class.main_input_name)
    if model_class.__name__.endswith("ForMultipleChoice"):
        return "several texts for each sample"
    has_towers = {"vision_config", "audio_config"} & set(config.sub_configs)
    is_language_model = model_class.can_generate() or _mapped(config, _DECODER, _WITH_IMAGES, _SEQ2SEQ)
    return "images or audio" if has_towers and not is_language_model else None


def _context(name: str, model_class: type[PreTrainedModel], config: PreTrainedConfig) -> int | None:
    """RoBERTa and its kin count positions from the one after the padding's, so they take fewer tokens than they say."""
    context = generation.context_of(config)
    if not context or getattr(config.get_text_config(decoder=True), "rope_parameters", None):
        return context
    try:
        with torch.device("meta"):
            model = model_class(copy.deepcopy(config))
    except Exception as error:
        raise unbuildable(name, error) from None
    for path, table in model.named_modules():
        if isinstance(table, nn.Embedding) and "position" in path and table.num_embeddings == context:
            return context if table.padding_idx is None else context - table.padding_idx - 1
    return context
