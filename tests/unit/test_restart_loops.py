"""The detection of restart loops, as tables."""

import pytest

from watchdog.core import restart_loops
from watchdog.core.incident import Incident
from watchdog.core.verdicts import Culprit

WINDOW_S = 600
ON_A, ON_B = {"culprits": (Culprit(0, "a"),)}, {"culprits": (Culprit(8, "b"),)}
CRITICAL = {"severity": "critical"}


def verdict(time, **fields):
    defaults = {"id": f"at{time}", "job": "j", "kind": "hang", "action": "killed", "severity": "info", "summary": ""}
    return Incident(format=1, time=time, **defaults | fields)


# The fields of an earlier verdict, those of the latest, and whether the two form a loop.
PAIRS = {
    "the same failure": ({}, {}, True),
    "a bug on another node": (ON_A, ON_B, True),
    "the same broken node": (CRITICAL | ON_A, CRITICAL | ON_A, True),
    "another broken node": (CRITICAL | ON_A, CRITICAL | ON_B, False),
    "another kind": ({"kind": "crash"}, {}, False),
    "another severity": ({"severity": "silent"}, {}, False),
    "another job name": ({"job": "k"}, {}, False),
    "another owner": ({"uid": 1}, {}, False),
    "another scheduler job": ({"scheduler_job": "7"}, {}, False),
    "a warning": ({"action": "warned"}, {}, False),
    "the same incident under an earlier id": ({}, {"aliases": ("at0",)}, False),
}


@pytest.mark.parametrize(("earlier", "latest", "is_loop"), PAIRS.values(), ids=PAIRS)
def test_which_verdicts_form_a_loop(earlier, latest, is_loop):
    history = [verdict(0, **earlier), verdict(10, **latest)]
    assert restart_loops.loop_of(history[1], history, WINDOW_S) == (history if is_loop else history[1:])


@pytest.mark.parametrize(
    ("history", "time", "window_s", "loop", "delay_s"),
    [
        ([], 0, 600, [0], 0),
        ([0], 100, 600, [0, 100], 0),
        ([100, 0], 200, 600, [0, 100, 200], 400),
        ([0, 600], 1200, 600, [0, 600, 1200], 0),
        ([0, 500, 1000], 1300, 600, [0, 500, 1000, 1300], 500),
        ([0, 100, 701], 800, 600, [701, 800], 0),  # A gap longer than the window starts a new loop.
        ([0, 300], 100, 600, [0, 100], 0),  # A later verdict is not part of this one's loop.
        ([0, 1], 2, 0, [2], 0),  # `group_for` is off.
    ],
)
def test_a_loops_verdicts_and_the_delay_of_its_alert(history, time, window_s, loop, delay_s):
    found = restart_loops.loop_of(verdict(time), map(verdict, history), window_s)
    assert ([incident.time for incident in found], restart_loops.delay_s(found, window_s)) == (loop, delay_s)


@pytest.mark.parametrize(
    ("kind", "history", "expected"),
    [
        ("stall", [800, 900], True),
        ("stall", [900], False),
        ("stall", [0, 100], False),
        ("straggler", [800, 900], False),
    ],
)
def test_a_stall_warning_is_part_of_a_loop_after_two_recent_verdicts(kind, history, expected):
    warning = verdict(1000, kind=kind, action="warned", severity="warning")
    assert restart_loops.is_stall_in_loop(warning, map(verdict, history), WINDOW_S) == expected
