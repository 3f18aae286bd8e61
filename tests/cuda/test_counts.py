"""What a rank asks of CUDA and NCCL. Only emulated GPUs count that, so these tests skip on real ones."""

from typing import NamedTuple

import pytest
import torch
from accelerate import DeepSpeedPlugin
from accelerate.utils import DistributedDataParallelKwargs, GradScalerKwargs
from support.nets import Block, Net, host_exchanges
from support.rank import start_afresh
from support.twins import PlainAccelerator, batches, every_sharded_layout

import shardfit

# Each step would read the full copies that an earlier test's model still has.
pytestmark = [pytest.mark.gpu, pytest.mark.empty_gpus]
UNITS, BLOCKS = 4, 3  # of Net. Its one scalar weight stays whole, and has an all-reduce of its own
# A gathering and a reduction for each unit. zero3 gathers the blocks again for the backward pass.
COLLECTIVES = {"replicate": 1, "zero2": 2 * UNITS + 1, "zero3": 2 * UNITS + BLOCKS + 1}
every_layout = pytest.mark.parametrize("layout", COLLECTIVES)


class Step(NamedTuple):
    nccl_collectives: int
    blocking_host_to_device: int = 0
    blocking_device_to_host: int = 0
    device_synchronisations: int = 0
    stream_synchronisations: int = 0


def report():
    return pytest.importorskip("emulated_gpu.report", reason="only emulated GPUs count: make test-cuda").snapshot()


def assert_step(accelerator, expected, clip=False):
    """Each step after the first two, in which DDP sorts its buckets and the optimizer makes its state."""
    model, steps = Net(), []
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    for x in batches(accelerator, (4, 7), steps=4):
        before = report()
        accelerator.backward(model(x).square().mean())
        if clip:
            accelerator.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        after = report()
        steps.append(Step(*(after[name] - before[name] for name in Step._fields)))
    assert steps[2:] == [expected] * 2, steps


@pytest.mark.on_ranks(2)
@every_layout
@pytest.mark.parametrize("settings", [{}, {"mixed_precision": "bf16"}, {"recompute": "all"}], ids=str)
def test_the_host_never_waits_in_a_step(layout, settings):
    assert_step(shardfit.Accelerator(layout=layout, **settings), Step(COLLECTIVES[layout]))


@pytest.mark.on_ranks(2)
@pytest.mark.parametrize("offload", ["none", "cpu"])
def test_waits_do_not_grow_with_the_depth_where_ranks_may_differ(offload):
    def waits(blocks):
        start_afresh()
        handlers = [DistributedDataParallelKwargs(find_unused_parameters=True)]
        accelerator = shardfit.Accelerator(layout="zero3", offload=offload, kwargs_handlers=handlers)
        model = torch.nn.Sequential(*(Block() for _ in range(blocks)))
        model._no_split_modules = ["Block"]
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.01))
        for x in batches(accelerator, (4, 7), steps=2):
            before, exchanges = report(), host_exchanges()
            accelerator.backward(model(x).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        counts = {name: report()[name] - before[name] for name in Step._fields[1:]}
        return counts, host_exchanges() - exchanges

    assert waits(4) == waits(32)


@pytest.mark.on_ranks(4, nodes=2)
def test_hybrid_adds_an_all_reduce_for_each_unit_and_scalar():
    assert_step(shardfit.Accelerator(layout="hybrid"), Step(COLLECTIVES["zero3"] + UNITS + 1))


@pytest.mark.on_ranks(2)
@every_layout
def test_clipping_needs_one_collective_over_shards(layout):
    assert_step(shardfit.Accelerator(layout=layout), Step(COLLECTIVES[layout] + (layout != "replicate")), clip=True)


@pytest.mark.on_ranks(2)
@every_layout
def test_fp16_waits_once_for_the_overflow_flag_as_accelerate_does(layout):
    settings = {"mixed_precision": "fp16", "kwargs_handlers": [GradScalerKwargs(init_scale=2.0)]}
    assert_step(PlainAccelerator(**settings), Step(1, blocking_device_to_host=1))
    start_afresh()
    expected = Step(COLLECTIVES[layout] + (layout != "replicate"), blocking_device_to_host=1)
    assert_step(shardfit.Accelerator(layout=layout, **settings), expected)


@pytest.mark.on_ranks(2)
@every_sharded_layout
def test_offload_waits_only_for_the_scalar_weight(layout):
    assert_step(shardfit.Accelerator(layout=layout, offload="cpu"), Step(COLLECTIVES[layout], 1, 1))


@pytest.mark.on_ranks(2)
@pytest.mark.parametrize("offload", ["optimizer", "param", "replicate"])
def test_the_waits_of_an_offloaded_step_do_not_grow_with_the_depth(offload):
    """Each step accumulates two batches. Under a DeepSpeed config it clips too."""

    def waits(blocks):
        start_afresh()
        settings = {"layout": "replicate", "offload": "cpu"}
        if offload != "replicate":
            config = {"zero_optimization": {"stage": 3, f"offload_{offload}": {"device": "cpu"}}}
            settings = {"deepspeed_plugin": DeepSpeedPlugin(hf_ds_config={**config, "bf16": {"enabled": True}})}
        accelerator = shardfit.Accelerator(gradient_accumulation_steps=2, **settings)
        model = torch.nn.Sequential(*(torch.nn.Linear(7, 7) for _ in range(blocks)))
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        counts = []
        for x in batches(accelerator, (4, 7), steps=4):
            counts.append(report())
            with accelerator.accumulate(model):
                accelerator.backward(model(x).square().mean())
                optimizer.step()
                optimizer.zero_grad()
        return {name: report()[name] - counts[2][name] for name in Step._fields[1:]}

    assert waits(32) == waits(4)


@pytest.mark.on_ranks(2)
@every_layout
def test_each_rank_has_a_context_on_its_own_gpu_alone(layout, tmp_path):
    accelerator, model = shardfit.Accelerator(layout=layout), Net()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    (x,) = batches(accelerator, (4, 7), steps=1)
    accelerator.backward(model(x).sum())
    optimizer.step()
    accelerator.save_state(tmp_path / "state")
    accelerator.load_state(tmp_path / "state")
    accelerator.save_model(model, tmp_path / "model")
    if accelerator.is_main_process:  # the other rank's thread serves its shards
        torch.save(accelerator.unwrap_model(model).state_dict(), tmp_path / "weights.pt")
        with torch.no_grad():
            accelerator.unwrap_model(model)(x)
    accelerator.wait_for_everyone()
    assert (report()["gpu"], report()["contexts"]) == (accelerator.device.index, [accelerator.device.index]), report()
