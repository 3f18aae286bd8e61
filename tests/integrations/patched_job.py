"""A job that meets every patch, for test_patches.py. It reports how the libraries differ after each part."""

import importlib
import json
import os
import pkgutil
import sys

import accelerate
import bitsandbytes
import diffusers.models.modeling_utils  # noqa: F401
import peft
import torch
import transformers
from support import library_attributes as libraries

checkpoint, folder = sys.argv[1:]
ROWS = [{"input_ids": row, "labels": row} for row in torch.arange(2, 34).view(4, 8)]


def train(model, **settings):
    arguments = transformers.TrainingArguments(
        folder, use_cpu=True, max_steps=1, save_steps=1, per_device_train_batch_size=1, report_to=[], **settings
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=ROWS, callbacks=[DuringTraining()])
    trainer.train()
    return trainer


class DuringTraining(transformers.TrainerCallback):
    def on_train_end(self, *args, **kwargs):
        if before:
            compare("training")


def lora():
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))


def compare(part):
    changed = libraries.changes(before)
    targets = [target for patch in applied for target in patch.targets]
    report[part] = {
        "applied": sorted(patch.name for patch in applied),
        "unlisted": [
            libraries.shown(*each) for each in changed if not any(libraries.matches(t, *each) for t in targets)
        ],
        "unchanged": [target for target in targets if not any(libraries.matches(target, *each) for each in changed)],
    }


# The libraries patch themselves and each other on first use, so they run once before shardfit is imported.
before, report = None, {}
train(lora(), optim="adamw_bnb_8bit")
for name in ("torch.distributed.fsdp", "torch.distributed.checkpoint", "accelerate.utils.deepspeed"):
    importlib.import_module(name)
assert "shardfit" not in sys.modules
before = libraries.snapshot()

import shardfit  # noqa: E402
from shardfit.distributed.context import context  # noqa: E402
from shardfit.integrations.substitute import substitute_on_import  # noqa: E402
from shardfit.patching.patcher import AppliedPatches  # noqa: E402

applied = context().get(AppliedPatches)
for name in shardfit.__all__:
    getattr(shardfit, name)
for module in pkgutil.walk_packages(shardfit.__path__, "shardfit."):
    if module.name != "shardfit.__main__":
        importlib.import_module(module.name)
compare("import")

accelerator = shardfit.Accelerator()
compare("Accelerator")

model = shardfit.load(checkpoint, dtype=torch.float32)
compare("load")

substitute_on_import()
os.environ["SHARDFIT_GLOO_ADDRESS"] = "127.0.0.1"
accelerator = accelerate.Accelerator(layout="replicate", logits="chunked")
accelerator.get_state_dict(accelerator.prepare(model))
with torch.no_grad():
    model(torch.ones(2, 32, dtype=torch.long, device=accelerator.device))
trainer = train(lora(), optim="adamw_bnb_8bit", deepspeed={"zero_optimization": {"stage": 3}})
assert trainer.accelerator.layout_of(trainer.model) == "zero3"
assert isinstance(trainer.optimizer.optimizer, bitsandbytes.optim.AdamW)
compare("trained")

for patch in reversed(list(applied)):
    applied.undo(patch)
compare("undo")
if accelerator.is_main_process:
    print("RESULT", json.dumps(report))
accelerator.wait_for_everyone()
