"""One rank of a group: it runs the tests that it is sent. See `groups.py`."""

import functools
import gc
import importlib
import json
import os
import runpy
import socket
import sys
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.state import AcceleratorState, GradientState

from shardfit.distributed.context import context
from shardfit.memory.frozen import unprepared_weights
from shardfit.memory.registry import registry
from shardfit.models.blocks import bytes_of
from shardfit.offload.settings import OffloadSettings

_LIBRARIES = ("torch._dynamo", "transformers.models.llama.modeling_llama", "peft")
_UNFROZEN = 5000  # objects


def start_afresh():
    AcceleratorState._reset_state()
    GradientState._reset_state()
    context().provide(OffloadSettings, OffloadSettings())
    gc.collect()
    if torch.cuda.is_initialized():
        torch._C._cuda_clearCublasWorkspaces()  # which would fill the tests' small budgets
    torch.manual_seed(0)


def freeze_libraries(limit):
    """Keeps what has been imported out of later garbage collections, which otherwise take most of a rank's time.

    It does so if they cover more than `limit` objects, and returns the next limit. A frozen cycle is never freed, so it
    waits for the weights and shards of earlier tests to go, and gives up for a while if they stay.
    """
    if (count := len(gc.get_objects())) <= limit:
        return limit
    for _ in range(3):
        if not any(issubclass(kind, torch.Tensor) for kind in set(map(type, gc.get_objects())) - {torch.Tensor}):
            gc.freeze()
            return _UNFROZEN
        time.sleep(0.1)
        gc.collect()
    return count + _UNFROZEN


def skip_unless_ranks_are_empty():
    """Waits for what earlier tests have dropped, which two threads free late.

    The thread that serves shards holds them until every rank has dropped the model, and then they need another garbage
    collection. NCCL holds an asynchronous collective's tensors until the first collective after its watchdog has run.
    """
    for _ in range(20):
        start_afresh()
        held = torch.tensor(_held_bytes(), device=PartialState().device)
        if dist.is_initialized():
            dist.all_reduce(held, dist.ReduceOp.MAX)
        if (held := held.item()) <= 512:  # NCCL's barrier may keep one block
            return
        time.sleep(0.1)
    pytest.skip(f"earlier tests hold {held} bytes")


def _held_bytes():
    """On a CPU rank, those of the weights that count against a budget."""
    if PartialState().device.type != "cpu":
        return torch.cuda.memory_allocated()
    prepared = sum(entry.size.weights for entry in registry()._entries.values())
    return prepared + bytes_of(unprepared_weights(()))


def require_own_context():
    """A context on another rank's GPU takes hundreds of MiB there. Only emulated GPUs list a process's contexts."""
    if (report := sys.modules.get("emulated_gpu.report")) and PartialState().device.type == "cuda":
        contexts = report.snapshot()["contexts"]
        assert len(contexts) == 1, f"this rank has contexts on GPUs {contexts}"


def serve(address):
    PartialState()
    for name in _LIBRARIES:  # before any test, so that nothing can keep them from being frozen
        importlib.import_module(name)
    if PartialState().num_processes == 2:  # as in the tests of Trainer
        importlib.import_module("transformers.trainer")
    tests_of, limit = functools.cache(runpy.run_path), _UNFROZEN
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    for request in map(json.loads, connection.makefile()):
        arguments = {name: Path(v["path"]) if "path" in v else v["value"] for name, v in request["arguments"].items()}
        environment, outcome = dict(os.environ), {}
        try:
            test = tests_of(request["file"])[request["name"]]
            start_afresh()
            context().get(OffloadSettings).host_memory = None  # an earlier test's, under which weights go to files
            limit = freeze_libraries(limit)
            test(**arguments)
            require_own_context()
        except pytest.skip.Exception as skip:
            outcome["skip"] = skip.msg
        except BaseException:
            outcome["fault"] = f"on rank {PartialState().process_index}:\n{traceback.format_exc(-10)}"
        os.environ.clear()
        os.environ.update(environment)
        connection.sendall(json.dumps(outcome).encode() + b"\n")


if __name__ == "__main__":
    serve(sys.argv[1])
