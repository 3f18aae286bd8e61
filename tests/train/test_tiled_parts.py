"""Which modules `tiling.tiled` takes for parts, and that nothing else tells a tiled call from a whole one."""

import contextlib
import copy
import math
import random
import types

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardfit import torch_private
from shardfit.train import tiling

WIDTH, WIDE = 8, 48
RATES, RECORDED = [0.0], []
elsewhere = types.ModuleType("elsewhere")
elsewhere.recorded = []


class Mlp(nn.Module):
    """`between(self, hidden)` runs on its wide activations."""

    def __init__(self, between=lambda self, hidden: hidden, **attributes):
        super().__init__()
        self.up, self.down, self.between = nn.Linear(WIDTH, WIDE), nn.Linear(WIDE, WIDTH), between
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, rows):
        return self.down(self.between(self, F.gelu(self.up(rows))))


class Block(nn.Module):
    def __init__(self, part):
        super().__init__()
        self.part = part

    def forward(self, rows):
        rows = rows.cumsum(1) / 8
        return rows + self.part(rows)


def run(module, is_tiled, shape=(2, 67, WIDTH), needs_gradient=True):
    torch.manual_seed(1), random.seed(1)
    rows = torch.randn(shape).requires_grad_(needs_gradient)
    with tiling.tiled(module) if is_tiled else contextlib.nullcontext():
        output = module(rows)
    (output * torch.randn_like(output)).sum().backward()
    gradients = [rows.grad, *(weight.grad for weight in module.parameters())]
    return output, gradients, list(module.buffers()), torch.rand(1), random.random()


def parts_of(module, **settings):
    """After checking that a tiled call gives what a whole one gives."""
    twin = copy.deepcopy(module)
    torch.testing.assert_close(run(module, True, **settings), run(twin, False, **settings), atol=1e-4, rtol=1e-4)
    assert not any("forward" in vars(inner) for inner in module.modules())
    return tiling.parts(module)


def with_backward(backward):
    class Function(torch.autograd.Function):
        forward = staticmethod(lambda ctx, value: value * 1)

    Function.backward = staticmethod(lambda ctx, gradient: backward(gradient))
    return Function.apply


def scale_some(self, hidden):
    hidden = hidden.clone()
    hidden[:, :50] *= 2
    return hidden


def count(self, hidden):
    self.calls += 1
    return hidden * self.calls


def keep(self, hidden):
    self.last = hidden
    return hidden


def hook_gradient(self, hidden):
    hidden.register_hook(lambda gradient: gradient / gradient.norm())
    return hidden


def set_once(self, hidden):
    self.has_warned = True
    return hidden


