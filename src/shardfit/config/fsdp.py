"""What FSDP1 and FSDP2 settings mean here, from a config file, flags or code."""

from collections.abc import Mapping
from dataclasses import dataclass

from shardfit.config.findings import Finding, Settings, require_accepted
from shardfit.config.keys import Section, honoured, idle, read_section, refused
from shardfit.config.values import boolean, choice, integer, literal, number, word
from shardfit.spec.parallel_plan import ParallelPlan
from shardfit.spec.training import Training

STRATEGY, RESHARD = "fsdp_sharding_strategy", "fsdp_reshard_after_forward"
OFFLOAD_ACTIVATIONS = "fsdp_activation_checkpointing_offload"
# In the order of the numbers that old files use, from 1.
_LAYOUTS = {
    "FULL_SHARD": "zero3",
    "SHARD_GRAD_OP": "zero2",
    "NO_SHARD": "replicate",
    "HYBRID_SHARD": "hybrid",
    "HYBRID_SHARD_ZERO2": "hybrid",
}
_BLOCKS = "each model is sharded by its own blocks"
_LOADING = "each rank reads its own shard of the weights, and rank 0 gives the rest"
_strategy = choice(
    *_LAYOUTS,
    also={str(place): name for place, name in enumerate(_LAYOUTS, 1)}
    | {"_HYBRID_SHARD_ZERO2": "HYBRID_SHARD_ZERO2", "NO_RESHARD": "SHARD_GRAD_OP"},
)


def _strategy_or_boolean(value: object) -> object:
    for read in (boolean, _strategy):
        try:
            return read(value)
        except ValueError:
            continue
    raise ValueError(f"write true or false for FSDP2, or one of {', '.join(_LAYOUTS)} for FSDP1")


def _offloads(value: object) -> bool:
    """A boolean, or one of torch's objects for it."""
    if type(value).__name__ in ("CPUOffloadPolicy", "OffloadPolicy"):
        return type(value).__name__ == "CPUOffloadPolicy"
    return boolean(getattr(value, "offload_params", value))


def _wrap_policy(value: object) -> object:
    names = choice("TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP", "NO_WRAP")
    return names(value) if isinstance(value, str | int) else literal(value)


FSDP = Section(
    {
        "fsdp_version": honoured(integer(1, 2), "whose rules apply; both run on one engine"),
        STRATEGY: honoured(_strategy, "the layout"),
        RESHARD: honoured(_strategy_or_boolean, "the layout"),
        "fsdp_offload_params": honoured(_offloads, "if true, the shards are kept on the host, one copy per job"),
        "fsdp_activation_checkpointing": honoured(boolean, "if true, each block is recomputed in the backward pass"),
        OFFLOAD_ACTIVATIONS: honoured(boolean, "if true, the inputs of recomputed blocks are kept on the host"),
        **idle("fsdp_auto_wrap_policy", _BLOCKS, _wrap_policy),
        **idle("fsdp_transformer_layer_cls_to_wrap", _BLOCKS),
        **idle("fsdp_min_num_params", _BLOCKS, lambda value: int(number()(value))),
        **idle("fsdp_ignored_modules", "every module is sharded, and its gradients are averaged"),
        **idle(
            "fsdp_backward_prefetch",
            "prefetching is the engine's",
            choice("BACKWARD_PRE", "BACKWARD_POST", "NO_PREFETCH", also={"1": "BACKWARD_PRE", "2": "BACKWARD_POST"}),
        ),
        **idle("fsdp_forward_prefetch fsdp_limit_all_gathers", "prefetching is the engine's", boolean),
        **idle(
            "fsdp_state_dict_type",
            "state dicts are always full",
            choice("FULL_STATE_DICT", "SHARDED_STATE_DICT", "LOCAL_STATE_DICT"),
        ),
        **idle("fsdp_state_dict_config fsdp_optim_state_dict_config", "state dicts are always full"),
        **idle("fsdp_use_orig_params", "the script always sees its own parameters", boolean),
        **idle("fsdp_cpu_ram_efficient_loading fsdp_sync_module_states", _LOADING, boolean),
        **idle("fsdp_param_init_fn", _LOADING),
        **idle("fsdp_mixed_precision_policy", "as under Accelerate, only a plugin in the script can set it"),
        **refused("fsdp_xla fsdp_xla_fsdp_v2", "TPU jobs"),
        **idle("fsdp_xla_fsdp_settings fsdp_xla_fsdp_grad_ckpt", "it is for TPUs, which are not in use"),
    },
    old={
        "fsdp_backward_prefetch_policy": "fsdp_backward_prefetch",
        "fsdp_transformer_cls_names_to_wrap": "fsdp_transformer_layer_cls_to_wrap",
        "fsdp_cpu_offload": "fsdp_offload_params",
    },
    prefix="fsdp_",
    ignored_by="Accelerate",
)


