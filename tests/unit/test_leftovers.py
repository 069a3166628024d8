"""The rules for processes of an earlier attempt, as a table."""

import pytest

from watchdog.core.limits import Limits
from watchdog.core.rules import leftovers
from watchdog.core.samples import RankReport
from watchdog.core.verdicts import Cause, Finding, Kind
from watchdog.core.view import View

TIMED_OUT = Finding(Kind.STARTUP, "it never started", cause=Cause.TIMEOUT)


@pytest.mark.parametrize(("beats", "may_be_a_duplicate"), [(0, True), (5, False)])
def test_a_leftover_that_never_trained_may_be_a_rank_that_was_started_twice(beats, may_be_a_duplicate):
    def old(rank):
        return RankReport(rank=rank, node="old", carried=True, beats=beats, quiet_s=1000)

    view = View(world_size=2, ranks={0: old(0), 1: RankReport(rank=1, node="new")}, limits=Limits())
    for finding in (leftovers.displaced((old(1),), view), leftovers.in_place_of(TIMED_OUT, view)):
        assert "before it starts the next" in finding.advice
        assert ("--ntasks-per-node=1" in finding.advice) == may_be_a_duplicate
