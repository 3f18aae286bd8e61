"""What the choice for each forward pass costs a job with room to spare: its step, beside one under Accelerate.

One process, on a GPU if there is one. The sides take turns, and the batches vary in length, as real ones do.
"""

import argparse
import copy
import statistics
import time

import accelerate
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import shardfit


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"hidden": 256, "layers": 8, "tokens": 256, "rounds": 100}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    sizes = {"hidden_size": given.hidden, "intermediate_size": 4 * given.hidden, "vocab_size": 2048}
    heads = dict.fromkeys(("num_attention_heads", "num_key_value_heads"), given.hidden // 32)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("llama", num_hidden_layers=given.layers, **sizes, **heads)
    )
    named = {"recompute": "none", "logits": "whole", "tile": "none", "offload_activations": "none"}
    accelerators = {
        "Accelerate": accelerate.Accelerator(),
        "Every technique named as off": shardfit.Accelerator(**named),
        "`auto`": shardfit.Accelerator(),
    }
    sides = {name: accelerator.prepare(copy.deepcopy(model)) for name, accelerator in accelerators.items()}
    seconds, device = {name: [] for name in sides}, accelerators["Accelerate"].device
    for turn in range(2 + given.rounds):
        tokens = torch.randint(2048, (2, given.tokens // 2 - turn % 16), device=device)
        for name in [*sides, *sides][turn % len(sides) :][: len(sides)]:
            optimizer, start = torch.optim.SGD(sides[name].parameters(), lr=0), time.perf_counter()
            accelerators[name].backward(loss := sides[name](tokens, labels=tokens, use_cache=False).loss)
            optimizer.step()
            optimizer.zero_grad()
            loss.item()
            seconds[name].append(time.perf_counter() - start)
    print("| Step | Milliseconds | Median of the ratios to Accelerate's |\n| --- | --- | --- |")
    for name, times in seconds.items():
        ratios = [ours / theirs for ours, theirs in zip(times[2:], seconds["Accelerate"][2:], strict=True)]
        print(f"| {name} | {1000 * statistics.median(times[2:]):.1f} | {statistics.median(ratios):.3f} |")


if __name__ == "__main__":
    main()
