"""How each side's ranks are started."""

import compileall
import importlib.util
import os
import subprocess
import sys
import time
from pathlib import Path

from checkpoints import FOLDER
from measure import Run, measure

from harness.setup import CORES, deepspeed_version

OURS = "shardfit"
NAMES = {
    OURS: "shardfit",
    "accelerate": "Accelerate",
    "fsdp2": "FSDP2",
    "transformers": "transformers",
    "deepspeed": "DeepSpeed",
}
PEERS = list(NAMES)[1:]
TUNED = PEERS[1:]  # the peers that are given their best settings; Accelerate runs as it comes
SCRIPTS = Path(__file__).parent / "ranks"
PACKAGE = Path(importlib.util.find_spec("shardfit").origin).parent
# glibc either hands freed blocks back at once, or keeps them all and so takes no page fault for a new tensor.
ALLOCATOR = {
    "memory": {"MALLOC_MMAP_THRESHOLD_": "262144"},
    "time": {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)},
}
# Without its caches of small blocks the heap stops growing after a few steps. Loading is faster with them.
ALLOCATOR["steps"] = ALLOCATOR["time"] | {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"}


def is_installed(side, setup):
    """The other peers are parts of shardfit's own dependencies."""
    return side != "deepspeed" or deepspeed_version(setup) is not None


def compile_ours():
    """As pip did for the peers. Under PYTHONDONTWRITEBYTECODE a checkout would be compiled again in every rank."""
    compileall.compile_dir(PACKAGE, quiet=2)


def command(side, ranks, job, setup, flags=()):
    """`flags` are for `shardfit launch`."""
    if side == OURS:
        launcher = ["shardfit", "launch", *["--cpu"] * (not setup.gpus), "--num_processes", ranks, *flags]
    else:  # `accelerate launch --cpu` starts one process, so Accelerate's ranks come from torchrun too
        launcher = ["torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", ranks]
    return ["timeout", "--foreground", "--kill-after", 30, setup.timeout, sys.executable, "-m", *launcher, *job]


def environment(side, ranks, setup, aim):
    """`aim` is a key of ALLOCATOR."""
    variables = {"OMP_NUM_THREADS": str(max(1, CORES // ranks)), "GLOO_SOCKET_IFNAME": "lo"}
    if not setup.gpus:
        variables["CUDA_VISIBLE_DEVICES"] = ""
    if side == "accelerate":
        variables["ACCELERATE_USE_CPU"] = str(not setup.gpus)
    if side == "deepspeed":
        variables |= {"DS_ACCELERATOR": setup.device, "TRITON_CACHE_DIR": str(FOLDER.parent / "triton")}
        # For this side alone: Accelerate imports DeepSpeed wherever it finds it, which costs time and memory.
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(setup.deepspeed), os.environ.get("PYTHONPATH")]))
        # Its CPU Adam is built with the `ninja` of this virtual environment, which `make bench` does not activate.
        variables["PATH"] = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])
    return variables | (ALLOCATOR[aim] if side in TUNED else {})


def watched(side, ranks, job, setup, flags=(), cap_mib=float("inf")):
    return measure(command(side, ranks, job, setup, flags), cap_mib, environment(side, ranks, setup, "memory"))


def timed(side, ranks, job, setup, flags=(), aim="time"):
    return unwatched(command(side, ranks, job, setup, flags), environment(side, ranks, setup, aim))


def unwatched(words, variables):
    """Sampling memory takes time from the ranks, so a run that is timed goes without."""
    start = time.monotonic()
    done = subprocess.run(
        list(map(str, words)), env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    return Run(0, time.monotonic() - start, False, done.returncode, done.stdout, {})
