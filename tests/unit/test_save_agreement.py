"""How the leader moves a round on, as tables."""

import math

import pytest
from msgspec.structs import replace

from watchdog.common.save_protocol import SaveState, Stage
from watchdog.core.limits import Limits
from watchdog.core.saves import agreement
from watchdog.core.saves.orders import RankSave, SaveOrder, SaveResult

CHECK = SaveOrder(7, wait_s=10, timeout_s=60)
HOLD = replace(CHECK, stage=Stage.HOLD)
CHOSEN = replace(CHECK, stage=Stage.CHOSEN, call=21)
SAVE = replace(CHOSEN, stage=Stage.SAVE)
STOP = replace(SAVE, stop=True)


def rank(state=SaveState.TRAINING, calls=20, **fields):
    return {"state": state, "calls": calls, "beats": calls} | fields


def waiting(waited_s=0.1, **fields):
    return rank(SaveState.WAITING, 21, waited_s=waited_s, **fields)


def numbered(answers):
    return [RankSave(number, **fields) for number, fields in enumerate(answers)]


def advance(order, answers, stage_s=0.1):
    """Return what follows in a job of two ranks."""
    return agreement.advance(order, numbered(answers), 2, stage_s)


SAVED, SAVING = rank(SaveState.SAVED, 21, step=5), rank(SaveState.SAVING, 21)
WAITS_TO_STOP, STOPPING = rank(SaveState.WAITING_TO_STOP, 21, step=5), rank(SaveState.STOPPING, 21, step=5)

GOES_ON = {
    "every rank is free": (CHECK, [rank(), rank()], HOLD),
    "a rank has not answered": (CHECK, [rank()], CHECK),
    "a rank is in an earlier round": (CHECK, [rank(), rank(has_order=False)], CHECK),
    "the call after the highest is chosen": (HOLD, [rank(calls=3), rank()], CHOSEN),
    "no call is chosen without every count": (HOLD, [rank()], HOLD),
    "nobody is at the call": (CHOSEN, [rank(), rank()], CHOSEN),
    "everybody is at the call": (CHOSEN, [waiting(), waiting()], SAVE),
    "a late rank gets a moment": (CHOSEN, [waiting(0.4), rank(calls=10)], CHOSEN),
    "a rank that is steps behind is not waited for": (CHOSEN, [waiting(0.6), rank(calls=10)], SAVE),
    "a rank whose node has fallen silent is waited for": (CHOSEN, [waiting(0.6), rank(calls=10, age_s=1)], CHOSEN),
    "a rank in a collective is waited for": (CHOSEN, [waiting(6), rank(in_collective=True)], CHOSEN),
    "a rank that lacks calls but no steps is waited for": (CHOSEN, [waiting(6), rank(calls=10, beats=21)], CHOSEN),
    "a rank still saves": (SAVE, [SAVED, SAVING], SAVE),
    "a rank has yet to enter the request": (STOP, [WAITS_TO_STOP, rank(SaveState.OFFERED)], STOP),
    "all have saved": (SAVE, [SAVED, SAVED | {"step": 6}], SaveResult(step=5)),
    "a rank has exited after its save": (SAVE, [SAVED, SAVED | {"has_ended": True}], SaveResult(step=5)),
    "all wait to stop": (STOP, [WAITS_TO_STOP, STOPPING], SaveResult(step=5, stopped=True)),
    "a rank has given up on the stop": (STOP, [WAITS_TO_STOP, SAVED], SaveResult(step=5)),
    "a rank that stops ends the others": (STOP, [STOPPING, SAVED], SaveResult(step=5, stopped=True)),
}


@pytest.mark.parametrize(("order", "answers", "expected"), GOES_ON.values(), ids=GOES_ON)
def test_the_next_order(order, answers, expected):
    assert advance(order, answers) == expected


