"""When steps are timed, and how the measurements add up."""

import random

import pytest

from watchdog.core.slowdowns import texts
from watchdog.core.slowdowns.causes import Result
from watchdog.core.slowdowns.history import History
from watchdog.core.slowdowns.schedule import Schedule


def measurements(step_s_at, seconds, nodes=1):
    """Return the start and the end of each measurement, in whole seconds."""
    schedule, now, beats, start, found = Schedule(8 * nodes, 0), 0, 0, None, []
    while now < seconds:
        now, beats = now + step_s_at(now), beats + 1
        schedule.record_beats(beats, now)
        if start is None and schedule.is_due(now, has_straggler=False):
            schedule.start(now)
            start = now, beats
        elif start is not None and schedule.is_complete(steps := beats - start[1], now):
            schedule.record_calls(2 * (nodes - 1), 8 * (nodes - 1) * steps)
            schedule.end(now)
            found.append((round(start[0]), round(now)))
            start = None
    return found


def test_a_steady_job_is_timed_at_its_start_and_then_rarely():
    assert measurements(lambda now: 0.25, 1300) == [(1, 31), (631, 641), (1241, 1251)]


def test_quick_steps_are_first_timed_only_until_there_are_plenty():
    assert measurements(lambda now: 0.015, 60) == [(1, 16)]


@pytest.mark.parametrize("step_s", [0.21, 0.35, 0.51])
def test_beats_that_are_seen_up_to_a_tick_late_are_no_change_of_pace(step_s):
    schedule, lateness = Schedule(2, 0), random.Random(0)
    for beats in range(1, round(500 / step_s)):
        schedule.record_beats(beats, now := beats * step_s + lateness.uniform(0, min(step_s, 0.3)))
        if beats == 100:
            schedule.end(now)
        assert beats <= 100 or not schedule.is_due(now, has_straggler=False)


def test_a_change_of_pace_is_timed_at_once_and_a_pause_is_not():
    assert measurements(lambda now: 0.25 if now < 200 else 0.3, 500) == [(1, 31), (203, 213)]
    assert measurements(lambda now: 20 if now == 200 else 0.25, 500) == [(1, 31)]


def test_a_job_whose_pace_never_settles_is_mostly_left_alone():
    found = measurements(lambda now: 0.2 + 0.1 * (now // 7 % 3), 3600)
    assert sum(end - start for start, end in found) < 360


def test_a_large_job_is_timed_as_seldom_as_its_traffic_requires():
    first, second = measurements(lambda now: 1, 12_000, nodes=2048)
    assert first[0] < 10
    assert second[0] > 7200


def result(step_s, share=0):
    return Result((texts.uneven_work(share),) if share else (), 30, step_s, True)


def test_each_measurement_counts_for_the_time_until_the_next():
    history = History()
    history.update(result(1))
    history.close(steps=600)
    history.update(result(2, share=0.5))
    assert [(one.cause, one.share) for one in history.so_far(steps=200).found] == [("uneven_work", 0.2)]
    assert history.so_far(steps=30).found == ()


@pytest.mark.parametrize(("later_s", "expected"), [(1.1, []), (1.5, [("unknown", 0.25)])])
def test_steps_that_have_become_slower_for_no_known_cause_are_reported(later_s, expected):
    history = History()
    history.update(result(1))
    history.close(steps=100)
    history.update(result(later_s))
    assert [(one.cause, one.share) for one in history.so_far(steps=200).found] == expected
