"""Which of several related processes is a rank."""

import pytest

from watchdog.core.limits import Limits
from watchdog.core.processes.rank_assignment import (
    Candidate,
    Choice,
    choose,
    is_pool_idle,
    keeps_its_parent_waiting,
    parents,
    works_for,
)
from watchdog.core.samples import Phase, RankReport


def parent(**fields):
    return Candidate("parent", ("shell",), **fields)


def child(**fields):
    return Candidate("child", ("parent", "shell"), **fields)


RANK, WORKER, WAITS = Choice(True), Choice(False, is_worker=True), Choice(False)
TRAINS = {"has_beaten": True, "is_rank": True}
CHOICES = {
    "no rival": (child(), [], RANK),
    "a rival that is not a relative": (child(), [Candidate("unrelated", **TRAINS)], RANK),
    "the child of a rank that beats": (child(has_beaten=True), [parent(**TRAINS)], WORKER),
    "neither has beaten": (child(), [parent(is_rank=True)], WORKER),
    "only the child beats": (child(has_beaten=True), [parent(is_rank=True)], Choice(True, displaces=("parent",))),
    "the child of a rank that died": (child(has_beaten=True), [parent(is_rank=True, alive=False)], WORKER),
    "a silent parent of a rank that beats": (parent(), [child(**TRAINS)], WAITS),
    "the parent begins to beat": (parent(has_beaten=True), [child(**TRAINS)], Choice(True, displaces=("child",))),
    "a parent that registers second": (parent(), [child(is_rank=True)], Choice(True, displaces=("child",))),
    "a parent beside its helper": (parent(), [child(has_beaten=True)], RANK),
    "a launcher whose ranks have exited": (parent(was_launcher=True), [], WAITS),
    "a launcher that goes on to train": (parent(was_launcher=True, has_beaten=True), [], RANK),
}


@pytest.mark.parametrize(("process", "rivals", "expected"), CHOICES.values(), ids=CHOICES)
def test_an_ancestor_is_the_rank_unless_only_its_descendant_beats(process, rivals, expected):
    assert choose(process, rivals, has_live_ancestor=True) == expected


def test_an_orphaned_helper_does_not_become_the_rank():
    assert choose(child(has_beaten=True, was_worker=True), [], has_live_ancestor=False) == WAITS


@pytest.mark.parametrize(
    ("process", "ancestor", "expected"),
    [
        (child(), parent(world_size=8), True),
        (child(has_beaten=True), parent(world_size=8), True),
        (child(), parent(), True),
        (child(has_beaten=True), parent(), False),
        (child(world_size=2), parent(), False),
    ],
    ids=["a rank's worker", "a rank's worker that beats", "a lone script's worker", "a trial", "a spawned rank"],
)
def test_a_child_works_for_its_ancestor_unless_it_trains_by_itself(process, ancestor, expected):
    assert works_for(process, ancestor) == expected


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        ([("a", [], "sweep"), ("b", ["a"], "trial")], {"a"}),
        ([("a", [], "sweep"), ("b", ["shell", "a"], "trial")], {"a"}),
        ([("a", [], "job"), ("b", ["a"], "job")], set()),
        ([("a", ["shell"], "one"), ("b", ["shell"], "another")], set()),
    ],
    ids=["a sweep", "a sweep through a shell", "Lightning's rank 0", "two jobs of one shell"],
)
def test_a_parent_is_a_rank_that_started_a_rank_of_another_job(ranks, expected):
    assert parents({process: job for process, _, job in ranks}, [rank[1:] for rank in ranks]) == expected


IDLE = {"between_tasks": True, "quiet_s": 121}
POOLS = {
    "no other worker": ([], 121, True),
    "the other has run out of tasks": ([IDLE], 121, True),
    "the other has exited": ([{"alive": False}], 121, True),
    "the other trains": ([IDLE, {}], 121, False),
    "the other pauses in a trial": ([{"quiet_s": 121}], 121, False),
    "the other has only just finished": ([IDLE | {"quiet_s": 1}], 121, False),
    "the other loads its next trial's data": ([IDLE | {"work_age_s": 1}], 121, False),
    "the other waits for a reply": ([IDLE | {"outside_age_s": 1}], 121, False),
    "the other is in a phase": ([IDLE | {"phase": Phase("load")}], 121, False),
    "a process that never beats works": ([IDLE], 59, False),
}


@pytest.mark.parametrize(("others", "non_ranks_idle_s", "expected"), POOLS.values(), ids=POOLS)
def test_a_pool_is_idle_only_when_all_the_rest_of_it_is(others, non_ranks_idle_s, expected):
    assert is_pool_idle([RankReport(0, **fields) for fields in others], non_ranks_idle_s, Limits()) == expected


CHILDREN = {
    "a trial, however quiet": ({"quiet_s": 9999}, True, True),
    "a worker with no task": (IDLE, True, False),
    "a worker whose task does not train": (IDLE | {"work_age_s": 0}, True, True),
    "the same, past busy": (IDLE | {"work_age_s": 0, "quiet_s": 1801}, True, False),
    "a helper in a phase": ({"phase": Phase("wait", 3600), "quiet_s": 3599}, False, True),
    "the same, past its budget": ({"phase": Phase("wait", 3600), "quiet_s": 3601}, False, False),
    "a trial before its first beat": ({"quiet_s": 1799}, False, True),
    "the same, past startup": ({"quiet_s": 1801}, False, False),
    "a helper that beats": ({"beats": 5}, False, False),
}


@pytest.mark.parametrize(("fields", "is_rank", "expected"), CHILDREN.values(), ids=CHILDREN)
def test_which_children_a_parent_may_be_waiting_for(fields, is_rank, expected):
    assert keeps_its_parent_waiting(RankReport(0, **fields), is_rank, True, Limits()) == expected
