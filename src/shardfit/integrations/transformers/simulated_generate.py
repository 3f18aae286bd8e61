"""`generate` in a few steps: the prompt, the first new token, and the last."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardfit.patching.patcher import Patcher
from shardfit.simulate.memory_tracker import UNCOUNTED, tracker
from shardfit.simulate.phases import Phases, label

_FEW = 4  # new tokens, which are simply generated
_DEFAULT_NEW_TOKENS = 20
_LENGTHS = ("max_length", "max_new_tokens", "min_length", "min_new_tokens")
_PROMPTS = ("inputs", "input_ids")


def shorten_generation(generation: Any, phases: Phases) -> None:
    """`generation` is the module `transformers.generation.utils`."""
    from transformers.cache_utils import Cache

    def update(original: Callable[..., Any], cache: Any, *args: Any, **kwargs: Any) -> Any:
        label(kept := original(cache, *args, **kwargs), "cache")
        return kept

    def generate(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        if phases.before_module:  # an assistant model
            return original(model, *args, **kwargs)
        kwargs.update(zip(("inputs", "generation_config"), args[:2], strict=False))
        if args[2:]:
            return _run(phases, model, ["prefill", "decode"], lambda: original(model, *args, **kwargs))
        return _generate(phases, model, lambda **changes: original(model, **{**kwargs, **changes}), kwargs)

    patcher = Patcher()
    patcher.wrap(Cache, "update", update)
    patcher.wrap(generation.GenerationMixin, "generate", generate)


def _generate(phases: Phases, model: Any, generate: Callable[..., Any], given: dict[str, Any]) -> Any:
    """The last step needs the cache of all before it. A prompt of that length makes one at once, and is not counted."""
    name = next((name for name in _PROMPTS if given.get(name) is not None), "")
    configs = [given, *(vars(c) for c in (given.get("generation_config"), model.generation_config) if c)]
    new, total = (next((c[key] for c in configs if c.get(key)), None) for key in ("max_new_tokens", "max_length"))
    prompt = given.get(name)
    others = [k for k, v in given.items() if isinstance(v, torch.Tensor) and k not in (name, "attention_mask")]
    if prompt is None or prompt.ndim != 2 or others or given.get("past_key_values"):
        return _run(phases, model, ["prefill", "decode"], generate)
    has_encoder = model.config.is_encoder_decoder  # which takes the prompt, so that the decoder starts from one token
    new = new or (total - (1 if has_encoder else prompt.shape[1]) if total else _DEFAULT_NEW_TOKENS)
    if new <= _FEW:
        return _run(phases, model, ["prefill", "decode"], generate)

    def lengths(tokens: int) -> dict[str, object]:
        changes: dict[str, object] = {**dict.fromkeys(_LENGTHS), "max_new_tokens": tokens, "min_length": 0}
        if given.get("generation_config") is None or given.keys() & _LENGTHS:
            return changes
        vars(config := copy.copy(given["generation_config"])).update(changes)  # transformers warns of both at once
        return {"generation_config": config}

    _run(phases, model, ["prefill", "decode"], lambda: generate(**lengths(2)))
    if has_encoder:
        longer = {"decoder_input_ids": prompt[:, -1:].repeat(1, new - 3)}
    else:
        # Not the prompt's last token, which may be the one that ends a text.
        fillers = {name: model.config.get_text_config(decoder=True).vocab_size // 2, "attention_mask": 1}
        longer = {
            key: nn.functional.pad(given[key], (0, new - 3), value=filler)
            for key, filler in fillers.items()
            if given.get(key) is not None
        }
    # A sliding window's cache is a view of the whole prompt's until the first step has replaced it.
    return _run(phases, model, [UNCOUNTED, UNCOUNTED, "decode"], lambda: generate(**longer, **lengths(3)))


def _run(phases: Phases, model: nn.Module, order: list[str], generate: Callable[[], Any]) -> Any:
    """Each pass of the model begins the next phase, and the last one lasts."""

    def before_module(module: nn.Module) -> None:
        if module is model:
            tracker().begin(order.pop(0) if order[1:] else order[0])

    tracker().begin(order[0])
    phases.before_module = before_module
    try:
        return generate()
    finally:
        phases.before_module = None