@pytest.mark.parametrize(
    ("order", "answers", "problem", "may_pass"),
    [
        (CHECK, [rank(), rank(calls=0, has_order=False)], "rank 1 never called should_save()", False),
        (CHECK, [rank(calls=1), rank(calls=0, has_order=False)], "rank 1 never called should_save()", True),
        (CHECK, [rank(calls=0), rank(calls=0)], "ranks 0-1 never called should_save()", False),
        (CHECK, [rank(has_ended=True), rank()], "rank 0 had stopped training", False),
        (HOLD, [rank(), rank(has_order=False)], "rank 1 had not finished an earlier save", True),
        (CHOSEN, [waiting(), rank(SaveState.DECLINED, 25)], "rank 1 gave up waiting", True),
        (CHOSEN, [waiting(7.1), waiting()], "took too long to agree", True),
        (CHOSEN, [waiting(4, age_s=4), waiting()], "took too long to agree", True),
        (CHOSEN, [waiting(7.1), rank(calls=10, beats=21)], "at call 21, for rank 1 at call 10", False),
        (CHOSEN, [waiting(7.1), rank(beats=21)], "at call 21, for rank 1 at call 20", True),
        (SAVE, [SAVED, rank(SaveState.RAISED, has_ended=True)], "raised an exception on rank 1", False),
        (SAVE, [SAVED, SAVING | {"has_ended": True}], "rank 1 had stopped training", False),
        (SAVE, [SAVED, rank(SaveState.IGNORED)], "rank 1 never entered the request", False),
        (STOP, [WAITS_TO_STOP | {"waited_s": 11}, rank(SaveState.OFFERED)], "rank 1 never entered", False),
    ],
)
def test_a_rank_that_cannot_save_ends_the_round(order, answers, problem, may_pass):
    result = advance(order, answers)
    assert problem in result.problem
    assert result.may_pass is may_pass


@pytest.mark.parametrize(
    ("order", "answer", "limit_s", "may_pass"),
    [(CHECK, rank(), 3, True), (HOLD, rank(), 3, True), (CHOSEN, rank(), 7, True), (SAVE, SAVING, 30, False)],
)
def test_a_silent_node_ends_the_round_after_a_time_that_depends_on_the_stage(order, answer, limit_s, may_pass):
    assert advance(order, [answer], limit_s - 0.1) == order
    result = advance(order, [answer], limit_s + 0.1)
    assert "no daemon answers for rank 1;" in result.problem
    assert result.may_pass is may_pass


def test_an_old_answer_counts_as_silence_only_if_the_rank_had_more_to_do():
    assert "no daemon answers for rank 1;" in advance(SAVE, [SAVING, SAVING | {"age_s": 40}], 50).problem
    assert advance(SAVE, [SAVING, SAVED | {"age_s": 40}], 50) == SAVE


def test_a_stop_outlasts_a_silent_node():
    assert advance(STOP, [WAITS_TO_STOP], 500) == STOP


@pytest.mark.parametrize(
    ("order", "answers", "problem"),
    [
        (CHECK, [rank(), rank(has_order=False)], "rank 1 did not finish an earlier save within 1m00s"),
        (CHOSEN, [waiting(), rank()], "rank 1 did not get to should_save() within 1m00s"),
        (SAVE, [SAVED, SAVING], "rank 1 did not finish saving within 1m00s"),
        (SAVE, [rank(SaveState.OFFERED), SAVING], "rank 0 never entered the request"),
        (STOP, [WAITS_TO_STOP], "not every rank confirmed a save within 1m00s"),
    ],
)
def test_an_overdue_round_names_who_is_late(order, answers, problem):
    assert problem in agreement.overdue(order, numbered(answers)).problem


@pytest.mark.parametrize(
    ("deadlock", "nodes", "wait_s"), [(5, 1, 10), (0.1, 1, 2), (300, 1, 60), (math.inf, 1, 60), (5, 2001, 20)]
)
def test_the_longest_wait(deadlock, nodes, wait_s):
    assert agreement.longest_wait_s(Limits(deadlock=deadlock), nodes) == pytest.approx(wait_s)
