"""`auto` for each forward pass, and the settings of single blocks."""

import contextlib
import copy
import gc
import io
import random
import weakref
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
from accelerate import DistributedDataParallelKwargs
from support.models import tiny_config
from support.plans import MIB, benchmark
from support.twins import same_as_ddp
from torch import nn
from transformers import AutoModelForCausalLM

import shardfit
from shardfit.distributed.context import context
from shardfit.memory.applicability import NamedTechniques
from shardfit.memory.budgets import Budgets
from shardfit.memory.per_pass.block_costs import BlockCost
from shardfit.memory.per_pass.schedule import Allowed, RestOfPass, Upcoming
from shardfit.spec.errors import UsageError
from shardfit.train.block_calls import PLAIN

LAYERS = 6


def llama(**settings):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(tiny_config(num_hidden_layers=LAYERS, **settings)).train()


def count_runs(model):
    runs = Counter()
    for index, block in enumerate(model.model.layers):
        block.self_attn.register_forward_pre_hook(lambda *_, index=index: runs.update([index]))
    return runs


def recomputed(runs):
    found = [index for index, count in sorted(runs.items()) if count > 1]
    runs.clear()
    return found


def step(model, shape, device="cpu"):
    tokens = torch.randint(2, 500, shape, generator=torch.Generator().manual_seed(1)).to(device)
    model.zero_grad()
    torch.manual_seed(2)
    (loss := model(tokens, labels=tokens, use_cache=False).loss).backward()
    return loss.detach()


def peak_of(model, shape, device):
    """Above what was held before."""
    model.zero_grad()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step(model, shape, device)
        return torch.cuda.max_memory_allocated() - before
    with benchmark("forecast_cpu")["allocator_peak"]() as peak:
        step(model, shape, device)
    return peak[0]


def assert_same_gradients(model, plain):
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-5)


@pytest.mark.on_ranks(1)
@pytest.mark.empty_gpus
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("part", [0.7, 0.45])
def test_a_late_long_batch_gets_what_it_needs_and_short_ones_nothing(attention, part):
    device = shardfit.Accelerator().device
    plain = llama(attn_implementation=attention, attention_dropout=0.1 * (attention == "eager")).to(device)
    model, long = copy.deepcopy(plain), (8, 128)
    budget = int(part * peak_of(plain, long, device))
    held = torch.cuda.memory_allocated() if device.type == "cuda" else sum(w.nbytes for w in model.parameters())
    model = shardfit.Accelerator(device_memory=held + budget).prepare(model)
    runs = count_runs(model)
    with contextlib.redirect_stderr(io.StringIO()) as said:
        for _ in range(2):
            step(model, (2, 12), device)
            assert not recomputed(runs) and not said.getvalue()
        assert peak_of(model, long, device) <= budget
        assert 0 < len(recomputed(runs)) < LAYERS + (part < 0.5)
        assert_same_gradients(model, plain)
        step(model, long, device)
        first = recomputed(runs)
        assert first == list(range(len(first)))
        step(model, (2, 12), device)
        assert not recomputed(runs)
    lines = [line for line in said.getvalue().splitlines() if "overrides" in line]
    assert "a forward pass of 8 x 128" in said.getvalue()
    assert len(lines) == len(set(lines)) and any("recomputed (--recompute none overrides)" in line for line in lines)


@pytest.mark.on_ranks(2)
@pytest.mark.parametrize(
    ("layout", "own_checkpoints"), [("replicate", True), ("zero2", None), ("zero2", False), ("zero3", None)]
)
def test_one_rank_alone_may_turn_everything_on_in_one_step(layout, own_checkpoints, tmp_path):
    def script(accelerator):
        model = llama(vocab_size=2000, tie_word_embeddings=True, attention_dropout=0.1)
        if own_checkpoints is not None:
            model.gradient_checkpointing_enable({"use_reentrant": own_checkpoints})
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
        for number in range(3):
            is_short = number == 1 and accelerator.is_last_process
            with (
                mock.patch.object(Budgets, "free", return_value=0 if is_short else 2**40),
                mock.patch("shardfit.memory.free_memory._FRESH_SECONDS", -1),
                contextlib.redirect_stderr(io.StringIO()) as said,
            ):
                yield step(model, (4, 96), accelerator.device)
            if isinstance(accelerator, shardfit.Accelerator):
                assert ("chunked" in said.getvalue()) == ("offloaded" in said.getvalue()) == is_short
            optimizer.step()
        yield accelerator.unwrap_model(model).state_dict()

    handlers = [DistributedDataParallelKwargs(find_unused_parameters=layout == "zero3" and own_checkpoints is None)]
    same_as_ddp(script, layout, tolerance=1e-4, ours={"offload_dir": tmp_path}, kwargs_handlers=handlers)


