"""The longest rows and the largest model that the docs plan, at their real size. Named techniques spare traces."""

import pytest
from support.plans import MODELS, chosen


def test_half_a_million_tokens_fit_on_one_gpu():
    every = {"logits": "chunked", "recompute": "all", "offload_activations": "cpu", "tile": "all", "offload": "cpu"}
    outcome = chosen(MODELS / "llama-3-8b", gpus="1xH100", host_memory="1900GB", seq_len=500_000, **every)
    assert outcome.verdict == "fits"


def test_qlora_of_70b_fits_on_two_small_gpus():
    pytest.importorskip("bitsandbytes")
    job = {"quantize": "nf4", "lora_rank": 32, "lora_targets": "all-linear", "batch_size": 2, "seq_len": 2048}
    outcome = chosen(MODELS / "llama-3-70b", gpus="2x24GiB", host_memory="64GiB", recompute="all", offload="cpu", **job)
    assert outcome.verdict == "fits"
