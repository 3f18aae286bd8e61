"""`--logits chunked` on real models: the losses and gradients of plain runs, under every layout."""

import copy
import pickle
import weakref

import peft
import pytest
import torch
import torch.nn.functional as F
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from accelerate.utils import DistributedDataParallelKwargs
from support.models import VOCABULARY, tiny_config, write_checkpoint
from support.rank import start_afresh
from support.twins import batches, same_as_ddp
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    modeling_utils,
)
from transformers.trainer_pt_utils import nested_concat, nested_detach, nested_numpify

import shardfit
from shardfit.distributed.context import context
from shardfit.integrations import patches
from shardfit.integrations.transformers import loading
from shardfit.memory.per_pass.unprepared import UnpreparedHeads
from shardfit.patching.patcher import AppliedPatches
from shardfit.spec.parallel_plan import ParallelPlan
from shardfit.train import chunked_logits
from shardfit.train.chunked_logits.lazy_logits import LazyLogits

CHUNKED = {"logits": "chunked"}
EXPERTS = {"intermediate_size": 48, "num_local_experts": 4, "num_experts_per_tok": 2, "output_router_logits": True}
FAMILIES = {
    **{name: {} for name in ("llama", "qwen2", "qwen3", "gpt2", "gpt_neox", "phi", "phi3", "bloom", "cohere")},
    "gemma2": {"final_logit_softcapping": 3.0},
    "granite": {"logits_scaling": 4.0},
    "opt": {"ffn_dim": 47, "word_embed_proj_dim": 32},
    "mixtral": EXPERTS,
    "t5": {"d_ff": 47, "d_kv": 8, "num_decoder_layers": 2, "decoder_start_token_id": 0},
    "bart": {"encoder_ffn_dim": 47, "decoder_ffn_dim": 47, "decoder_layers": 2, "decoder_attention_heads": 4},
    "llava": {},
}


def build(family="llama", **changes):
    torch.manual_seed(0)
    if family == "llava":
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        vision = AutoConfig.for_model("clip_vision_model", image_size=8, patch_size=4, **sizes)
        config = AutoConfig.for_model(family, text_config=tiny_config(), vision_config=vision, image_token_id=1)
        return AutoModelForImageTextToText.from_config(config).train()
    kind = AutoModelForSeq2SeqLM if family in ("t5", "bart") else AutoModelForCausalLM
    return kind.from_config(tiny_config(family, **{"attention_dropout": 0.1, **FAMILIES[family], **changes})).train()


def log_probability(logits, tokens):
    return logits[:, :-1].log_softmax(-1).gather(2, tokens[:, 1:, None]).squeeze(2).mean(-1)


def own_loss(logits, tokens):
    return F.cross_entropy(logits[:, :-1].transpose(1, 2), tokens[:, 1:], label_smoothing=0.1)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_has_the_losses_and_gradients_of_a_plain_run(family):
    def run(is_chunked):
        model, tokens, images = build(family), torch.randint(2, VOCABULARY, (3, 24)), {}
        if family == "llava":
            tokens[:, :4], images = 1, {"pixel_values": torch.randn(3, 3, 8, 8)}
        assert not is_chunked or chunked_logits.apply(model, ParallelPlan()) == 1
        output = model(input_ids=tokens, labels=tokens, use_cache=False, **images)
        losses = output.loss, own_loss(output.logits, tokens), log_probability(output.logits, tokens).sum()
        sum(losses).backward()
        assert not is_chunked or (isinstance(output.logits, LazyLogits) and output.logits.is_lazy)
        return losses, output.logits.argmax(-1), [weight.grad for weight in model.parameters()]

    torch.testing.assert_close(run(True), run(False), atol=2e-5, rtol=1e-4)


