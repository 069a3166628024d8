"""Tests the hook's reading of NCCL's entries, with the judge, on random schedules in which one rank pauses."""

import pytest
from simulator.schedules import PAUSES, STOPS, Schedule

from watchdog.core.judge import judge
from watchdog.core.limits import Limits

SEEDS = range(300)
LIMITS = Limits()


def blamed(verdict):
    return verdict and (verdict.kind, [culprit.rank for culprit in verdict.culprits])


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("pause", sorted(PAUSES.keys() - STOPS))
def test_nothing_is_ended_before_busy_while_the_awaited_rank_works(pause, recorded):
    ended = [seed for seed in SEEDS if judge(Schedule(seed, pause, recorded).view(LIMITS.busy - 1)).verdict]
    assert ended == []


@pytest.mark.parametrize("backend", ["nccl", "nccl2"])
@pytest.mark.parametrize("pause", STOPS)
def test_a_rank_that_stops_is_blamed_alone_at_stall(pause, backend):
    for seed in SEEDS:
        schedule = Schedule(seed, pause, backend=backend)
        assert judge(schedule.view(LIMITS.stall - 1)).verdict is None, seed
        if backend == "nccl2" and schedule.fills_a_queue:
            continue  # That backend does not show a batch as pending. The next test covers these.
        assert blamed(judge(schedule.view(LIMITS.stall + 1)).verdict) == ("hang", [schedule.paused]), seed


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("pause", STOPS)
def test_where_waits_are_hidden_the_job_is_ended_by_busy_and_no_waiter_is_blamed(pause, recorded):
    for seed in SEEDS:
        schedule = Schedule(seed, pause, recorded)
        verdict = judge(schedule.view(LIMITS.stall + 1)).verdict or judge(schedule.view(LIMITS.busy + 1)).verdict
        named = blamed(verdict)[1]
        assert named == [schedule.paused] or (not named and schedule.paused in verdict.suspects), seed