ROW_WISE = {
    "plain": lambda self, h: h,
    "norm": lambda self, h: h * torch.rsqrt(h.double().pow(2).mean(-1, keepdim=True) + 1e-6).float(),
    "layer norm": lambda self, h: F.layer_norm(h, (WIDE,)),
    "heads": lambda self, h: h.unflatten(-1, (4, -1)).transpose(1, 2).softmax(-1).transpose(1, 2).flatten(2),
    "gate": lambda self, h: torch.cat([a * b for a, b in [h.chunk(2, -1)] * 2], -1),
    "merged with the batch": lambda self, h: h.view(-1, WIDE).cumsum(1).view(h.shape) / WIDE,
    "top k": lambda self, h: torch.zeros_like(h).scatter(-1, *reversed(h.topk(3))),
    "own chunks": lambda self, h: torch.cat([piece.tanh() for piece in h.split(40, 1)], 1),
    "in place": lambda self, h: (h + 1).mul_(torch.tensor(0.5)).relu_(),
    "dropout that is off": lambda self, h: F.dropout(h, 0.0),
    "own gradient": lambda self, h: with_backward(lambda gradient: gradient.clamp(-0.1, 0.1))(h),
    "own gradient of a weight": lambda self, h: h * with_backward(lambda gradient: gradient * 2)(self.up.bias),
    "across the batch": lambda self, h: h - h.mean(-1, keepdim=True).sum(0),
    "a flag": set_once,
}
NOT_ROW_WISE = {
    "dropout": lambda self, h: F.dropout(h, 0.1),
    "Python's randomness": lambda self, h: h * (random.random() < 2),
    "statistics": lambda self, h: h - h.mean(1, keepdim=True),
    "a maximum that rarely matters": lambda self, h: h / h.abs().max().clamp(min=1e3) * 1e3,
    "a condition": lambda self, h: h / 2 if h.max() > 1e3 else h,
    "a list of values": lambda self, h: h * bool(h.tolist()),
    "positions": lambda self, h: h + torch.arange(h.shape[1])[:, None] / 64,
    "some positions": scale_some,
    "the length": lambda self, h: h * math.log(h.shape[1]),
    "the length in a tensor": lambda self, h: h / torch.tensor(h.shape[1]),
    "long inputs": lambda self, h: h * 2 if h.shape[1] > 60 else h,
    "the first row": lambda self, h: h - h[:, 0, None],
    "a shift": lambda self, h: h.roll(1, 1),
    "a reshape": lambda self, h: h.reshape(2, WIDE, -1).transpose(1, 2),
    "pieces in another order": lambda self, h: torch.cat(h.split(40, 1)[::-1], 1),
    "pieces that differ": lambda self, h: torch.cat([p * (n + 1) for n, p in enumerate(h.split(40, 1))], 1),
    "attention": lambda self, h: (h @ h.mT).softmax(-1) @ h,
    "a capacity": lambda self, h: h * ((h > 0).cumsum(1) < 1000),
    "a gradient across rows": lambda self, h: with_backward(lambda gradient: gradient / gradient.norm())(h),
    "a clipped gradient of a weight": lambda self, h: h * with_backward(torch.sign)(self.up.bias),
    "a hook on a gradient": hook_gradient,
    "a counter": count,
    "an attribute": keep,
    "a buffer": lambda self, h: h * self.steps.add_(1),
    "a weight by another name": lambda self, h: h * self.aliases[0],
    "a reentrant checkpoint": lambda self, h: checkpoint(torch.tanh, h, use_reentrant=True),
}


@pytest.mark.parametrize("name", ROW_WISE)
def test_a_module_that_keeps_rows_apart_is_a_part(name):
    assert parts_of(Block(Mlp(ROW_WISE[name]))) == ["part"]


@pytest.mark.parametrize("name", NOT_ROW_WISE)
def test_a_module_that_tiles_would_change_is_left_whole(name):
    part = Mlp(NOT_ROW_WISE[name], calls=0, steps=nn.Buffer(torch.zeros(())))
    part.aliases = [part.up.bias]
    assert parts_of(Block(part)) == []


@pytest.mark.parametrize("where", ["attribute", "variable", "other module", "far away"])
def test_what_a_module_records_is_recorded_once_and_whole(where):
    between = {
        "attribute": lambda self, h: self.recorded.append(h) or h,
        "variable": lambda self, h: RECORDED.append(h.shape) or h,
        "other module": lambda self, h: elsewhere.recorded.append((h, 1)) or h,
        "far away": lambda self, h: self.far[0][0][0][0][0].append((h, 1)) or h,
    }[where]
    run(part := Mlp(between, recorded=[], far=[[[[[[]]]]]]), True)
    pairs = [*elsewhere.recorded, *part.far[0][0][0][0][0]]
    shapes = [*(h.shape for h in part.recorded), *RECORDED, *(h.shape for h, _ in pairs)]
    RECORDED.clear(), elsewhere.recorded.clear()
    assert shapes == [(2, 67, WIDE)]


