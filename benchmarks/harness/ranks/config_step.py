"""Times steps under a ZeRO-3 config. Usage: config_step.py SIDE DEVICE CHECKPOINT SEQUENCES LENGTH BATCHES

With one batch for each step, shardfit's side is Trainer. With more it is Accelerate's `accumulate`. A peer is a loop.
"""

import statistics
import sys
import tempfile

import torch
from engine import RANK, Engine, start
from transformers import AutoModelForCausalLM

WARM_UP, TIMED, RATE = 2, 4, 1e-4

side, device, folder = sys.argv[1:4]
sequences, length, accumulated = map(int, sys.argv[4:])
CONFIG = {
    "zero_optimization": {"stage": 3},
    "train_micro_batch_size_per_gpu": sequences,
    "gradient_accumulation_steps": accumulated,
    "gradient_clipping": 0,
}
seconds, losses = [], []


class Clock(Engine):
    def join(self):
        """The script's own Accelerator does."""


def make_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=RATE)


def loss_of(model, tokens):
    loss = model(tokens, labels=tokens, use_cache=False).loss
    losses.append(loss.detach())
    return loss


def begin_step():
    engine.barrier()
    seconds.append(-engine.clock())


def end_step():
    seconds[-1] += engine.clock()


def with_trainer(model):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Timing(TrainerCallback):
        def on_step_begin(self, *_, **__):
            begin_step()

        def on_step_end(self, *_, **__):
            end_step()

    class OnTheseBatches(Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader([{"input_ids": tokens} for (tokens,) in steps], batch_size=None)

        def compute_loss(self, model, inputs, **_):
            return loss_of(model, inputs["input_ids"])

    with tempfile.TemporaryDirectory() as output:
        arguments = TrainingArguments(
            output,
            deepspeed=CONFIG,
            use_cpu=device == "cpu",
            per_device_train_batch_size=sequences,
            max_steps=len(steps),
            max_grad_norm=0,
            lr_scheduler_type="constant",
            save_strategy="no",
            disable_tqdm=True,
            report_to=[],
        )
        OnTheseBatches(model, arguments, callbacks=[Timing], optimizers=(make_optimizer(model), None)).train()


def with_accumulate(model):
    from accelerate import Accelerator, DeepSpeedPlugin

    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=CONFIG))
    model, _ = accelerator.prepare(model, make_optimizer(model))
    for batches in steps.to(accelerator.device):
        begin_step()
        for tokens in batches:
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, tokens))
        end_step()


def with_peer(model):
    model = engine.prepare(model, make_optimizer)
    for *earlier, last in steps.to(engine.device):
        begin_step()
        for tokens in earlier:
            engine.backward(loss_of(model, tokens) / accumulated)
        engine.step(loss_of(model, last) / accumulated)
        end_step()


if side == "shardfit":
    engine, run = Clock(torch.device(device), "time"), with_trainer if accumulated == 1 else with_accumulate
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
else:
    engine, run = start(side, device, "time"), with_peer
    model = engine.load(AutoModelForCausalLM, folder)
shape = (WARM_UP + TIMED, accumulated, sequences, length)
steps = torch.randint(2, model.config.vocab_size, shape, generator=torch.Generator().manual_seed(RANK))
run(model.train())
seconds = engine.over_ranks(seconds, "MAX")
values = {"seconds": statistics.median(seconds[WARM_UP:]), "steps": seconds}
engine.finish(values=values, losses=list(map(engine.mean, losses)))
