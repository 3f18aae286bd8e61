"""What passes between the stages, and what a token makes the host wait for."""

import contextlib
import copy
import threading
import types
from collections import Counter
from unittest import mock

import pytest
import torch
import transformers
from accelerate import PartialState
from inference.models import GREEDY, assert_close, layout_of, prompts, twins, whole
from support.models import tiny_config
from torch import nn

import shardfit
from shardfit.inference import process_group
from shardfit.inference.pipeline import schedule, transport
from shardfit.inference.pipeline.inputs import Stamp
from shardfit.inference.pipeline.schedule import Microbatch, Schedule
from shardfit.inference.pipeline.serialization import Absent
from shardfit.inference.pipeline.transport import Transport
from shardfit.inference.placement import placement_of
from shardfit.integrations.accelerate.big_modeling import prepare_pippy

pytestmark = pytest.mark.on_ranks(3)
WAITS = ("blocking_host_to_device", "blocking_device_to_host", "device_synchronisations", "stream_synchronisations")


@contextlib.contextmanager
def values_received():
    """The names of the parts whose outputs this rank gets."""
    names, receive = set(), Microbatch.receive

    def note(microbatch, subject, source):
        payload = receive(microbatch, subject, source)
        names.update(subject for tensor in payload.tensors if not isinstance(tensor, Absent))
        return payload

    with mock.patch.object(Microbatch, "receive", note):
        yield names


@pytest.mark.parametrize(("family", "reads_embeddings"), [("llama", False), ("qwen2", False), ("granite", True)])
def test_a_stages_output_goes_to_the_next_stage_alone(models, family, reads_embeddings):
    """Every rank runs the final norm and chooses the tokens. Granite also scales the embeddings outside any part."""
    (model, twin), rank = twins(models / family), process_group.rank()
    stages = placement_of(model).pipeline.stages
    last_blocks = [[part.name for part in stage.parts if part.is_block][-1] for stage in stages]
    expected = {last_blocks[rank - 1], last_blocks[-1], "lm_head", *["model.embed_tokens"] * reads_embeddings}
    with values_received() as names:
        ours = [model.generate(**prompts(), **GREEDY), *shardfit.generate_batches(model, [prompts()] * 2, **GREEDY)]
    assert [tokens.tolist() for tokens in ours] == [twin.generate(**prompts(), **GREEDY).tolist()] * 3
    assert names == expected - {part.name for part in stages[rank].parts}


class Tapped(nn.Module):
    """One block for each stage."""

    def __init__(self, use):
        super().__init__()
        self.use = use
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(3))

    def forward(self, x):
        first = self.layers[0](x)
        last = self.layers[2](self.layers[1](first))
        if self.use == "keeps":
            self.first = first
        if self.use == "returns":
            return types.SimpleNamespace(first=first, last=last)
        return last + first if self.use == "adds" else last


@pytest.mark.parametrize("use", ["nothing", "adds", "keeps", "returns"])
def test_a_model_that_uses_a_stages_output_gets_it_on_every_rank(use):
    torch.manual_seed(0)
    twin, x = Tapped(use), torch.ones(2, 4, device=PartialState().device)
    model = prepare_pippy(copy.deepcopy(twin))
    with torch.no_grad(), values_received() as names:
        ours, theirs = model(x), twin.to(x.device)(x)
    assert_close(*((vars(ours), vars(theirs)) if use == "returns" else (ours, theirs)))
    if use == "keeps":
        assert_close(model.first, twin.first)
    assert ("layers.0" in names) == (process_group.rank() in ([1] if use == "nothing" else [1, 2]))


def test_a_model_that_reads_its_embeddings_past_torch_is_still_split(models):
    def look(forward):
        return lambda x, *args, **kwargs: (x.tolist(), forward(x, *args, **kwargs))[1]

    model = shardfit.load(models / "llama", layout="pipeline")
    model.model.rotary_emb.forward = look(model.model.rotary_emb.forward)
    assert_close(model(**prompts()).logits, whole(models / "llama")(**prompts()).logits)
    assert layout_of(model) == "pipeline"


@pytest.mark.parametrize("can_send", [True, False])
def test_messages_that_exceed_the_buffer(models, can_send):
    """Without `can_send` the backend only broadcasts, as gloo does for a GPU."""
    (model, twin), make = twins(models / "gemma2"), Transport.__init__

    def limited(self, device):
        make(self, device)
        self.can_send = can_send

    with (
        mock.patch.object(transport, "BUFFER_BYTES", 64),
        mock.patch.object(schedule, "BUFFER_BYTES", 64),
        mock.patch.object(Transport, "__init__", limited),
    ):
        ours = shardfit.generate_batches(model, [prompts(seed) for seed in range(3)], **GREEDY)
    assert [each.tolist() for each in ours] == [twin.generate(**prompts(seed), **GREEDY).tolist() for seed in range(3)]


def test_a_rank_without_room_for_what_it_receives_raises_on_all(models):
    model, twin = twins(models / "llama")
    full = mock.patch.object(Schedule, "_accept", side_effect=torch.OutOfMemoryError("full"))
    with (
        mock.patch.object(schedule, "BUFFER_BYTES", 64),
        full if process_group.rank() == 1 else contextlib.nullcontext(),
        pytest.raises(torch.OutOfMemoryError, match="full"),
    ):
        model(**prompts())
    assert_close(model(**prompts()).logits, twin(**prompts()).logits)


@pytest.mark.gpu
def test_any_thread_may_collect_a_stamp():
    """A new thread is on GPU 0. The test fails if it leaves a context there."""
    stamps = [Stamp(prompts())]
    assert stamps[0].digest == Stamp({name: tensor.cpu() for name, tensor in prompts().items()}).digest
    (thread := threading.Thread(target=stamps.clear)).start()
    thread.join()


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "cache"), [("llama", None), ("gemma2", None), ("llama", "static")])
def test_a_token_makes_the_host_wait_no_more_than_in_one_process(tmp_path, family, cache):
    """Gemma-2's cache and a static one keep a number on the device for each layer."""
    report = pytest.importorskip("emulated_gpu.report", reason="only emulated GPUs count: make test-cuda")

    def per_token(model):
        counts = []

        def count(tokens, scores):
            counts.append(Counter(report.snapshot(), exchanges=exchange.call_count))
            return torch.zeros(len(tokens), dtype=torch.bool, device=tokens.device)

        with mock.patch.object(Transport, "all_to_all", autospec=True, side_effect=Transport.all_to_all) as exchange:
            settings = {"cache_implementation": cache, "disable_compile": True, "eos_token_id": None}
            model.generate(**prompts(), **GREEDY, **settings, stopping_criteria=[count])
        names = (*WAITS, "event_synchronisations", "nccl_collectives", "exchanges")
        return {name: counts[-1][name] - counts[-2][name] for name in names}

    for layers in (4, 12):
        folder = tmp_path / str(layers)
        if PartialState().is_main_process:
            config = tiny_config(family, num_hidden_layers=layers)
            transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        PartialState().wait_for_everyone()
        ours, alone = map(per_token, twins(folder))
        assert all(ours[name] <= alone[name] for name in WAITS), (ours, alone)
        # An exchange for each stage, and an event for the copy of the tokens.
        assert (ours["exchanges"], ours["event_synchronisations"]) == (3, 1), ours
        # From and to the neighbours, the last block's output and the logits. A stage sends its counters in one tensor.
        assert ours["nccl_collectives"] <= 4 + 3 * (family == "gemma2" or cache == "static"), ours
