"""`launch --rehearse`: the user's own script as rank 0, on fake tensors."""

import dataclasses
import functools
import linecache
import os
import sys
import tempfile
import traceback
from collections.abc import Mapping
from dataclasses import dataclass

from shardfit.config.findings import note_lines, require_accepted
from shardfit.config.flags import Flags, config_path, read_config_file, require_script
from shardfit.config.request import understand
from shardfit.config.variables import worker_variables
from shardfit.integrations.rehearsal_stubs import MOST_STEPS, Enough, Stubs
from shardfit.launch.failures import script_frames
from shardfit.launch.worker.script import run_as_main
from shardfit.memory.candidates import DecisionLog
from shardfit.offload.settings import offload_folder
from shardfit.plan.cuda_redirect import answer_as_cuda
from shardfit.plan.hardware import HardwareFlags, measure_folder, more_memory, read_hardware
from shardfit.plan.simulated_rank import become_rank
from shardfit.simulate.fork import Child, gist
from shardfit.simulate.memory_tracker import tracker
from shardfit.simulate.own_weights import folder_of_files
from shardfit.spec import mailbox
from shardfit.spec.errors import NO_FORECAST, ShardfitError, UsageError
from shardfit.spec.forecast import Forecast, assess
from shardfit.spec.frames import script_line
from shardfit.spec.hardware import MOST_MEMORY, Hardware
from shardfit.spec.job import Job, Nodes
from shardfit.spec.layout import AUTO, REPLICATE
from shardfit.spec.notices import harmless, say
from shardfit.spec.parallel_plan import BY_COST, ParallelPlan
from shardfit.spec.usage import Trace


@dataclass(frozen=True)
class _Rehearsed:
    plan: ParallelPlan
    is_for_all: bool  # of the script's models
    traces: list[Trace]
    notes: list[str]
    folder: str | None  # that it has used for offload
    needs_folder: bool  # or else memory can take what the folder has no room for


def rehearse(flags: Flags, described: HardwareFlags, arguments: list[str], keep_stdout_free: bool) -> Forecast:
    if flags.no_python or flags.no_patch:
        raise UsageError(
            "--rehearse runs the script with shardfit's substitutions. Leave out --no_python and --no-patch."
        )
    path = config_path(flags)
    request = understand(read_config_file(path), flags.accelerate, {})
    require_accepted(request.findings)
    placement = flags.parallel_request()
    require_script(flags)
    hardware, notes = read_hardware(described, request, placement)
    topology = hardware.topology
    job = Job(
        flags.script, flags.module, topology.ranks, True, Nodes(topology.nodes), placement, True, request.training
    )
    say(
        f"rehearsing {flags.script} as rank 0 of {topology.ranks}, on fake tensors.\n"
        "  No weight is read and no model is saved. The numbers that the script prints mean nothing.\n"
        "  All its other code really runs: it loads its data, logs, and writes or deletes whatever else it does."
    )
    with tempfile.TemporaryDirectory(prefix="shardfit-") as folder:
        run = functools.partial(_run, job, hardware, worker_variables(request), arguments, folder, keep_stdout_free)
        done = Child(run, quiet=False).result()

    outcome = assess(done.plan, done.traces, hardware)
    if outcome.disk_bytes:
        is_here = not (described.gpus or described.cluster)
        spare = 0 if done.needs_folder else hardware.nodes[0].memory or MOST_MEMORY
        room = measure_folder(done.folder, spare if is_here else None) if done.folder else None
        outcome = dataclasses.replace(outcome, folder=room)
        notes.append(outcome.describe_disk())
    launch = {
        **{"config_file": flags.config_file, "cpu": not hardware.architecture},
        **{finding.name: finding.written for finding in flags.accelerate},
        **{"num_processes": topology.ranks, "num_machines": topology.nodes if topology.nodes > 1 else None},
        **(done.plan.flags if done.is_for_all else flags.techniques),
        "offload_dir": flags.offload_dir,
        **({} if hardware.architecture else {"host_memory": flags.host_memory, "device_memory": flags.device_memory}),
    }
    notes += [*note_lines(request.findings), *done.notes]
    if not outcome.has_room and placement.layout != AUTO:
        notes.append("without --layout, the rehearsal also tries other layouts, recomputation and offload")
    forecast = Forecast(
        f"a rehearsal of {flags.script}",
        hardware,
        outcome,
        {name: value for name, value in launch.items() if value},
        changes=[] if outcome.has_room else more_memory(outcome, hardware),
        notes=notes,
        script=(*["-m"] * flags.module, flags.script, *arguments),
    )
    texts = {line: _text_of(line) for line in forecast.lines if line}
    return dataclasses.replace(forecast, source_text=texts)


