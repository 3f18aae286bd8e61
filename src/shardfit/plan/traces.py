"""One trace of a job: a plain training script on shardfit's `Accelerator`, or generation with `device_map="auto"`."""

import dataclasses
import itertools
import os
import pkgutil
from collections.abc import Mapping, Sequence

import torch
from accelerate.utils import DistributedDataParallelKwargs
from accelerate.utils.deepspeed import DummyOptim
from torch import nn
from transformers import BitsAndBytesConfig, PreTrainedModel

from shardfit.inference.placement import AutoPlacement, InferenceOptions
from shardfit.integrations.accelerate.accelerator import Accelerator
from shardfit.memory.applicability import NamedTechniques
from shardfit.models.adapter import adapter_for
from shardfit.plan.dpo import dpo_loss
from shardfit.plan.models import Source, unbuildable
from shardfit.plan.simulated_rank import become_rank
from shardfit.simulate import checkpoint_io, context, training_loop
from shardfit.simulate.memory_tracker import tracker
from shardfit.spec.errors import ShardfitError, UsageError
from shardfit.spec.hardware import Hardware
from shardfit.spec.job import Job, Nodes
from shardfit.spec.layout import AUTO, PIPELINE, REPLICATE, ZERO3, Topology
from shardfit.spec.optimizers import MUON, OPTIMIZERS
from shardfit.spec.parallel_plan import ParallelPlan, ParallelRequest
from shardfit.spec.usage import Trace
from shardfit.spec.work import Work
from shardfit.train.block_calls import find_blocks

# A plan takes the batch from its flags and needs no schedule.
_NOT_PLANNED = ("scheduler", "train_batch_size")
_CLASSIFIER = "ForSequenceClassification"
_FOR_INFERENCE = (REPLICATE.name, PIPELINE.name, ZERO3.name)


def trace_training(
    work: Work, sources: Sequence[Source], hardware: Hardware, variables: Mapping[str, str], plan: ParallelPlan
) -> tuple[ParallelPlan, list[Trace]]:
    """For a process of its own. `variables` are those that the launcher would give its workers."""
    # TRL never makes the full logits, whatever the plan.
    device = enter(
        work, hardware, variables, plan.with_values({"logits": "chunked"}) if work.task == "dpo" else plan
    ).device
    handlers = [DistributedDataParallelKwargs(find_unused_parameters=True)] * work.leaves_weights_unused
    accelerator = Accelerator(kwargs_handlers=handlers)
    held = [(sources[number], is_trained) for number, is_trained in work.held_models]
    models = [load_model(work, source, is_trained, device) for source, is_trained in held]
    optimizers, blocks = _optimizers(work, models), max(len(find_blocks(model)) for model in models)
    prepared = accelerator.prepare(*models, *optimizers, None)
    batches = {model: _batch(work, source, device) for model, (source, _) in zip(prepared, held, strict=False)}
    # As under Trainer, and under transformers' own checkpointing.
    cache = {"use_cache": False} if work.loss_only or plan.recompute else {}

    def call(model: nn.Module) -> object:
        if work.task == "dpo":
            reference, tokens = prepared[1] if models[1:] else None, batches[model][0]["input_ids"]
            return {"loss": dpo_loss(model, reference, models[0], tokens)}
        return model(**batches[model][0], **cache if batches[model][1] else {})

    called = prepared[: 1 if work.task == "dpo" else len(models)]
    trained = {model: is_trained for model, (_, is_trained) in zip(called, held, strict=False)}
    training_loop.run_steps(accelerator, trained, prepared[len(models) : -1], call, work.loss_only)
    for phase in ("save", "resume") if optimizers else ():
        checkpoint_io.stream(phase, models, prepared[len(models) : -1])
    if not hardware.architecture:
        training_loop.mark_offloaded(models, plan.offload)
    return plan, [dataclasses.replace(trace, blocks=blocks) for trace in tracker().traces(hardware.topology.ranks)]


def enter(work: Work, hardware: Hardware, variables: Mapping[str, str], plan: ParallelPlan) -> context.SimulatedContext:
    training, topology, passes = work.training, hardware.topology, 1 + work.accumulates
    if training.deepspeed:
        config = {key: value for key, value in training.deepspeed.items() if key not in _NOT_PLANNED}
        config.update(train_micro_batch_size_per_gpu=work.batch_size, gradient_accumulation_steps=passes)
        training = dataclasses.replace(training, deepspeed=config)
    placement = ParallelRequest(offload_dir=os.devnull).with_flags(plan.flags)  # a simulation opens no folder
    job = Job("", False, topology.ranks, True, Nodes(topology.nodes), placement, training=training)
    entered = become_rank(job, hardware, {**variables, "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": str(passes)})
    entered.provide(NamedTechniques, NamedTechniques(only_tried=set(plan.flags) - set(work.named)))
    return entered