class Experts(nn.Module):
    """It sorts the rows by their experts. `between(hidden, experts, ends)` runs on the sorted rows."""

    def __init__(self, between):
        super().__init__()
        self.up, self.down = (
            nn.Parameter(torch.randn(4, WIDTH, WIDE) / 4),
            nn.Parameter(torch.randn(4, WIDE, WIDTH) / 8),
        )
        self.between = between

    def forward(self, rows):
        flat = rows.flatten(0, 1)
        experts, order = flat[:, :4].topk(2).indices.flatten().sort()
        ends = torch.histc(experts.float(), 4, 0, 3).cumsum(0, dtype=torch.int32)
        hidden = self.between(F.grouped_mm(flat[order // 2], self.up, offs=ends).tanh(), experts, ends)
        return (
            torch.zeros_like(flat).index_add_(0, order // 2, F.grouped_mm(hidden, self.down, offs=ends)).view_as(rows)
        )


ROUTING = {
    "dropless": lambda hidden, experts, ends: hidden * (experts[:, None] + 1),
    "a capacity": lambda hidden, experts, ends: hidden * (ends[experts] - torch.arange(len(hidden)) < 1000)[:, None],
    "by load": lambda hidden, experts, ends: hidden / ends.max(),
}


@pytest.mark.parametrize("name", ROUTING)
def test_experts_are_a_part_unless_their_load_matters(name):
    assert parts_of(Block(Experts(ROUTING[name]))) == ["part"] * (name == "dropless")


def test_inner_parts_of_a_module_that_is_left_whole_are_tiled():
    block = nn.Sequential(Mlp(), nn.Dropout(0.1), Mlp(), nn.BatchNorm1d(67))
    assert parts_of(block) == ["0", "2"]


def test_hooks_run_once_and_see_all_rows():
    block, seen = Block(nn.Sequential(Mlp(), Mlp())), []
    block.part[0].register_forward_hook(lambda module, args, output: seen.append(output.shape))
    block.part[1].up.register_full_backward_hook(lambda module, _, gradients: seen.append(gradients[0].shape))
    block.part[0].up.weight.register_hook(lambda gradient: seen.append("weight"))
    run(block, True)
    assert (tiling.parts(block), seen) == (["part.0"], [(2, 67, WIDTH), (2, 67, WIDE), "weight"])


def test_skipped_modules_and_few_rows_are_left_whole():
    model = nn.Sequential(Mlp(), Mlp())
    with tiling.tiled(model):
        model(torch.ones(1, 20, WIDTH))
    assert tiling.parts(model) == []
    with tiling.tiled(model, skip=[model[0]]), tiling.tiled(model[1]):
        model(torch.ones(1, 64, WIDTH))
    assert tiling.parts(model) == ["1"]


def test_a_verdict_follows_the_mode_and_the_adapters():
    config = peft.LoraConfig(target_modules=["up", "down"], lora_dropout=0.5, init_lora_weights=False)
    model = peft.get_peft_model(Block(Mlp()), config)
    part, calls = model.base_model.model.part, []

    def is_tiled():
        torch.testing.assert_close(run(model, True)[0], run(model, False)[0])
        with tiling.tiled(part):
            calls.append(type(part(torch.ones(2, 67, WIDTH, requires_grad=True)).grad_fn).__name__)
        return "Tiled" in calls[-1]

    assert model.eval() and is_tiled()
    assert model.train() and not is_tiled()
    with model.disable_adapter():
        assert is_tiled()
    assert not is_tiled()


@pytest.mark.parametrize("is_buffer", [True, False])
def test_the_backward_pass_sees_the_module_as_it_was(is_buffer):
    def gradient(is_tiled):
        torch.manual_seed(0)
        part = Mlp(lambda self, h: F.dropout(h * self.scale + self.shift, 0.5, self.training), scale=2.0).eval()
        part.shift = nn.Buffer(torch.ones(WIDE)) if is_buffer else nn.Parameter(torch.ones(WIDE), False)
        with tiling.tiled(part) if is_tiled else contextlib.nullcontext():
            output = part(torch.randn(2, 67, WIDTH))
        part.train().scale = 3.0
        part.shift += 1
        output.square().mean().backward()
        assert (part.training, part.scale, bool(tiling.parts(part))) == (True, 3.0, is_tiled)
        return [weight.grad for weight in part.parameters()]

    torch.testing.assert_close(gradient(True), gradient(False))


class Scheduled(Mlp):
    def forward(self, rows):
        return self.dropped(super().forward(rows))

    def dropped(self, rows):
        return F.dropout(rows, RATES[0])


@pytest.mark.parametrize("reentrant", [None, False])
@pytest.mark.parametrize("is_in_reach", [True, False])
def test_dropout_that_a_schedule_turns_on(is_in_reach, reentrant):
    part = Scheduled() if is_in_reach else Mlp(lambda self, h: F.dropout(h, globals()["RATES"][0]))
    twin = copy.deepcopy(block := Block(part))
    for RATES[0] in (0.0, 0.5):
        torch.testing.assert_close(run(Wrapped(block, reentrant), False), run(twin, False), atol=1e-4, rtol=1e-4)
    assert ("part" in tiling.obstacles(block)) == is_in_reach


@pytest.mark.parametrize(
    ("source", "draw"),
    [(random.Random(0), "random"), (np.random.default_rng(0), "random"), (iter(range(1, 9)), "__next__")],
)
def test_a_modules_own_generator_is_not_consumed(source, draw):
    assert parts_of(Block(Mlp(lambda self, h: h * getattr(self.source, draw)(), source=source))) == []


def test_a_weight_keeps_its_class_and_attributes():
    def scale(self, hidden):
        return hidden * getattr(self.up.weight, "factor", 1) * isinstance(self.up.weight, nn.Parameter)

    part = Mlp(scale)
    for part.up.weight.factor in (2, 3):
        results = []
        for is_tiled in (True, False):
            part.zero_grad()
            results.append(run(part, is_tiled))
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert tiling.parts(part) == [""]


class Conditioned(Mlp):
    def forward(self, rows, weights, *, shift, name="x"):
        hidden = F.gelu(self.up(rows * 2 + shift)).tanh()
        return self.down(hidden) * weights[..., None], (None, hidden.flatten(0, 1).argmax(-1)), name


def test_several_arguments_and_outputs():
    def results(is_tiled):
        torch.manual_seed(0)
        part, shapes = Conditioned(unused=nn.Linear(1, 1)), [(67, 2, WIDTH), (2, 67), (2, 1, WIDTH)]
        rows, weights, shift = inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
        with tiling.tiled(part) if is_tiled else contextlib.nullcontext():
            output, (nothing, best), name = part(rows.transpose(0, 1), weights, shift=shift)
        assert (nothing, name, best.requires_grad, bool(tiling.parts(part))) == (None, "x", False, is_tiled)
        output.mul_(2).mean().backward()
        return output, best, [tensor.grad for tensor in (*inputs, *part.parameters())]

    torch.testing.assert_close(results(True), results(False))


@pytest.mark.parametrize("frozen", [False, True])
def test_frozen_weights_and_inputs_that_need_no_gradient(frozen):
    block = Block(Mlp())
    block.part.up.requires_grad_(not frozen)
    assert parts_of(block, needs_gradient=False) == ["part"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    block = Block(Mlp())
    with mode():
        expected = block(rows := torch.randn(2, 67, WIDTH))
        with tiling.tiled(block):
            torch.testing.assert_close(block(rows), expected)
    assert tiling.parts(block) == ["part"]


def test_a_graph_can_be_kept_and_differentiated_again():
    def gradients(is_tiled):
        torch.manual_seed(0)
        block, rows = Block(Mlp()), torch.randn(2, 67, WIDTH, requires_grad=True)
        with tiling.tiled(block) if is_tiled else contextlib.nullcontext():
            loss = block(rows).square().mean()
        loss.backward(retain_graph=True)
        (gradient,) = torch.autograd.grad(loss, rows, create_graph=True)
        (loss + gradient.square().sum()).backward()
        return [rows.grad, *(weight.grad for weight in block.parameters())]

    torch.testing.assert_close(gradients(True), gradients(False))


class Wrapped(nn.Module):
    """Tiles its block inside a checkpoint, or without one if `reentrant` is None."""

    def __init__(self, block, reentrant):
        super().__init__()
        self.block, self.reentrant = block, reentrant

    def call(self, rows):
        with tiling.tiled(self.block):
            return self.block(rows)

    def forward(self, rows):
        return self.call(rows) if self.reentrant is None else checkpoint(self.call, rows, use_reentrant=self.reentrant)


class Overwriting(Block):
    def forward(self, rows):
        rows = rows.cumsum(1) / 8
        rows += self.part(rows)
        return rows.tanh()


class Doubling(Mlp):
    """Autograd saves nothing of its input."""

    def forward(self, rows):
        return super().forward(rows * 2)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("kind", [Block, Overwriting])
def test_inside_a_checkpoint_and_with_an_input_that_is_overwritten(kind, reentrant):
    twin = copy.deepcopy(block := kind(Doubling(set_once)))
    for _ in range(2):
        torch.testing.assert_close(run(Wrapped(block, reentrant), False), run(twin, False), atol=1e-4, rtol=1e-4)
    assert tiling.parts(block) == ["part"]


def test_a_checkpoint_does_not_run_its_last_part_a_third_time():
    class Counting(torch_private.DispatchMode):
        rows = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.rows += args[0].numel() // WIDE if op is torch.ops.aten.gelu.default else 0
            return op(*args, **kwargs or {})

    with Counting() as counting:
        run(Wrapped(block := Block(Mlp()), False), False)
    assert (tiling.parts(block), counting.rows) == (["part"], 2 * (2 * 67))


def test_only_the_input_is_saved():
    part, sizes = Mlp(), []
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), lambda _: None),
        tiling.tiled(part),
    ):
        part(torch.ones(2, 67, WIDTH))
    assert sizes == [2 * 67 * WIDTH, *(weight.numel() for weight in part.parameters())]


def test_gradients_of_16_bit_weights_are_summed_in_float32():
    part = Mlp().bfloat16()
    with tiling.tiled(part):
        output = part(torch.ones(1, 1600, WIDTH, dtype=torch.bfloat16))
    seed = torch.zeros_like(output)
    seed[0, 0], seed[0, 200::100] = 512, 1  # no tile after the first would add anything to 512 in 16 bits
    output.backward(seed)
    assert tiling.parts(part) == [""]
    assert part.down.bias.grad.tolist() == [528] * WIDTH


def test_under_autocast():
    def results(is_tiled):
        torch.manual_seed(0)
        block = Block(Mlp())
        with torch.autocast("cpu"), tiling.tiled(block) if is_tiled else contextlib.nullcontext():
            output = block.part(torch.randn(2, 67, WIDTH))
        output.float().square().mean().backward()
        assert bool(tiling.parts(block)) == is_tiled
        return output, [weight.grad for weight in block.parameters()]

    torch.testing.assert_close(results(True), results(False), atol=1e-3, rtol=2e-2)


@pytest.mark.parametrize("double", [False, True])
def test_4_bit_layers(double):
    bnb = pytest.importorskip("bitsandbytes")

    def results(is_tiled):
        torch.manual_seed(0)
        settings = {"compute_dtype": torch.bfloat16, "quant_type": "nf4", "compress_statistics": double}
        part = nn.Sequential(bnb.nn.Linear4bit(64, 256, **settings), nn.SiLU(), bnb.nn.Linear4bit(256, 64, **settings))
        part, rows = part.requires_grad_(False).to("cpu"), torch.randn(1, 130, 64, requires_grad=True)
        with tiling.tiled(part) if is_tiled else contextlib.nullcontext():
            output = part(rows)
        output.sum().backward()
        assert tiling.parts(part) == [""] * is_tiled, tiling.obstacles(part)
        return output, rows.grad

    torch.testing.assert_close(results(True), results(False), atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("compiled", ["around", "the block", "a function"])
def test_with_torch_compile(compiled):
    torch.compiler.reset()
    twin = copy.deepcopy(block := Block(Mlp(lambda self, h: h.tanh())))
    model = Wrapped(torch.compile(block, backend="eager") if compiled == "the block" else block, None)
    if compiled == "a function":
        block.part.between = torch.compile(block.part.between, backend="eager")
    model = torch.compile(model, backend="eager") if compiled == "around" else model
    for _ in range(2):
        torch.testing.assert_close(run(model, False), run(twin, False), atol=1e-4, rtol=1e-4)
    assert tiling.parts(block) == ["part"]