def test_few_tokens_and_pickles_get_ordinary_logits_and_copies_lazy_ones():
    chunked_logits.apply(model := build(), ParallelPlan())
    many, pickled = torch.ones(2, 24, dtype=torch.long), pickle.dumps(model)
    assert isinstance(model(many).logits, LazyLogits)
    assert type(model(many[:, :16]).logits) is torch.Tensor
    assert b"shardfit" not in pickled
    twin, weight = copy.deepcopy(model), weakref.ref(model.lm_head.weight)
    (replica := twin.lm_head._replicate_for_data_parallel()).weight, replica.bias = torch.zeros(VOCABULARY, 32), None
    assert not replica(torch.ones(48, 32)).any()
    torch.nn.init.zeros_(twin.lm_head.weight)
    logits = twin(many).logits
    assert logits.is_lazy
    assert not logits.any()
    del model
    assert weight() is None


class Tiny(nn.Module):
    """A model that no library describes."""

    def __init__(self, head=None):
        super().__init__()
        self.words, self.head = nn.Embedding(VOCABULARY, 16), head
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(16, VOCABULARY), nn.Linear(VOCABULARY, 16)) for _ in "12")

    def hidden(self, tokens):
        return self.blocks[1](self.blocks[0](self.words(tokens)))

    def forward(self, tokens):
        return self.head(self.hidden(tokens))


class TiedByLinear(Tiny):
    def forward(self, tokens):
        return F.linear(self.words(tokens).tanh(), self.words.weight)


class TiedByProduct(Tiny):
    def forward(self, tokens):
        return self.words(tokens).tanh() @ self.words.weight.T


class NormalizedHead(nn.Linear):
    def forward(self, hidden):
        return hidden @ F.normalize(self.weight).T + self.bias


def with_a_hook():
    add_hook_to_module((model := build()).lm_head, AlignDevicesHook("cpu", io_same_device=True))
    return model


def with_dora():
    settings = peft.LoraConfig(r=2, target_modules=["lm_head"], use_dora=True, init_lora_weights=False)
    return peft.get_peft_model(build(), settings)


def with_trainable_tokens():
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"], trainable_token_indices=[3, 4])
    return peft.get_peft_model(build(tie_word_embeddings=True), settings)


def bert():
    return AutoModelForMaskedLM.from_config(tiny_config("bert"))


def whisper():
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8, "decoder_start_token_id": 1}
    return AutoModelForCausalLM.from_config(tiny_config("whisper", **sizes))


HEADS = {
    "found by its shape": lambda: Tiny(nn.Linear(16, VOCABULARY)),
    "of its own class": lambda: Tiny(NormalizedHead(16, VOCABULARY)),
    "tied by linear": TiedByLinear,
    "tied by a product": TiedByProduct,
    "with a hook": with_a_hook,
    "with DoRA": with_dora,
    "with trainable tokens": with_trainable_tokens,
    "bert": bert,
    "whisper": whisper,
}


@pytest.mark.parametrize("name", HEADS)
def test_a_head_of_any_kind_is_chunked(name, capsys):
    def run(is_chunked):
        torch.manual_seed(0)
        model, tokens = HEADS[name](), torch.randint(2, VOCABULARY, (3, 24))
        assert not is_chunked or chunked_logits.apply(model, ParallelPlan()) == 1
        logits = getattr(output := model(tokens), "logits", output)
        (loss := own_loss(logits, tokens)).backward()
        assert not is_chunked or logits.is_lazy
        return loss, [weight.grad for weight in model.parameters()]

    torch.testing.assert_close(run(True), run(False), atol=2e-5, rtol=1e-4)
    assert "not chunked" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: nn.Sequential(nn.Linear(4, 64)), "it has no output head"),
        (lambda: AutoModelForSequenceClassification.from_config(tiny_config()), "has no output head"),
        (lambda: build(vocab_size=20), "has only 20 outputs for 32 inputs"),
    ],
)
def test_a_model_without_such_a_head_has_a_reason(make, reason):
    assert chunked_logits.apply(model := make(), ParallelPlan()) == 0
    assert reason in chunked_logits.why_not(model)


def test_a_checkpoint_is_recomputed_as_it_first_ran():
    model, answers = HEADS["found by its shape"](), iter([True, False])
    chunked_logits.apply(model, ParallelPlan(), lambda head, input: next(answers))
    tokens = torch.randint(VOCABULARY, (3, 24))
    checkpoint(lambda: own_loss(model(tokens), tokens), use_reentrant=False).backward()
    assert type(model(tokens)) is torch.Tensor


