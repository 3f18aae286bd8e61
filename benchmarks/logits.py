"""The time of a training step with chunked logits, beside the plain step, torch's chunked loss and TRL's.

One process, on a GPU if there is one. The sides take turns, and the run fails if their losses differ. On a busy
machine, `--cpu-seconds` counts the process's own time, on one thread.
"""

import argparse
import copy
import statistics
import time

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM
from trl.kernels import ChunkedLogProbFunction
from trl.trainer.utils import selective_log_softmax

import shardfit

TRL_WORDS_PER_CHUNK = 32768  # as its trainers pass


def own_loss(model, tokens):
    return model(tokens, labels=tokens, use_cache=False).loss


def log_probabilities(model, tokens):
    logits = model(tokens, use_cache=False).logits[:, :-1]
    return -logits.log_softmax(-1).gather(2, tokens[:, 1:, None]).mean()


def row_by_row(model, tokens):
    return -selective_log_softmax(model(tokens, use_cache=False).logits[:, :-1], tokens[:, 1:]).mean()


def before_the_head(model, tokens):
    hidden = model.model(tokens, use_cache=False).last_hidden_state[:, :-1]
    return hidden.flatten(0, 1), model.lm_head.weight, tokens[:, 1:].flatten()


def torchs(model, tokens):
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=256, chunking_method=None)
    return F.linear_cross_entropy(*before_the_head(model, tokens), options=options)


def trls(model, tokens):
    hidden, weight, labels = before_the_head(model, tokens)
    return -ChunkedLogProbFunction.apply(hidden, weight, None, labels, 1.0, TRL_WORDS_PER_CHUNK, None, 1.0, ())[
        0
    ].mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"hidden": 512, "layers": 4, "words": 32000, "tokens": 1024, "rounds": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--cpu-seconds", action="store_true")
    given = parser.parse_args()
    clock = time.process_time if given.cpu_seconds else time.perf_counter
    if given.cpu_seconds:
        torch.set_num_threads(1)
    sizes = {"hidden_size": given.hidden, "intermediate_size": 4 * given.hidden, "vocab_size": given.words}
    heads = dict.fromkeys(("num_attention_heads", "num_key_value_heads"), given.hidden // 64)
    torch.manual_seed(0)
    plain = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("llama", num_hidden_layers=given.layers, **sizes, **heads)
    )
    accelerator = shardfit.Accelerator(logits="chunked")
    chunked, plain = accelerator.prepare(copy.deepcopy(plain)), plain.to(accelerator.device)
    tokens = torch.randint(given.words, (2, given.tokens // 2), device=accelerator.device)
    sides = {
        "The model's loss, whole": (plain, own_loss),
        "The model's loss, chunked": (chunked, own_loss),
        "Gathered log-probabilities, whole": (plain, log_probabilities),
        "Gathered log-probabilities, chunked": (chunked, log_probabilities),
        "TRL's `selective_log_softmax`, whole": (plain, row_by_row),
        "TRL's `selective_log_softmax`, chunked": (chunked, row_by_row),
        "`F.linear_cross_entropy`": (plain, torchs),
        "TRL's chunked log-probabilities": (plain, trls),
    }
    seconds, losses = {name: [] for name in sides}, []
    for _ in range(1 + given.rounds):
        for name, (model, loss_of) in sides.items():
            optimizer, start = torch.optim.SGD(model.parameters(), lr=0), clock()
            (loss := loss_of(model, tokens)).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            seconds[name].append(clock() - start)
    print("| Step | Seconds | Of the plain step |\n| --- | --- | --- |")
    medians = {name: statistics.median(times) for name, (_, *times) in seconds.items()}
    for name, (_, *times) in seconds.items():
        whole = f"{name.rpartition(', ')[0]}, whole"
        base = medians.get(whole, medians["The model's loss, whole"])
        print(f"| {name} | {medians[name]:.2f} ({min(times):.2f}-{max(times):.2f}) | {medians[name] / base:.2f} |")
    if max(losses) - min(losses) > 1e-4:
        raise SystemExit(f"the losses differ: from {min(losses)} to {max(losses)}")


if __name__ == "__main__":
    main()
