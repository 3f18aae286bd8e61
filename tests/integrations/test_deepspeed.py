"""What a DeepSpeed config means, against loops that spell it out."""

import copy

import pytest
import torch
from accelerate import DeepSpeedPlugin
from accelerate.utils.deepspeed import DummyOptim, DummyScheduler
from support.rank import start_afresh
from support.twins import PlainAccelerator, batches
from torch import nn

import shardfit

pytestmark = pytest.mark.on_ranks(2)
every_stage = pytest.mark.parametrize(("stage", "offload"), [(0, ""), (2, ""), (2, "optimizer"), (3, ""), (3, "param")])


def with_config(stage=2, offload="", settings=None, **config):
    start_afresh()
    zero = {"stage": stage, **({f"offload_{offload}": {"device": "cpu"}} if offload else {})}
    plugin = DeepSpeedPlugin(hf_ds_config={"zero_optimization": zero, **config})
    return shardfit.Accelerator(deepspeed_plugin=plugin, **settings or {})


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(7, 9), nn.Tanh(), nn.Linear(9, 3))


def loss_of(model, x):
    return (model(x).float() - 1).square().mean()


def weights_of(accelerator, model):
    return {name: value.cpu() for name, value in accelerator.get_state_dict(model).items()}


@every_stage
def test_backward_accumulates_clips_steps_and_zeroes(stage, offload):
    def train(accelerator, spelt_out):
        model, norms = net(), []
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01, eps=0.01))
        for x in batches(accelerator, (4, 7), steps=6):
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, x))
                if accelerator.sync_gradients:
                    norms.append(float(accelerator.clip_grad_norm_(model.parameters(), 0.2 if spelt_out else 1e-3)))
                if spelt_out:
                    optimizer.step()
                    optimizer.zero_grad()
        return norms, weights_of(accelerator, model), model

    *expected, _ = train(PlainAccelerator(gradient_accumulation_steps=2), spelt_out=True)
    accelerator = with_config(stage, offload, gradient_clipping=0.2, gradient_accumulation_steps=2)
    *actual, model = train(accelerator, spelt_out=False)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)
    assert accelerator.layout_of(model) == {0: "replicate", 2: "zero2", 3: "zero3"}[stage]
    assert accelerator.distributed_type in ("MULTI_CPU", "MULTI_GPU")


@every_stage
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_masters_add_up_steps_too_small_for_16_bits(stage, offload, precision, tmp_path):
    def train(steps, saved=None):
        accelerator = with_config(
            stage, offload, gradient_clipping=0, **{precision: {"enabled": True, "loss_scale": 8}}
        )
        model = nn.Linear(1, 3, bias=False)
        nn.init.ones_(model.weight)
        model, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=2**-13))
        if saved:
            accelerator.load_state(saved)
        for _ in range(steps):
            accelerator.backward(model(torch.ones(1, device=accelerator.device)).sum())
        accelerator.save_state(tmp_path / str(steps))
        accelerator.wait_for_everyone()
        return weights_of(accelerator, model)["weight"]

    train(1)
    weight = train(31, saved=tmp_path / "1")
    assert weight.dtype == {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    assert weight.flatten().tolist() == [1 - 2**-8] * 3


def test_a_write_to_a_weight_reaches_its_master():
    accelerator = with_config(3, bf16={"enabled": True})
    model = nn.Linear(1, 2, bias=False)
    model, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.5))
    for _ in range(2):
        model.module.load_state_dict({"weight": torch.tensor([[4.0], [8.0]])})
        accelerator.backward(model(torch.ones(1, device=accelerator.device))[0])
    assert weights_of(accelerator, model)["weight"].flatten().tolist() == [3.5, 8]


@every_stage
def test_an_overflow_on_one_rank_skips_the_step_and_the_schedule(stage, offload):
    fp16 = {"enabled": True, "initial_scale_power": 10, "loss_scale_window": 2}
    accelerator = with_config(stage, offload, fp16=fp16, gradient_clipping=0)
    model = nn.Linear(1, 2, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    model, optimizer, schedule = accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 9))
    seen = []
    for size in (999, 999, 1, 1, 1):
        accelerator.backward(
            model(torch.ones(1, device=accelerator.device))[0] * (size if accelerator.process_index else 1)
        )
        schedule.step()
        seen.append((accelerator.optimizer_step_was_skipped, optimizer.param_groups[0]["loss_scale"]["scale"]))
    assert seen == [(True, 1024), (True, 512), (False, 512), (False, 512), (False, 1024)]
    assert weights_of(accelerator, model)["weight"].flatten().tolist() == [-3, 0]
    assert schedule.scheduler.last_epoch == 3 * accelerator.num_processes


