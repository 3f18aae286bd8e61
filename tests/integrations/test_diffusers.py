"""diffusers' models and pipelines: loading, sharding, exporting and rehearsing them."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.jobs import launch
from support.twins import same_as_ddp

import shardfit
from shardfit.checkpoint.export import export
from shardfit.fsdp.wrap_policy import find_units
from shardfit.integrations.diffusers.pretrained import patch_loading
from shardfit.lazy.lazy_tensor import unread_source
from shardfit.patching.patcher import Patcher

diffusers = pytest.importorskip("diffusers")
UNet = diffusers.UNet2DConditionModel


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    from support.diffusion import write_pipeline

    return write_pipeline(tmp_path_factory.mktemp("pipeline"))


def is_unread(model):
    return all(map(unread_source, model.parameters()))


def assert_same_weights(first, second):
    torch.testing.assert_close(dict(first.state_dict()), dict(second.state_dict()), rtol=0, atol=0, check_device=False)


def denoise(unet, device, seed=0):
    generator = torch.Generator().manual_seed(seed)
    latents, text = torch.randn(2, 4, 8, 8, generator=generator), torch.randn(2, 3, 16, generator=generator)
    return unet(latents.to(device), 5, text.to(device)).sample


def with_lora(unet):
    import peft

    unet.requires_grad_(False).add_adapter(peft.LoraConfig(r=2, lora_alpha=6, target_modules=["to_q", "to_v"]))
    return unet


@pytest.mark.parametrize("settings", [{}, {"torch_dtype": torch.bfloat16}, {"device_map": "cpu", "disable_mmap": True}])
@pytest.mark.parametrize("part", ["unet", "vae"])
def test_a_model_is_lazy_and_has_the_same_bits(pipeline, part, settings):
    torch.manual_seed(0)
    plain, after = diffusers.AutoModel.from_pretrained(str(pipeline / part), **settings), torch.get_rng_state()
    torch.manual_seed(0)
    lazy = shardfit.load(pipeline / part, **settings)
    assert type(lazy) is type(plain) and is_unread(lazy) and torch.equal(torch.get_rng_state(), after)
    assert_same_weights(lazy, plain)


def test_a_bin_file_with_old_names(pipeline, tmp_path):
    shutil.copy(pipeline / "vae/config.json", tmp_path)
    state = load_file(pipeline / "vae/diffusion_pytorch_model.safetensors")
    old = {name.replace(".to_q.", ".query."): value for name, value in state.items()}
    assert old.keys() != state.keys()
    torch.save(old, tmp_path / "diffusion_pytorch_model.bin")
    lazy = shardfit.load(tmp_path, diffusers.AutoencoderKL)
    assert is_unread(lazy)
    assert_same_weights(lazy, diffusers.AutoencoderKL.from_pretrained(tmp_path))


def test_a_pipeline_is_lazy_and_draws_the_same_image(pipeline):
    lazy = shardfit.load(pipeline, tokenizer=None)
    assert is_unread(lazy.unet) and is_unread(lazy.vae) and is_unread(lazy.text_encoder)
    settings = {"prompt_embeds": torch.ones(1, 3, 16), "num_inference_steps": 2, "guidance_scale": 1}
    images = [
        each(**settings, output_type="pt", generator=torch.Generator().manual_seed(0)).images
        for each in (lazy, diffusers.DiffusionPipeline.from_pretrained(pipeline, tokenizer=None))
    ]
    assert torch.equal(*images)


def test_what_cannot_be_lazy_is_loaded_with_a_note(pipeline, capsys):
    model = shardfit.load(pipeline / "vae", low_cpu_mem_usage=False)
    assert "because low_cpu_mem_usage is off" in capsys.readouterr().err
    assert {type(weight) for weight in model.parameters()} == {torch.nn.Parameter}
    assert_same_weights(model, diffusers.AutoencoderKL.from_pretrained(pipeline / "vae"))


def test_a_release_with_another_loader_is_not_patched(capsys):
    class ModelMixin:
        def _load_pretrained_model(self, model, state_dict): ...

    before = dict(vars(ModelMixin))
    for names in ({}, {"load_state_dict": print, "_determine_device_map": print}):
        with Patcher() as patcher:
            patch_loading(patcher, SimpleNamespace(ModelMixin=ModelMixin, **names))
            assert vars(ModelMixin) == before and "pip install --upgrade diffusers" in capsys.readouterr().err


def test_bad_input(pipeline, tmp_path):
    with pytest.raises(shardfit.UsageError, match="a pipeline takes no layout"):
        shardfit.load(pipeline, layout="zero3")
    shard = min(Path(shutil.copytree(pipeline / "unet", tmp_path / "unet")).glob("*.safetensors"))
    save_file(dict(list(load_file(shard).items())[1:]), shard)
    with pytest.raises(shardfit.CheckpointError, match="which no shard holds"):
        shardfit.load(shard.parent)
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(shardfit.CheckpointError, match="is truncated"):
        shardfit.load(shard.parent)


def test_the_units_of_a_unet_are_its_blocks_and_not_its_stages(pipeline):
    names = {type(unit.module).__name__ for unit in find_units(shardfit.load(pipeline / "unet")).units}
    assert {"BasicTransformerBlock", "ResnetBlock2D"} <= names and not any("Block2D" in n for n in names if "Up" in n)


@pytest.mark.on_ranks(2)
@pytest.mark.parametrize("layout", ["replicate", "zero3"])
def test_training_with_a_moving_average(pipeline, layout):
    from diffusers.training_utils import EMAModel

    def script(accelerator):
        unet = UNet.from_pretrained(pipeline, subfolder="unet").train()
        average = EMAModel(UNet.from_pretrained(pipeline, subfolder="unet").parameters(), foreach=True)
        unet.enable_gradient_checkpointing()
        assert is_unread(unet)
        unet, optimizer = accelerator.prepare(unet, torch.optim.SGD(unet.parameters(), lr=0.1))
        average.to(accelerator.device)
        for _ in range(2):
            accelerator.backward(loss := denoise(unet, accelerator.device, accelerator.process_index).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            average.step(unet.parameters())
            yield loss
        yield average.shadow_params

    same_as_ddp(script, layout)


@pytest.mark.on_ranks(2)
@pytest.mark.parametrize("has_lora", [False, True])
def test_export(pipeline, tmp_path, has_lora):
    accelerator, unet = shardfit.Accelerator(layout="zero3"), UNet.from_pretrained(pipeline / "unet")
    optimizer = torch.optim.SGD((with_lora(unet) if has_lora else unet).parameters(), lr=1)
    unet, optimizer = accelerator.prepare(unet, optimizer)
    accelerator.backward(denoise(unet, accelerator.device).square().mean())
    optimizer.step()
    with torch.no_grad():
        expected = denoise(unet, accelerator.device)
    accelerator.save_state(tmp_path / "state")
    if accelerator.is_main_process:
        export(tmp_path / "state", tmp_path / "out", 100_000, None)
        exported = UNet.from_pretrained(pipeline / "unet" if has_lora else tmp_path / "out")
        if has_lora:
            exported.load_lora_adapter(tmp_path / "out", prefix=None, weight_name="pytorch_lora_weights.safetensors")
        torch.testing.assert_close(denoise(exported.to(accelerator.device), accelerator.device), expected)
    accelerator.wait_for_everyone()


SCRIPT = """
import sys, torch, accelerate, diffusers
accelerator = accelerate.Accelerator()
pipeline = diffusers.DiffusionPipeline.from_pretrained(sys.argv[1], tokenizer=None)
unet, optimizer = accelerator.prepare(pipeline.unet, torch.optim.AdamW(pipeline.unet.parameters()))
for _ in range(2):
    with torch.no_grad():
        text = pipeline.text_encoder(torch.ones(2, 3, dtype=torch.long))[0]
        latents = pipeline.vae.encode(torch.ones(2, 3, 8, 8)).latent_dist.sample()
    accelerator.backward(unet(latents, 5, text).sample.square().mean())
    optimizer.step()
pipeline.save_pretrained(sys.argv[2])
"""


def test_a_rehearsal_needs_no_weights_and_saves_nothing(pipeline, tmp_path):
    configs = shutil.copytree(pipeline, tmp_path / "configs", ignore=shutil.ignore_patterns("*.safetensors"))
    (script := tmp_path / "train.py").write_text(SCRIPT)
    job = launch("--cpu", "--num_processes", "2", "--rehearse", "--json", script, configs, tmp_path / "out")
    assert job.returncode == 0, job.stderr
    assert json.loads(job.stdout)["verdict"] == "fits"
    assert not list(tmp_path.glob("out/**/*.*"))
