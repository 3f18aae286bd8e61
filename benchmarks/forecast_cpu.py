"""The forecast of a rank's tensors, beside what torch's allocator hands out in a real run on 2 CPU ranks.

Usage: shardfit launch --cpu --num_processes 2 benchmarks/forecast_cpu.py [FAMILY...]
"""

import contextlib
import gc
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import peft
import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import broadcast_object_list
from torch.profiler import record_function
from transformers import AutoConfig, AutoModelForCausalLM

import shardfit
from shardfit.plan.forecast import answer
from shardfit.plan.options import PlanOptions, read_plan_request

FAMILIES = ("llama", "gpt2", "gemma2", "mixtral", "gpt_neox", "qwen3", "phi3", "opt")
# Layout, weights, mixed precision, recomputation, LoRA's rank.
JOBS = [
    ("replicate", "float32", "no", "none", None),
    ("zero2", "float32", "bf16", "none", None),
    ("zero3", "bfloat16", "no", "all", None),
    ("zero3", "float32", "no", "all", 8),
    ("zero2", "bfloat16", "no", "none", 8),
    ("replicate", "float32", "bf16", "all", 8),
]
BATCH, LENGTH = 2, 64


def write_model(folder, family):
    sizes = {"hidden_size": 128, "intermediate_size": 352, "ffn_dim": 352, "head_dim": 32, "vocab_size": 2051}
    counts = {"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 4}
    tokens = {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0, "max_position_embeddings": 512}
    config = AutoConfig.for_model(family, **sizes, **counts, **tokens)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def gloo_is_busy():
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # some other thread has just ended
        return any("(pt_gloo_runloop) R" in stat.read_text() for stat in Path("/proc/self/task").glob("*/stat"))
    return True


def then_wait_for_gloo(function):
    """A worker of gloo's holds a collective's tensors until it goes back to sleep."""

    def call(*args, **kwargs):
        result = function(*args, **kwargs)
        while gloo_is_busy():
            time.sleep(0.0002)
        return result

    return call


@contextlib.contextmanager
def allocator_peak():
    """Yields a list, which then gets the peak: every allocation of this thread, but for those inside gloo.

    The profiler misses the end of a tensor that gloo's own thread is the last to drop. So this thread waits for that
    one, and where it cannot, in DDP's broadcast, the tensors end with the call.
    """
    found = []
    with (
        mock.patch.object(dist.Work, "wait", then_wait_for_gloo(dist.Work.wait)),
        mock.patch.object(torch.Tensor, "backward", then_wait_for_gloo(torch.Tensor.backward)),
        mock.patch.object(dist, "_broadcast_coalesced", record_function("passing")(dist._broadcast_coalesced)),
        torch.profiler.profile(profile_memory=True) as run,
    ):
        yield found
    changes, events = [], [(event, None) for event in run.profiler.kineto_results.experimental_event_tree()]
    while events:
        event, end = events.pop()
        if event.name == "[memory]":
            changes.append((event.start_time_ns, event.extra_fields.ptr, event.extra_fields.alloc_size))
            changes += [(end, event.extra_fields.ptr, 0)] if end else []
        elif not event.name.startswith(("gloo:", "c10d::")):
            events += [(child, event.end_time_ns if event.name == "passing" else end) for child in event.children]
    live, level, peak = {}, 0, 0
    for _, address, size in sorted(changes):
        level += max(0, size) - live.pop(address, 0)
        live[address], peak = max(0, size), max(peak, level)
    found.append(peak)


def real_peak(
    folder, layout, dtype, precision, recompute, lora, measure=allocator_peak, batch=BATCH, loading=None, **techniques
):
    AcceleratorState._reset_state()
    gc.collect()
    with measure() as found:
        accelerator = shardfit.Accelerator(layout=layout, recompute=recompute, mixed_precision=precision, **techniques)
        # The allocator sees no mapped page.
        model = shardfit.load(folder, dtype=dtype, disable_mmap=True, **loading or {}).train()
        if lora:
            model = peft.get_peft_model(model, peft.LoraConfig(r=lora, target_modules="all-linear"))
        optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
        model, optimizer = accelerator.prepare(model, optimizer)
        tokens = torch.randint(2, 2000, (batch, LENGTH), device=accelerator.device)
        for _ in range(2):
            output = model(input_ids=tokens, labels=tokens, use_cache=recompute == "none")
            accelerator.backward(output.loss)
            optimizer.step()
            optimizer.zero_grad()
    return found[0]


def forecast_device(folder, layout, dtype, precision, recompute, lora, gpus=None, batch=BATCH, **techniques):
    job = {"dtype": dtype, "mixed_precision": precision, "batch_size": batch, "seq_len": LENGTH}
    adapters = {"lora_rank": lora, "lora_targets": "all-linear"} if lora else {}
    ranks = {"gpus": gpus, "cpu": not gpus, "num_processes": dist.get_world_size()}
    options = PlanOptions.of(**ranks, layout=layout, recompute=recompute, **techniques, **job, **adapters)
    return answer(read_plan_request([str(folder)], options)).devices[0]


if __name__ == "__main__":
    state, errors = PartialState(), []
    state.print("| Family |", " | ".join(" ".join(map(str, job)) for job in JOBS), "|")
    for family in sys.argv[1:] or FAMILIES:
        with tempfile.TemporaryDirectory() as own:
            if state.is_main_process:
                write_model(own, family)
            (folder,) = broadcast_object_list([own])
            real = [real_peak(folder, *job) for job in JOBS]
            if state.is_main_process:
                forecasts = [forecast_device(folder, *job).tensor_peak_bytes for job in JOBS]
                row = [100 * (forecast / peak - 1) for forecast, peak in zip(forecasts, real, strict=True)]
                errors += map(abs, row)
                print(f"| {family} |", " | ".join(f"{error:+.2f}%" for error in row), "|", flush=True)
            state.wait_for_everyone()
    if errors:
        print(f"\n{len(errors)} runs: median {statistics.median(errors):.2f}%, worst {max(errors):.2f}%.")
