"""`shardfit plan`: its flags."""

import argparse
import importlib.util
import json
import os

from shardfit.cli.options import Commands, add_flag
from shardfit.config.findings import plain, shown
from shardfit.config.values import nearest
from shardfit.machine.versions import require_supported_versions
from shardfit.plan.options import PlanOptions, read_plan_request
from shardfit.plan.plan_file import write_plan
from shardfit.spec.errors import DoesNotFitError, UsageError
from shardfit.spec.forecast import Forecast
from shardfit.spec.optimizers import OPTIMIZERS
from shardfit.spec.parallel_plan import TECHNIQUES, flag_names
from shardfit.spec.work import QUANTIZATIONS, TASKS

_OPTIONS = tuple(flag_names(PlanOptions))
_FLAGS = {
    "hardware (default: this machine)": [
        ("--gpus", "GPUS", "of each node, such as 8xA100-40GB, 1xT4 or 2x24GiB"),
        ("--nodes", "N", "how many such nodes"),
        ("--cluster", "FILE", "a list of unequal nodes, in YAML or JSON"),
        ("--host-memory", "SIZE", "of each node, such as 128GiB"),
        ("--device-memory", "SIZES", "each rank's budget: one size, or one per rank"),
        ("--cpu", "", "CPU ranks"),
        ("--num_processes", "N", "ranks over all nodes (default: one per GPU)"),
    ],
    "job": [
        ("--task", "|".join(TASKS), "default: train"),
        ("--revision", "REV", "the branch, tag or commit of the models on the hub"),
        ("--config_file", "FILE", "an Accelerate config; also estimates what Accelerate itself would need"),
        ("--deepspeed_config_file", "FILE", "DeepSpeed's own config; also gives that estimate"),
        ("--use_deepspeed", "", "implied by --deepspeed_config_file"),
        ("--dtype", "TYPE", "float32, bfloat16 or float16 (default: the checkpoint's)"),
        ("--quantize", "|".join(QUANTIZATIONS), "load the weights with bitsandbytes; with --lora-rank, QLoRA"),
        ("--double-quant", "", "also quantize the scales of 4-bit weights"),
        ("--mixed-precision", "no|bf16|fp16", "default: the config's"),
        ("--batch-size", "N", "per rank (default: 1)"),
        ("--seq-len", "N", "tokens in each sequence or prompt (default: 2048, or as many as the model takes)"),
        ("--attention", "NAME", "eager, sdpa or flash_attention_2 (default: the model's)"),
        ("--max-new-tokens", "N", "to generate (default: 128)"),
    ],
    "training": [
        ("--optimizer", "NAME", f"{', '.join(OPTIMIZERS)}, Trainer's names for these, or none (default: adamw)"),
        ("--gradient-accumulation-steps", "N", "above 1, gradients are held during forward passes"),
        ("--lora-rank", "R", "train LoRA adapters of this rank"),
        ("--lora-targets", "A,B", "their layers, or all-linear (default: PEFT's)"),
        ("--lora-dropout", "P", "default: 0"),
        ("--frozen", "all|N,M", "models that only run forward, counted from 1"),
        ("--loss-only", "", "the script drops the model's output before backward, as Trainer does"),
    ],
    "memory (default: the fastest that fits)": [
        ("--layout", "NAME", "replicate, zero2, zero3, hybrid or pipeline; plans that one and searches no further"),
        *((each.flag, each.choices, f"{each.on} {each.help}") for each in TECHNIQUES),
        ("--offload-dir", "DIR", "a folder for what is offloaded to disk (default: nothing is)"),
    ],
    "output": [
        ("--save", "FILE", "write the plan, for launch --plan"),
        ("--plot", "FILE", "draw the memory over one step, as .png or .svg"),
        ("--json", "", "print JSON, and nothing else, on standard output"),
    ],
}


def add_command(commands: Commands) -> None:
    parser = commands.add_parser(
        "plan",
        usage="shardfit plan MODEL... [flags]",
        description="Forecast the memory of every device and host by running the job on fake tensors. "
        "It needs no GPU and no weights.",
        epilog="Flags take - or _ between words. Exit codes: 0 fits, 1 cannot be traced, 2 bad usage, 3 does not fit.",
        allow_abbrev=False,
    )
    parser.set_defaults(run=run)
    parser.add_argument("models", nargs="+", metavar="MODEL", help="a hub id, or a folder that holds a config.json")
    for title, flags in _FLAGS.items():
        group = parser.add_argument_group(title)
        for name, value, text in flags:
            add_flag(group, name, text, value, **({} if value else {"action": "store_true"}))


def run(options: argparse.Namespace, unknown: list[str]) -> int:
    if flag := next((word.partition("=")[0] for word in unknown if word.startswith("-")), None):
        closest = nearest(flag.lstrip("-"), [*_OPTIONS, "save", "plot", "json"], 0)
        raise UsageError(f"{shown(flag)} is not a flag of shardfit plan. The nearest is --{closest}.")
    require_supported_versions()
    require_outputs(options.save, options.plot)
    asked = read_plan_request(
        [*options.models, *unknown], PlanOptions.of(**{name: getattr(options, name) for name in _OPTIONS})
    )
    from shardfit.plan.forecast import answer

    return report(answer(asked, with_timeline=bool(options.plot), logs=True), options.json, options.save, options.plot)


def require_outputs(save: str | None, plot: str | None) -> None:
    """Before the work, and not after it."""
    for flag, path in (("--save", save), ("--plot", plot)):
        if path is not None and (
            not path or os.path.isdir(path) or not os.access(os.path.dirname(path) or ".", os.W_OK)
        ):
            raise UsageError(f"{flag} {shown(path)} cannot be written. Name a file in a folder that exists.")
    if plot and not plot.lower().endswith((".png", ".svg")):
        raise UsageError(f"--plot {plain(plot)} must end in .png or .svg.")
    if plot and not importlib.util.find_spec("matplotlib"):
        raise UsageError("--plot needs matplotlib. Run: pip install matplotlib")


def report(forecast: Forecast, as_json: bool, save: str | None, plot: str | None) -> int:
    """Print and write a forecast, and return the exit code."""
    from shardfit.cli.render.forecast_text import print_forecast

    if as_json:
        print(json.dumps(forecast.as_json(), indent=2), flush=True)
    else:
        print_forecast(forecast)
    try:
        if save:
            write_plan(save, forecast)
        if plot:
            from shardfit.cli.render.forecast_plot import draw

            draw(forecast, plot)
    except OSError as error:
        raise UsageError(f"{plain(str(error.filename or save or plot))} cannot be written: {error.strerror}.") from None
    return 0 if forecast.fits else DoesNotFitError.exit_code
