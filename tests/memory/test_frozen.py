"""Models that are never prepared, beside one that is trained, on real ranks."""

import contextlib
import io
import weakref

import pytest
import torch
from support.twins import same_as_ddp
from torch import nn
from transformers import AutoModelForCausalLM

import shardfit
from shardfit.lazy import materialize
from shardfit.lazy.lazy_tensor import unread_source
from shardfit.lazy.streaming import is_small

pytestmark = [pytest.mark.on_ranks(2), pytest.mark.empty_gpus]
# The teacher has 220 KiB in float32, and the student with its gradients and DDP's buckets 3 KiB.
SHORT, AMPLE = {"device_memory": "100KiB"}, {"device_memory": "1GiB"}


def teacher_of(accelerator, folder, **settings):
    model = AutoModelForCausalLM.from_pretrained(folder, **settings).requires_grad_(False)
    if not isinstance(accelerator, shardfit.Accelerator):
        materialize.materialize_model(model)
    return model


def features(accelerator, teacher):
    tokens = torch.arange(8, device=accelerator.device).view(2, 4) + accelerator.process_index
    return teacher(tokens).logits[..., :16].float()


def prepared_student(accelerator):
    student = nn.Linear(16, 16)
    return accelerator.prepare(student, torch.optim.SGD(student.parameters(), lr=0.01))


def loaded(model):
    """But for the small weights, which always are."""
    return [name for name, weight in model.named_parameters() if not unread_source(weight) and not is_small(weight)]


@pytest.mark.parametrize("is_used_first", [False, True])
def test_without_room_it_is_streamed_and_one_rank_can_call_it(checkpoints, is_used_first):
    def script(accelerator):
        teacher = teacher_of(accelerator, checkpoints / "llama", dtype=torch.float32).to(accelerator.device)
        if is_used_first:
            yield features(accelerator, teacher)
        student, optimizer = prepared_student(accelerator)
        teacher.to(accelerator.device, dtype=torch.bfloat16)
        for _ in range(2):
            accelerator.backward(loss := student(features(accelerator, teacher)).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            yield loss
        if accelerator.is_main_process:
            yield features(accelerator, teacher)
        assert not isinstance(accelerator, shardfit.Accelerator) or not loaded(teacher)

    same_as_ddp(script, "auto", ours=SHORT)


def test_with_room_it_is_loaded_and_nothing_is_said(checkpoints):
    accelerator = shardfit.Accelerator(**AMPLE)
    teacher = teacher_of(accelerator, checkpoints / "llama", dtype=torch.float32).to(accelerator.device)
    _student = prepared_student(accelerator)
    with contextlib.redirect_stderr(io.StringIO()) as said:
        features(accelerator, teacher)
    assert {type(weight) for weight in teacher.parameters()} == {nn.Parameter}
    assert "is not prepared" not in said.getvalue()


def test_the_clones_of_a_moving_average_count_against_the_budget(checkpoints):
    accelerator = shardfit.Accelerator(device_memory="400KiB")  # enough for one copy, with room for activations
    teacher = teacher_of(accelerator, checkpoints / "llama", dtype=torch.float32).to(accelerator.device)
    _average = [weight.clone().detach() for weight in teacher.parameters()]
    _student = prepared_student(accelerator)
    features(accelerator, teacher)
    assert not loaded(teacher)


def test_a_host_that_is_short_streams_before_prepare(checkpoints):
    accelerator = shardfit.Accelerator(host_memory="1MiB")
    mapped, cast = (teacher_of(accelerator, checkpoints / "llama", dtype=each) for each in ("auto", torch.float32))
    with contextlib.redirect_stderr(io.StringIO()) as said:
        for model in (mapped, cast):
            model(torch.arange(4)[None])
    assert not materialize.unread_bytes(mapped) and not loaded(cast)
    if accelerator.is_main_process:
        assert "is held once per host" in said.getvalue() and "--host-memory overrides" in said.getvalue()


def test_what_the_script_has_changed_or_has_a_view_of_stays_loaded(checkpoints):
    roomy = shardfit.Accelerator(**AMPLE)
    teacher = teacher_of(roomy, checkpoints / "llama", dtype=torch.float32).to(roomy.device)
    features(roomy, teacher)
    teacher.lm_head.weight.data[0, 0] += 1
    view, expected = teacher.model.embed_tokens.weight[:4], features(roomy, teacher)
    _student = prepared_student(shardfit.Accelerator(**SHORT))
    assert torch.equal(features(roomy, teacher), expected)
    assert loaded(teacher) == ["model.embed_tokens.weight", "lm_head.weight"]
    del view


@pytest.mark.parametrize("layout", ["replicate", "zero3"])
def test_a_streamed_model_can_be_changed_and_prepared_later(checkpoints, layout):
    def script(accelerator):
        teacher = teacher_of(accelerator, checkpoints / "llama", dtype=torch.float32).to(accelerator.device)
        _student = prepared_student(accelerator)
        yield features(accelerator, teacher)
        teacher.lm_head.weight.data[:8] *= 2
        optimizer = torch.optim.SGD(teacher.requires_grad_().parameters(), lr=0.01)
        teacher, optimizer = accelerator.prepare(teacher, optimizer)
        accelerator.backward(features(accelerator, teacher).square().mean())
        optimizer.step()
        yield features(accelerator, teacher)

    same_as_ddp(script, layout, ours=SHORT)


def test_training_is_charged_only_once_there_is_an_optimizer(checkpoints):
    accelerator = shardfit.Accelerator(device_memory="1MiB", layout="replicate")
    teacher = teacher_of(accelerator, checkpoints / "llama", dtype=torch.float32).to(accelerator.device)
    model = accelerator.prepare(nn.Linear(200, 200))
    features(accelerator, teacher)
    assert not materialize.unread_bytes(teacher)
    _optimizer = accelerator.prepare(torch.optim.AdamW(model.parameters()))
    assert not loaded(teacher)


def test_a_built_model_keeps_no_copy_once_it_is_loaded():
    _accelerator = shardfit.Accelerator(**AMPLE)
    materialize.make_weights_lazy(model := nn.Linear(64, 64))
    copy = weakref.ref(unread_source(model.weight))
    model(torch.ones(64))
    assert copy() is None


def test_the_note_says_that_each_rank_has_a_copy_of_a_built_model():
    accelerator = shardfit.Accelerator(host_memory="1MiB")
    materialize.make_weights_lazy(model := nn.Linear(2048, 2048))
    with contextlib.redirect_stderr(io.StringIO()) as said:
        model(torch.ones(2048))
    assert ("each rank keeps its own copy" in said.getvalue()) == accelerator.is_main_process