@dataclass(frozen=True)
class FsdpReading:
    training: Training  # its `fsdp` holds today's spellings and typed values
    findings: list[Finding]


def read_fsdp(settings: Mapping[str, object], source: str, version: int = 1) -> FsdpReading:
    """Keys may lack `fsdp_`. `version` holds unless they give one. Raises UsageError for what is rejected."""
    found = Settings(read_section(settings, FSDP, source))
    training = interpret_fsdp(found, version)
    require_accepted(found.findings)
    return FsdpReading(training, found.findings)


def interpret_fsdp(settings: Settings, version: int = 1) -> Training:
    version = settings.get("fsdp_version", version)
    layout = _layout_of_fsdp2(settings) if version == 2 else _layout_of_fsdp1(settings)
    given = {name: settings.get(name) for name in FSDP.keys if settings.find(name)}
    return Training(
        style="fsdp2" if version == 2 else "fsdp1",
        plan=ParallelPlan(
            layout,
            offload="all" if settings.get("fsdp_offload_params") else "none",
            recompute=settings.get("fsdp_activation_checkpointing", False),
            offload_activations="cpu" if settings.get(OFFLOAD_ACTIVATIONS) else "none",
        ),
        fsdp=given | {"fsdp_version": version},
    )


def _layout_of_fsdp1(settings: Settings) -> str:
    reshard = settings.find(RESHARD)
    if reshard and word(reshard.written) == "1":
        settings.amend(RESHARD, value="FULL_SHARD")
    elif reshard and isinstance(reshard.value, bool):
        settings.drop(RESHARD, "true or false is for fsdp_version 2", surprising=not reshard.value)
    if settings.find(STRATEGY) and settings.get(RESHARD) not in (None, settings.get(STRATEGY)):
        settings.drop(RESHARD, f"{settings.origin(STRATEGY)} decides, as under Accelerate")
    strategy = settings.get(STRATEGY) or settings.get(RESHARD, "FULL_SHARD")
    for name in (STRATEGY, RESHARD):
        found = settings.find(name)
        if strategy == "HYBRID_SHARD_ZERO2":
            settings.translate(name, "the hybrid layout, which shards the weights during a step too")
        elif found and word(found.written) != word(strategy):
            settings.translate(name, f"read as {strategy}, the {_LAYOUTS[strategy]} layout")
        else:
            settings.amend(name, note=f"the {_LAYOUTS[strategy]} layout")
    return _LAYOUTS[strategy]


def _layout_of_fsdp2(settings: Settings) -> str:
    if isinstance(settings.get(RESHARD), str):
        settings.reject(RESHARD, f"that is for FSDP1, against {settings.origin('fsdp_version')}. Write true or false")
        return "zero3"
    layout = "zero3" if settings.get(RESHARD, True) else "zero2"
    differs = _LAYOUTS[settings.get(STRATEGY, "FULL_SHARD")] != layout
    settings.drop(STRATEGY, f"FSDP2 goes by {RESHARD}, as under Accelerate", surprising=differs)
    settings.amend(RESHARD, note=f"the {layout} layout")
    return layout
