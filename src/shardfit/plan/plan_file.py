"""The flags that launch a plan, and the file in which `--save` keeps them for `launch --plan`. Imports no torch."""

import json
import os
from typing import Any

from shardfit.config.documents import load_document
from shardfit.config.findings import plain, shown
from shardfit.plan.hardware import as_typed
from shardfit.plan.options import PlanRequest
from shardfit.spec.errors import UsageError
from shardfit.spec.forecast import Forecast
from shardfit.spec.parallel_plan import TECHNIQUE_NAMES, ParallelPlan

_FORMAT, _VERSION = "shardfit-plan", 1
FLAGS = (
    *("config_file", "cpu", "num_processes", "num_machines", "mixed_precision"),
    *("layout", *TECHNIQUE_NAMES, "host_memory", "device_memory", "use_deepspeed", "deepspeed_config_file"),
    "offload_dir",
)
_SWITCHES, _PATHS = ("cpu", "use_deepspeed"), ("config_file", "deepspeed_config_file")


def launch_flags(asked: PlanRequest, plan: ParallelPlan) -> dict[str, object]:
    """Budgets are passed on only for CPU ranks, where they are no description of the hardware."""
    options, topology, on_cpu = asked.options, asked.hardware.topology, not asked.hardware.architecture
    placement = asked.placement
    flags = {
        "config_file": options.config_file and os.fspath(options.config_file),
        "use_deepspeed": bool(options.use_deepspeed or options.deepspeed_config_file),
        "deepspeed_config_file": options.deepspeed_config_file and os.fspath(options.deepspeed_config_file),
        "cpu": on_cpu,
        "num_processes": topology.ranks,
        "num_machines": topology.nodes if topology.nodes > 1 or asked.request.settings.find("num_machines") else None,
        "mixed_precision": options.mixed_precision and asked.work.training.mixed_precision,
        **(plan.flags if asked.work.task != "generate" else {"layout": plan.layout}),
        "offload_dir": placement.offload_dir,
        "host_memory": on_cpu and placement.host_memory and _size(options.host_memory),
        "device_memory": on_cpu and placement.device_memory and _size(options.device_memory),
    }
    return {name: value for name, value in flags.items() if value}


def write_plan(path: str, forecast: Forecast) -> None:
    flags = dict(forecast.launch_flags)
    for name in flags.keys() & _PATHS:  # so that the files can be moved together
        flags[name] = os.path.relpath(str(flags[name]), os.path.dirname(os.path.abspath(path)))
    about = {"job": forecast.job, "hardware": str(forecast.hardware), **forecast.outcome.summary()}
    text = json.dumps({"format": _FORMAT, "version": _VERSION, "launch": flags, "forecast": about}, indent=2)
    with open(path, "w", encoding="utf-8") as file:
        file.write(text + "\n")


def read_plan(path: str) -> dict[str, Any]:
    """The flags of `shardfit launch` that the file gives. Their values are checked as typed ones are."""
    content, file = load_document(path).content, plain(path)
    if content.get("format") != _FORMAT or not isinstance(flags := content.get("launch"), dict):
        raise UsageError(f"{file} is not a plan. Write one with shardfit plan --save {file}.")
    if as_typed(content.get("version")) != str(_VERSION):
        raise UsageError(
            f"{file} has the version {shown(content.get('version'))}, and this shardfit reads version {_VERSION}. "
            "Save the plan again."
        )
    for name, value in flags.items():
        if name not in FLAGS or type(value) not in ((bool,) if name in _SWITCHES else (str, int, float)):
            raise UsageError(f"{file} gives {shown(name)} as {shown(value)}, which no plan does. Save the plan again.")
    found = {name: value if value is True else as_typed(value) for name, value in flags.items() if value is not False}
    for name in found.keys() & _PATHS:
        found[name] = os.path.join(os.path.dirname(path), str(found[name]))
    return found


def _size(value: int | str | None) -> str:
    return f"{value}B" if isinstance(value, int) else str(value)
