"""Tiny seeded models of diffusers."""

import diffusers
import torch
import transformers


def tiny_unet():
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=16,
        attention_head_dim=2,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
    )


def tiny_text_encoder():
    sizes = {"hidden_size": 16, "intermediate_size": 23, "num_attention_heads": 2, "num_hidden_layers": 2}
    tokens = {"vocab_size": 99, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1}
    return transformers.CLIPTextModel(transformers.CLIPTextConfig(**sizes, **tokens))


def write_pipeline(folder):
    """Stable Diffusion's parts, without a tokenizer. The U-Net has several shards."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        vae = diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2, sample_size=8)
        scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
        parts = vae, tiny_text_encoder(), None, tiny_unet(), scheduler, None, None
        pipeline = diffusers.StableDiffusionPipeline(*parts, requires_safety_checker=False)
    pipeline.save_pretrained(folder, max_shard_size="100KB")
    return folder
