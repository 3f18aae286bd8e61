"""The step on offloaded state, which goes a piece at a time, against torch's own on whole weights."""

from unittest import mock

import pytest
import torch
from accelerate import DeepSpeedPlugin
from support.nets import Net, square, train
from support.rank import start_afresh
from support.twins import batches, same_as_ddp
from torch import nn

import shardfit
from shardfit.train import host_step

pytestmark = pytest.mark.on_ranks(2)
OFFLOAD = {"offload": "cpu"}
OPTIMIZERS = [
    ("AdamW", {"amsgrad": True, "maximize": True}),
    ("Adam", {"weight_decay": 0.1, "foreach": True}),
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("RMSprop", {"centered": True, "momentum": 0.5}),
    *((name, {}) for name in ("Adamax", "NAdam", "RAdam", "Adagrad", "Adadelta")),
]


@pytest.fixture(autouse=True)
def small_pieces():
    with mock.patch.multiple(host_step, PIECE=16, GPU_PIECE=16):
        yield


def with_config(stage, offload):
    start_afresh()
    zero = {"stage": stage, **({"offload_optimizer": {"device": "cpu"}} if offload else {})}
    config = {"zero_optimization": zero, "bf16": {"enabled": True}, "gradient_clipping": 0.1}
    return shardfit.Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config))


@pytest.mark.parametrize("layout", ["replicate", "zero3"])
def test_every_elementwise_optimizer_and_its_state(layout):
    def script(accelerator):
        model = Net()
        del model.blocks[1:]
        model.extra = nn.Parameter(torch.ones(1, 20))  # of which one rank has no rows
        model.head.weight.data = model.head.weight.data.t().contiguous().t()
        model.register_forward_hook(lambda module, args, output: output * module.extra.mean())
        model = accelerator.prepare(model)
        for name, options in OPTIMIZERS:
            settings = {"lr": 0.01, **({} if name == "SGD" else {"eps": 0.01}), **options}
            optimizer = accelerator.prepare(getattr(torch.optim, name)(model.parameters(), **settings))
            for x in batches(accelerator, (4, 7), steps=2):
                accelerator.backward(square(model, x))
                optimizer.step()
                optimizer.zero_grad()
            yield model.state_dict(), optimizer.state_dict()["state"]

    same_as_ddp(script, layout, ours=OFFLOAD)


@pytest.mark.parametrize("layout", ["replicate", "zero3"])
def test_hooks_a_closure_and_writes_between_steps(layout):
    def script(accelerator):
        model, seen = Net(), []
        inner = torch.optim.AdamW(model.parameters(), lr=0.01, eps=0.01)
        inner.register_step_post_hook(lambda *_: seen.append(head.weight.detach().clone()))
        head = model.head
        model, _ = accelerator.prepare(model, inner)

        def triple(*_):
            head.weight.grad.mul_(3)

        inner.register_step_pre_hook(triple)
        for x in batches(accelerator, (4, 7)):

            def closure(x=x):
                accelerator.backward(loss := square(model, x + 1))
                return loss

            inner.zero_grad()
            accelerator.backward(square(model, x))
            yield inner.step(closure)
            head.weight.data.mul_(0.5)
            with torch.no_grad():
                head.bias[0] = 2
        yield seen, model.state_dict()

    same_as_ddp(script, layout, ours=OFFLOAD)


def test_16_bit_weights_get_the_same_masters_as_without_offload():
    def halve(model):
        model.module.head.weight.data.mul_(0.5)

    def run(offload):
        accelerator, made = with_config(2, offload), []

        def make(model):
            made.append(torch.optim.AdamW(model.parameters(), lr=1e-3, eps=0.01))
            return made[0]

        list(train(accelerator, make=make, after_step=halve))
        return [
            {name: v.clone().cpu() for name, v in state.items()} for state in made[0].state_dict()["state"].values()
        ]

    torch.testing.assert_close(run(True), run(False), atol=1e-6, rtol=1e-5)


def test_a_step_compares_only_the_weights_that_were_written():
    accelerator, model = with_config(2, offload=True), nn.Linear(3, 4)
    model, _ = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    compared = []
    for step, x in enumerate(batches(accelerator, (4, 3), steps=4)):
        if step == 2:
            model.module.bias.data.add_(1)
        with mock.patch.object(host_step, "_take_writes", wraps=host_step._take_writes) as take_writes:
            accelerator.backward(square(model, x))
        compared.append(take_writes.call_count)
    assert compared[1:] == [0, 1, 0]


@pytest.mark.parametrize("layout", ["replicate", "zero3"])
def test_a_loss_scaler_with_fused_optimizers_of_which_one_has_no_gradients(layout):
    def script(accelerator):
        model, idle = accelerator.prepare(Net(), nn.Linear(3, 4))
        made = [torch.optim.AdamW(each.parameters(), lr=0.01, eps=0.01, fused=True) for each in (model, idle)]
        accelerator.prepare(*made)
        scaler = torch.amp.GradScaler(accelerator.device.type, init_scale=64)
        for x, factor in zip(batches(accelerator, (4, 7), steps=3), (1, torch.inf, 1), strict=True):
            scaler.scale(square(model, x) * factor).backward()
            for optimizer in made:
                scaler.step(optimizer)
                optimizer.zero_grad()
            scaler.update()
        yield scaler.get_scale(), model.state_dict()

    same_as_ddp(script, layout, ours=OFFLOAD)


def test_the_step_takes_the_cores_that_the_launcher_has_left_it():
    accelerator, model, threads = shardfit.Accelerator(layout="replicate", **OFFLOAD), nn.Linear(3, 3), set()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    accelerator.backward(model(torch.ones(3, device=accelerator.device)).sum())
    with (
        mock.patch.dict("os.environ", SHARDFIT_OFFLOAD_THREADS="2"),
        mock.patch.object(host_step, "_step_piece", lambda *_: threads.add(torch.get_num_threads())),
        mock.patch.object(torch, "get_num_threads", lambda: counts[-1]),
        mock.patch.object(torch, "set_num_threads", (counts := [1]).append),
    ):
        optimizer.step()
    assert (threads, counts) == ({2}, [1, 2, 1])


def test_two_weights_that_share_their_memory_are_refused():
    accelerator = shardfit.Accelerator(layout="replicate", **OFFLOAD)
    first, second = layers = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model, optimizer = accelerator.prepare(layers, torch.optim.SGD(layers.parameters(), lr=0.1))
    second.weight.data = first.weight.data
    accelerator.backward(model(torch.ones(3, device=accelerator.device)).sum())
    with pytest.raises(shardfit.ShardfitError, match="share their memory"):
        optimizer.step()
