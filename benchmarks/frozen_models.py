"""Host memory of a denoiser and a frozen text encoder, of 500 MiB each, on 4 CPU ranks: shardfit beside Accelerate.

Usage: frozen_models.py [--sides shardfit accelerate]
"""

import argparse
import json
import os
import subprocess
import sys

from checkpoints import FOLDER
from measure import measure

PIPELINE, RANKS, CAP_MIB, WIDTH = FOLDER / "denoiser-and-text-encoder", 4, 3300, 1024


def write():
    """In bfloat16, as published pipelines are. The job widens both to float32, so that no file can be mapped."""
    import torch
    from diffusers import SD3Transformer2DModel
    from transformers import CLIPTextConfig, CLIPTextModel

    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_attention_heads": 16, "num_hidden_layers": 10}
    encoder = CLIPTextModel(CLIPTextConfig(**sizes, vocab_size=5000, bos_token_id=0, eos_token_id=2))
    denoiser = SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=14,
        num_attention_heads=8,
        joint_attention_dim=WIDTH,
        caption_projection_dim=512,
        pooled_projection_dim=WIDTH,
        pos_embed_max_size=8,
    )
    for name, model in (("text_encoder", encoder), ("transformer", denoiser)):
        model.bfloat16().save_pretrained(PIPELINE.with_suffix(".unfinished") / name)
    PIPELINE.with_suffix(".unfinished").rename(PIPELINE)


def train():
    """A job in the manner of diffusers' DreamBooth LoRA examples. It knows nothing of shardfit."""
    import torch
    from accelerate import Accelerator
    from diffusers import SD3Transformer2DModel
    from peft import LoraConfig
    from transformers import CLIPTextModel

    accelerator = Accelerator()
    torch.manual_seed(0)
    encoder = CLIPTextModel.from_pretrained(PIPELINE, subfolder="text_encoder").requires_grad_(False)
    denoiser = SD3Transformer2DModel.from_pretrained(PIPELINE, subfolder="transformer").requires_grad_(False)
    encoder.to(accelerator.device, dtype=torch.float32)
    denoiser.add_adapter(LoraConfig(r=4, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    optimizer = torch.optim.AdamW([weight for weight in denoiser.parameters() if weight.requires_grad], lr=1e-3)
    rows = [(torch.randn(4, 8, 8), torch.randint(3, 5000, (16,))) for _ in range(3 * RANKS)]
    denoiser, optimizer, loader = accelerator.prepare(denoiser, optimizer, torch.utils.data.DataLoader(rows))

    losses = []
    for latents, tokens in loader:
        text, noise = encoder(tokens), torch.randn_like(latents)
        output = denoiser((latents + noise) / 2, text.last_hidden_state, text.pooler_output, torch.tensor([500.0]))
        accelerator.backward(loss := torch.nn.functional.mse_loss(output.sample, noise - latents))
        optimizer.step()
        optimizer.zero_grad()
        losses.append(accelerator.reduce(loss.detach(), "mean").item())
    if accelerator.is_main_process:  # as validation does
        sizes = [round(sum(weight.nbytes for weight in model.parameters()) / 2**20) for model in (denoiser, encoder)]
        alone = encoder(tokens).last_hidden_state[0, 0, 0].item()
        print("RESULT", json.dumps({"MiB": sizes, "losses": losses, "encoded on one rank": alone}))
    accelerator.wait_for_everyone()
    accelerator.end_training()


def run(side):
    job = [__file__, "--role", "train"]
    if side == "shardfit":
        flags = ["--cpu", "--num_processes", RANKS, "--host-memory", f"{CAP_MIB}MiB"]
        return measure([sys.executable, "-m", "shardfit", "launch", *flags, *job], CAP_MIB)
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", RANKS, *job]
    return measure(command, env={"ACCELERATE_USE_CPU": "1", "MALLOC_MMAP_THRESHOLD_": "262144"})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", nargs="+", choices=["shardfit", "accelerate"], default=["shardfit", "accelerate"])
    parser.add_argument("--role", choices=["write", "train"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    if options.role:
        sys.exit(write() if options.role == "write" else train())
    if not PIPELINE.exists():
        subprocess.run([sys.executable, __file__, "--role", "write"], check=True)
    for side in options.sides:
        done = run(side)
        print(f"| {side} | {done.layout} | {done} | {done.result or done.output[-2000:]} |", flush=True)
