"""The accounting of stall time and step time, as tables. test_stall_metrics.py has whole scenarios."""

import math

import pytest

from watchdog.core.limits import Limits
from watchdog.core.progress.stall_time import LostTime, NodeAccount, RankAccount, VerdictSeen, stalled_gaps_s
from watchdog.core.progress.step_time import StepTime
from watchdog.core.verdicts import Kind

NO_WARNING, WARNING = (math.inf, 0), (10, 40)
HANG, OBSERVED_HANG = VerdictSeen(Kind.HANG, 40, observed=False), VerdictSeen(Kind.HANG, 40, observed=True)
CRASH = VerdictSeen(Kind.CRASH, 25, observed=False)
EXITED = None


@pytest.mark.parametrize(
    ("budgets", "stall_s", "usual_gaps_s", "expected"),
    [
        ([], 120, [1], NO_WARNING),
        (["busy", "phase save", ""], 120, [1], NO_WARNING),
        (["", "stall"], 120, [1], (10, 120)),
        (["uneven"], 120, [1], (10, 300)),
        (["stall"], 8, [1], (4, 8)),
        (["stall"], 120, [1, 25], (50, 120)),
        (["stall"], 120, [], (math.inf, 120)),  # No rank has stepped yet.
    ],
)
def test_which_gaps_a_warning_shows_to_be_stalls(budgets, stall_s, usual_gaps_s, expected):
    assert stalled_gaps_s(budgets, Limits(stall=stall_s), usual_gaps_s) == expected


# Ticks, each as (now, the rank's last progress or EXITED, the gaps that count, the verdict), and the seconds lost.
TICKS = {
    "a gap with no warning": ([(30, 0, NO_WARNING, None)], 0),
    "a gap that is too short": ([(9, 0, WARNING, None)], 0),
    "a gap counts once, from its start": ([(20, 0, WARNING, None), (30, 0, WARNING, None)], 30),
    "a gap that outlasts its timeout": ([(40, 0, WARNING, None), (60, 0, WARNING, None)], 40),
    "two gaps": ([(20, 0, WARNING, None), (25, 25, WARNING, None), (40, 25, WARNING, None)], 35),
    "a rank that exits with no verdict": ([(5, 0, WARNING, None), (20, EXITED, WARNING, None)], 0),
    "a hang counts until the exit": ([(45, 0, NO_WARNING, HANG), (60, EXITED, NO_WARNING, HANG)], 45),
    "a condemned rank's activity is no progress": ([(45, 44, NO_WARNING, HANG)], 45),
    "an observed hang ends with progress": ([(50, 0, NO_WARNING, OBSERVED_HANG), (60, 59, WARNING, OBSERVED_HANG)], 50),
    "a crash": ([(30, 0, WARNING, CRASH)], 0),
    "a crash during a stall": ([(20, 0, WARNING, None), (30, 0, NO_WARNING, CRASH)], 30),
}


@pytest.mark.parametrize(("ticks", "lost_s"), TICKS.values(), ids=TICKS)
def test_the_time_that_a_rank_loses(ticks, lost_s):
    node, job, rank = NodeAccount(), LostTime(), RankAccount(0, 0, gpus=["a"])
    for now, progress_at, gaps_s, verdict in ticks:
        if progress_at is not EXITED:
            rank.record(progress_at, None, verdict, now)
        rank.update_stalled(progress_at is not EXITED, verdict, gaps_s, now)
        node.count(rank, job)
    assert job == node.total == LostTime(rank_s=lost_s, gpu_s=lost_s)


@pytest.mark.parametrize(
    ("gpus", "verdict", "expected"), [("b", None, "b"), ("", None, ""), (None, None, "a"), ("", HANG, "a")]
)
def test_a_ranks_gpus_are_kept_while_they_are_unknown_or_it_is_condemned(gpus, verdict, expected):
    rank = RankAccount(0, 0, gpus="a")
    rank.record(0, gpus, verdict, 1)
    assert rank.gpus == expected


@pytest.mark.parametrize(
    ("stalls", "expected"),
    [
        ([(0, 10, "")], LostTime(10, 0)),
        ([(0, 10, "ab")], LostTime(10, 20)),
        ([(0, 10, "a"), (0, 10, "b")], LostTime(20, 20)),
        ([(0, 10, "a"), (5, 20, "a")], LostTime(25, 20)),
        ([(0, 20, "a"), (0, 10, "a"), (0, 20, "a")], LostTime(50, 20)),
    ],
)
def test_a_gpu_that_ranks_share_counts_once(stalls, expected):
    node = NodeAccount()
    for since, until, gpus in stalls:
        node.count(RankAccount(since, until, stalled=True, gpus=gpus), LostTime())
    assert node.total == expected


@pytest.mark.parametrize("step_s", [0.004, 0.25, 45])
def test_the_step_time_is_right_for_steps_shorter_and_longer_than_a_tick(step_s):
    step_time, beats = StepTime(), 0
    for tenth in range(1500):
        if (count := 1000 + int(tenth / 10 / step_s)) != beats:
            beats, beat_at = count, tenth / 10
        step_time.record(beats, beat_at)
    assert step_time.step_s == pytest.approx(step_s, rel=0.06)