def test_one_graph_and_transforms_get_whole_logits(capsys):
    twin, tokens = copy.deepcopy(model := HEADS["found by its shape"]()), torch.randint(VOCABULARY, (3, 24))
    chunked_logits.apply(model, ParallelPlan())

    def run(model):
        def loss(weights):
            return own_loss(torch.func.functional_call(model, weights, tokens), tokens)

        return torch.compile(model, backend="eager", fullgraph=True)(tokens), torch.func.grad(loss)(model.state_dict())

    torch.testing.assert_close(run(model), run(twin))
    logits = model(tokens)  # after which `one_hot` is patched
    assert torch.compile(lambda: F.one_hot(tokens, logits.shape[-1]), backend="eager")().sum() == tokens.numel()
    assert "not chunked under torch.compile(fullgraph=True)" in capsys.readouterr().err


def test_a_compiled_model_stays_chunked():
    def run(model):
        output = model(tokens, labels=tokens, use_cache=False)
        (loss := output.loss + own_loss(output.logits, tokens)).backward()
        return output.logits, [loss, *(weight.grad for weight in model.parameters())]

    tokens = torch.randint(2, VOCABULARY, (3, 24))
    model, twin = (build(num_hidden_layers=1, attention_dropout=0.0) for _ in range(2))
    chunked_logits.apply(model, ParallelPlan())
    logits, results = run(torch.compile(model, backend="aot_eager"))
    assert logits.is_lazy
    torch.testing.assert_close(results, run(twin)[1], atol=2e-5, rtol=1e-4)


def with_lora_on_the_head():
    settings = {"r": 2, "lora_dropout": 0.1, "init_lora_weights": False}
    return peft.get_peft_model(build(), peft.LoraConfig(target_modules=["q_proj", "lm_head"], **settings))


MODELS = {
    "plain": build,
    "tied": lambda: build(tie_word_embeddings=True),
    "bias": lambda: build("phi"),
    "lora": with_lora_on_the_head,
    "large head": lambda: build(vocab_size=2**17 + 1, num_hidden_layers=1),  # which is a unit of its own
}


def training(make, loss_of, stays_lazy=True):
    def script(accelerator):
        model = make()
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
        for tokens in batches(accelerator, (2, 24), steps=2, tokens=True):
            output = model(input_ids=tokens, labels=tokens, use_cache=False)
            accelerator.backward(loss := loss_of(output, tokens))
            optimizer.step()
            optimizer.zero_grad()
            yield loss, output.logits.logsumexp(-1)  # of the weights before the step
            if hasattr(accelerator, "layout_of") and stays_lazy:
                assert output.logits.is_lazy
        with torch.inference_mode():
            yield log_probability(model(input_ids=tokens).logits, tokens)

    return script


LOSSES = {
    "the model's": lambda output, tokens: output.loss,
    "the script's": lambda output, tokens: own_loss(output.logits, tokens),
    "both": lambda output, tokens: output.loss - log_probability(output.logits, tokens).mean(),
}


@pytest.mark.on_ranks(2)
@pytest.mark.parametrize("layout", ["replicate", "zero2", "zero3"])
@pytest.mark.parametrize(
    ("model", "loss"),
    [("plain", "the model's"), ("tied", "the script's"), ("bias", "both"), ("lora", "both"), ("large head", "both")],
)
def test_training_is_as_under_ddp(layout, model, loss):
    same_as_ddp(training(MODELS[model], LOSSES[loss]), layout, tolerance=1e-4, ours=CHUNKED)


@pytest.mark.on_ranks(2)
@pytest.mark.parametrize("layout", ["replicate", "zero3"])
def test_with_recomputation_and_with_unused_parameters(layout):
    same_as_ddp(training(with_lora_on_the_head, LOSSES["both"]), layout, 1e-4, {**CHUNKED, "recompute": "all"})
    handlers = [DistributedDataParallelKwargs(find_unused_parameters=True)]  # DDP then copies its outputs
    same_as_ddp(training(build, LOSSES["both"]), layout, 1e-4, CHUNKED, kwargs_handlers=handlers)


