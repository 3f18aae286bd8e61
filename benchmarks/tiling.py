"""The price of tiling: the time and the memory of a training step, beside the plain and the recomputed step.

One process, on a GPU if there is one. The sides take turns, and the run fails if their losses or gradients differ.
"""

import argparse
import copy
import statistics
import time

import torch
from forecast_cpu import allocator_peak
from transformers import AutoConfig, AutoModelForCausalLM

import shardfit

OFF = {"recompute": "none", "tile": "none", "offload_activations": "none", "logits": "whole"}
SIDES = {
    "Plain": {},
    "`--tile all`": {"tile": "all"},
    "`--recompute all`": {"recompute": "all"},
    "`--recompute all --tile all`": {"recompute": "all", "tile": "all"},
}


def step(model, tokens):
    """The loss, and the norm of the gradients."""
    (loss := model(tokens, labels=tokens, use_cache=False).loss).backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
    model.zero_grad()
    return loss.item(), norm.item()


def added_bytes(model, tokens):
    """The peak of a step, above what is held between steps."""
    if tokens.is_cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step(model, tokens)
        return torch.cuda.max_memory_allocated() - before
    with allocator_peak() as peak:
        step(model, tokens)
    return peak[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"hidden": 256, "layers": 4, "batch": 8, "length": 1024, "rounds": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    given = parser.parse_args()
    sizes = {"hidden_size": given.hidden, "intermediate_size": given.hidden * 7 // 2, "vocab_size": 256}
    heads = {"num_attention_heads": given.hidden // 64, "num_key_value_heads": max(1, given.hidden // 256)}
    torch.manual_seed(0)
    config = AutoConfig.for_model("llama", num_hidden_layers=given.layers, **sizes, **heads)
    model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, given.dtype))
    models = {name: shardfit.Accelerator(**OFF | on).prepare(copy.deepcopy(model)) for name, on in SIDES.items()}
    tokens = torch.randint(256, (given.batch, given.length), device=models["Plain"].device)
    seconds, results = {name: [] for name in models}, []
    for _ in range(1 + given.rounds):
        for name, model in models.items():
            start = time.perf_counter()
            results.append(step(model, tokens))
            seconds[name].append(time.perf_counter() - start)
    print("| Step | Seconds | Of the first | MiB |\n| --- | --- | --- | --- |")
    first = statistics.median(seconds["Plain"][1:])
    for name, (_, *times) in seconds.items():
        median, size = statistics.median(times), added_bytes(models[name], tokens) / 2**20
        print(f"| {name} | {median:.2f} ({min(times):.2f}-{max(times):.2f}) | {median / first:.2f} | {size:.0f} |")
    tolerance = 1e-4 if given.dtype == "float32" else 2e-2
    torch.testing.assert_close(results, results[:1] * len(results), rtol=tolerance, atol=0)


if __name__ == "__main__":
    main()
