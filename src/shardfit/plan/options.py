"""The flags of `shardfit plan`, checked and typed. Imports no torch, so that a mistake is named at once."""

import importlib.util
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from shardfit.config.findings import note_lines, plain, require_accepted, shown
from shardfit.config.flag_keys import read_flag
from shardfit.config.flags import read_config_file, read_parallel_request, require_offload_dir
from shardfit.config.request import Request, understand
from shardfit.plan.hardware import HardwareFlags, read_hardware, whole_number
from shardfit.plan.model_config import model_name, read_config
from shardfit.spec.errors import UsageError
from shardfit.spec.hardware import Hardware
from shardfit.spec.layout import AUTO
from shardfit.spec.optimizers import OPTIMIZERS, TRAINER_NAMES
from shardfit.spec.parallel_plan import ParallelRequest, group_techniques
from shardfit.spec.work import QUANTIZATIONS, TASKS, Work

MOST_BATCH, MOST_LENGTH, MOST_TOKENS = 2**20, 2**24, 2**26
_DTYPES = {
    "fp32": "float32",
    "float": "float32",
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
    "auto": None,
}
_ATTENTION = ("eager", "sdpa", "flash_attention_2")
_ONLY_FOR_TRAINING = ("optimizer", "lora_rank", "loss_only", "frozen", "gradient_accumulation_steps")
Number = int | str | None
Names = str | Sequence[str | int] | None


@dataclass(frozen=True)
class PlanOptions:
    """As they were typed, or given to `shardfit.plan`. None means not given."""

    gpus: str | None = None
    nodes: Number = None
    cluster: str | None = None
    cpu: bool = False
    num_processes: Number = None
    host_memory: int | str | None = None
    device_memory: int | str | None = None
    task: str | None = None
    layout: str | None = None
    techniques: Mapping[str, str] = field(default_factory=dict)  # by name
    dtype: object = None  # a name, or a torch.dtype
    mixed_precision: str | None = None
    batch_size: Number = None
    seq_len: Number = None
    max_new_tokens: Number = None
    gradient_accumulation_steps: Number = None
    optimizer: str | None = None
    attention: str | None = None
    lora_rank: Number = None
    lora_targets: Names = None
    lora_dropout: float | str | None = None
    loss_only: bool = False
    frozen: Names = None
    config_file: str | None = None
    use_deepspeed: bool = False
    deepspeed_config_file: str | None = None
    offload_dir: str | None = None  # on the job's nodes, so it need not exist here
    quantize: str | None = None
    double_quant: bool = False
    revision: str | None = None

    @classmethod
    def of(cls, **flags: object) -> "PlanOptions":
        return cls(**group_techniques(flags))


@dataclass(frozen=True)
class PlanRequest:
    options: PlanOptions
    work: Work
    hardware: Hardware
    placement: ParallelRequest
    request: Request
    notes: list[str]


def read_plan_request(models: Sequence[str], options: PlanOptions) -> PlanRequest:
    if not models or not all(model.strip() for model in models):
        raise UsageError("no model was given. Name a hub id, or a folder that holds a config.json.")
    sizes = [f"{size}B" if isinstance(size, int) else size for size in (options.host_memory, options.device_memory)]
    placement = read_parallel_request(
        options.layout or AUTO, sizes[0], sizes[1], options.techniques, options.offload_dir
    )
    require_offload_dir(placement)
    typed = {
        "cpu": options.cpu or None,
        "num_processes": options.num_processes,
        "mixed_precision": options.mixed_precision,
        "use_deepspeed": bool(options.use_deepspeed or options.deepspeed_config_file) or None,
        "deepspeed_config_file": options.deepspeed_config_file,
    }
    flags = [read_flag(f"--{name}", v if v is True else str(v)) for name, v in typed.items() if v is not None]
    request = understand(read_config_file(options.config_file and os.fspath(options.config_file)), flags, {})
    require_accepted(request.findings)
    hardware, notes = read_hardware(HardwareFlags(options.gpus, options.nodes, options.cluster), request, placement)
    work = _read_work(tuple(models), options, request)
    if work.attention == "flash_attention_2" and (hardware.architecture or 0) < 8:
        raise UsageError(
            "--attention flash_attention_2 needs GPUs from the A100's generation on. Use --attention sdpa."
        )
    for model in models:
        read_config(model_name(model), work.revision)
    if work.revision and (folders := [name for name in map(model_name, models) if os.path.isdir(name)]):
        notes.append(f"--revision has no effect on the folder {plain(folders[0])}")
    return PlanRequest(options, work, hardware, placement, request, notes + note_lines(request.findings))