@pytest.mark.on_ranks(2)
@pytest.mark.parametrize("layout", ["replicate", "zero3"])
def test_a_use_of_all_logits_at_once(layout):
    script = training(MODELS["large head"], lambda output, _: output.logits.cumsum(1).square().mean() / 100, False)
    same_as_ddp(script, layout, tolerance=1e-4, ours=CHUNKED)


@pytest.mark.on_ranks(2)
def test_a_model_that_writes_to_its_logits_passes_ddps_copy_of_the_outputs():
    def halve(module, args, output):
        output.logits.div_(2)

    def make():
        (model := build()).register_forward_hook(halve)
        return model

    handlers = [DistributedDataParallelKwargs(find_unused_parameters=True)]
    same_as_ddp(training(make, LOSSES["the script's"]), "replicate", 1e-4, CHUNKED, kwargs_handlers=handlers)


@pytest.mark.on_ranks(2)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_under_mixed_precision(precision):
    script = training(lambda: build(initializer_range=0.02), LOSSES["both"])
    same_as_ddp(script, "zero3", tolerance=2e-3, ours=CHUNKED, mixed_precision=precision)


@pytest.mark.on_ranks(2)
@pytest.mark.parametrize("layout", ["replicate", "zero3"])
def test_distilling_from_a_frozen_teacher(layout):
    def script(accelerator):
        student, teacher = build(), build("qwen2").eval().requires_grad_(False)
        student, optimizer = accelerator.prepare(student, torch.optim.SGD(student.parameters(), lr=0.01))
        teacher = accelerator.prepare_model(teacher, evaluation_mode=True)
        for tokens in batches(accelerator, (2, 24), tokens=True):
            with torch.no_grad():
                target = (teacher(tokens).logits / 2).softmax(-1)
            logits = student(tokens).logits
            accelerator.backward(loss := F.kl_div((logits / 2).log_softmax(-1), target, reduction="batchmean"))
            optimizer.step()
            optimizer.zero_grad()
            assert not hasattr(accelerator, "layout_of") or (target.is_lazy and logits.is_lazy)
            yield loss

    same_as_ddp(script, layout, tolerance=1e-4, ours=CHUNKED)


