"""The goodput benchmark's schedule, and its account of a job's time."""

import runpy
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
schedule = SimpleNamespace(**runpy.run_path(str(BENCHMARKS / "goodput_schedule.py")))
events = SimpleNamespace(**runpy.run_path(str(BENCHMARKS / "goodput_events.py")))


@pytest.mark.parametrize("seed", range(5))
def test_every_seed_has_the_same_faults_and_pauses_at_steps_of_its_own(seed):
    made = schedule.make_schedule(seed)
    assert made == schedule.make_schedule(seed) != schedule.make_schedule(seed + 1)
    assert Counter(kind for kind, _ in made.values()) == Counter([*schedule.FAULTS, *schedule.PAUSES])
    assert all(0 < step < schedule.STEPS - 1 and rank in range(schedule.NODES) for step, (kind, rank) in made.items())
    assert sorted(kind for kind, _ in schedule.without_faults(made).values()) == sorted(schedule.PAUSES)


def account(*lines):
    """Both ranks start at 2 s, save step 1, and finish step 3 at 6 s. The lines follow, of which BOTH's are doubled."""
    start = [(0, "launched", 0), (1, "entered", 0, 0, "", 10), (1, "entered", 1, 0, "", 11), (2, "resumed", BOTH)]
    steps = [(3, "stepped", BOTH, 1), (4, "saved", BOTH, 1), (5, "stepped", BOTH, 2), (6, "stepped", BOTH, 3)]
    log = [events.Event(*line) for line in (*start, *steps, *lines)]
    return events.account([event._replace(rank=rank) for event in log for rank in (0, 1) if event.rank in (rank, BOTH)])


BOTH = None
NEW_PROCESSES = [(9, "exited", 0, 0, "", 10), (10, "exited", 1, 0, "", 11), (12, "entered", 0, 0, "", 20)]
IN_PROCESS = [(9, "entered", 0, 0, "", 10), (10, "entered", 1, 0, "", 11)]
RESUMED = [(13, "resumed", BOTH, 1), (14, "stepped", BOTH, 2), (15.5, "stepped", BOTH, 3), (17, "stepped", BOTH, 4)]


@pytest.mark.parametrize("restart", [NEW_PROCESSES, IN_PROCESS])
@pytest.mark.parametrize(
    ("before", "cause", "pauses_killed"),
    [
        ([(6.1, "fault", 1, 3, "deadlock")], "deadlock", 0),
        ([(6.1, "fault", 1, 3, "polling"), (8, "stepped", 0, 4)], "polling", 0),
        ([(6.1, "pausing", 1, 3, "idle")], "pause", 1),
        ([(6.1, "pausing", 1, 3, "idle"), (8, "paused", 1, 3, "idle")], "unexplained", 0),
    ],
)
def test_a_break_is_split_into_noticing_restarting_and_redoing(restart, before, cause, pauses_killed):
    run = account(*before, *restart, *RESUMED, (17, "done", 0, 4, "abc"), (18, "done", 1, 4, "abd"), (30, "exited"))
    assert run.interruptions == [events.Interruption(cause, 4, 3, 2.5, 2)]
    assert (run.wall_s, run.last_step, run.weights, run.pauses_killed) == (18, 4, {"abc", "abd"}, pauses_killed)


def test_the_save_that_a_preemption_asks_for_is_lost_time_but_no_step_is_redone():
    notice = [(5.5, "fault", 1, 2, "preemption"), (6.5, "saved", BOTH, 3)]
    run = account(*notice, *NEW_PROCESSES, (13, "resumed", BOTH, 3), (14, "stepped", BOTH, 4))
    assert run.interruptions == [events.Interruption("preemption", 4, 3, 0, 0)]
    assert not run.weights


def test_a_line_that_is_still_being_written_is_not_read(tmp_path):
    events.log_event(tmp_path / "events", "stepped", 1, 7)
    assert [event.step for event in events.parse_events((tmp_path / "events").read_text() + '[1.5, "sa')] == [7]
