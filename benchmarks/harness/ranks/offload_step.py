"""Times bfloat16 steps that are mostly an offloaded AdamW's. Usage: offload_step.py SIDE DEVICE CHECKPOINT

The side that is neither shardfit nor DeepSpeed is a plain loop of casts, clipping and torch's fused AdamW.
"""

import json
import statistics
import sys
import time

import torch
from transformers import AutoModelForCausalLM

WARM_UP, TIMED, RATE = 2, 6, 1e-3  # a rate that moves bfloat16 weights, so that the losses show each step
CONFIG = {
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": sys.argv[2] != "cpu"}},
    "bf16": {"enabled": True},
    "gradient_clipping": 1.0,
    "train_micro_batch_size_per_gpu": 1,
}


class SumOfWeights(torch.nn.Module):
    """A loss that gives every weight a gradient, at almost no cost.

    On a CPU without bfloat16 instructions, the model's own passes take far longer than the step, even for four tokens.
    """

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self):
        return sum(weight.sum().float() for weight in self.parameters())


def with_shardfit(model):
    from accelerate import Accelerator, DeepSpeedPlugin

    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=CONFIG))
    model, _ = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=RATE, weight_decay=0))
    return model, accelerator.backward


def with_deepspeed(model):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # which would be compiled on first use
    deepspeed.init_distributed(torch.distributed.get_default_backend_for_device(device))
    optimizer = deepspeed.ops.adam.DeepSpeedCPUAdam(model.parameters(), lr=RATE, weight_decay=0)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)

    def step(loss):
        engine.backward(loss)
        engine.step()

    return engine, step


def with_plain_loop(model):
    weights = list(model.to(device).parameters())
    masters = [weight.detach().to("cpu", torch.float32) for weight in weights]
    optimizer = torch.optim.AdamW(masters, lr=RATE, weight_decay=0, fused=True)
    for master in masters:
        master.grad = torch.empty_like(master)

    def step(loss):
        loss.backward()
        for master, weight in zip(masters, weights, strict=True):
            master.grad.copy_(weight.grad)
            weight.grad = None
        torch.nn.utils.clip_grad_norm_(masters, CONFIG["gradient_clipping"])
        optimizer.step()
        for master, weight in zip(masters, weights, strict=True):
            weight.detach().copy_(master)

    return model, step


def clock():
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


side, device, folder = sys.argv[1], torch.device(sys.argv[2]), sys.argv[3]
model = SumOfWeights(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)).train()
count = sum(weight.numel() for weight in model.parameters())
model, step = {"shardfit": with_shardfit, "deepspeed": with_deepspeed}.get(side, with_plain_loop)(model)

seconds, losses = [], []
for _ in range(WARM_UP + TIMED):
    began = clock()
    step(loss := model())
    seconds.append(clock() - began)
    losses.append(loss.item() / count)
values = {"seconds": statistics.median(seconds[WARM_UP:]), "steps": seconds}
print(f"\nRESULT {json.dumps({'values': values, 'losses': losses})}", flush=True)
