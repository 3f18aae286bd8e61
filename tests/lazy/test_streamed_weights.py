"""Weights that stay in their files while a model computes with them."""

import copy
import io
import itertools

import pytest
import torch
import transformers
from support.models import write_checkpoint

import shardfit
from shardfit.distributed.context import context
from shardfit.lazy.lazy_tensor import make_lazy, unread_source
from shardfit.lazy.residency import Residency
from shardfit.lazy.sources import Cast, cast
from shardfit.lazy.streaming import is_small

TOKENS = torch.arange(2, 18).view(2, 8)


@pytest.fixture(autouse=True)
def no_room():
    before = context().get(Residency)
    context().provide(Residency, Residency(lambda module: False))
    yield
    context().provide(Residency, before)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


def twins(folder, device, dtype=torch.float32):
    """A streamed model that has been called once, and an ordinary one."""
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder).to(device, dtype)
    streamed = shardfit.load(folder).to(device, dtype)
    with torch.no_grad():
        assert torch.equal(streamed(TOKENS.to(device)).logits, plain(TOKENS.to(device)).logits)
    return streamed, plain


def loaded(model):
    """But for the small weights, which always are."""
    return [name for name, weight in model.named_parameters() if not unread_source(weight) and not is_small(weight)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["other-llama", "gpt2"])
def test_generating_loads_nothing(checkpoints, device, name, dtype):
    streamed, plain = twins(checkpoints / name, device, dtype)
    with torch.inference_mode():
        outputs = [model.generate(TOKENS.to(device), max_new_tokens=2) for model in (streamed, plain)]
    assert torch.equal(*outputs) and not loaded(streamed)


def test_fused_experts(tmp_path, device):
    streamed, _ = twins(write_checkpoint(tmp_path, "mixtral", num_local_experts=4, intermediate_size=48), device)
    assert not loaded(streamed)


@pytest.mark.parametrize("recomputes", [False, True])
def test_a_gradient_passes_through_without_loading(checkpoints, device, recomputes):
    models, gradients = twins(checkpoints / "llama", device), []
    for model in models:
        model.requires_grad_(False).train()
        if recomputes:
            model.gradient_checkpointing_enable()
        inputs = torch.linspace(-1, 1, 128, device=device).view(1, 4, 32).requires_grad_()
        with torch.autocast(device.type, torch.bfloat16, enabled=recomputes):
            model(inputs_embeds=inputs, use_cache=False).logits.float().square().mean().backward()
        gradients.append(inputs.grad)
    torch.testing.assert_close(*gradients)
    assert not loaded(models[0])


VIEWS = {
    "row": lambda w: w[3],
    "columns": lambda w: w[2:9, 4:11:2].T,
    "chunk": lambda w: w.chunk(4)[2].flatten(),
    "copying reshape": lambda w: w.T.reshape(-1),
    "expanded": lambda w: w[5, None].expand(3, -1),
    "element": lambda w: w[-1, -1],
    "empty": lambda w: w[:0],
    "bits": lambda w: w.view(torch.int32),
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_shows_the_weight_and_writes_to_it(checkpoints, device, view):
    weights = [model.lm_head.weight.data for model in twins(checkpoints / "llama", device)]
    views = [VIEWS[view](weight) for weight in weights]
    assert torch.equal(*views) and views[0].tolist() == views[1].tolist()
    assert bool(unread_source(weights[0])) == (view not in ("empty", "bits"))
    for weight, each in zip(weights, views, strict=True):
        weight.mul_(2)
        if view != "expanded":
            each.add_(1)
    assert torch.equal(*views) and torch.equal(*weights)


def test_a_write_loads_one_weight_and_spares_a_copy_of_the_model(checkpoints, device):
    streamed, plain = twins(checkpoints / "llama", device, torch.bfloat16)
    kept, before = copy.deepcopy(streamed), plain(TOKENS.to(device)).logits
    for model in (streamed, plain):
        model.lm_head.weight.data[4].zero_()
    assert torch.equal(streamed(TOKENS.to(device)).logits, plain(TOKENS.to(device)).logits)
    assert torch.equal(kept(TOKENS.to(device)).logits, before)
    assert loaded(streamed) == ["lm_head.weight"]


def test_it_can_be_trained(checkpoints, device):
    models = twins(checkpoints / "other-llama", device)
    for model in models:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(2):
            model(TOKENS.to(device), labels=TOKENS.to(device)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(*(model.state_dict() for model in models))


def test_saving_loads_nothing_onto_a_gpu(checkpoints, device, tmp_path):
    streamed, plain = twins(checkpoints / "llama", device)
    streamed.save_pretrained(tmp_path)
    torch.save(streamed.state_dict(), file := io.BytesIO())
    file.seek(0)
    for state in (torch.load(file), transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()):
        torch.testing.assert_close(state, plain.state_dict(), rtol=0, atol=0, check_device=False)
    assert device.type == "cpu" or not loaded(streamed)


def test_compiled(checkpoints, device):
    layers = [model.model.layers[0].mlp for model in twins(checkpoints / "llama", device)]
    inputs = torch.ones(2, 32, device=device)
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(layers[0], backend="aot_eager")(inputs), layers[1](inputs))


def test_it_is_loaded_once_there_is_room(checkpoints, device):
    streamed, plain = twins(checkpoints / "llama", device)
    context().provide(Residency, Residency(lambda module: True))
    assert torch.equal(streamed(TOKENS.to(device)).logits, plain(TOKENS.to(device)).logits)
    assert {type(weight) for weight in streamed.parameters()} == {torch.nn.Parameter}


def test_an_extension_gets_a_small_weights_memory_and_an_error_for_a_large_one(checkpoints, device):
    streamed, _ = twins(checkpoints / "llama", device)
    pointer = torch._C.TensorBase.data_ptr  # as from C++
    for _ in range(2):
        assert pointer(streamed.model.norm.weight)
        for tensor in (weight := streamed.lm_head.weight, weight.data, weight[2:]):
            with pytest.raises(RuntimeError, match="Cannot access data pointer"):
                pointer(tensor)
        streamed.bfloat16()


def test_casts_to_and_fro_give_the_same_values_and_no_chain():
    every_half = torch.arange(-(2**15), 2**15, 7, dtype=torch.int16)
    values = torch.cat([every_half.view(torch.float16), every_half.view(torch.bfloat16), torch.randn(999) * 6e4])
    make_lazy(weight := torch.nn.Parameter(values))
    dtypes = (torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2)
    for cycle in (*itertools.permutations(dtypes, 2), *itertools.permutations(dtypes, 3)):
        source, expected = unread_source(weight), values
        for dtype in cycle * 5:
            source, expected = cast(source, dtype), expected.to(dtype)
        found = source.read(0, len(values), torch.device("cpu"))
        torch.testing.assert_close(found.double(), expected.double(), atol=0, rtol=0, equal_nan=True)
        for _ in range(6):
            source = getattr(source, "base", source)
        assert not isinstance(source, Cast), cycle
