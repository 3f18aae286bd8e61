"""Weights that a script makes or loads itself, on a host that is short and on one that is not."""

import contextlib
import copy
import errno
import os
import pickle

import pytest
import safetensors.torch
import torch
from support.twins import PlainAccelerator, batches, same_as_ddp
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig

import shardfit
from shardfit.distributed import context as contexts
from shardfit.distributed.context import RuntimeContext, context
from shardfit.integrations.accelerate import dry_run
from shardfit.integrations.safetensors_loading import patch_load_file
from shardfit.lazy.file_tensors import FileTensors
from shardfit.lazy.host_share import HostShare
from shardfit.lazy.lazy_tensor import loaded_value, make_lazy, unread_source
from shardfit.lazy.own_weights import STEP, OwnWeights, in_files
from shardfit.machine import allocator
from shardfit.machine.usage import held_by
from shardfit.memory import weight_watch
from shardfit.memory.budgets import Budgets, measure_rank
from shardfit.models.adapter import ModelAdapters
from shardfit.offload.settings import OffloadSettings
from shardfit.patching import torch_patches
from shardfit.patching.patcher import AppliedPatches, Patcher
from shardfit.spec.errors import ShardfitError
from shardfit.spec.parallel_plan import ParallelRequest

MIB = 2**20


class Share(HostShare):
    """The host is short once the process has grown by `room`."""

    def __init__(self, room):
        allocator.trim_heap()
        self.start, self.room, self.peak = held_by(os.getpid()), room, 0

    def measure(self):
        held = max(0, held_by(os.getpid()) - self.start)
        self.peak = max(self.peak, held)
        return int(self.room / 0.8), held


@contextlib.contextmanager
def host_with(room):
    """As in a rank."""
    outer = context()
    contexts.install(RuntimeContext())
    context().provide(ModelAdapters, outer.get(ModelAdapters))
    context().provide(HostShare, share := Share(room))
    applied = context().get(AppliedPatches)
    try:
        with Patcher() as patcher:
            applied.apply(torch_patches.OWN_WEIGHTS, weight_watch.watch_weights)
            patch_load_file(patcher, safetensors.torch)
            yield share
    finally:
        for patch in reversed(list(applied)):
            applied.undo(patch)
        contexts.install(outer)


def net(layers=16, width=1024):
    """4 MiB a layer."""
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))


def llama():
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 6, "vocab_size": 1024}
    return AutoModelForCausalLM.from_config(LlamaConfig(**sizes, num_attention_heads=4, tie_word_embeddings=True))


def in_memory(model):
    weights = [loaded_value(weight) for weight in model.parameters()]
    return sum(weight.nbytes for weight in weights) - sum(weight.nbytes for weight in in_files(weights))


def cast_through_data(_):
    model = net().bfloat16()
    for weight in model.parameters():
        weight.data = weight.data.float()
    return model


def channels_last(_):
    return nn.Sequential(*(nn.Conv2d(256, 256, 4) for _ in range(16))).to(memory_format=torch.channels_last)


def filled(load, **settings):
    def build(folder):
        model = net()
        model.load_state_dict(load(folder), **settings)
        return model

    return build


def filled_on_meta(folder):
    with torch.device("meta"):
        model = net()
    model.load_state_dict(torch.load(folder / "state.pt"), assign=True)
    return model


def initialised_late(_):
    with torch.device("meta"):
        model = net()
    return model.to_empty(device="cpu").apply(lambda part: getattr(part, "reset_parameters", int)())


def from_an_open_file(folder):
    with open(folder / "state.pt", "rb") as file:
        return torch.load(file, lambda storage, _: storage)


BUILDS = {
    "plain": lambda _: net(),
    "from_config": lambda _: llama(),
    "from tensors": lambda _: nn.ParameterList(torch.randn(1024, 1024) for _ in range(16)),
    "channels last": channels_last,
    "deepcopy": lambda _: copy.deepcopy(net()),
    "cast": lambda _: net(8).to(torch.float64),
    "cast through data": cast_through_data,
    "initialised late": initialised_late,
    "torch.load": filled(lambda folder: torch.load(folder / "state.pt", map_location="cpu")),
    "open file": filled(from_an_open_file),
    "old format": filled(lambda folder: torch.load(folder / "old.pt"), assign=True),
    "assign": filled_on_meta,
    "load_file": filled(lambda folder: safetensors.torch.load_file(folder / "state.safetensors")),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, state = tmp_path_factory.mktemp("states"), net().state_dict()
    torch.save(state, folder / "state.pt")
    torch.save(state, folder / "old.pt", _use_new_zipfile_serialization=False)
    safetensors.torch.save_file(state, folder / "state.safetensors")
    llama()  # its imports are no weights
    return folder


@pytest.mark.parametrize("name", BUILDS)
def test_a_short_host_gives_the_same_values_and_random_numbers(name, folder):
    torch.manual_seed(0)
    expected, next_number = BUILDS[name](folder), torch.rand(())
    with host_with(16 * MIB) as share:
        torch.manual_seed(0)
        model = BUILDS[name](folder)
        assert torch.rand(()) == next_number
        allocator.trim_heap()
        assert max(in_memory(model), share.measure()[1]) < 2 * STEP and share.peak < 48 * MIB
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=0, rtol=0, check_stride=True)
    assert {type(weight) for weight in model.parameters()} == {nn.Parameter}
    assert len(list(model.parameters())) == len(list(expected.parameters()))