def test_the_first_of_two_forward_passes_leaves_room_for_the_second():
    def two_passes(model, shape):
        tokens = torch.ones(shape, dtype=torch.long)
        model.zero_grad()
        with benchmark("forecast_cpu")["allocator_peak"]() as peak:
            sum(model(tokens, labels=tokens, use_cache=False).loss for _ in range(2)).backward()
        return peak[0]

    model = llama()
    budget = int(0.55 * two_passes(model, (8, 128)))
    model = shardfit.Accelerator(device_memory=budget + sum(w.nbytes for w in model.parameters())).prepare(model)
    two_passes(model, (2, 12))
    assert two_passes(model, (8, 128)) <= budget


def test_named_techniques_are_obeyed():
    settings = {"recompute": 2, "tile": "none", "logits": "whole"}
    model = shardfit.Accelerator(device_memory=2 * MIB, layout="replicate", **settings).prepare(llama())
    runs = count_runs(model)
    assert torch.equal(step(model, (8, 128)), step(llama(), (8, 128)))
    assert recomputed(runs) == [0, 1]


def test_a_block_that_writes_to_its_input_is_not_recomputed():
    def network():
        torch.manual_seed(0)
        blocks = (nn.Sequential(nn.ReLU(inplace=True), nn.Linear(32, 256), nn.Linear(256, 32)) for _ in range(4))
        return nn.Sequential(nn.Linear(32, 32), *blocks)

    plain, model = network(), shardfit.Accelerator(device_memory=2 * MIB).prepare(network())
    for each in (plain, model):
        for rows in (4096, 4, 4096):
            each(torch.ones(rows, 32)).sum().backward()
    assert_same_gradients(model, plain)


class Stateful(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
        self.scale, self.generator, self.own = {"default": 1.0}, np.random.default_rng(0), torch.Generator()
        self.register_buffer("average", torch.ones(8))
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, rows):
        self.average = 0.5 * self.average + rows.detach().mean(0)
        self.calls += 1
        noise = random.random() + np.random.rand() + self.generator.random() + torch.rand((), generator=self.own)
        return super().forward(rows * self.average * self.scale["default"] * noise + self.calls.item())


def test_a_recomputation_sees_the_state_of_its_first_run_and_leaves_no_trace():
    def run(accelerator):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        model = accelerator.prepare(nn.Sequential(Stateful(), Stateful()))
        other = {name: (2 * weight).detach().requires_grad_() for name, weight in model.named_parameters()}
        for block in model:
            block.scale["default"] = 0.5
        loss = model(torch.ones(3, 8)).sum() + torch.func.functional_call(model, other, torch.ones(3, 8)).sum()
        for block in model:
            block.scale["default"] = 1.0
        loss.backward()
        gradients = [weight.grad for weight in (*model.parameters(), *other.values())]
        return gradients, list(model.buffers()), model(torch.ones(3, 8))

    torch.testing.assert_close(run(shardfit.Accelerator(recompute="all")), run(shardfit.Accelerator(recompute="none")))


def test_a_recomputed_pass_without_a_backward_pass_is_freed():
    model = shardfit.Accelerator(recompute="all").prepare(llama())
    cache = weakref.ref(model(torch.ones(2, 8, dtype=torch.long), use_cache=True).past_key_values)
    gc.collect()
    assert cache() is None


def test_transforms_and_blocks_with_collectives_are_not_recomputed_by_one_rank():
    runs, blocks = Counter(), [nn.Sequential(nn.Linear(8, 64), norm, nn.Linear(64, 8)) for norm in (nn.Tanh(),) * 3]
    blocks[0].append(nn.SyncBatchNorm(8).eval())
    model = shardfit.Accelerator(device_memory=MIB, tile="none").prepare(nn.Sequential(*blocks))
    torch.func.grad(lambda rows: model(rows).sum())(torch.ones(4096, 8))
    for index, block in enumerate(model):
        block.register_forward_pre_hook(lambda *_, index=index: runs.update([index]))
    model(torch.ones(4096, 8)).sum().backward()
    assert recomputed(runs) == [1]


