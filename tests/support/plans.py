"""Forecasts in the test's own process, which has imported the libraries already."""

import functools
import runpy

from shardfit.plan.forecast import answer, search
from shardfit.plan.options import PlanOptions, read_plan_request
from support.jobs import ROOT
from support.models import tiny_config

MODELS = ROOT / "examples/models"
MIB, GIB = 2**20, 2**30


def forecast(*models, **options):
    return answer(read_plan_request(list(map(str, models)), PlanOptions.of(**options)))


def chosen(*models, **options):
    """The outcome alone, without the traces for limits and changes."""
    return search(read_plan_request(list(map(str, models)), PlanOptions.of(**options))).chosen


def peak(*models, **options):
    return chosen(*models, **options).devices[0].tensor_peak_bytes


def write_config(folder, family="llama", **changes):
    """Of a model with 3 blocks and about 100M weights, in bfloat16."""
    sizes = {"hidden_size": 1024, "intermediate_size": 8192, "num_attention_heads": 8, "head_dim": 128}
    config = tiny_config(family, **{**sizes, "vocab_size": 8000, "max_position_embeddings": 8192, **changes})
    config.dtype = "bfloat16"
    config.save_pretrained(folder)
    return folder


@functools.cache
def benchmark(name):
    return runpy.run_path(str(ROOT / f"benchmarks/{name}.py"))