def test_a_file_that_safetensors_reads_goes_to_files(folder):
    if safetensors.__version__ < "0.8":
        pytest.skip("it only maps")
    expected = safetensors.torch.load_file(folder / "state.safetensors", backend="pread")
    with host_with(16 * MIB):
        state = safetensors.torch.load_file(folder / "state.safetensors", backend="pread")
        assert len(in_files(state.values())) == 16 and list(state) == list(expected)
    torch.testing.assert_close(state, expected, atol=0, rtol=0)


def test_a_host_with_room_changes_nothing(folder, capsys):
    with host_with(2**40):
        model = copy.deepcopy(BUILDS["torch.load"](folder)).double()
        assert context().get(FileTensors).nbytes == 0 and "data" not in vars(nn.Parameter)
        torch.utils.swap_tensors(model[0].weight, model[1].weight)
        assert pickle.loads(pickle.dumps(torch.load)) is torch.load  # as `Pool.map` needs
    assert not capsys.readouterr().err


def test_weights_on_the_meta_device_take_no_disk():
    from accelerate import init_empty_weights

    with host_with(0), init_empty_weights():
        net()
        assert not context().get(OwnWeights)._has_announced


def test_no_alias_is_broken():
    with host_with(0):
        model, own, array = nn.Module(), torch.ones(STEP), torch.ones(STEP).numpy()
        model.shared, model.of_numpy = nn.Parameter(own), nn.Parameter(torch.from_numpy(array))
        model.rest = net(4)
        own += 1
        array += 2
        assert (model.shared[0], model.of_numpy[0]) == (2, 3)
        del own
        context().get(OwnWeights).make_room()
        assert [id(weight) for weight in in_files([model.shared, model.of_numpy])] == [id(model.shared)]


def test_a_loaded_file_may_be_overwritten(tmp_path):
    torch.save({"tied": (ones := torch.ones(STEP)), "twin": ones[1:]}, path := tmp_path / "last.pt")
    with host_with(0):
        state = torch.load(path)
        torch.save({}, path)
        assert in_files(state.values()) and state["tied"].add_(1).all() and state["twin"].eq(2).all()


def test_a_lazy_model_that_the_script_fills_goes_to_files(tmp_path):
    (saved := llama()).save_pretrained(tmp_path)
    state = {name: value + 1 for name, value in saved.state_dict().items()}
    with host_with(0):
        model = shardfit.load(tmp_path)
        model.load_state_dict(state)
        assert in_memory(model) < MIB
        assert torch.equal(model.lm_head.weight, state["lm_head.weight"])


def test_a_full_disk_is_an_error_once_the_memory_is_full_too(monkeypatch, capsys):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full)
    with host_with(0) as share:
        monkeypatch.setattr(share, "measure", lambda: (10_000 * MIB, 12_000 * MIB))  # the node's other ranks hold less
        assert in_memory(net(4)) > 16 * MIB
        assert capsys.readouterr().err.count("warning: weights stay in the host's memory") == 1
        context().get(OffloadSettings).host_memory = held_by(os.getpid()) - STEP
        with pytest.raises(ShardfitError, match=f"{context().get(FileTensors).folder} is full.* 4.0 MiB"):
            net(4)


def test_a_budget_counts_weights_in_files_as_taking_no_memory():
    with host_with(0):
        model, request = net(), ParallelRequest(host_memory=2**40)
        used = measure_rank(request, torch.device("cpu"), model.parameters()).host.used
        assert used == pytest.approx(held_by(os.getpid()), abs=2 * STEP)


