"""`--tile all` on real models, alone and with the other techniques: the losses and gradients of plain runs."""

import contextlib
from unittest import mock

import peft
import pytest
import torch
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedDataParallelKwargs
from support.models import VOCABULARY, tiny_config
from support.twins import batches, same_as_ddp
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSeq2SeqLM

import shardfit
from shardfit.distributed.context import context
from shardfit.fsdp import wrap_policy
from shardfit.memory.applicability import NamedTechniques
from shardfit.spec.errors import UsageError
from shardfit.train import tiling

LENGTH = 61
NORMS = {"input_layernorm", "post_attention_layernorm", "norm"}
EXPERTS = {"intermediate_size": 48, "num_experts_per_tok": 2}
SMALL_EXPERTS = {**EXPERTS, "moe_intermediate_size": 16, "num_experts": 4}
# For each: its settings, and the last words of the names of its parts. Each has dropout wherever it can.
FAMILIES = {
    **{name: ({}, {"mlp", *NORMS}) for name in ("llama", "qwen2", "granite")},
    "qwen3": ({}, {"mlp", "q_norm", "k_norm", *NORMS}),
    "gemma2": ({}, {"mlp", "pre_feedforward_layernorm", "post_feedforward_layernorm", *NORMS}),
    "phi3": ({"resid_pdrop": 0.1}, {"mlp", *NORMS}),
    "cohere": ({}, {"mlp", "input_layernorm", "norm"}),
    "gpt_neox": ({"hidden_dropout": 0.1}, {"mlp"}),
    "bloom": ({}, {"mlp"}),  # whose activation is an autograd function
    "gpt2": ({"n_inner": 47}, {"act"}),  # whose MLP ends in dropout
    "mixtral": ({**EXPERTS, "num_local_experts": 4, "output_router_logits": True}, {"experts", *NORMS}),
    "qwen2_moe": ({**SMALL_EXPERTS, "shared_expert_intermediate_size": 32}, {"mlp", *NORMS}),
    "t5": (
        {"d_ff": 47, "d_kv": 8, "num_decoder_layers": 2, "decoder_start_token_id": 0},
        {"layer_norm", "final_layer_norm"},
    ),
    "llava": ({}, {"mlp", *NORMS}),
}


def build(family="llama", **changes):
    torch.manual_seed(0)
    settings = {"attention_dropout": 0.1, "num_hidden_layers": 2, **FAMILIES.get(family, [{}])[0], **changes}
    if family == "llava":
        sizes = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
        vision = AutoConfig.for_model("clip_vision_model", image_size=8, patch_size=2, **sizes)
        config = AutoConfig.for_model(
            family, text_config=tiny_config(**settings), vision_config=vision, image_token_id=1
        )
        return AutoModelForImageTextToText.from_config(config).train()
    kind = AutoModelForSeq2SeqLM if family == "t5" else AutoModelForCausalLM
    return kind.from_config(tiny_config(family, **settings)).train()


def step(model, family="llama"):
    torch.manual_seed(1)
    tokens, images = torch.randint(2, VOCABULARY, (2, LENGTH)), {}
    if family == "llava":
        tokens[:, :16], images = 1, {"pixel_values": torch.randn(2, 3, 8, 8)}
    loss = model(input_ids=tokens, labels=tokens, use_cache=False, **images).loss
    loss.backward()
    return loss, [weight.grad for weight in model.parameters()], torch.get_rng_state()


def last_words(model):
    return {name.rpartition(".")[2] for name in tiling.parts(model)}


@pytest.fixture(autouse=True)
def no_accelerator_is_left():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def prepared(model, **techniques):
    context().provide(NamedTechniques, NamedTechniques())
    return shardfit.Accelerator(cpu=True, **techniques).prepare(model)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_has_the_losses_and_gradients_of_a_plain_run(family, tmp_path):
    others = {"recompute": "all", "logits": "chunked", "offload_activations": "disk", "offload_dir": str(tmp_path)}
    expected = step(build(family), family)
    for techniques in ({}, others):
        model = prepared(build(family), tile="all", **techniques)
        assert_same(step(model, family), expected)
        assert last_words(model) == FAMILIES[family][1]


