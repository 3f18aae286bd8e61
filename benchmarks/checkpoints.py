"""Seeded random checkpoints in bfloat16, made once and kept under build/.

Usage: checkpoints.py NAME...   (a size or SIZE-SEED for a Llama, or SIZE-FAMILY)
"""

import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "build/checkpoints"
# Hidden size, MLP size, layers, vocabulary.
SIZES = {
    "tiny": (64, 176, 6, 512),
    "small": (768, 2048, 16, 8192),
    "medium": (1024, 2816, 24, 32000),
    "large": (2048, 5632, 22, 32000),
    "shallow": (768, 2048, 4, 4096),  # small's blocks, few enough to time steps of many tokens on one core
    # A wide one has about ten times the parameters in as many tensors, and a deep one about ten times the tensors.
    "base": (320, 880, 12, 2560),
    "wide": (1024, 2752, 12, 8192),
    "deep": (320, 880, 120, 25600),
    "thin": (64, 176, 32, 512),  # so that a step is mostly what each block costs besides its arithmetic
    "tinywide": (192, 608, 6, 1728),
    "tinydeep": (64, 176, 60, 5120),
}


def checkpoint(name):
    """Made in a process of its own, so that the caller holds none of its memory."""
    if not (FOLDER / name).exists():
        subprocess.run([sys.executable, __file__, name], check=True, capture_output=True)
    return FOLDER / name


def write(name):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    size, _, variant = name.partition("-")
    family, seed = (variant, 0) if variant[:1].isalpha() else ("llama", int(variant or 0))
    hidden, mlp, layers, vocabulary = SIZES[size]
    config = AutoConfig.for_model(
        family,
        hidden_size=hidden,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_attention_heads=hidden // 64,
        num_key_value_heads=hidden // 64,
        head_dim=64,
        vocab_size=vocabulary,
        eos_token_id=None,
        pad_token_id=0,
    )
    torch.manual_seed(seed)
    unfinished = FOLDER / f"{name}.unfinished"
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(unfinished, max_shard_size="200MB")
    unfinished.rename(FOLDER / name)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        if not (FOLDER / name).exists():
            write(name)
