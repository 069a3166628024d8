"""When warnings are raised, over a series of roll calls."""

import pytest

from watchdog.core.judge import judge
from watchdog.core.limits import Limits
from watchdog.core.samples import Exit, RankReport, Snapshot
from watchdog.core.verdicts import Finding, Kind
from watchdog.core.view import View
from watchdog.core.warning_rules import WarningRules


def warnings(rank_at, seconds=60, longest_gap_s=0, limits=None):
    rules, found = WarningRules(), set()
    for now in range(1, seconds + 1):
        common = {"beats": now * 10, "step": now * 10, "ticks": now * 10}
        view = View(4, {n: RankReport(n, **common | rank_at(n, now)) for n in range(4)}, limits or Limits())
        rules.record_roll_call(view, now)
        for warning in rules.warnings(view, judge(view), longest_gap_s, now):
            found.add((warning.kind.value, *(culprit.rank for culprit in warning.culprits)))
    return found


@pytest.mark.parametrize(
    ("gap_s", "longest_gap_s", "warned"), [(9, 0, False), (11, 0, True), (39, 8, False), (41, 8, True), (61, 99, True)]
)
def test_a_stall_warning_waits_for_ten_seconds_and_five_known_gaps_but_not_past_half_the_limit(
    gap_s, longest_gap_s, warned
):
    found = warnings(lambda n, _: {"quiet_s": gap_s, "waiting": n != 2}, 1, longest_gap_s)
    assert found == ({("stall", 2)} if warned else set())


@pytest.mark.parametrize(
    ("shares", "expected"),
    [([0.2, 0.2, 0.03, 0.2], {("straggler", 2)}), ([0.3] * 4, set()), ([0.05, 0.05, 0, 0.05], set())],
)
def test_the_straggler_is_the_one_that_does_not_wait(shares, expected):
    assert warnings(lambda n, now: {"waiting_ticks": int(now * 10 * shares[n])}) == expected


def test_steps_must_stay_apart_to_raise_a_warning():
    assert warnings(lambda n, now: {"step": now * (5 if n == 1 else 10)}) == {("step_skew", 1)}
    assert warnings(lambda n, now: {"step": 0 if (n, now % 10) == (1, 0) else now * 10}) == set()


@pytest.mark.parametrize(
    ("beats_ahead", "step", "expected"),
    [
        (1, 0, set()),
        (1, 1, set()),
        (0, 0, {("step_skew", 0)}),
        (1, 200, {("step_skew", 0)}),
        (90, 89, {("step_skew", 0)}),
    ],
    ids=["a new epoch", "one that counts from 1", "as many beats", "another checkpoint", "far into the new epoch"],
)
def test_steps_that_begin_again_while_rank_0_ends_each_epoch_are_not_apart(beats_ahead, step, expected):
    assert warnings(lambda n, now: {"beats": now * 500 + beats_ahead * (n > 0), "step": step if n else 499}) == expected


@pytest.mark.parametrize(("extra", "expected"), [(0, set()), (3, {("step_skew",)})])
def test_collective_counts_that_disagree_with_steps_raise_a_warning(extra, expected):
    def marks(n, now):
        return {"snapshot": Snapshot(marks=tuple((s, s, s + extra * (n == 3)) for s in range(now, now + 4)))}

    assert warnings(marks, 3) == expected


def test_skew_is_not_timed_while_the_whole_job_pauses():
    rules = WarningRules()
    ranks = {n: RankReport(n, beats=1000, step=1000 * n) for n in range(2)}
    assert max(rules.record_roll_call(View(2, ranks, Limits(max_step_skew=5)), now) for now in range(600)) == 0


def test_a_node_that_takes_over_the_roll_call_keeps_the_warnings_that_it_cannot_yet_judge():
    view = View(3, {n: RankReport(n, beats=10, step=10) for n in range(2)})
    already_open = [Finding(kind, "raised by another") for kind in (Kind.UNWATCHED, Kind.STRAGGLER, Kind.STEP_SKEW)]
    rules = WarningRules()
    rules.record_roll_call(view, 0)
    found = rules.warnings(view, judge(view), 0, 0, already_open)
    assert [finding.kind for finding in found] == [finding.kind for finding in already_open]


@pytest.mark.parametrize(("gap_s", "warned"), [(9, False), (11, True)])
def test_a_rank_that_works_without_progress_raises_the_stall_warning_too(gap_s, warned):
    found = warnings(lambda n, _: {"quiet_s": gap_s, "waiting": n != 2, "work_age_s": 0}, 1)
    assert found == ({("stall", 2)} if warned else set())


@pytest.mark.parametrize(("waits_are_visible", "sure"), [(True, True), (False, False)])
def test_a_stall_warning_is_only_as_sure_as_its_blame(waits_are_visible, sure):
    ranks = {n: RankReport(n, beats=5 - (n == 2), quiet_s=11, waiting=waits_are_visible and n != 2) for n in range(3)}
    view = View(3, ranks)
    (warning,) = WarningRules().warnings(view, judge(view), 0, 0)
    assert (warning.kind, warning.culprits[0].rank, warning.sure) == (Kind.STALL, 2, sure)
    assert any("less sure" in note for note in warning.notes) != sure


@pytest.mark.parametrize(
    ("fields", "paused_s", "stays_open"),
    [
        ({"quiet_s": 21, "debugger": True}, 0, True),
        ({"quiet_s": 0, "exit": Exit(1), "alive": False}, 0, True),
        ({"quiet_s": 21}, 60, False),
        ({"quiet_s": 0.5}, 0, False),
    ],
)
def test_only_progress_or_a_pause_closes_a_stall_warning(fields, paused_s, stays_open):
    rules, stalled = WarningRules(), View(2, {n: RankReport(n, beats=5, quiet_s=20) for n in range(2)})
    rules.record_roll_call(stalled, 100)
    opened = rules.warnings(stalled, judge(stalled), 0, 100)
    view = View(2, {0: RankReport(0, beats=5, quiet_s=21), 1: RankReport(1, beats=5, **fields)}, paused_s=paused_s)
    rules.record_roll_call(view, 101)
    assert [warning.kind for warning in rules.warnings(view, judge(view), 0, 101, opened)] == [Kind.STALL] * stays_open
