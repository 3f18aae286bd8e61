"""TRL's SFT, DPO or GRPO on made-up texts.

Usage: trl_trainers.py CHECKPOINT OUTPUT SFT|DPO|GRPO TOKENS [lora] [SETTING=JSON...]
"""

import json
import sys

import datasets
import peft
import torch
import transformers
import trl
from tokenizers import Tokenizer, models, pre_tokenizers

checkpoint, output, kind, tokens, *rest = sys.argv[1:]
half, size = int(tokens) // 2, transformers.AutoConfig.from_pretrained(checkpoint).vocab_size
words = Tokenizer(models.WordLevel({f"<{number}>": number for number in range(size)}, unk_token="<0>"))
words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<0>", eos_token="<1>")
torch.manual_seed(0)


def text(length):
    return "".join(f" <{token}> " for token in torch.randint(2, 512, (length,)).tolist())


def distinct_words(completions, **_):
    return [float(len(set(completion.split()))) for completion in completions]


columns, settings, extras = {
    "SFT": ({"text": 2 * half - 1}, {}, {}),
    "DPO": ({"prompt": half, "chosen": half - 1, "rejected": half - 1}, {}, {}),
    "GRPO": ({"prompt": half}, {"num_generations": 2, "max_completion_length": half}, {"reward_funcs": distinct_words}),
}[kind]
settings |= {
    "max_steps": 3,
    "per_device_train_batch_size": 2,
    "logging_steps": 1,
    "disable_tqdm": True,
    "report_to": [],
}
settings |= {name: json.loads(value) for name, _, value in (word.partition("=") for word in rest if "=" in word)}
rows = datasets.Dataset.from_list([{name: text(length) for name, length in columns.items()} for _ in range(32)])
trainer = getattr(trl, f"{kind}Trainer")(
    model=checkpoint,
    args=getattr(trl, f"{kind}Config")(output, use_cpu=not torch.cuda.is_available(), **settings),
    train_dataset=rows,
    eval_dataset=rows,
    processing_class=tokenizer,
    peft_config=peft.LoraConfig(r=8, task_type="CAUSAL_LM") if "lora" in rest else None,
    **extras,
)
trainer.train()
trainer.evaluate()
trainer.save_model()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
trainer.accelerator.print("RESULT", json.dumps({"losses": losses}))
