"""The launches that the rows need. A launch that serves several rows is made once."""

import dataclasses
import hashlib
import json
import re
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

from checkpoints import checkpoint

from harness import sides
from harness.cases import CASES, NO_COUNTERPART, ROWS
from harness.readings import Reading
from harness.sides import OURS, SCRIPTS, TUNED

ZERO3 = ("--layout", "zero3")
COMMANDS = ("--help", "config", "explain")
PLAIN_LOOP = "fsdp2"  # the side whose launcher and heap the plain loop of row 9 has
_REPEATS = 3  # of a command, in each round
_LOG = """\
Loading weights:  40%|####      | 116/291 [00:21<00:32]
E0105 09:14:02.118000 4100 torch/distributed/elastic/multiprocessing/api.py:882] failed (exitcode: -9) local_rank: 2
torch.distributed.elastic.multiprocessing.errors.ChildFailedError:
train.py FAILED
Root Cause (first observed failure):
[0]:
  rank      : 2 (local_rank: 2)
  exitcode  : -9 (pid: 4103)
  traceback : Signal 9 (SIGKILL) received by PID 4103
"""


def groups(rows, cases, chosen, setup):
    """Lists of trials. Those of one list are compared with each other, and so run next to each other."""

    def each(trial, *arguments, among=chosen):
        return [partial(trial, side, setup, *arguments) for side in chosen if side in (OURS, *among)]

    if 1 in rows:
        idlers = dict.fromkeys(map(idles_as, chosen))
        yield [partial(idle, side, setup, "idle", setup.load_ranks) for side in idlers]
        yield from (each(case, name) for name in cases)
    if rows & {2, 3}:
        yield each(load, 3 in rows)
    if 4 in rows:
        yield each(step, "zero3", among=["fsdp2", "deepspeed"])
    if 5 in rows:
        yield each(step, "replicate", among=["accelerate"])
    if 6 in rows:
        yield each(whole_script, among=["accelerate"])
    if 7 in rows:
        yield each(command, "--help", among=["accelerate"]) + [
            t for c in COMMANDS[1:] for t in each(command, c, among=[])
        ]
    if 8 in rows and OURS in chosen:
        yield [partial(idle, OURS, setup, "growth idle", setup.ranks)]
        yield [partial(growth, setup, *pair) for pair in setup.growth_models.items()]
    if 9 in rows:
        yield each(offloaded_step, among=[PLAIN_LOOP, "deepspeed"])
    if 10 in rows:
        yield each(config_step, "trainer step", 1, among=["fsdp2", "deepspeed"])
    if 11 in rows:
        yield each(own_variants, "unused", "thin", among=[])
    if 12 in rows:
        yield each(config_step, "accumulated step", 8, among=["fsdp2"])
    if 13 in rows:
        yield each(own_variants, "generate", setup.step_model, among=[])
    if 14 in rows and len(setup.gpus) != 1:
        yield each(two_stages, among=[])


def idles_as(side):
    """These two have the same launcher, libraries and process group."""
    return "fsdp2" if side == "transformers" else side


def idle(side, setup, work, ranks):
    run = sides.watched(side, ranks, [SCRIPTS / "idle.py", side, setup.device], setup)
    return _reading(work, side, f"{ranks} ranks", run, has_proof=False, peak_mib=run.peak_mib)


def case(side, setup, name):
    script, models, saves, cap = ROWS[name]
    models = [setup.sized(model) for model in models]
    work, about = f"case {name}", f"{script}, {' and '.join(models)}, {setup.load_ranks} ranks"
    if side in TUNED and script in NO_COUNTERPART:
        return Reading(work, side, about, state="unable", note=NO_COUNTERPART[script])
    flags = ("--host-memory", f"{cap}MiB") if setup.uses_caps else ZERO3
    cap = setup.peer_cap_mib if side != OURS else cap if setup.uses_caps else float("inf")
    with tempfile.TemporaryDirectory() as output:
        start = ["peer_case.py", side, setup.device, script] if side in TUNED else ["own_case.py", CASES / script]
        job = [SCRIPTS / start[0], *start[1:], *map(checkpoint, models), *[output] * saves]
        run = sides.watched(side, setup.load_ranks, job, setup, flags, cap)
    reading = _reading(work, side, about, run, peak_mib=run.peak_mib)
    if side == OURS and reading.state == "done":
        reading.note = f"layout {run.layout}" + f", under a cap of {cap:,} MiB" * setup.uses_caps
    return reading


def load(side, setup, counts_bytes):
    folder = _in_page_cache(model := setup.sized("medium"))
    job = [SCRIPTS / "load.py", side, setup.device, folder, *["count-bytes"] * counts_bytes]
    job += ["warm-pages"] * setup.warm_pages
    run = sides.timed(side, setup.load_ranks, job, setup, ZERO3)
    about = f"{model}, {setup.load_ranks} ranks" + ", warm pages" * setup.warm_pages
    return _reading("load", side, about, run, **_extent(folder))