def load_model(work: Work, source: Source, trained: bool, device: torch.device) -> PreTrainedModel:
    settings: dict[str, object] = {"attn_implementation": work.attention} if work.attention else {}
    if source.is_cut:
        settings["config"] = source.config
    if work.quantize or source.is_quantized:
        if trained and not work.lora_rank:
            raise UsageError(f"{source.name} is quantized, so only an adapter can be trained. Give --lora-rank.")
        settings["device_map"] = {"": device}
    if work.quantize and not source.is_quantized:
        settings["quantization_config"] = _quantization_config(work, source)
    try:
        model = source.model_class.from_pretrained(
            source.name, dtype=work.dtype or "auto", revision=work.revision, **settings
        )
    except ShardfitError:
        raise
    except Exception as error:  # each model checks its config in its own way, or not at all
        raise unbuildable(source.name, error) from None
    _supply_token_ids(model)
    if not trained:
        return model.requires_grad_(False)
    if work.lora_rank:
        import peft

        targets = "all-linear" if work.lora_targets == ("all-linear",) else list(work.lora_targets) or None
        try:
            model = peft.get_peft_model(
                model, peft.LoraConfig(r=work.lora_rank, target_modules=targets, lora_dropout=work.lora_dropout)
            )
        except ValueError:
            layers = {name.rpartition(".")[2] for name, part in model.named_modules() if _is_linear(part)}
            raise UsageError(
                f"LoRA finds no layer to adapt in {source.name}. Give --lora-targets from {','.join(sorted(layers))}."
            ) from None
    return model.train()


def _quantization_config(work: Work, source: Source) -> BitsAndBytesConfig:
    """4-bit layers compute in the type of the other weights."""
    if work.quantize == "int8":
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=work.quantize,
        bnb_4bit_use_double_quant=work.double_quant,
        bnb_4bit_compute_dtype=source.type_name(work.dtype),
    )


def _supply_token_ids(model: PreTrainedModel) -> None:
    """Those that a script would set from its tokenizer. Their values have no bearing on memory."""
    if model.config.is_encoder_decoder or type(model).__name__.endswith(_CLASSIFIER):
        configs = model.config, model.config.get_text_config(), getattr(model, "generation_config", None)
        for config, name in itertools.product(filter(None, configs), ("pad_token_id", "decoder_start_token_id")):
            if getattr(config, name, None) is None:
                setattr(config, name, 0)


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"


def _optimizers(work: Work, models: Sequence[nn.Module]) -> list[torch.optim.Optimizer | DummyOptim]:
    weights = [weight for model in models for weight in model.parameters() if weight.requires_grad]
    if weights and "optimizer" in (work.training.deepspeed or {}):
        return [DummyOptim(weights)]
    shares = {work.optimizer: weights}
    if work.optimizer == MUON:
        modules = [module for model in models for module in model.modules()]
        heads = {adapter_for(module).head(module) for module in modules}
        tables = {w for part in modules if part in heads or isinstance(part, nn.Embedding) for w in part.parameters()}
        shares = {MUON: [], "adamw": []}
        for weight in weights:
            shares[MUON if weight.ndim == 2 and weight not in tables else "adamw"].append(weight)
    chosen = [(OPTIMIZERS[name], share) for name, share in shares.items() if share]
    return [pkgutil.resolve_name(spec.path)(share, **spec.settings) for spec, share in chosen]


def _batch(work: Work, source: Source, device: torch.device) -> tuple[dict[str, torch.Tensor], bool]:
    """Full sequences, without padding; and whether the model keeps a cache."""
    tokens = torch.full((work.rows, work.seq_len), min(5, source.text.vocab_size - 1), device=device)
    name = source.model_class.__name__
    if name.endswith(_CLASSIFIER) and source.config.is_encoder_decoder:
        tokens[:, -1] = source.config.eos_token_id  # from which it classifies
    if name.endswith(_CLASSIFIER) and source.config.problem_type in ("regression", "multi_label_classification"):
        labels = {"labels": torch.zeros(work.batch_size, source.config.num_labels, device=device)}
    elif name.endswith(_CLASSIFIER):
        labels = {"labels": torch.zeros(work.batch_size, dtype=torch.long, device=device)}
    elif name.endswith("ForTokenClassification"):
        labels = {"labels": torch.zeros_like(tokens)}
    else:
        labels = {"labels": tokens} if name.endswith(("LM", "LMHeadModel")) or source.model_class.can_generate() else {}
    return {"input_ids": tokens, **labels}, hasattr(source.text, "use_cache")


def generation_plans(layout: str, topology: Topology) -> list[ParallelPlan]:
    if layout not in (AUTO, *_FOR_INFERENCE):
        raise UsageError(f"--layout {layout} is for training. To generate, use {', '.join(_FOR_INFERENCE)}.")
    names = _FOR_INFERENCE[:1] if topology.ranks == 1 else _FOR_INFERENCE[:2] if layout == AUTO else [layout]
    return [ParallelPlan(name) for name in names]


def trace_generation(
    work: Work, sources: Sequence[Source], hardware: Hardware, variables: Mapping[str, str], plan: ParallelPlan
) -> tuple[ParallelPlan, list[Trace]]:
    """For a process of its own. Several models are held together, and generate one after another."""
    device = enter(work, hardware, variables, plan).device
    models = [load_model(work, source, trained=False, device=device) for source in sources]
    for model, source in zip(models, sources, strict=True):
        if not model.can_generate():
            raise UsageError(
                f"{source.name} is a {type(model).__name__}, which cannot generate. Use --task train --frozen all."
            )
        automatic = AutoPlacement(model, device, InferenceOptions(ParallelRequest()))
        automatic.options = InferenceOptions(
            ParallelRequest(plan.layout)
        )  # a model that cannot be a pipeline is then sharded
        automatic.settle()
    for model in models:
        prompts = torch.full((work.batch_size, work.seq_len), 1, device=device)
        settings = {"max_new_tokens": work.new_tokens, "eos_token_id": None}
        model.generate(input_ids=prompts, attention_mask=torch.ones_like(prompts), **settings)
    assert automatic.layout
    return ParallelPlan(automatic.layout.name), tracker().traces(hardware.topology.ranks)
