"""The optimizers, tasks and revisions that `plan` knows."""

import json
import pkgutil
from unittest import mock

import pytest
import transformers
from huggingface_hub import constants
from huggingface_hub.errors import RevisionNotFoundError
from support.plans import chosen, write_config

from shardfit.plan.options import PlanOptions, read_plan_request
from shardfit.spec.errors import UsageError
from shardfit.spec.optimizers import OPTIMIZERS, TRAINER_NAMES

JOB = {"gpus": "2xA10", "layout": "replicate", "seq_len": 64}


def held(model, phase="step", **options):
    return chosen(model, **JOB | options).devices[0].usage.peaks[phase]


def work_of(*models, **options):
    return read_plan_request(list(map(str, models)), PlanOptions.of(**JOB | options)).work


@pytest.mark.parametrize("layout", ["replicate", "zero3"])
def test_8_bit_state_is_a_byte_for_each_moment_and_paged_state_is_the_hosts(model, layout):
    pytest.importorskip("bitsandbytes")
    plain = held(model, "save", optimizer="adamw_bnb_8bit", layout=layout)
    assert plain["optimizer"] == pytest.approx(plain["weights"] * (1 + 4 / 256), rel=0.005)  # bfloat16 weights
    paged = chosen(model, **JOB | {"optimizer": "paged_adamw_8bit", "layout": layout})
    assert paged.devices[0].usage.peaks["save"]["optimizer"] < 0.02 * plain["optimizer"]
    assert paged.hosts[0].usage.peaks["save"]["optimizer"] == pytest.approx(2 * plain["weights"], rel=0.005)


def test_on_cpu_ranks_the_8_bit_update_widens_one_weights_state(model):
    pytest.importorskip("bitsandbytes")
    parts = held(model, optimizer="adamw-8bit", gpus=None, cpu=True, num_processes=1, seq_len=1)
    assert parts["buffers"] >= 4 * 4 * 8192 * 1024


def test_muon_has_one_moment_and_leaves_the_tables_to_adamw(model):
    parts, tables = held(model, "save", optimizer="muon", layout="zero3"), 2 * 8000 * 1024
    assert parts["optimizer"] == pytest.approx(parts["weights"] + tables, rel=0.005)


def test_trainers_names_mean_what_they_mean_to_trainer(model, tmp_path):
    pytest.importorskip("bitsandbytes")
    known = {name.value for name in transformers.training_args.OptimizerNames}
    names = (known & {name.replace("-", "_") for name in OPTIMIZERS} | set(TRAINER_NAMES)) - {"adafactor"}
    assert len(names) > 15
    for name in names:
        spec = OPTIMIZERS[work_of(model, optimizer=name).optimizer]
        arguments = transformers.TrainingArguments(tmp_path, optim=name, use_cpu=True)
        kind, settings = transformers.Trainer.get_optimizer_cls_and_kwargs(arguments)
        assert kind is pkgutil.resolve_name(spec.path) or "ademamix" in name
        assert {key: settings[key] for key in ("optim_bits", "is_paged", "fused") if settings.get(key)} == spec.settings


def test_dpo_has_two_rows_for_a_sample_and_a_reference(model):
    job = {"seq_len": 2048, "loss_only": True, "logits": "chunked"}
    plain, dpo = (
        chosen(model, **JOB | job | own).devices[0].usage.peaks for own in ({"batch_size": 2}, {"task": "dpo"})
    )
    # Between steps, since chunked logits hold a copy of a head's weight.
    assert dpo["save"]["weights"] == pytest.approx(2 * plain["save"]["weights"], rel=0.01)
    assert dpo["forward"]["optimizer"] == plain["forward"]["optimizer"]
    assert 1 < dpo["forward"]["activations"] / plain["forward"]["activations"] < 1.5
    lora = held(model, "save", task="dpo", lora_rank=8, layout="zero3")
    assert lora["weights"] == pytest.approx(plain["save"]["weights"] / 2, rel=0.01)


def test_a_revision_is_read_from_the_hubs_cache(tmp_path, monkeypatch):
    repository = tmp_path / "models--somebody--model"
    (repository / "refs").mkdir(parents=True)
    for name, commit, layers in (("main", "a" * 40, 3), ("v2", "b" * 40, 1)):
        write_config(repository / "snapshots" / commit, num_hidden_layers=layers)
        (repository / "refs" / name).write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert held("somebody/model", revision="v2")["weights"] < 0.5 * held("somebody/model")["weights"]
    with pytest.raises(UsageError, match="somebody/model at the revision v3 is neither"):
        work_of("somebody/model", revision="v3")
    missing = RevisionNotFoundError("", response=mock.MagicMock())
    with (
        mock.patch("huggingface_hub.hf_hub_download", side_effect=missing),
        pytest.raises(UsageError, match="Give --rev"),
    ):
        work_of("somebody/model", revision="v3")


def test_a_folder_has_no_revisions(model):
    notes = read_plan_request([str(model)], PlanOptions.of(**JOB, revision="v2")).notes
    assert any("--revision has no effect on the folder" in note for note in notes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "nf3"}, "Choose from nf4, fp4, int8"),
        ({"quantize": "nf4"}, "--lora-rank 16"),
        ({"double_quant": True}, "needs --quantize nf4 or fp4"),
        ({"double_quant": True, "quantize": "int8", "lora_rank": 8}, "needs --quantize nf4 or fp4"),
        ({"task": "dpo", "frozen": "all"}, "trains the first model"),
        ({"task": "dpo", "max_new_tokens": 8}, "no meaning with --task dpo"),
        ({"optimizer": "galore_adamw"}, "is not known"),
        ({"revision": "../x"}, "no branch, tag or commit"),
        ({"revision": ""}, "no branch, tag or commit"),
    ],
)
def test_bad_options_are_named(model, options, message):
    with pytest.raises(UsageError, match=message):
        work_of(model, **options)


@pytest.mark.parametrize("options", [{"optimizer": "adamw-8bit"}, {"quantize": "nf4", "frozen": "all"}])
def test_a_missing_library_is_named(model, options):
    without = mock.patch("importlib.util.find_spec", lambda name: name != "bitsandbytes")
    with without, pytest.raises(UsageError, match="pip install bitsandbytes"):
        work_of(model, **options)


def test_dpo_needs_a_causal_model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "t5"}))
    with pytest.raises(UsageError, match="needs a causal language model"):
        chosen(tmp_path, **JOB, task="dpo")
