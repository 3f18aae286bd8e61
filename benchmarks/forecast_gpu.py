"""On a GPU: the forecast beside `max_memory_allocated()` and NVML. Without one it skips.

Each row is a real run in a process of its own. With several GPUs, the sharded layouts run too.
With --techniques: each technique and all together, on one GPU and in this process, without cuBLAS's workspaces.
"""

import gc
import json
import subprocess
import sys
import tempfile

import torch
from checkpoints import checkpoint

import shardfit

COMMON = {"batch_size": 4, "seq_len": 1024, "attention": "sdpa", "mixed_precision": "no", "recompute": "none"}
JOBS = [
    {"dtype": "float32"},
    {"dtype": "float32", "mixed_precision": "fp16"},
    {"dtype": "float16", "recompute": "all", "attention": "eager", "lora_rank": 16},
    {"dtype": "bfloat16", "recompute": "all"},
    {"dtype": "float32", "layout": "zero3", "offload": "cpu"},
    *({"dtype": "bfloat16", "quantize": kind, "lora_rank": 16} for kind in ("nf4", "int8")),
]
SHARDED = [{"dtype": "float32", "layout": layout, "num_processes": 2} for layout in ("replicate", "zero2", "zero3")]
OFF = {"recompute": "none", "logits": "whole", "tile": "none", "offload_activations": "none", "offload": "none"}
TECHNIQUES = [
    {},
    {"logits": "chunked"},
    {"recompute": "3"},
    {"recompute": "all"},
    {"tile": "all"},
    {"recompute": "all", "offload_activations": "cpu"},
    {"recompute": "all", "offload_activations": "disk"},
    {"logits": "chunked", "recompute": "all", "tile": "all", "offload_activations": "cpu"},
    {"logits": "chunked", "recompute": "all", "tile": "all", "offload_activations": "cpu", "offload": "cpu"},
]
ROWS, LENGTH = 8, 256


def allocated_peak(folder, settings):
    """Over two steps, less what the process held before: cuBLAS's workspaces."""
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before, accelerator = torch.cuda.memory_allocated(), shardfit.Accelerator(**settings)
    model = shardfit.load(folder).train()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    tokens = torch.randint(2, 512, (ROWS, LENGTH), device=accelerator.device)
    for _ in range(2):
        output = model(input_ids=tokens, labels=tokens, use_cache=settings["recompute"] == "none")
        accelerator.backward(output.loss)
        optimizer.step()
        optimizer.zero_grad()
    return torch.cuda.max_memory_allocated() - before


def compare_techniques(folder):
    from transformers import AutoConfig, AutoModelForCausalLM

    from shardfit.plan.forecast import answer
    from shardfit.plan.options import PlanOptions, read_plan_request

    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 4, "num_hidden_layers": 6}
    AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", vocab_size=4096, **sizes)).save_pretrained(folder)
    weight = torch.ones(8, 8, device="cuda", requires_grad=True)
    torch.addmm(weight[0], weight, weight).sum().backward()  # makes the workspaces of both threads
    print("| Techniques | max_memory_allocated() | Error of tensor_peak_bytes |")
    print("| --- " * 3 + "|")
    for techniques in TECHNIQUES:
        layout = "zero3" if "offload" in techniques else "replicate"
        settings = {**OFF, **techniques, "layout": layout, "offload_dir": folder}
        options = PlanOptions.of(**settings, num_processes=1, batch_size=ROWS, seq_len=LENGTH)
        device = answer(read_plan_request([folder], options)).devices[0]
        ours = device.tensor_peak_bytes - device.usage.peaks[device.peak_phase]["overhead"]
        real, name = allocated_peak(folder, settings), ", ".join(map(" ".join, techniques.items())) or "none"
        print(f"| {name} | {real / 2**20:,.1f} MiB | {100 * (ours / real - 1):+.2f}% |", flush=True)


def run_for_real(folder, job):
    import peft
    from accelerate import Accelerator
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    accelerator = Accelerator()
    settings = {"dtype": job["dtype"], "attn_implementation": job["attention"]}
    if kind := job.get("quantize"):
        four_bits = {"load_in_4bit": True, "bnb_4bit_quant_type": kind, "bnb_4bit_compute_dtype": job["dtype"]}
        config = BitsAndBytesConfig(load_in_8bit=True) if kind == "int8" else BitsAndBytesConfig(**four_bits)
        settings.update(quantization_config=config, device_map={"": accelerator.device})
    model = AutoModelForCausalLM.from_pretrained(folder, **settings)
    if "lora_rank" in job:
        model = peft.get_peft_model(model, peft.LoraConfig(r=job["lora_rank"]))
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
    model, optimizer = accelerator.prepare(model.train(), optimizer)
    tokens = torch.randint(2, 512, (job["batch_size"], job["seq_len"]), device=accelerator.device)
    for _ in range(8):  # fp16 may skip its first steps
        output = model(input_ids=tokens, labels=tokens, use_cache=job["recompute"] == "none")
        accelerator.backward(output.loss)
        optimizer.step()
        optimizer.zero_grad()
    used = torch.cuda.device_memory_used()  # from NVML. The allocator has kept all that it ever reserved
    accelerator.print("RESULT", json.dumps([torch.cuda.max_memory_allocated(), used]))
    accelerator.end_training()


def compare(folder, job):
    job = {"layout": "replicate", "num_processes": 1, **COMMON, **job}
    forecast = shardfit.plan(folder, **job)
    name = ", ".join(f"{key} {value}" for key, value in job.items() if COMMON.get(key) != value)
    before = torch.cuda.device_memory_used(0)  # by other programs
    command = [sys.executable, "-m", *forecast.command[:-1], __file__, str(folder), json.dumps(job)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        print(f"| {name} | forecast: {forecast.outcome.verdict} | the run ended with exit {done.returncode} | | |")
        return
    allocated, used = json.loads(done.stdout.partition("RESULT")[2])
    pairs = (forecast.devices[0].tensor_peak_bytes, allocated), (forecast.devices[0].peak_bytes, used - before)
    cells = [f"{real / 2**20:,.0f} MiB | {100 * (ours / real - 1):+.1f}%" for ours, real in pairs]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    if sys.argv[2:]:
        run_for_real(sys.argv[1], json.loads(sys.argv[2]))
    elif not torch.cuda.device_count():
        print("Skipped: torch sees no GPU.")
    elif sys.argv[1:] == ["--techniques"]:
        with tempfile.TemporaryDirectory() as scratch:
            compare_techniques(scratch)
    else:
        print("| Job | max_memory_allocated() | Error of tensor_peak_bytes | NVML | Error of peak_bytes |")
        print("| --- " * 5 + "|")
        for job in JOBS + SHARDED * (torch.cuda.device_count() > 1):
            compare(checkpoint("small"), job)
