"""The rules for processes of an earlier attempt, as a table."""

import pytest

from watchdog.core.limits import Limits
from watchdog.core.rules import leftovers
from watchdog.core.samples import RankReport
from watchdog.core.verdicts import Cause, Finding, Kind
from watchdog.core.view import View

TIMED_OUT = Finding(Kind.STARTUP, "it never started", cause=Cause.TIMEOUT)


def old(rank, beats):
    return RankReport(rank=rank, node="old", from_earlier_attempt=True, beats=beats, quiet_s=1000)


def view(old_beats, new_beats):
    ranks = {0: old(0, old_beats), 1: RankReport(rank=1, node="new", beats=new_beats)}
    return View(world_size=2, ranks=ranks, limits=Limits())


@pytest.mark.parametrize(("old_beats", "new_beats", "ended"), [(5, 0, True), (0, 5, True), (0, 0, False)])
def test_of_two_processes_with_one_rank_neither_is_ended_until_one_has_beaten(old_beats, new_beats, ended):
    assert bool(leftovers.replaced_here((old(1, old_beats),), view(old_beats, new_beats))) == ended


@pytest.mark.parametrize(("beats", "may_be_a_duplicate"), [(0, True), (5, False)])
def test_a_leftover_that_never_trained_may_be_a_rank_that_was_started_twice(beats, may_be_a_duplicate):
    for finding in (
        leftovers.replaced_here((old(1, beats),), view(beats, 5)),
        leftovers.instead_of(TIMED_OUT, view(beats, 0)),
    ):
        assert "before it starts the next" in finding.advice
        assert ("--ntasks-per-node=1" in finding.advice) == may_be_a_duplicate
