"""Forecasts beside real runs: on the tests' own ranks, and on GPUs as others have published them."""

import contextlib
import json
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate import PartialState
from support.plans import benchmark, chosen
from transformers import BitsAndBytesConfig

import shardfit
from shardfit.cli.main import main
from shardfit.lazy.lazy_tensor import unread_source


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    folder, cpu = tmp_path_factory.mktemp("families"), benchmark("forecast_cpu")
    for family in cpu["FAMILIES"][:7]:
        cpu["write_model"](folder / family, family)
    return folder


def gpus():
    """The ranks' GPUs as a flag, by a model of their generation. None for CPU ranks."""
    if PartialState().device.type == "cpu":
        return None
    model = {7: "T4", 8: "A100-40GB"}.get(torch.cuda.get_device_capability()[0], "H100")
    return f"{dist.get_world_size()}x{model}"


def then_wait_for_nccl(function):
    """NCCL holds a collective's tensors until its watchdog, which runs every 100 ms, has seen the collective end.

    DDP replaces its buckets after the first step. Without the wait, the old ones would last for a second step at times.
    """

    def call(*args, **kwargs):
        function(*args, **kwargs)
        dist.group.WORLD._wait_for_pending_works()

    return call


@contextlib.contextmanager
def cuda_peak():
    """Yields a list, which then gets the peak of what was allocated meanwhile, in the allocator's 512-byte units.

    The allocator's own peak would depend on what earlier tests have left. cuBLAS's workspaces are made first.
    """
    weight, found = torch.ones(8, 8, device=PartialState().device, requires_grad=True), []
    torch.addmm(weight[0], weight, weight).sum().backward()
    torch.cuda.memory._record_memory_history(context=None, clear_history=True)
    with mock.patch.object(torch.Tensor, "backward", then_wait_for_nccl(torch.Tensor.backward)):
        yield found
    events = torch.cuda.memory._snapshot()["device_traces"][PartialState().device.index]
    torch.cuda.memory._record_memory_history(None)
    live, levels = {}, []
    for event in events:
        if event["action"] == "alloc":
            live[event["addr"]] = -(-event["size"] // 512) * 512
            levels.append(sum(live.values()))
        elif event["action"] == "free_requested":
            live.pop(event["addr"], None)
    found.append(max(levels))


def measure():
    return cuda_peak() if gpus() else benchmark("forecast_cpu")["allocator_peak"]()


def without_workspaces(device):
    return device.tensor_peak_bytes - device.usage.peaks[device.peak_phase].get("overhead", 0)


@pytest.mark.on_ranks(2)
@pytest.mark.parametrize(
    ("family", "job"),
    [("llama", 1), ("gpt2", 3), ("gemma2", 4), ("gpt_neox", 0), ("qwen3", 5), ("phi3", 2), ("mixtral", 2)],
)
def test_training_is_near_real_ranks(families, family, job):
    cpu = benchmark("forecast_cpu")
    real = cpu["real_peak"](families / family, *cpu["JOBS"][job], measure)
    if dist.get_rank() == 0:
        forecast = without_workspaces(cpu["forecast_device"](families / family, *cpu["JOBS"][job], gpus()))
        assert forecast == pytest.approx(real, rel=0.02), (forecast, real)


@pytest.mark.on_ranks(2)
@pytest.mark.parametrize(("family", "job"), [("llama", 1), ("gemma2", 2)])
def test_chunked_logits_are_near_real_ranks(families, family, job):
    cpu, options = benchmark("forecast_cpu"), {"batch": 6, "logits": "chunked"}  # more tokens than the hidden size
    real = cpu["real_peak"](families / family, *cpu["JOBS"][job], measure, **options)
    if dist.get_rank() == 0:
        forecast = without_workspaces(cpu["forecast_device"](families / family, *cpu["JOBS"][job], gpus(), **options))
        assert forecast == pytest.approx(real, rel=0.02), (forecast, real)


@pytest.mark.on_ranks(2)
@pytest.mark.parametrize(
    ("layout", "recompute", "techniques"),
    [
        ("replicate", "2", {}),
        ("zero2", "none", {"tile": "all"}),
        ("replicate", "all", {"offload_activations": "disk"}),
        ("zero3", "all", {"offload_activations": "cpu"}),
        ("zero3", "all", {"offload_activations": "cpu", "tile": "all", "logits": "chunked", "offload": "cpu"}),
    ],
    ids=["some blocks", "tiles", "to disk", "to the host", "all together"],
)
def test_each_technique_is_near_real_ranks(families, layout, recompute, techniques):
    cpu, job = benchmark("forecast_cpu"), (families / "llama", layout, "float32", "no", recompute, None)
    if not gpus():  # whose device is the host
        techniques = {**techniques, "offload": "none"} | ({"offload_activations": "disk"} if recompute == "all" else {})
    options = {"batch": 12, "offload_dir": str(families), **techniques}
    real = cpu["real_peak"](*job, measure, **options)
    if dist.get_rank() == 0:
        forecast = without_workspaces(cpu["forecast_device"](*job, gpus(), **options))
        assert forecast == pytest.approx(real, rel=0.02), (forecast, real)


@pytest.mark.on_ranks(2)
def test_qlora_is_near_real_gpus(families):
    pytest.importorskip("bitsandbytes")
    if not gpus():
        pytest.skip("the temporaries of bitsandbytes' CPU kernels are not simulated")
    cpu, job = benchmark("forecast_cpu"), (families / "llama", "zero3", "float32", "no", "all", 8)
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    loading = {"quantization_config": four_bits, "device_map": {"": PartialState().device}}
    options = {"batch": 6, "logits": "chunked"}
    real = cpu["real_peak"](*job, measure, loading=loading, **options)
    if dist.get_rank() == 0:
        device = cpu["forecast_device"](*job, gpus(), quantize="nf4", double_quant=True, **options)
        assert without_workspaces(device) == pytest.approx(real, rel=0.02), (without_workspaces(device), real)


def generate(folder, layout):
    """The real model after a real run, and a function that forecasts that run for this rank."""
    model = shardfit.load(folder, dtype="float32", layout=layout)
    prompts = torch.randint(2, 2000, (32, 4), device=PartialState().device)
    model.generate(input_ids=prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=24)
    job = {"task": "generate", "dtype": "float32", "batch_size": 32, "seq_len": 4, "max_new_tokens": 24}
    ranks = {"gpus": gpus(), "cpu": not gpus(), "num_processes": 2}
    return model, lambda: chosen(folder, **ranks, layout=layout, **job).devices[dist.get_rank()]


@pytest.mark.on_ranks(2)
def test_generation_is_within_5_percent_of_real_ranks(families):
    with measure() as real:
        _, forecast = generate(families / "llama", "replicate")
    device = forecast()
    assert device.peak_phase == "decode"
    assert without_workspaces(device) == pytest.approx(real[0], rel=0.05), (without_workspaces(device), real)


@pytest.mark.on_ranks(2)
def test_a_stage_has_the_weights_of_the_real_one(families):
    """The profiler cannot give a stage's peak: it sees one thread, and a pipeline has several."""
    model, forecast = generate(families / "llama", "pipeline")
    held = sum(weight.nbytes for weight in model.parameters() if not unread_source(weight))
    assert forecast().usage.peaks["decode"]["weights"] == held < sum(weight.nbytes for weight in model.parameters())


@pytest.mark.parametrize("name", ["smollm2-1.7b-fp16-eager-b1", "mistral-7b-v0.1-full-g1-b4", "gpt2-b4"])
def test_published_gpu_peaks_are_met(name, tmp_path, capsys):
    published = benchmark("forecast_published")["PUBLISHED"]
    (row,) = [row for row in published["rows"] if row["id"] == name]
    (tmp_path / "config.json").write_text(json.dumps(published["models"][row["model"]]))
    assert main(["plan", str(tmp_path), *row["flags"].split(), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["devices"][0]["tensor_peak_bytes"] == pytest.approx(
        row["bytes"], rel=0.01
    )
