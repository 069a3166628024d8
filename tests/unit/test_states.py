"""A rank's status and its words, as a table."""

import pytest

from watchdog.core.report.evidence import describe_status
from watchdog.core.samples import Abort, Error, Exit, Phase, ProcessState, RankReport
from watchdog.core.states import rank_status


@pytest.mark.parametrize(
    ("fields", "is_waiting", "status", "words"),
    [
        ({"abort": Abort("NaN")}, False, "dead", "aborted"),
        ({"error": Error("ValueError"), "exit": Exit(0)}, False, "dead", "raised"),
        ({"exit": Exit(-9)}, False, "dead", "was killed by SIGKILL"),
        ({"exit": Exit(None)}, False, "dead", "vanished (a signal, or an exit in native code)"),
        ({"exit": Exit(None, orderly=True)}, False, "done", "exited"),
        ({"exit": Exit(0)}, False, "done", "exited with status 0"),
        ({"process": ProcessState(1, "stopped"), "debugger": True}, False, "stopped", "stopped"),
        ({"debugger": True, "phase": Phase("save")}, False, "stopped", "in a debugger"),
        ({"phase": Phase("save"), "quiet_s": 9}, True, "phase", "in phase save"),
        ({"done": True}, False, "done", "done"),
        ({}, False, "starting", "starting"),
        ({"beats": 1, "quiet_s": 0.4}, True, "running", "running"),
        ({"quiet_s": 9, "activity_age_s": 1}, True, "waiting", "waiting"),
        ({"quiet_s": 9, "activity_age_s": 1}, False, "working", "working"),
        ({"quiet_s": 9, "activity_age_s": 4}, False, "idle", "idle"),
    ],
)
def test_a_ranks_status(fields, is_waiting, status, words):
    rank = RankReport(0, **fields)
    found = rank_status(rank, is_waiting)
    assert (f"{found}", describe_status(rank, found)) == (status, words)
