"""bitsandbytes' optimizers, whose state is quantized in blocks and whose kernels take a weight's memory."""

import pytest
import torch
from support.trainers import ROWS, settings
from support.twins import PlainAccelerator, batches, same_as_ddp
from torch import nn
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import shardfit
from shardfit.fsdp import local_shards
from shardfit.integrations import bitsandbytes

pytestmark = pytest.mark.on_ranks(2)


def make_model():
    """The ranks' rows are whole blocks, or are not; are too few for 8 bits, though the weight is not; or are none."""
    sizes = [32, 128, 64, 65, 1]
    layers = [nn.Linear(*sizes[number : number + 2]) for number in range(4)]
    return nn.Sequential(*(part for layer in layers for part in (nn.Tanh(), layer)))


def start(accelerator, name, model=None, **options):
    model = model or make_model()
    optimizer = getattr(pytest.importorskip("bitsandbytes").optim, name)(model.parameters(), lr=0.003, **options)
    return accelerator.prepare(model, optimizer)


def train(accelerator, model, optimizer, steps=3, width=32):
    for x in batches(accelerator, (4, width), steps):
        accelerator.backward(loss := (model(x) - 1).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        yield loss


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("AdamW8bit", "PagedAdamW32bit", "Lion8bit", "RMSprop8bit", "Adagrad8bit")),
        *((name, {}) for name in ("LAMB", "AdEMAMix8bit", "PagedAdEMAMix32bit")),
        *((name, {"momentum": 0.9}) for name in ("SGD8bit", "LARS")),
    ],
)
def test_the_weights_and_the_state_dict_are_ddps(name, options):
    def script(accelerator):
        model, optimizer = start(accelerator, name, **options)
        yield from train(accelerator, model, optimizer)
        yield model.state_dict(), optimizer.state_dict()["state"]

    same_as_ddp(script, "zero3")


@pytest.mark.parametrize("layout", ["replicate", "zero3"])
def test_offload_keeps_the_result_and_the_overrides(layout):
    manager = pytest.importorskip("bitsandbytes").optim.GlobalOptimManager.get_instance()

    def script(accelerator):
        manager.initialize()
        model = make_model().to(accelerator.device)
        manager.register_module_override(model[1], "weight", {"optim_bits": 32})
        manager.override_config(model[3].weight, "optim_bits", 32)
        model, optimizer = start(accelerator, "AdamW8bit", model)
        yield from train(accelerator, model, optimizer)
        yield model.state_dict(), optimizer.state_dict()["state"]
        manager.initialize()

    same_as_ddp(script, layout, ours={"offload": "cpu"})


def test_each_rank_holds_half_of_the_state_in_8_bits():
    accelerator = shardfit.Accelerator(layout="zero3")
    model, optimizer = start(accelerator, "PagedAdamW8bit", nn.Linear(256, 1024, bias=False))
    list(train(accelerator, model, optimizer, 2, width=256))
    (state,) = optimizer.state.values()
    held = {
        name: local_shards.held(value).nbytes for name, value in state.items() if name.startswith(("state", "absmax"))
    }
    assert held == {"state1": 2**17, "state2": 2**17, "absmax1": 2**11, "absmax2": 2**11}
    assert getattr(local_shards.held(state["state1"]), "is_paged", False) == (accelerator.device.type == "cuda")


@pytest.mark.parametrize("name", ["AdamW8bit", "AdEMAMix8bit"])
@pytest.mark.parametrize(("first", "then"), [("zero3", "zero3"), ("zero2", "replicate"), (None, "zero3")])
def test_resuming(name, first, then, tmp_path):
    accelerator = shardfit.Accelerator(layout=first) if first else PlainAccelerator()
    model, optimizer = start(accelerator, name)
    list(train(accelerator, model, optimizer))
    accelerator.save_state(tmp_path)
    accelerator.wait_for_everyone()
    expected = list(train(accelerator, model, optimizer))

    accelerator = shardfit.Accelerator(layout=then)
    model, optimizer = start(accelerator, name)
    accelerator.load_state(tmp_path)
    torch.testing.assert_close(list(train(accelerator, model, optimizer)), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", ["adamw_bnb_8bit", "paged_adamw_8bit", "lion_8bit", "ademamix_8bit"])
def test_trainers_names_train_and_resume(name, checkpoints, tmp_path):
    manager = pytest.importorskip("bitsandbytes").optim.GlobalOptimManager.get_instance()

    def losses(layout, resume=None):
        arguments = TrainingArguments(**settings(tmp_path / layout, layout, optim=name, max_steps=4))
        model = AutoModelForCausalLM.from_pretrained(checkpoints / "llama", dtype=torch.float32)
        trainer = Trainer(model, arguments, train_dataset=ROWS)
        trainer.train(resume and str(tmp_path / resume / "checkpoint-2"))
        manager.initialize()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    expected = losses("replicate")
    assert losses("zero3") == pytest.approx(expected, abs=1e-4)
    assert losses("zero2", resume="zero3") == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("kind", ["AdamW8bit", "AdEMAMix8bit", "Lion32bit"])
def test_the_state_that_auto_counts_is_the_state_that_a_step_makes(kind):
    weights = [nn.Parameter(torch.ones(shape, dtype=torch.bfloat16)) for shape in ((100, 100), (7,))]
    optimizer = getattr(pytest.importorskip("bitsandbytes").optim, kind)(weights)
    counted = bitsandbytes.weight_states(optimizer)
    sum(weight.sum() for weight in weights).backward()
    optimizer.step()
    for weight in weights:
        made = [value for name, value in optimizer.state[weight].items() if name.startswith(("state", "absmax"))]
        assert counted[id(weight)].size == sum(value.nbytes for value in made)
