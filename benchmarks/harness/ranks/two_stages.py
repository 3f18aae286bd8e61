"""Times generation in a pipeline and, in turn with it, on rank 0 alone. Usage: two_stages.py DEVICE CHECKPOINT"""

import os
import statistics
import sys

import torch
from engine import RANK, Engine
from transformers import AutoModelForCausalLM

import shardfit

PROMPT_TOKENS, NEW_TOKENS, TIMED = 16, 32, 3

device_type, folder = sys.argv[1:]
device = torch.device("cpu")
if device_type != "cpu":
    torch.accelerator.set_device_index(index := int(os.environ["LOCAL_RANK"]))
    device = torch.device(device_type, index)
engine = Engine(device, "time")
models = {
    "seconds": shardfit.load(folder, layout="pipeline", dtype=torch.float32),
    "alone": AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device) if RANK == 0 else None,
}
prompt = torch.randint(2, 512, (1, PROMPT_TOKENS), generator=torch.Generator().manual_seed(0)).to(device)

seconds, answers = {name: [] for name in models}, set()
for new_tokens in (2, *[NEW_TOKENS] * TIMED):  # the first call reads the weights
    for name, model in models.items():
        engine.barrier()
        if model is not None:
            began = engine.clock()
            tokens = model.generate(prompt, max_new_tokens=new_tokens, do_sample=False)
            if new_tokens == NEW_TOKENS:
                seconds[name].append((engine.clock() - began) / NEW_TOKENS)
                answers.add(tuple(tokens[0].tolist()))
if len(answers) > 1:
    raise ValueError("the pipeline's tokens differ from those of one process")
engine.finish(values={name: statistics.median(times) for name, times in seconds.items() if times})