class Collectives(TorchDispatchMode):
    """Records each collective, with the sizes of its tensors."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(issubclass(kind, LazyLogits | DTensor) for kind in types):
            return NotImplemented
        if op.namespace == "c10d":
            self.seen.append((op.name(), [each.numel() for each in tree_leaves(args) if torch.is_tensor(each)]))
        return op(*args, **kwargs or {})


SMALL = {"num_hidden_layers": 2}
VARIED = {
    "tied": lambda: build(tie_word_embeddings=True, **SMALL),
    "capped": lambda: build("gemma2", tie_word_embeddings=False, **SMALL),  # the model's output is not the head's
    "a sharded weight outside its unit": TiedByLinear,
}


def compare_collectives(layout, name, finds_unused):
    def run(alternates):
        start_afresh()
        handlers = [DistributedDataParallelKwargs(find_unused_parameters=finds_unused)]
        accelerator = shardfit.Accelerator(layout=layout, logits="whole", kwargs_handlers=handlers)
        model = VARIED[name]()
        prepared, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
        chunked_logits.apply(model, ParallelPlan(), lambda head, input: chunks)
        losses = []
        with Collectives() as collectives:
            for step, tokens in enumerate(batches(accelerator, (2, 24), tokens=True)):
                chunks = alternates and (step + accelerator.process_index) % 2 == 0
                output = prepared(tokens, labels=tokens) if hasattr(model, "config") else prepared(tokens)
                logits = getattr(output, "logits", output)
                uses = [own_loss(logits, tokens), log_probability(logits, tokens).mean(), getattr(output, "loss", 0)]
                accelerator.backward(loss := sum(uses[step:]) + uses[0] * (step == 2 and logits is output))
                optimizer.step()
                optimizer.zero_grad()
                assert getattr(logits, "is_lazy", False) == chunks
                losses.append(loss.item())
        return collectives.seen, losses, [weight.detach() * 1 for weight in model.parameters()]

    (expected, *whole), (seen, *mixed) = run(False), run(True)
    assert seen == expected != []
    torch.testing.assert_close(mixed, whole, atol=1e-4, rtol=1e-4)


@pytest.mark.on_ranks(2)
@pytest.mark.parametrize(
    ("layout", "name", "finds_unused"),
    [
        *(("replicate", "tied", True), ("replicate", "capped", False), ("zero2", "capped", True)),
        *(("zero3", "capped", False), ("zero3", "capped", True), ("zero3", "tied", True)),
        ("zero3", "a sharded weight outside its unit", False),
    ],
)
def test_no_collective_depends_on_which_ranks_chunk_in_which_steps(layout, name, finds_unused):
    compare_collectives(layout, name, finds_unused)


@pytest.mark.on_ranks(4, nodes=2)
def test_nor_does_one_under_hybrid():
    compare_collectives("hybrid", "capped", False)


@pytest.mark.gpu
def test_logits_that_move_to_another_gpu_stay_lazy():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs 2 GPUs")

    def run(is_chunked):
        model, tokens = build(**SMALL).cuda(0), torch.randint(2, VOCABULARY, (3, 24))
        assert not is_chunked or chunked_logits.apply(model, ParallelPlan())
        logits = model(tokens.cuda(0)).logits.to("cuda:1")
        own_loss(logits, tokens.cuda(1)).backward()
        assert not is_chunked or logits.is_lazy
        return [weight.grad for weight in model.parameters()]

    torch.testing.assert_close(run(True), run(False), atol=2e-5, rtol=1e-4)


@pytest.mark.on_ranks(2)
def test_an_evaluation_gathers_and_joins_logits_of_different_lengths():
    def script(accelerator):
        model, joined = accelerator.prepare(build()).eval(), None
        for tokens in batches(accelerator, (2, 24 + accelerator.process_index), steps=2, tokens=True):
            with torch.no_grad():
                logits = nested_detach(model(tokens).logits)
            yield logits.argmax(-1)
            logits = accelerator.gather_for_metrics(accelerator.pad_across_processes(logits, 1, -100))
            joined = logits if joined is None else nested_concat(joined, logits)
        yield torch.from_numpy(nested_numpify(joined))

    same_as_ddp(script, "zero3", tolerance=1e-4, ours=CHUNKED)


@pytest.mark.parametrize(
    ("flags", "is_lazy"),
    [({"logits": "chunked"}, True), ({"logits": "whole"}, False), ({}, False), ({"device_memory": "64MiB"}, True)],
)
def test_models_that_are_never_prepared_follow_the_flags_or_the_free_memory(flags, is_lazy, tmp_path):
    context().provide(UnpreparedHeads, UnpreparedHeads())
    sizes = {"vocab_size": 20_000, "num_hidden_layers": 1}
    folder, tokens = write_checkpoint(tmp_path, **sizes), torch.ones(4, 64, dtype=torch.long)
    with context().get(AppliedPatches).applying(patches.NEW_MODELS, loading.patch_new_models, modeling_utils):
        student = build(**sizes)
        others = [copy.deepcopy(student), shardfit.load(folder)]
        assert "forward" not in vars(others[0].lm_head)
        (accelerator := shardfit.Accelerator(cpu=True, **flags)).prepare(student)
        others += [copy.deepcopy(student), shardfit.load(folder), build(**sizes)]
    with torch.no_grad():
        assert [isinstance(model(tokens).logits, LazyLogits) for model in others] == [is_lazy] * 5
    del accelerator


def test_a_head_that_is_still_in_its_file_is_chunked(tmp_path):
    model = shardfit.load(write_checkpoint(tmp_path), dtype=torch.float32).requires_grad_(False)
    hidden = torch.randn(48, 32)
    chunked_logits.apply(model, ParallelPlan())
    logits = model.lm_head(hidden)
    assert logits.is_lazy
    torch.testing.assert_close(logits.sum(-1), F.linear(hidden, model.lm_head.weight).sum(-1))