def _run(
    job: Job,
    hardware: Hardware,
    variables: Mapping[str, str],
    arguments: list[str],
    folder: str,
    keep_stdout_free: bool,
) -> _Rehearsed:
    if keep_stdout_free:
        os.dup2(2, 1)
    if job.training.style == "deepspeed":  # as the launcher does
        sys.path.append(os.getcwd())
    simulation, notes = become_rank(job, hardware, variables, folder), []
    stubs = Stubs(simulation.phases)
    if hardware.architecture:
        answer_as_cuda(hardware)
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    tracker().find_line = functools.partial(script_line, otherwise="")  # nothing for what a library does on its own
    sys.argv = [job.script, *arguments]
    try:
        run_as_main(job.script, job.is_module)
    except Enough:
        notes.append(f"the script was stopped after {MOST_STEPS} steps or many passes, so its end was not rehearsed")
    except (Exception, SystemExit) as error:
        if isinstance(error, ShardfitError):
            raise
        if not isinstance(error, SystemExit) or error.code:
            _fail_unless_after_a_save(error, stubs.has_saved, notes)
    if not simulation.phases.passes:
        notes.append("the script ran no model, so this is only what it loads")
    if stubs.has_cut:
        notes.append("only the first batches were run. A longer one later needs more")
    notes += stubs.evaluation_notes.values()
    if stubs.had_workers:
        notes.append("the data loader's worker processes are not counted")
    placed = [report for report in simulation.communicator.reports if isinstance(report, mailbox.Placed)]
    layouts = [REPLICATE.name, *(name for report in placed for name in report.layouts)]
    plans = list(dict.fromkeys(simulation.get(DecisionLog).plans)) or [ParallelPlan(layouts[-1])]
    plan = max(plans, key=lambda each: (*(t.is_on(each) for t in reversed(BY_COST)), each.sharding.sharded))
    if plans[1:]:
        notes.append(f"the script's models get different settings: {', '.join(map(str, plans))}")
    if plan.offload != "none" and not hardware.architecture:
        from shardfit.simulate.training_loop import mark_offloaded

        mark_offloaded(simulation.phases.models, plan.offload)
    if per_pass := simulation.get(DecisionLog).per_pass:
        notes.append(f"single forward passes turn on more: {'; '.join(per_pass)}")
    traces, of_files = tracker().traces(hardware.topology.ranks), folder_of_files()
    return _Rehearsed(plan, len(plans) == 1 and not per_pass, traces, notes, of_files or offload_folder(), not of_files)


def _fail_unless_after_a_save(error: BaseException, has_saved: bool, notes: list[str]) -> None:
    """A script may read back what it has saved."""
    text = gist(error)
    if has_saved and isinstance(error, OSError):
        notes.append(f"the rehearsal ends where the script looks for what it would have saved ({text})")
        return
    if not isinstance(error, SystemExit):
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # past `_run`
        sys.stderr.write(harmless("".join(traceback.format_exception(type(error), error, script_frames(error)))))
    guessed = "".join(f" A value was guessed at {guess.line}." for guess in list(tracker().guesses)[-1:])
    raise ShardfitError(f"the script failed in the rehearsal, with {text}.{guessed} {NO_FORECAST}")


def _text_of(line: str) -> str:
    file, _, number = line.rpartition(":")
    return linecache.getline(file, int(number)).strip()[:70]