def test_a_job_with_room_is_left_as_it_is():
    class Inner(nn.Sequential):
        def forward(self, rows):
            return super().forward(rows) + torch.func.grad(lambda x: x.sin().sum())(rows)

    model = shardfit.Accelerator().prepare(nn.Sequential(*(Inner(nn.Linear(4, 4)) for _ in range(2))))
    model(torch.ones(3, 4)).sum().backward()  # torch.func refuses saved-tensor hooks
    accelerator = shardfit.Accelerator()
    model = accelerator.prepare(llama())
    step(model, (2, 12))
    assert "forward" not in vars(model.lm_head)
    torch.compile(model, backend="eager", fullgraph=True)(torch.ones(2, 8, dtype=torch.long), use_cache=False)


def test_a_block_is_freed_without_a_collection():
    accelerator = shardfit.Accelerator()
    model = accelerator.prepare(llama())
    step(model, (2, 12))
    block = weakref.ref(model.model.layers[0])
    gc.collect()
    gc.disable()
    try:
        (model,) = [accelerator._models.clear()]
        assert block() is None
    finally:
        gc.enable()


def test_every_block_is_still_compiled_between_graph_breaks():
    class Block(nn.Sequential):
        def forward(self, rows):
            return super().forward(rows) + torch.compiler.is_compiling()

    def network():
        torch.manual_seed(0)
        model = nn.Sequential(*(Block(nn.Linear(4, 4)) for _ in range(12)))
        for block in model:
            block.register_forward_pre_hook(torch.compiler.disable(lambda *_: None))
        return model

    plain, model = network(), shardfit.Accelerator().prepare(network())
    compiled = [torch.compile(each, backend="eager")(torch.ones(2, 4)) for each in (plain, model)]
    assert torch.equal(*compiled) and not torch.equal(compiled[0], plain(torch.ones(2, 4)))


def test_a_compiled_model_is_recomputed_too():
    model = shardfit.Accelerator(recompute="all").prepare(llama())
    runs = count_runs(model)
    step(torch.compile(model, backend="eager"), (2, 8))
    assert recomputed(runs) == list(range(LAYERS))


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ({"recompute": 3}, "blocks"),
        ({"tile": "all"}, "blocks"),
        ({"logits": "chunked"}, "head"),
    ],
)
def test_a_named_technique_that_cannot_be_applied_is_an_error(flags, reason):
    context().provide(NamedTechniques, NamedTechniques())
    accelerator = shardfit.Accelerator(**flags)
    with pytest.raises(UsageError, match=f"cannot be applied to Linear: .*{reason}"):
        accelerator.backward(accelerator.prepare(nn.Linear(2, 2))(torch.ones(2)).sum())
    head, _ = accelerator.prepare(nn.Linear(2, 2)), accelerator.prepare(llama())
    accelerator.backward(head(torch.ones(2)).sum())


@pytest.mark.parametrize(
    ("room", "counts"),
    [(1000, (0, 0, 0)), (700, (3, 0, 0)), (250, (7, 0, 0)), (190, (8, 3, 0)), (155, (8, 0, 8)), (0, (8, 6, 8))],
)
def test_the_schedule_takes_the_cheapest_settings_that_fit(room, counts):
    call = Upcoming(BlockCost(10, 100, 0, 10), BlockCost(10, 30, 0, 10), PLAIN, False, True, 0)
    settings = RestOfPass([call] * 8, 0, 0).cheapest(room, Allowed(True, "cpu", True))
    assert tuple(sum(each[place] != PLAIN[place] for each in settings) for place in range(3)) == counts


def test_no_more_is_offloaded_than_there_is_room_for():
    call = Upcoming(BlockCost(10, 100, 0, 10), BlockCost(10, 30, 0, 10), PLAIN, False, True, 0)
    settings = RestOfPass([call] * 8, 0, 0).cheapest(0, Allowed(True, "cpu", True, offload_room=25))
    assert [each.offload_activations for each in settings] == ["cpu"] * 2 + ["none"] * 6


def test_a_named_offload_needs_a_checkpoint(tmp_path):
    context().provide(NamedTechniques, NamedTechniques())
    accelerator = shardfit.Accelerator(recompute="none", offload_activations="disk", offload_dir=tmp_path)
    model, tokens = accelerator.prepare(llama()), torch.ones(2, 8, dtype=torch.long)
    with pytest.raises(UsageError, match="--offload-activations disk has nothing to move"):
        accelerator.backward(model(tokens, labels=tokens).loss)
    model.gradient_checkpointing_enable()
    accelerator.backward(model(tokens, labels=tokens).loss)


def test_nothing_is_turned_on_that_would_not_lower_the_peak():
    call = Upcoming(BlockCost(1, 10, 0, 1), BlockCost(1, 3, 0, 1), PLAIN, False, True, 1000)
    assert RestOfPass([call] * 8, 0, 0).cheapest(0, Allowed(True, "cpu", True)) == [PLAIN] * 8
