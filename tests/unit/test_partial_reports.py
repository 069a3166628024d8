"""When a preliminary roll call must be repeated in full, as a table."""

from functools import partial

import pytest
from harness.views import WORKS, dead, group, pending, rank, view
from msgspec.structs import replace

from watchdog.core.judge import judge
from watchdog.core.limits import Limits
from watchdog.core.partial_reports import needs_full_reports
from watchdog.core.samples import Counters, Group, Phase, Snapshot, Transfer

SAVING = {"phase": Phase("save")}
ONE_LONG_GAP = {"step_s": 10, "usual_gap_s": 10}


def on_nccl(issued, **fields):
    """A rank of which only the count of collectives is known."""
    return rank(Group("0", on_gpu=True, issued=issued, finished=9), **fields)


def nccl_waiter(issued=10, **fields):
    return on_nccl(issued, waiting=True, is_partial=True, **fields)


def gloo_waiter(**fields):
    return {"snapshot": Snapshot(communicating=True), "waiting": True, "is_partial": True} | fields


CASES = {
    "nothing was left out": (view(119, on_nccl(10, waiting=True), on_nccl(10, waiting=True)), False),
    "all wait in a usual step": (view(12, *[nccl_waiter(**ONE_LONG_GAP)] * 2), False),
    "all wait in a slow step whose gaps are short": (view(3, *[nccl_waiter(step_s=30, usual_gap_s=1)] * 2), True),
    "all wait, and the host runs ahead": (view(12, *[nccl_waiter(recurring_gap_s=10)] * 2), False),
    "all wait for longer than usual": (view(16, *[nccl_waiter(**ONE_LONG_GAP)] * 2), True),
    "all wait for half of the timeout": (view(61, *[nccl_waiter(recurring_gap_s=600)] * 2), True),
    "all wait, each for the other": (view(3, nccl_waiter(), nccl_waiter(9)), True),
    "all wait inside a phase": (view(3, nccl_waiter(**SAVING), nccl_waiter(**SAVING)), True),
    "a rank that is behind evaluates": (view(600, nccl_waiter(), on_nccl(9, **WORKS)), False),
    "a rank that is behind sleeps": (view(100, nccl_waiter(), on_nccl(9)), False),
    "the same, near the timeout": (view(111, nccl_waiter(), on_nccl(9)), True),
    "the same, with a short timeout": (view(1, nccl_waiter(), on_nccl(9), limits=Limits(stall=5)), True),
    "the rank that works is not awaited": (view(3, nccl_waiter(), nccl_waiter(), on_nccl(10, **WORKS)), True),
    "a rank saves with the GIL held": (view(9, nccl_waiter(), rank(responsive=False, **SAVING)), False),
    "a rank waits with the GIL held": (
        view(9, nccl_waiter(), rank(responsive=False, counters=Counters(10, 9, True, 9, 9), **SAVING)),
        True,
    ),
    "a rank has failed during a usual step": (view(2, nccl_waiter(**ONE_LONG_GAP), dead(1, orderly=True)), True),
    "gloo: a rank works": (view(60, gloo_waiter(), rank(**WORKS)), False),
    "gloo: a rank saves": (view(60, gloo_waiter(), rank(**SAVING)), False),
    "gloo: a rank is idle": (view(3, gloo_waiter(), rank()), True),
    "gloo: a rank goes on with other groups": (
        view(3, gloo_waiter(), gloo_waiter(), rank(counters=Counters(99, 99, False, 0, 0), **WORKS)),
        True,
    ),
}


@pytest.mark.parametrize(("seen", "is_needed"), CASES.values(), ids=CASES)
def test_full_reports_are_needed_near_a_verdict_and_for_a_wait_that_no_rank_explains(seen, is_needed):
    assert needs_full_reports(seen, judge(seen)) == is_needed


SPINS = {"waiting": True, "still_s": 121} | WORKS
RECEIVES = Group("1", (0, 2), on_gpu=True, issued=0, transfers=(Transfer("recv", 0, confirmed=True),))
LOADING = {"phase": Phase("load", 120)}


def pipeline(is_partial, **hung):
    """Rank 0 hangs, and rank 1 waits for it in a collective. Rank 2 spins in a receive, which only entries show."""
    pair, entries = {"members": (0, 1), "on_gpu": True, "finished": 9}, () if is_partial else pending().collectives
    return (
        rank(Group("0", issued=9, **pair), **hung),
        rank(Group("0", collectives=entries, issued=10, **pair), is_partial=is_partial, **SPINS),
        rank(replace(RECEIVES, transfers=()) if is_partial else RECEIVES, is_partial=is_partial, **SPINS),
    )


def with_a_bystander(is_partial):
    """On gloo, rank 0 hangs and rank 1 waits for it. Rank 2 works, and is not in their group."""
    if is_partial:
        return rank(is_partial=True), gloo_waiter(), rank(is_partial=True, **WORKS)
    return rank(group(9, members=(0, 1))), rank(pending(members=(0, 1)), waiting=True), rank(**WORKS)


@pytest.mark.parametrize("ranks", [pipeline, partial(pipeline, **LOADING), with_a_bystander])
def test_work_that_only_partial_reports_count_does_not_put_off_a_hang(ranks):
    early, late = view(8, *ranks(is_partial=True)), view(121, *ranks(is_partial=True))
    assert [culprit.rank for culprit in judge(view(121, *ranks(is_partial=False))).verdict.culprits] == [0]
    assert judge(late).left_s > 100
    assert needs_full_reports(late, judge(late))
    assert not needs_full_reports(early, judge(early))


def test_a_waiter_that_only_partial_reports_take_for_a_saver_does_not_put_off_a_crash():
    def after_a_failure(is_partial):
        return view(6, *pipeline(is_partial), dead(1, orderly=True))

    assert judge(after_a_failure(is_partial=False)).verdict
    assert (decision := judge(seen := after_a_failure(is_partial=True))).left_s > 100
    assert needs_full_reports(seen, decision)


@pytest.mark.parametrize(("awaited", "is_needed"), [({}, True), (WORKS, False), (LOADING, False)])
def test_a_warning_about_an_idle_rank_does_not_rest_on_a_wait_that_counts_miss(awaited, is_needed):
    seen = view(11, *pipeline(is_partial=True, **awaited))
    assert needs_full_reports(seen, judge(seen)) == is_needed
