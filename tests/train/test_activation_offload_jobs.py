"""`--offload-activations` on real models and ranks: DDP's gradients, and the blocks' inputs really leave."""

import weakref

import pytest
import torch
from support.models import tiny_config
from support.twins import batches, same_as_ddp
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

import shardfit
from shardfit.spec.errors import UsageError
from shardfit.train.block_calls import find_blocks

pytestmark = pytest.mark.on_ranks(2)
T5 = {"d_ff": 47, "d_kv": 8, "num_decoder_layers": 2, "decoder_start_token_id": 0}


@pytest.mark.parametrize(
    ("family", "layout", "checkpointing", "where"),
    [
        ("llama", "replicate", None, "disk"),
        ("llama", "zero3", "non-reentrant", "disk"),
        ("llama", "zero3", "reentrant", "disk"),
        ("t5", "zero2", None, "cpu"),
        ("t5", "zero3", "non-reentrant", "disk"),
    ],
)
def test_the_same_gradients_without_the_inputs(family, layout, checkpointing, where, tmp_path):
    def script(accelerator):
        kind, changes = (AutoModelForSeq2SeqLM, T5) if family == "t5" else (AutoModelForCausalLM, {})
        model = kind.from_config(tiny_config(family, attention_dropout=0.1, use_cache=False, **changes)).train()
        if checkpointing:
            enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
            enable({"use_reentrant": checkpointing == "reentrant"})
        inputs = []
        for block in find_blocks(model):
            block.register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage())))
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
        moves = isinstance(accelerator, shardfit.Accelerator) and (where == "disk" or accelerator.device.type == "cuda")
        for tokens in batches(accelerator, (2, 32), steps=2, tokens=True):
            inputs.clear()
            loss = model(input_ids=tokens, labels=tokens).loss
            assert not moves or all(each() is None for each in inputs[:-1]), [each() is None for each in inputs]
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            yield loss
        yield model.state_dict()

    same_as_ddp(script, layout, ours={"offload_activations": where, "offload_dir": tmp_path})
    assert not list(tmp_path.iterdir())


def test_the_scripts_folder_is_checked(tmp_path):
    with pytest.raises(UsageError, match="disk needs a folder"):
        shardfit.Accelerator(offload_activations="disk")
    with pytest.raises(UsageError, match=r"gone does not exist.*Accelerator\(offload_dir="):
        shardfit.Accelerator(offload_dir=tmp_path / "gone")
