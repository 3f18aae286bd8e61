"""The rows, each with its target, as Markdown."""

from functools import partial

from harness.cases import ROWS
from harness.figures import Figure, above, figure, judge
from harness.readings import TOLERANCE
from harness.sides import NAMES, OURS, PEERS, TUNED
from harness.trials import COMMANDS, PLAIN_LOOP, idles_as

_METHODS = {
    1: "the peak of the anonymous and shared pages of the launcher and its ranks, less that of the same side's idle "
    "ranks. FSDP2, transformers and DeepSpeed run with MALLOC_MMAP_THRESHOLD_=262144, and save one file at a time.",
    2: "the slowest rank, after a barrier, with a warm page cache and an AdamW optimizer. No side can leave weights "
    "mapped and unread: the checkpoint is bfloat16 and the model float32, and each rank reads a value from every page "
    "of its weights before the clock stops.",
    3: "a second load, after the files were dropped from the page cache. It counts what the ranks got from read calls "
    "and the checkpoint's pages in their mappings, or what came from the disk if that is more. Mappings are sampled, "
    "so a peer that unmaps may be undercounted, and they include pages that the kernel maps beside those asked for.",
    4: "the median step of the slowest rank, after warm-up, in float32 with torch's AdamW. Here and in row 2, "
    "FSDP2, transformers and DeepSpeed run with a glibc heap that is never trimmed, and here has no thread cache.",
    5: "as row 4.",
    6: "the launcher's wall time, with no layout and no budget given.",
    7: "the wall time of the installed command; each round gives the median of its repeats.",
    8: "the load of row 2 and the memory of row 1. The ratio is their growth over that of the checkpoint in bytes.",
    9: "the median step after warm-up, under a ZeRO-2 config with `offload_optimizer`, with the sum of the weights as "
    "the loss, so that the time is mostly the optimizer's. The plain loop casts the gradients, clips, steps torch's "
    "fused AdamW and casts back, with the heap of row 4; the notes call it FSDP2. DeepSpeed steps its CPU Adam.",
    10: "as row 4. shardfit runs Trainer with `deepspeed=` and no flag, and the peers run the plain loops of row 4.",
    11: "the median step of the slowest rank under `--layout zero3`. Two models take turns in one job.",
    12: "as row 10, with Accelerate's `accumulate`. FSDP2 reshards and reduces after every batch.",
    13: "a greedy call for 128 new tokens, with the gathering, over their number. Two models take turns in one job.",
    14: "the time of `generate` over its 32 tokens, in float32. The pipeline and one of its ranks alone take turns.",
}


def render(record, rows):
    lines = ["| Row | Measure | Figures: median (min to max) | Ratio | Target | Verdict |", "| --- " * 6 + "|"]
    methods = []
    for row in sorted({*rows}):
        if found := list(_ROWS[row](record)):
            lines += [f"| {row} | {' | '.join(cells)} |" for cells in found]
            methods.append(f"- Row {row}: {_METHODS[row]}")
    return "\n".join(["\n\n".join(record.runs), "", *lines, "", *_notes(record), *methods])


def _line(measure, figures, theirs, target, of, scale=1):
    """shardfit's is the first of the figures."""
    ratio, verdict = judge(figures[0], theirs, target, scale)
    return measure, "; ".join(map(str, figures)), ratio, f"at most {target} of {of}", verdict


def _about(record, work):
    return next((reading.about for reading in record.readings if reading.work == work), None)


def _memory(record):
    for work in (f"case {name}" for name in ROWS):
        if not (about := _about(record, work)):
            continue
        mib = partial(figure, record, key="peak_mib", unit="MiB")
        ours, accelerate, *tuned = (above(mib(work, side), mib("idle", idles_as(side))) for side in NAMES)
        best = min(tuned, key=lambda peer: float("inf") if peer.flaw else peer.median)
        measure = f"Host memory above idle: {about}"
        yield _line(measure, [ours, accelerate], accelerate, 0.4, "Accelerate")
        if not any(reading.state == "unable" for side in TUNED for reading in record.of(work, side)):
            yield _line(measure, [ours, *tuned], best, 1.05, "the best other peer")


def _times(record, work, measure, targets, others=()):
    if about := _about(record, work):
        seconds = partial(figure, record, work, key="seconds", unit="s")
        beside = [seconds(side) for side in others if record.of(work, side)]
        for side, target in targets.items():
            yield _line(
                f"{measure}: {about}", [seconds(OURS), seconds(side), *beside], seconds(side), target, NAMES[side]
            )
            beside = []


def _own_variants(record, work, measure, names, target):
    if about := _about(record, work):
        ours, base = (figure(record, work, OURS, key, "s", names[key]) for key in ("seconds", "baseline"))
        yield _line(f"{measure}: {about}", [ours, base], base, target, base.name)


