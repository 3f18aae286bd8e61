"""Host memory of a job that builds its model on each of 4 CPU ranks, and may fill it with `torch.load`.

Usage: own_weights.py [--sides shardfit accelerate] [--forms built loaded]
"""

import argparse
import json
import subprocess
import sys

from checkpoints import FOLDER
from measure import measure

STATE, RANKS, CAP_MIB = FOLDER / "own-weights.pt", 4, 2500


def build(seed):
    """480 MiB."""
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(seed)
    sizes = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 16, "num_attention_heads": 12}
    return AutoModelForCausalLM.from_config(LlamaConfig(**sizes, vocab_size=8192), dtype=torch.float32)


def write():
    import torch

    FOLDER.mkdir(parents=True, exist_ok=True)
    torch.save(build(1).state_dict(), unfinished := STATE.with_suffix(".unfinished"))
    unfinished.rename(STATE)


def train(form):
    """Three steps of the head. It knows nothing of shardfit."""
    import torch
    from accelerate import Accelerator

    accelerator, model = Accelerator(), build(0)
    if form == "loaded":
        model.load_state_dict(torch.load(STATE, map_location="cpu"))
    model.model.requires_grad_(False)
    optimizer = torch.optim.AdamW(model.lm_head.parameters(), lr=1e-3)
    loader = torch.utils.data.DataLoader(torch.randint(2, 512, (9 * RANKS, 8)), batch_size=3)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    losses = []
    for tokens in loader:
        accelerator.backward(loss := model(tokens, labels=tokens).loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(accelerator.reduce(loss.detach(), "mean").item())
    accelerator.print("RESULT", json.dumps(losses))
    accelerator.end_training()


def run(side, form):
    job = [__file__, "--role", form]
    if side == "shardfit":
        flags = ["--cpu", "--num_processes", RANKS, "--host-memory", f"{CAP_MIB}MiB"]
        return measure([sys.executable, "-m", "shardfit", "launch", *flags, *job], CAP_MIB)
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", RANKS, *job]
    return measure(command, env={"ACCELERATE_USE_CPU": "1", "MALLOC_MMAP_THRESHOLD_": "262144"})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", nargs="+", choices=["shardfit", "accelerate"], default=["shardfit", "accelerate"])
    parser.add_argument("--forms", nargs="+", choices=["built", "loaded"], default=["built", "loaded"])
    parser.add_argument("--role", choices=["write", "built", "loaded"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.role:
        sys.exit(write() if options.role == "write" else train(options.role))
    if "loaded" in options.forms and not STATE.exists():
        subprocess.run([sys.executable, __file__, "--role", "write"], check=True)
    for form in options.forms:
        for side in options.sides:
            done = run(side, form)
            print(f"| {form} | {side} | {done.layout} | {done} | {done.result or done.output[-2000:]} |", flush=True)
