"""Trainer's evaluation outputs are the same wherever they are kept."""

import contextlib
import io
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from support.models import tiny_config
from support.trainers import TOKENS, settings
from transformers.trainer_pt_utils import EvalLoopContainer

from shardfit.distributed.context import context
from shardfit.distributed.devices import is_host
from shardfit.integrations.transformers import evaluation
from shardfit.lazy.file_tensors import FileTensors
from shardfit.memory import host_batches
from shardfit.spec.errors import ShardfitError
from shardfit.spec.parallel_plan import ParallelRequest

AMPLE = 2**40


@contextlib.contextmanager
def with_free(device, host):
    """Gives what was announced. Outputs and pieces are tiny here."""

    def free(_, where):
        return host if is_host(where) else device

    context().get(evaluation.Evaluations).notes.clear()
    with (
        mock.patch.object(evaluation._EvaluationLoop, "free", free),
        mock.patch.object(evaluation, "_SMALL", 256),
        mock.patch.object(host_batches, "PIECE_BYTES", 2**14),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        yield context().get(evaluation.Evaluations).notes


def assert_identical(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        actual, expected = list(actual.items()), list(expected.items())
    if isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_identical(*pair)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def filled(kind, widths, concatenates=True, known=True, steps=None):
    evaluations = context().get(evaluation.Evaluations)
    running = evaluation._EvaluationLoop(ParallelRequest(), torch.device("cpu"), len(widths) if known else None, steps)
    with mock.patch.object(evaluations, "running", running):
        kept, random = kind(concatenates, padding_index=-100), torch.Generator().manual_seed(0)
    for step, width in enumerate(widths, 1):
        logits = torch.randn(2 if step == len(widths) else 4, width, 50, generator=random)
        kept.add((logits, {"half": logits.bfloat16(), "rest": [logits.argmax(-1), logits.sum((1, 2)), logits.sum()]}))
        if steps and step % steps == 0:
            kept.to_cpu_and_numpy()
    return kept.get_arrays()


@pytest.mark.parametrize("widths", [[8] * 7, [8, 3, 9, 9, 2], [1, 1, 1, 1, 1, 60, 2]], ids=["even", "ragged", "late"])
@pytest.mark.parametrize("options", [{}, {"concatenates": False}, {"known": False}, {"steps": 2}], ids=str)
@pytest.mark.parametrize("free", [0, 100_000, 200_000, AMPLE])
def test_the_arrays_are_trainers(widths, options, free):
    with with_free(free, free) as notes:
        actual = filled(evaluation.KeptOutputs, widths, **options)
    assert_identical(actual, filled(EvalLoopContainer, widths, **options))
    assert bool(notes) == (free < AMPLE) or 0 < free < AMPLE


def test_even_batches_take_their_room_once_and_a_metric_may_write_to_them():
    with (
        with_free(0, 0),
        mock.patch.object(FileTensors, "empty", autospec=True, side_effect=FileTensors.empty) as empty,
    ):
        logits = filled(evaluation.KeptOutputs, [8] * 7)[0]
    assert [tuple(call.args[1]) for call in empty.call_args_list].count((28, 8, 50)) == 2  # float32 and bfloat16
    assert context().get(FileTensors).holds(torch.from_numpy(logits))
    logits -= 1


def test_without_a_disk_the_host_takes_what_it_can_hold():
    with mock.patch.object(FileTensors, "empty", side_effect=ShardfitError("the folder is full")):
        with with_free(120_000, 120_000):
            assert filled(evaluation.KeptOutputs, [8] * 7)[0].shape == (26, 8, 50)
        with with_free(0, 0), pytest.raises(ShardfitError, match="is full"):
            filled(evaluation.KeptOutputs, [8] * 7)


def padded(rows):
    tokens = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": tokens, "labels": tokens}


CASES = {
    "plain": {},
    "lists": {"eval_do_concat_batches": False, "include_for_metrics": ["inputs", "loss"]},
    "accumulated": {"eval_accumulation_steps": 2},
    "preprocessed": {},
    "seq2seq": {"predict_with_generate": True, "generation_max_length": 12},
}


@pytest.mark.on_ranks(2)
@pytest.mark.parametrize("case", CASES)
def test_the_metric_and_predict_get_the_same_values(case, tmp_path):
    prefix = "Seq2Seq" * (case == "seq2seq")
    arguments = getattr(transformers, f"{prefix}TrainingArguments")
    arguments = arguments(**settings(tmp_path, per_device_eval_batch_size=2, **CASES[case]))
    rows, seen = [{"input_ids": row[: 3 + number % 6]} for number, row in enumerate(TOKENS[:11])], []
    torch.manual_seed(0)
    trainer = getattr(transformers, f"{prefix}Trainer")(
        transformers.AutoModelForCausalLM.from_config(tiny_config(num_hidden_layers=1, use_cache=False)),
        arguments,
        padded,
        eval_dataset=rows,
        compute_metrics=lambda outcome: seen.append(tuple(outcome)) or {},
        preprocess_logits_for_metrics=(lambda logits, _: (logits * 2, logits.argmax(-1)))
        if case == "preprocessed"
        else None,
    )

    def outputs():
        loss, predicted = trainer.evaluate()["eval_loss"], trainer.predict(rows)
        return loss, predicted.predictions, predicted.label_ids, seen.pop(), seen.pop()

    with mock.patch("transformers.trainer.EvalLoopContainer", EvalLoopContainer):
        expected = outputs()
    is_first, on_gpu = trainer.accelerator.is_main_process, not is_host(trainer.accelerator.device)
    # The ranks need not agree on where the outputs go.
    for device, host, place in [(AMPLE, AMPLE, ""), (0, AMPLE, "on the host" * on_gpu), (0, 0, "in a file")]:
        with with_free(*((device, host) if is_first else (AMPLE, AMPLE))) as notes:
            assert_identical(outputs(), expected)
        assert not is_first or [each[: len(place)] for each in notes] == [place] * bool(place)
