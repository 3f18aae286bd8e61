"""Times two of shardfit's own settings in turn, in one job. Usage: own_variants.py DEVICE CHECKPOINT unused|generate

unused: a zero3 step with `find_unused_parameters`, and one without. generate: a token under zero2, and under replicate.
"""

import statistics
import sys

import torch
from accelerate import DistributedDataParallelKwargs
from engine import RANK, start
from transformers import AutoModelForCausalLM

import shardfit

WARM_UP, NEW_TOKENS = 2, 128

device, folder, work = sys.argv[1:]
engine = start("shardfit", device, "time")
tokens = torch.randint(2, 512, (2, 32), generator=torch.Generator().manual_seed(RANK)).to(engine.device)


def stepping(finds_unused):
    handlers = [DistributedDataParallelKwargs(find_unused_parameters=finds_unused)]
    accelerator = shardfit.Accelerator(layout="zero3", kwargs_handlers=handlers)
    model = engine.load(AutoModelForCausalLM, folder).train()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-4))

    def step():
        accelerator.backward(loss := model(tokens, labels=tokens, use_cache=False).loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def generating(layout):
    shardfit.Accelerator(layout=layout).prepare(model := engine.load(AutoModelForCausalLM, folder))
    return lambda: model.generate(tokens, max_new_tokens=NEW_TOKENS, do_sample=False)


if work == "unused":
    variants, turns, units = {"seconds": stepping(True), "baseline": stepping(False)}, 20, 1
else:
    variants, turns, units = {"seconds": generating("zero2"), "baseline": generating("replicate")}, 3, NEW_TOKENS
seconds = {name: [] for name in variants}
for _ in range(WARM_UP + turns):
    results = []
    for name, run in variants.items():
        engine.barrier()
        began = engine.clock()
        results.append(run())
        seconds[name].append((engine.clock() - began) / units)
    torch.testing.assert_close(*results)
engine.finish(
    values={name: statistics.median(engine.over_ranks(each, "MAX")[WARM_UP:]) for name, each in seconds.items()}
)
