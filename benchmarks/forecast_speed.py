"""The time and memory of a plan, beside the time to import torch and the model's code.

CPU seconds are those of the whole process tree. Unlike the wall clock, they mean something on a busy machine.
"""

import argparse
import resource
import sys
from pathlib import Path

from measure import measure

MODELS = Path(__file__).parents[1] / "examples/models"
PLAN = [sys.executable, "-m", "shardfit", "plan"]
ONE = ["--layout", "zero3", "--recompute", "all"]
SEARCH = [*PLAN, MODELS / "llama-3-8b", "--host-memory", "1900GB"]
ROWS = {
    "import": [sys.executable, "-c", "import torch, transformers.models.llama.modeling_llama"],
    "one plan: llama-3-8b on 8 GPUs": [*PLAN, MODELS / "llama-3-8b", *ONE, "--gpus", "8xH100"],
    "one plan: llama-3-405b on 512 GPUs": [*PLAN, MODELS / "llama-3-405b", *ONE, "--gpus", "8xH100", "--nodes", 64],
    "search: llama-3-8b, 8 GPUs, 2,048 tokens": [*SEARCH, "--gpus", "8xH100"],
    "search: llama-3-8b, 8 GPUs, 32,768 tokens": [*SEARCH, "--gpus", "8xH100", "--seq-len", 32768],
    "search: llama-3-8b, 1 GPU, 500,000 tokens": [*SEARCH, "--gpus", "H100", "--seq-len", 500000],
    "search: llama-3-8b, 8 GPUs, 500,000 tokens": [*SEARCH, "--gpus", "8xH100", "--seq-len", 500000],
}


def timed(command):
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    run = measure(command)
    if run.exit:
        sys.exit(run.output)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, run.seconds, run.peak_mib


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--only", default="", help="the rows whose names hold this text")
    options = parser.parse_args()
    rows = {name: command for name, command in ROWS.items() if name == "import" or options.only in name}
    rounds = [[timed(command) for command in rows.values()] for _ in range(options.repeats)]
    print("| Work | CPU seconds | Wall seconds | CPU, to the import | Peak |")
    print("| --- " * 5 + "|")
    first = None
    for name, runs in zip(rows, zip(*rounds, strict=True), strict=True):
        cpu, wall, peak = map(min, zip(*runs, strict=True))
        print(f"| {name} | {cpu:.1f} | {wall:.1f} | {cpu / (first := first or cpu):.2f} | {peak:,} MiB |")