def test_a_budget_is_divided_among_the_ranks(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    with host_with(0):
        context().get(OffloadSettings).host_memory = 4000 * MIB
        assert HostShare().measure()[0] == 1000 * MIB
        monkeypatch.setattr("shardfit.lazy.host_share.is_taking_turn", lambda: True)
        assert HostShare().measure()[0] == 4000 * MIB


@pytest.mark.on_ranks(3)
@pytest.mark.parametrize("layout", ["replicate", "zero3"])
@pytest.mark.parametrize("assign", [False, True])
def test_training_gives_ddps_result_and_frees_the_files(layout, assign, tmp_path):
    def script(accelerator):
        files, path = context().get(FileTensors), tmp_path / f"{accelerator.process_index}.pt"
        torch.manual_seed(accelerator.process_index)  # rank 0's values count
        torch.save(net(3).state_dict(), path)
        is_ours = type(accelerator) is not PlainAccelerator
        context().get(OffloadSettings).host_memory = 1 if is_ours else None
        model = net(3).to(accelerator.device)
        model.load_state_dict(torch.load(path, map_location="cpu"), assign=assign)
        model.to(accelerator.device)
        if is_ours:
            assert files.nbytes >= STEP
            assert accelerator.device.type == "cpu" or unread_source(model[0].weight)
        yield torch.rand(2)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
        assert files.nbytes == 0
        for batch in batches(accelerator, (2, 1024), steps=2):
            accelerator.backward(loss := model(batch).square().mean())
            optimizer.step()
            yield loss
        yield accelerator.get_state_dict(model)

    same_as_ddp(script, layout)


@pytest.mark.on_ranks(3)
def test_a_state_dict_that_the_script_keeps_follows_the_training_in_its_file(tmp_path):
    def script(accelerator):
        if accelerator.device.type != "cpu":
            pytest.skip("a move to the GPU parts a model from its state dict")
        torch.save(net(3).state_dict(), path := tmp_path / f"{accelerator.process_index}.pt")
        is_ours = type(accelerator) is not PlainAccelerator
        context().get(OffloadSettings).host_memory = 1 if is_ours else None
        (model := net(3)).load_state_dict(state := torch.load(path), assign=True)
        average = copy.deepcopy(model).requires_grad_(False)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
        accelerator.backward(model(next(batches(accelerator, (2, 1024)))).square().mean())
        optimizer.step()
        with torch.no_grad():
            for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
                mean.lerp_(weight, 0.5)
        assert len(in_files([*state.values(), *average.parameters()])) >= 5 * is_ours
        yield state, average.state_dict()

    same_as_ddp(script, "zero3")


@pytest.mark.gpu
def test_a_model_that_the_gpu_has_no_room_for_waits_on_the_host(monkeypatch):
    with host_with(2**40):
        assert type(net(4).cuda()[0].weight) is nn.Parameter
        monkeypatch.setattr(Budgets, "free", lambda *_: 16 * MIB)
        model, before, state = net(4), torch.cuda.memory_allocated(), net(4).state_dict()
        first, alias = model[0].weight.detach().clone(), model[0].weight.detach()
        model.to("cuda")
        alias.zero_()
        assert torch.equal(model[0].weight.cpu(), first)
        model.load_state_dict(state)
        assert model[0].weight.is_cuda and torch.cuda.memory_allocated() == before
        assert torch.equal(model[3].weight.cpu(), state["3.weight"])


@pytest.mark.gpu
def test_weights_that_a_gpu_may_still_be_filling_are_not_read():
    model = net(4).cuda()
    with host_with(0):
        model.to("cpu", non_blocking=True)
        assert all(weight.is_pinned() for weight in model.parameters())
        assert not make_lazy(model[0].weight)
        (waiting := net(4).cuda()).load_state_dict(model.state_dict())
        assert not unread_source(waiting[0].weight)


def test_a_missing_folder_is_an_error_that_gives_the_bytes(tmp_path):
    with host_with(0), pytest.raises(ShardfitError, match=r"does not exist.* 4.0 MiB"):
        context().get(OffloadSettings).folder = str(tmp_path / "gone")
        context().get(FileTensors).empty([MIB], torch.float32)


def test_only_weights_that_are_new_and_alive_bring_the_host_near_its_limit(monkeypatch):
    with host_with(0) as share:
        monkeypatch.setattr(share, "measure", lambda: (100 * MIB, 0))
        model = net(2)
        for _ in range(12):
            model.to("cpu").half().float()
        assert "data" not in vars(nn.Parameter)
        weight_watch.hand_over([model])
        _large = net(16)
        assert "data" in vars(nn.Parameter)
        torch.optim.SGD(model.parameters()).step()
        assert "data" not in vars(nn.Parameter)


def test_in_training_only_weights_and_what_cannot_stay_are_loaded_into_files(monkeypatch, tmp_path):
    model = net(2)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(1024)).sum().backward()
    optimizer.step()
    torch.save(optimizer.state_dict(), path := tmp_path / "state.pt")

    def goes_to_files(free):
        monkeypatch.setattr(share, "measure", lambda: (1000 * MIB, (1000 - free) * MIB))
        optimizer.load_state_dict(torch.load(path))
        went = bool(in_files(optimizer.state[model[0].weight].values()))
        optimizer.step()
        assert not in_files(optimizer.state[model[0].weight].values())
        return went

    with host_with(2**40) as share:
        weight_watch.hand_over([model])
        assert not goes_to_files(free=100) and goes_to_files(free=8)
        _teacher = net(1)
        assert goes_to_files(free=100) and not goes_to_files(free=100)


def test_a_trace_counts_no_memory_for_weights_that_are_mapped(folder):
    with host_with(2**40):
        mapped, read = net(), filled_on_meta(folder)
        mapped.load_state_dict(safetensors.torch.load_file(folder / "state.safetensors"), assign=True)
        assert len(dry_run._in_files([mapped, read])) == 16
        mapped[3].weight.data.add_(1)
        assert len(dry_run._in_files([mapped, read])) == 15
