import argparse
import gc
import inspect
import os
import re
import tempfile
from collections import defaultdict

import pytest
from support.groups import Group
from support.jobs import ROOT
from support.tiers import QUICK

# Before any Hugging Face library is imported: tests reach no hub, and see none of the user's settings.
_home = tempfile.TemporaryDirectory(prefix="shardfit-tests-")
for _name in [name for name in os.environ if name.startswith(("ACCELERATE_", "SLURM_", "HF_"))]:
    del os.environ[_name]
os.environ.update(HF_HOME=_home.name, HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", GLOO_SOCKET_IFNAME="lo")
os.environ["XDG_STATE_HOME"] = _home.name  # where run folders go
os.environ["SHARDFIT_STRICT_TRACE"] = "1"  # a crash in the trace for `auto` is an error, where a user gets a remark
# So that ranks run this checkout, whether or not it is installed.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))

NO_RANKS = (0, 0)
_groups = {}  # by their numbers of ranks and nodes


def pytest_addoption(parser):
    parser.addoption("--tier", choices=["quick", "slow", "all"], default="all", help="see tests/support/tiers.py")
    parser.addoption("--on-gpu", action="store_true", help="run only the tests of ranks and of CUDA, on GPUs with NCCL")
    parser.addoption("--each-value", action="store_true", help="run each value of a parameter, not each combination")
    parser.addoption("--part", type=_part, default=(1, 1), metavar="K/N", help="run every Nth test, from the Kth")


def _part(text):
    if not (match := re.fullmatch(r"(\d+)/(\d+)", text)) or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text} is not K/N with K from 1 to N, such as 2/4")
    return int(match[1]), int(match[2])


def pytest_sessionstart(session):
    if session.config.getoption("--on-gpu"):
        import torch

        if not torch.cuda.device_count():
            raise pytest.UsageError("--on-gpu: torch sees no CUDA device. `make test-cuda` emulates some.")


@pytest.hookimpl(trylast=True)  # after -k and -m, so that the parts are of what those leave
def pytest_collection_modifyitems(config, items):
    part, parts = config.getoption("--part")
    chosen = _in_tier(items, config.getoption("--tier"))
    chosen = [item for item in chosen if _can_use_gpus(item) or not config.getoption("--on-gpu")]
    chosen = (_with_each_value(chosen) if config.getoption("--each-value") else chosen)[part - 1 :: parts]
    config.hook.pytest_deselected(items=list(set(items) - set(chosen)))
    items[:] = sorted(chosen, key=_group_of, reverse=True)  # so that each group can end before the next one starts


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # the libraries, which would make each later collection slow


def _group_of(item):
    """The numbers of ranks and nodes that a test runs on. For one that uses `run_on`, the most that it needs."""
    if marker := item.get_closest_marker("on_ranks"):
        return marker.args[0] if marker.args else item.callspec.params["ranks"], marker.kwargs.get("nodes", 1)
    return (3, 1) if "run_on" in item.fixturenames else NO_RANKS


def _in_tier(items, tier):
    quick = set(_with_each_value(list(filter(_may_be_quick, items))))
    return [item for item in items if tier == "all" or (item in quick) == (tier == "quick")]


def _may_be_quick(item):
    return item.nodeid.removeprefix("tests/").startswith(QUICK) and _group_of(item) in (NO_RANKS, (2, 1), (3, 1))


def _with_each_value(items):
    """Of each test, few cases in which every value of every parameter still occurs. They keep their order."""
    cases, kept = defaultdict(dict), set()
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {None: None}
        cases[item.function][item] = {(name, repr(value)) for name, value in parameters.items()}
    for values in cases.values():
        while any(values.values()):
            best = max(reversed(values), key=lambda item: len(values[item]))  # the last, so zero3 before replicate
            kept.add(best)
            values.update({item: own - values[best] for item, own in values.items()})
    return [item for item in items if item in kept]


def _can_use_gpus(item):
    return _group_of(item) != NO_RANKS or item.get_closest_marker("gpu")


def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("on_ranks"):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.function).parameters}
    key = _group_of(pyfuncitem)
    if pyfuncitem.get_closest_marker("empty_gpus") and key in _groups:
        _keep_if_empty(key)
    _run_in_group(pyfuncitem.config, key, pyfuncitem.function, arguments)
    return True


def _keep_if_empty(key):
    from support.rank import skip_unless_ranks_are_empty

    group = _groups.pop(key)
    if reason := group.run(skip_unless_ranks_are_empty, {}):
        print(f"The ranks are replaced: {reason}.")
        group.stop()
    else:
        _groups[key] = group


def _run_in_group(config, key, function, arguments):
    group = _groups.pop(key, None) or Group(*key, config.getoption("--on-gpu"))
    skipped = group.run(function, arguments)
    _groups[key] = group
    if skipped:
        pytest.skip(skipped)


@pytest.fixture
def run_on(request):
    """`run_on(ranks, function, **arguments)`, for a test that needs more than one job."""
    return lambda ranks, function, **arguments: _run_in_group(request.config, (ranks, 1), function, arguments)


def pytest_sessionfinish():
    _stop_groups_above(NO_RANKS)


def _stop_groups_above(limit):
    """Each rank and launcher of an idle group takes 2% of a core, since its threads poll."""
    for key in [key for key in _groups if key > limit]:
        _groups.pop(key).stop()


def pytest_runtest_setup(item):
    _stop_groups_above(_group_of(item))
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """A folder with the tiny checkpoints `llama`, `other-llama` (another seed, tied) and `gpt2`. Do not change them."""
    from support.models import write_checkpoint

    folder = tmp_path_factory.mktemp("checkpoints")
    write_checkpoint(folder / "llama")
    write_checkpoint(folder / "other-llama", seed=1, tie_word_embeddings=True)
    write_checkpoint(folder / "gpt2", "gpt2", num_hidden_layers=4)
    return folder