@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_the_models_own_checkpoints(reentrant):
    (model := build()).gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(step(prepared(model, tile="all")), step(build()))
    assert last_words(model) == FAMILIES["llama"][1]


@pytest.mark.parametrize(("implementation", "is_tiled"), [("grouped_mm", True), ("batched_mm", True), ("eager", False)])
def test_experts_are_tiled_where_no_value_decides_what_runs(implementation, is_tiled):
    def make():
        return build("mixtral", output_router_logits=False, experts_implementation=implementation).eval()

    model, tokens = prepared(make(), tile="all"), torch.randint(2, VOCABULARY, (2, LENGTH))
    assert_same(step(model), step(make()))
    with torch.no_grad():
        assert_same(model(tokens).logits, make()(tokens).logits)
    assert ("mlp" in last_words(model)) == is_tiled
    assert all(("mlp" in tiling.obstacles(block)) != is_tiled for block in model.model.layers)


class Mixing(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Linear(32, 8))

    def forward(self, rows):
        return self.mlp(rows)


def test_a_model_without_parts_is_an_error_with_the_reason():
    model = prepared(nn.Sequential(Mixing(), Mixing()), tile="all")
    model(torch.randn(4, 8))
    with pytest.raises(
        UsageError, match=r"--tile all cannot be applied to Sequential: .*\(mlp writes to .* a buffer\)"
    ):
        model(torch.randn(64, 8))


def test_parts_that_would_save_nothing_get_a_note(capsys):
    step(prepared(build("opt", ffn_dim=47, word_embed_proj_dim=32), tile="all"))
    assert "is not tiled: it " in capsys.readouterr().err


def test_an_mlp_with_dropout_gets_one_note_and_a_short_batch_none(capsys):
    config = peft.LoraConfig(r=2, target_modules="all-linear", lora_dropout=0.05)
    model = prepared(peft.get_peft_model(build(hidden_size=64, intermediate_size=96), config), tile="all")
    model(torch.ones(1, 40, dtype=torch.long))
    assert "not tiled" not in capsys.readouterr().err
    step(model), step(model)
    assert capsys.readouterr().err.count("mlp is not tiled: it draws random numbers, as dropout does") == 1


def with_lora():
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(build(), config)
    model.add_adapter("unused", config)
    return model


@pytest.mark.on_ranks(2)
@pytest.mark.parametrize("layout", ["replicate", "zero3"])
@pytest.mark.parametrize("case", ["all ranks", "one rank", "lora", "parts are units"])
def test_training_is_as_under_ddp(layout, case):
    def script(accelerator):
        model = with_lora() if case == "lora" else build()
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.01))
        is_long = case in ("all ranks", "lora") or accelerator.is_main_process
        for tokens in batches(accelerator, (2, LENGTH if is_long else 3), steps=2, tokens=True):
            accelerator.backward(loss := model(input_ids=tokens, labels=tokens, use_cache=False).loss)
            yield accelerator.clip_grad_norm_(model.parameters(), 1e6)
            optimizer.step()
            optimizer.zero_grad()
            yield loss
        if hasattr(accelerator, "layout_of"):
            assert ({"mlp", *NORMS} <= last_words(model)) == is_long
        with torch.no_grad():
            yield model(input_ids=tokens).logits + 0

    handlers = [DistributedDataParallelKwargs(find_unused_parameters=case == "lora")]
    context().provide(NamedTechniques, NamedTechniques())
    with mlps_as_units() if case == "parts are units" else contextlib.nullcontext():
        same_as_ddp(script, layout, tolerance=2e-4, ours={"tile": "all", "recompute": 1}, kwargs_handlers=handlers)


@contextlib.contextmanager
def mlps_as_units():
    """As the large parts of a very large block are."""
    policy, finder = wrap_policy._WrapPolicy, wrap_policy.BlockFinder
    visit, is_declared = policy._visit, finder.is_declared
    with (
        mock.patch.object(policy, "_visit", lambda self, m, parent, home, closed: visit(self, m, parent, home, False)),
        mock.patch.object(finder, "is_declared", lambda self, m: is_declared(self, m) or hasattr(m, "up_proj")),
    ):
        yield
