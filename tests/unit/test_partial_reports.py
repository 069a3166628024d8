"""When a preliminary roll call must be repeated in full, as a table."""

import pytest
from harness.views import WORKS, dead, rank, view

from watchdog.core.judge import judge
from watchdog.core.limits import Limits
from watchdog.core.partial_reports import needs_full_reports
from watchdog.core.samples import Counters, Group, Phase, Snapshot

SAVING = {"phase": Phase("save")}


def on_nccl(issued, **fields):
    """A rank of which only the count of collectives is known."""
    return rank(Group("0", on_gpu=True, issued=issued, finished=9), **fields)


def nccl_waiter(issued=10, **fields):
    return on_nccl(issued, waiting=True, is_partial=True, **fields)


def gloo_waiter(**fields):
    return {"snapshot": Snapshot(communicating=True), "waiting": True, "is_partial": True} | fields


CASES = {
    "nothing was left out": (view(119, on_nccl(10, waiting=True), on_nccl(10, waiting=True)), False),
    "all wait in a usual step": (view(12, nccl_waiter(step_s=10), nccl_waiter(step_s=10)), False),
    "all wait, and the host runs ahead": (view(12, *[nccl_waiter(recurring_gap_s=10)] * 2), False),
    "all wait for longer than usual": (view(16, nccl_waiter(step_s=10), nccl_waiter(step_s=10)), True),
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
    "a rank has failed during a usual step": (view(2, nccl_waiter(step_s=10), dead(1, orderly=True)), True),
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
