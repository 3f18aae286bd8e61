"""Rehearsals of TRL's trainers, and the trace by which `auto` chooses for them."""

import importlib

import pytest
from support.jobs import ROOT
from support.plans import chosen, write_config

from shardfit.config.flags import Flags
from shardfit.plan.hardware import HardwareFlags
from shardfit.plan.rehearsal import rehearse

SCRIPT = str(ROOT / "examples/cases/trl_trainers.py")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    pytest.importorskip("trl")
    for kind in ("sft", "dpo", "grpo"):  # once, and not in each rehearsal
        importlib.import_module(f"trl.trainer.{kind}_trainer")
    folder = tmp_path_factory.mktemp("config-only")
    return write_config(folder, vocab_size=20000, num_hidden_layers=2, architectures=["LlamaForCausalLM"])


def rehearsed(model, folder, arguments, gpus="2xA10", **flags):
    return rehearse(Flags(SCRIPT, **flags), HardwareFlags(gpus), [str(model), str(folder), *arguments.split()], False)


def test_the_plan_of_dpo_holds_what_trl_holds(model, tmp_path):
    real = rehearsed(model, tmp_path, "DPO 1024", layout="zero3").devices[0].usage.peaks["backward"]
    job = {"dtype": "fp32", "mixed_precision": "bf16", "optimizer": "adamw_torch_fused", "recompute": "all"}
    planned = chosen(model, gpus="2xA10", layout="zero3", task="dpo", batch_size=2, seq_len=1024, **job)
    assert sum(planned.devices[0].usage.peaks["backward"].values()) == pytest.approx(sum(real.values()), rel=0.03)


def test_dpo_with_precomputed_references_holds_one_model(model, tmp_path):
    outcome = rehearsed(
        model, tmp_path, "DPO 128 precompute_ref_log_probs=true", gpus="A10", layout="replicate"
    ).outcome
    assert 2 * (held := outcome.devices[0].usage.peaks["save"])["weights"] == pytest.approx(held["optimizer"], rel=0.01)


def test_grpo_is_traced_at_its_longest_completions_by_auto_too(model, tmp_path, capfd):
    forecast = rehearsed(model, tmp_path, "GRPO 1024 lora", gpus="3GiB")
    assert "with the activations of a batch of 2 x 1024" in capfd.readouterr().err
    assert forecast.as_json()["verdict"] == "fits"
    assert forecast.devices[0].usage.peaks["decode"]["cache"]