def _bytes(record):
    if counted := [reading for reading in record.readings if "read_mib" in reading.values]:
        size = Figure("the checkpoint", "MiB", [counted[0].values["checkpoint_mib"]])
        read = [figure(record, "load", s, "read_mib", "MiB") for s in NAMES if s == OURS or record.of("load", s)]
        yield _line(f"Bytes read by all ranks: {_about(record, 'load')}", [*read, size], size, 1.1, "the checkpoint")


def _commands(record):
    theirs = figure(record, "command --help", "accelerate", "seconds", "s", "`accelerate --help`")
    for name in COMMANDS:
        if _about(record, work := f"command {name}"):
            ours = figure(record, work, OURS, "seconds", "s")
            yield _line(f"`shardfit {name}`", [ours, theirs], theirs, 0.1, theirs.name)


def _growth(record):
    def of(what, key, unit=""):
        name = (_about(record, f"growth {what}") or what).partition(",")[0]
        return figure(record, f"growth {what}", OURS, key, unit, name)

    for what in ("parameters", "tensors"):
        if not (about := _about(record, f"growth {what}")):
            continue
        times = [of(model, "seconds", "s") for model in (what, "base")]
        peaks = [above(of(model, "peak_mib", "MiB"), of("idle", "peak_mib")) for model in (what, "base")]
        grown = dict.fromkeys(("checkpoint_mib", "tensors"), float("nan"))
        if not any(time.flaw for time in times):
            grown = {key: of(what, key).median / of("base", key).median for key in grown}
        about += f", {grown['checkpoint_mib']:.1f} times the bytes in {grown['tensors']:.1f} times the tensors"
        for measure, pair in (("Load time", times), ("Host memory above idle", peaks)):
            yield _line(f"{measure}: {about}", pair, pair[1], 1, "the checkpoint's growth", grown["checkpoint_mib"])


def _offloaded_step(record):
    if about := _about(record, work := "offloaded step"):
        seconds = partial(figure, record, work, key="seconds", unit="s")
        for theirs, target in ((seconds(PLAIN_LOOP, name="a plain loop"), 1.2), (seconds("deepspeed"), 1)):
            yield _line(f"Step, offloaded optimizer: {about}", [seconds(OURS), theirs], theirs, target, theirs.name)


def _two_stages(record):
    if about := _about(record, "two stages"):
        seconds = partial(figure, record, "two stages", OURS, unit="s")
        pair = [seconds("seconds"), seconds("alone", name="one process")]
        yield _line(f"A token from a pipeline of two stages: {about}", pair, pair[1], 1.15, "one process")


def _notes(record):
    for peer in record.missing:
        yield f"- {NAMES[peer]} is not installed, and was skipped."
    for work in dict.fromkeys(reading.work for reading in record.readings):
        said = {}
        for reading in record.readings:
            if reading.work == work and reading.note:
                said.setdefault(reading.note, {})[NAMES[reading.side]] = None
        parts = [f"{', '.join(names)}: {note}" for note, names in said.items()]
        for key, title in (("peak_mib", "whole peak"), ("gpu_mib", "most allocated on one GPU")):
            if peaks := [str(peak) for side in NAMES if (peak := figure(record, work, side, key, "MiB")).samples]:
                parts.append(f"{title}: {', '.join(peaks)}")
        if gaps := [f"{NAMES[side]} {gap:.0e}" for side in PEERS if (gap := record.gap(work, side)) is not None]:
            proof = "the logarithm of the weights' sum of squares" if work == "load" else "loss"
            parts.append(f"largest difference in {proof}, of {TOLERANCE:.0e} allowed: {', '.join(gaps)}")
        if parts:
            yield f"- {work.capitalize()}: {'; '.join(parts)}."


_ROWS = {
    1: _memory,
    2: partial(
        _times,
        work="load",
        measure="`from_pretrained` to the end of `prepare()`",
        targets={"accelerate": 0.5, "transformers": 1},
        others=["fsdp2", "deepspeed"],
    ),
    3: _bytes,
    4: partial(_times, work="step zero3", measure="Step, `zero3`", targets={"fsdp2": 1.05, "deepspeed": 1}),
    5: partial(_times, work="step replicate", measure="Step, `replicate`", targets={"accelerate": 1.03}),
    6: partial(_times, work="script", measure="Start to exit", targets={"accelerate": 1.1}),
    7: _commands,
    8: _growth,
    9: _offloaded_step,
    10: partial(
        _times, work="trainer step", measure="Trainer's step, ZeRO-3 config", targets={"fsdp2": 1, "deepspeed": 1}
    ),
    11: partial(
        _own_variants,
        work="unused",
        measure="Step of 32 thin blocks",
        names={"seconds": "`find_unused_parameters`", "baseline": "a step without"},
        target=1.05,
    ),
    12: partial(_times, work="accumulated step", measure="Step of 8 batches, ZeRO-3 config", targets={"fsdp2": 0.9}),
    13: partial(
        _own_variants,
        work="generate",
        measure="A token of `generate`",
        names={"seconds": "`zero2`", "baseline": "`replicate`"},
        target=1.1,
    ),
    14: _two_stages,
}
NUMBERS = list(_ROWS)
