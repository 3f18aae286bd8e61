"""The values of the techniques, from a flag or a keyword to a plan and back."""

import pytest

from shardfit.config.flags import read_parallel_request
from shardfit.spec.errors import UsageError
from shardfit.spec.parallel_plan import ParallelPlan


def plan_of(configured=None, **flags):
    return read_parallel_request("auto", None, None, flags).over(configured or ParallelPlan())


@pytest.mark.parametrize(
    ("given", "word", "blocks"),
    [
        *[(given, "none", 0) for given in ("none", "0", 0, False)],
        *[(given, "all", 8) for given in ("all", " ALL", True)],
        *[("1", "1", 1), (1, "1", 1), ("03", "3", 3), (40, "40", 8)],
    ],
)
def test_recompute_takes_a_number_of_blocks(given, word, blocks):
    plan = plan_of(recompute=given)
    assert (plan.flags["recompute"], plan.recomputed_blocks(8)) == (word, blocks)


def test_one_block_is_not_all_blocks():
    one, every = plan_of(recompute=1), plan_of(recompute="all")
    assert len({one, every}) == 2
    assert [each.name for each in one.differences(every)] == ["recompute"]
    assert (str(one), str(every)) == ("replicate + recompute 1", "replicate + recompute")


@pytest.mark.parametrize(
    ("flags", "choices"),
    [
        *[({"recompute": given}, "none, all or a number of blocks") for given in ("-1", 1.5, "", "٣", "9" * 5000)],
        ({"tile": "4"}, "none or all"),
        ({"offload_activations": True}, "none, cpu or disk"),
    ],
)
def test_another_value_is_refused_with_the_choices(flags, choices):
    with pytest.raises(UsageError, match=f"is not known. Choose {choices}."):
        plan_of(**flags)


def test_offloaded_activations_imply_recomputation_unless_that_is_named():
    assert str(plan_of(offload_activations="disk")) == "replicate + recompute + disk activation offload"
    assert plan_of(offload_activations="cpu", recompute=2).recomputed_blocks(8) == 2
    assert plan_of(offload_activations="cpu", recompute="none").recomputed_blocks(8) == 0
    assert plan_of(offload_activations="none") == ParallelPlan()