@pytest.mark.parametrize("stage", [0, 3])
def test_gradients_are_reduced_in_the_configs_type(stage):
    accelerator = with_config(stage, communication_data_type="bf16", gradient_clipping=0)
    model = nn.Linear(1, 2, bias=False)
    nn.init.zeros_(model.weight)
    model, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1))
    accelerator.backward(model(torch.tensor([1 + 2**-10], device=accelerator.device)).sum())
    assert weights_of(accelerator, model)["weight"].flatten().tolist() == [-1, -1]


def test_stand_ins_become_the_configs_optimizer_and_schedule():
    autos = dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto")
    accelerator = with_config(
        3,
        optimizer={"type": "Adam", "params": {"lr": "auto", "weight_decay": "auto", "betas": [0.8, 0.9]}},
        scheduler={"type": "WarmupDecayLR", "params": {**autos, "warmup_type": "linear"}},
        train_micro_batch_size_per_gpu="auto",
        train_batch_size="auto",
    )
    model = net()
    stand_in = DummyOptim(model.parameters(), lr=0.1, weight_decay=0.5)
    loader = torch.utils.data.DataLoader(torch.randn(36, 7), batch_size=3)
    model, optimizer, loader, schedule = accelerator.prepare(model, stand_in, loader, DummyScheduler(stand_in, 12, 2))
    rates, start = [], copy.deepcopy(weights_of(accelerator, model))
    for x in loader:
        rates += schedule.get_last_lr()
        accelerator.backward(loss_of(model, x))
        optimizer.step()
        schedule.step()
    assert rates == pytest.approx([0, 0, 0.05, 0.1, 0.075, 0.05])
    assert type(optimizer.optimizer) is torch.optim.AdamW
    assert (optimizer.defaults["weight_decay"], tuple(optimizer.defaults["betas"])) == (0.5, (0.8, 0.9))
    assert accelerator.state.deepspeed_plugin.deepspeed_config["train_batch_size"] == 6
    assert not torch.equal(weights_of(accelerator, model)["0.weight"], start["0.weight"])


def test_a_script_may_change_the_config_until_prepare():
    accelerator = with_config(2, bf16={"enabled": "auto"}, settings={"mixed_precision": "bf16"})
    accelerator.state.deepspeed_plugin.deepspeed_config["zero_optimization"]["stage"] = 3
    model = accelerator.prepare(net())
    assert (accelerator.layout_of(model), accelerator.mixed_precision) == ("zero3", "bf16")
    assert model(torch.ones(7, device=accelerator.device)).dtype == torch.bfloat16


def test_a_larger_layout_keeps_the_configs_precision():
    accelerator = with_config(0, bf16={"enabled": True}, settings={"layout": "zero3"})
    model = net()
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    accelerator.backward(loss_of(model, torch.ones(7, device=accelerator.device)))
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}
    assert {state["exp_avg"].dtype for state in optimizer.state.values()} == {torch.float32}


@pytest.mark.parametrize("stage", [0, 2])
def test_ranks_may_use_different_weights_and_the_model_passes_on_its_attributes(stage):
    class Heads(nn.Module):
        note = "the model's own"

        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(2))

        def forward(self, rank):
            return 4 * self.b.sum() if rank else 2 * self.a.sum()

    accelerator, model = with_config(stage, gradient_clipping=0), Heads()
    model, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1))
    accelerator.backward(model(accelerator.process_index))
    assert [weight.tolist() for weight in weights_of(accelerator, model).values()] == [[-1, -1], [-2, -2]]
    assert model.note == "the model's own"


def test_inputs_keep_their_precision_up_to_a_layer():
    accelerator, model, seen = with_config(bf16={"enabled": True}), net(), []
    model.register_forward_hook(lambda _, inputs, output: seen.append((inputs[0][0].item(), output.dtype)))
    accelerator.prepare(model)(torch.full((7,), 1001.0, device=accelerator.device))
    assert seen == [(1001, torch.bfloat16)]


def test_contradictions_name_both_sides():
    with pytest.raises(shardfit.UsageError, match="steps one optimizer, and the script prepares a second"):
        with_config().prepare(*(torch.optim.SGD(net().parameters()) for _ in range(2)))
    with pytest.raises(shardfit.UsageError, match=r"mixed_precision fp16 contradicts bf16\.enabled"):
        with_config(bf16={"enabled": True}, settings={"mixed_precision": "fp16"})
    with pytest.raises(shardfit.UsageError, match="has the optimizer AdamW, and the script prepares SGD"):
        with_config(optimizer={"type": "AdamW"}).prepare(torch.optim.SGD(net().parameters()))
    with pytest.raises(shardfit.UsageError, match="no `optimizer` section"):
        with_config().prepare(DummyOptim(net().parameters()))
    with pytest.raises(shardfit.UsageError, match="did you mean nvme"):
        DeepSpeedPlugin(zero_stage=3, offload_param_device="nvm")