def config_step(side, setup, work, batches):
    batch = max(1, setup.step_batch // batches), setup.step_length
    job = [SCRIPTS / "config_step.py", side, setup.device, checkpoint(setup.step_model), *batch, batches]
    run = sides.timed(side, setup.ranks, job, setup, aim="steps")
    return _reading(work, side, f"{setup.step_model}, {setup.ranks} ranks, {batch[0]} x {batch[1]} tokens a batch", run)


def own_variants(side, setup, work, model):
    run = sides.timed(side, setup.ranks, [SCRIPTS / "own_variants.py", setup.device, checkpoint(model), work], setup)
    return _reading(work, side, f"{model}, {setup.ranks} ranks, 2 x 32 tokens each", run)


def step(side, setup, layout):
    batch = setup.step_batch, setup.step_length
    job = [SCRIPTS / "step.py", side, setup.device, checkpoint(setup.step_model), *batch]
    run = sides.timed(side, setup.ranks, job, setup, ("--layout", layout), "steps")
    about = f"{setup.step_model}, {setup.ranks} ranks, {batch[0]} x {batch[1]} tokens each"
    return _reading(f"step {layout}", side, about, run)


def offloaded_step(side, setup):
    model = "tiny" if setup.quick else "medium" if setup.gpus else "small"
    run = sides.timed(side, 1, [SCRIPTS / "offload_step.py", side, setup.device, checkpoint(model)], setup, aim="steps")
    reading = _reading("offloaded step", side, f"{model}, bfloat16, 1 rank", run)
    if side == "deepspeed" and reading.state == "failed" and re.search("Error building|Ninja is required", run.output):
        reading.state, reading.note = "unable", "its CPU Adam does not build here"
    return reading


def whole_script(side, setup):
    with tempfile.TemporaryDirectory() as output:
        run = sides.timed(side, setup.ranks, [CASES / "finetune.py", _in_page_cache("tiny"), output], setup)
    return _reading("script", side, f"finetune.py, tiny, {setup.ranks} ranks", run, seconds=run.seconds)


def command(side, setup, name):
    with tempfile.NamedTemporaryFile("w", suffix=".log") as log:
        print(_LOG, file=log, flush=True)
        files = {"--help": [], "config": [CASES.parent / "configs/fsdp1.yaml"], "explain": [log.name]}[name]
        runs = [sides.unwatched([Path(sys.executable).with_name(side), name, *files], {}) for _ in range(_REPEATS)]
    worst = max(runs, key=lambda run: abs(run.exit))
    seconds = statistics.median(run.seconds for run in runs)
    return _reading(f"command {name}", side, name, worst, has_proof=False, seconds=seconds)


def growth(setup, what, model):
    folder = _in_page_cache(model)
    run = sides.watched(OURS, setup.ranks, [SCRIPTS / "load.py", OURS, setup.device, folder], setup, ZERO3)
    about = f"{model}, {setup.ranks} ranks"
    return _reading(f"growth {what}", OURS, about, run, peak_mib=run.peak_mib, **_extent(folder))


def two_stages(side, setup):
    model = setup.sized("medium")
    run = sides.timed(side, 2, [SCRIPTS / "two_stages.py", setup.device, checkpoint(model)], setup, ["--no-patch"])
    return _reading("two stages", side, f"{model}, one prompt", run)


def _reading(work, side, about, run, has_proof=True, **values):
    reading = Reading(work, side, about, wall_seconds=run.seconds, source=_source() if side == OURS else "")
    if side != OURS and "seconds" not in values and _aborted_when_done(run):
        run = dataclasses.replace(run, exit=0)
    if run.killed:
        reading.state, reading.values, reading.note = "killed", values, f"killed at {run.peak_mib:,} MiB"
    elif run.exit:
        print(run.output, file=sys.stderr)
        errors = re.findall(r"\b(?!ChildFailed)\w*(?:Error|error): .*", run.output)
        reading.state, reading.note = "failed", f"failed with exit {run.exit}" + "".join(f": {e}" for e in errors[:1])
    elif has_proof and not run.result:
        print(run.output, file=sys.stderr)
        reading.state, reading.note = "failed", "printed no result"
    else:
        result = run.result or {}
        reading.values, reading.proof = values | result.get("values", {}), result.get("losses", result.get("proof", []))
        if peaks := re.findall(r"GPU_PEAK (\d+)", run.output):
            reading.values["gpu_mib"] = max(map(int, peaks)) / 2**20
    return reading


def _aborted_when_done(run):
    """Now and then a rank aborts as its interpreter shuts down. That spoils only a time which runs to the exit."""
    return "\nRESULT " in run.output and "terminate called without an active exception" in run.output


def _source():
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sides.PACKAGE.rglob("*.py")))).hexdigest()[:12]


def _in_page_cache(model):
    folder = checkpoint(model)
    for path in folder.iterdir():
        with path.open("rb") as file:
            while file.read(2**24):
                pass
    return folder


def _extent(folder):
    paths, tensors = list(folder.glob("*.safetensors")), 0
    for path in paths:
        with path.open("rb") as file:
            tensors += len(json.loads(file.read(int.from_bytes(file.read(8), "little"))).keys() - {"__metadata__"})
    return {"checkpoint_mib": sum(path.stat().st_size for path in paths) / 2**20, "tensors": tensors}