def _read_work(models: tuple[str, ...], options: PlanOptions, request: Request) -> Work:
    def number(name: str, default: int, most: int) -> int:
        value = getattr(options, name)
        return default if value is None else whole_number(value, _flag(name), most)

    task, deepspeed = _choice(options.task, "--task", TASKS) or "train", request.deepspeed
    misplaced = _ONLY_FOR_TRAINING if task == "generate" else ("max_new_tokens",)
    if name := next((name for name in misplaced if getattr(options, name) not in (None, False)), None):
        raise UsageError(f"{_flag(name)} has no meaning with --task {task}. Leave it out, or change the task.")
    if options.lora_rank is None and (options.lora_targets is not None or options.lora_dropout is not None):
        raise UsageError("--lora-targets and --lora-dropout need --lora-rank, such as --lora-rank 16.")
    if options.lora_rank is not None and not importlib.util.find_spec("peft"):
        raise UsageError("--lora-rank needs PEFT, as the script will. Run: pip install peft")
    if options.optimizer and deepspeed and deepspeed.optimizer:
        raise UsageError(f"--optimizer contradicts the DeepSpeed config's {deepspeed.optimizer}. Leave it out.")
    optimizer = _optimizer(options.optimizer)
    if task == "dpo" and (len(models) > 2 or options.frozen is not None or optimizer == "none"):
        raise UsageError(
            "--task dpo trains the first model, and a second one is its frozen reference. "
            "Name one or two, and leave out --frozen and --optimizer none."
        )
    dtype = None if options.dtype is None else str(options.dtype).strip().lower().removeprefix("torch.")
    steps = number("gradient_accumulation_steps", (deepspeed and deepspeed.accumulation_steps) or 1, MOST_BATCH)
    work = Work(
        models,
        task,
        _choice(dtype and _DTYPES.get(dtype, dtype), "--dtype", ("float32", "bfloat16", "float16")),
        number("batch_size", (deepspeed and deepspeed.micro_batch_size) or 1, MOST_BATCH),
        number("seq_len", Work.seq_len, MOST_LENGTH),
        number("max_new_tokens", Work.new_tokens, MOST_LENGTH),
        optimizer,
        steps > 1,
        _choice(options.attention, "--attention", _ATTENTION),
        number("lora_rank", 0, 2**16),
        tuple(_names(options.lora_targets)),
        _dropout(options.lora_dropout),
        options.loss_only or task == "dpo",
        (1,)
        if task == "dpo" and models[1:]
        else _frozen("all" if optimizer == "none" else options.frozen, len(models)),
        request.training,
        quantize=_choice(options.quantize, "--quantize", QUANTIZATIONS),
        double_quant=bool(options.double_quant),
        revision=_revision(options.revision),
    )
    if work.rows * work.tokens > MOST_TOKENS:
        raise UsageError(f"--batch-size times --seq-len is above the limit of {MOST_TOKENS:,} tokens for one rank.")
    if work.lora_rank and not work.trains:
        raise UsageError("--lora-rank has no meaning when no model is trained. Leave it out, or freeze fewer.")
    _check_quantization(work)
    return work


def _optimizer(text: str | None) -> str:
    typed = (text or "").strip().lower().replace("-", "_")
    name = TRAINER_NAMES.get(typed) or _choice(text, "--optimizer", (*OPTIMIZERS, "none")) or "adamw"
    if name in OPTIMIZERS and not importlib.util.find_spec(library := OPTIMIZERS[name].library):
        raise UsageError(f"--optimizer {name} needs {library}, as the script will. Run: pip install {library}")
    return name


def _check_quantization(work: Work) -> None:
    if work.double_quant and work.quantize not in ("nf4", "fp4"):
        raise UsageError("--double-quant quantizes the scales of 4-bit weights. It needs --quantize nf4 or fp4.")
    if work.quantize and work.trains and not work.lora_rank:
        raise UsageError(
            f"--quantize {work.quantize} gives weights that cannot be trained. "
            "Add adapters, as with --lora-rank 16, or give --frozen all or --task generate."
        )
    if work.quantize and not importlib.util.find_spec("bitsandbytes"):
        raise UsageError("--quantize needs bitsandbytes, as the script will. Run: pip install bitsandbytes")


def _revision(value: str | None) -> str | None:
    if value is not None and (not re.fullmatch(r"\w[\w./+@#=,-]{0,254}", str(value)) or ".." in str(value)):
        raise UsageError(f"--revision {shown(value)} is no branch, tag or commit. Give one such as main or refs/pr/1.")
    return None if value is None else str(value)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _choice(text: str | None, flag: str, names: Sequence[str]) -> str | None:
    if text is None:
        return None
    found = {name.replace("_", "-"): name for name in names}.get(text.strip().lower().replace("_", "-"))
    if not found:
        raise UsageError(f"{flag} {shown(text)} is not known. Choose from {', '.join(names)}.")
    return found


def _names(value: Names) -> list[str]:
    parts = value.split(",") if isinstance(value, str) else value or ()
    return [name for part in parts if (name := str(part).strip())]


def _dropout(value: float | str | None) -> float:
    try:
        if 0 <= (probability := float(value or 0)) < 1:
            return probability
    except ValueError:
        pass
    raise UsageError(f"--lora-dropout {shown(value)} must be a number from 0 to below 1, such as 0.05.")


def _frozen(value: Names, models: int) -> tuple[int, ...]:
    if (names := _names(value)) == ["all"]:
        return tuple(range(models))
    return tuple(sorted({whole_number(name, "--frozen (all, or a model's place)", models) - 1 for name in names}))
