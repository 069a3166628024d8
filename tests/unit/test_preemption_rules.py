"""When a time limit asks for a save, which findings are `preempted`, and which signals are held back, as tables."""

import math
from signal import SIGINT, SIGTERM, SIGUSR1

import pytest

from watchdog.core.saves import preemption, time_limits
from watchdog.core.verdicts import PREEMPTED, Cause, Culprit, Finding, Kind
from watchdog.sidecar.signals import SignalHold

# The longest step, the longest save and the job's length; then the lead.
LEADS = {
    "both are measured": (2, 20, 3600, 74),
    "no save is measured": (2, 0, 3600, 394),
    "no save is measured in a short job": (1, 0, 120, 44),
    "a very short job still trains": (0.5, 0, 30, 14),
    "one very long step": (5000, 20, 86400, 630),
    "no time limit": (2, 0, math.inf, 630),
}


@pytest.mark.parametrize(("step_s", "save_s", "length_s", "lead_s"), LEADS.values(), ids=LEADS)
def test_how_long_before_the_time_limit_a_save_is_asked_for(step_s, save_s, length_s, lead_s):
    assert time_limits.lead_s(step_s, save_s, length_s, timeout_s=600) == pytest.approx(lead_s)


@pytest.mark.parametrize(
    ("left_s", "observe", "has_own_signal", "stops"),
    [(300, False, False, True), (5, True, False, False), (31, False, True, False), (30, False, True, True)],
)
def test_whether_the_save_before_slurms_limit_stops_the_job(left_s, observe, has_own_signal, stops):
    assert time_limits.may_stop(left_s, 3600, observe, has_own_signal) is stops


@pytest.mark.parametrize(
    ("save_s", "limits", "expected"),
    [
        (30, (40, 40, 40), {}),
        (30, (math.inf,) * 3, {}),
        (30, (39, 600, 60), {"time limit": "a step and a save take 40.0s, but only 39.0s is left"}),
        (30, (600, 20, 30), {"timeout": "raise MESHDOG_TIMEOUT_SAVE", "KillWait": "only 30.0s passes"}),
        (0, (-5, 600, 60), {"time limit": "a step alone takes 10.0s, but only 0.0s is left"}),
    ],
)
def test_each_limit_that_a_step_and_a_save_exceed_gives_a_warning(save_s, limits, expected):
    warnings = time_limits.misfits(10, save_s, *limits)
    assert warnings.keys() == expected.keys()
    assert all(text in warnings[name] for name, text in expected.items())


@pytest.mark.parametrize(
    ("output", "left_s"),
    [
        ("12 0:59\n", 59),
        ("12 2:03:04\n", 7384),
        (" 12 1-00:00:01 \n", 86401),
        ("123 5:00\n12 1:00\n", 60),
        ("12 UNLIMITED\n", math.inf),
        ("12 INVALID\n", None),
        ("12 NOT_SET\n", None),
        ("13 1:00\n", None),
        ("", None),
    ],
)
def test_the_time_left_by_squeue(output, left_s):
    assert time_limits.time_left_s(output, "12") == left_s


@pytest.mark.parametrize(
    ("config", "wait_s"), [("KillOnBadExit = 0\nKillWait      = 30 sec\n", 30), ("KillOnBadExit = 0\n", math.inf)]
)
def test_kill_wait_by_scontrol(config, wait_s):
    assert time_limits.kill_wait_s(config) == wait_s


def finding(kind=Kind.CRASH, cause=Cause.SIGNAL, **fields):
    return Finding(kind, "rank 1 died", (Culprit(1, "gpu-1"),), cause=cause, **fields)


# The finding, and whether `meshdog run` was signalled; then the kind that users see, and whether it is cancelled.
FINDINGS = {
    "SIGKILL from nowhere": (finding(), False, "crash", False),
    "SIGKILL after SIGTERM": (finding(), True, PREEMPTED, True),
    "SIGTERM to a rank": (finding(cancelled=True, new_kind=PREEMPTED), False, PREEMPTED, True),
    "a rank left after SIGTERM": (finding(Kind.LEFT_EARLY, Cause.TIMEOUT), True, PREEMPTED, True),
    "a node went after SIGTERM": (finding(Kind.NODE_LOST, Cause.TIMEOUT), True, PREEMPTED, True),
    "an exception after SIGTERM": (finding(cause=Cause.EXCEPTION), True, "crash", True),
    "Ctrl-C": (finding(cancelled=True), True, "crash", True),
    "a hang after SIGTERM": (finding(Kind.HANG, Cause.TIMEOUT), True, "hang", True),
}


@pytest.mark.parametrize(("given", "was_signalled", "kind", "cancelled"), FINDINGS.values(), ids=FINDINGS)
def test_a_signal_from_outside_makes_a_death_a_preemption_that_blames_nobody(given, was_signalled, kind, cancelled):
    result = preemption.instead_of(given, was_signalled, is_saving=False)
    assert (result.kind_name, result.cancelled, result.is_stop) == (kind, cancelled, False)
    assert result.culprits == (() if kind == PREEMPTED else given.culprits)


@pytest.mark.parametrize(("is_saving", "advice"), [(True, "KillWait"), (False, "should_save()")])
def test_a_preemption_says_how_to_get_a_save_next_time(is_saving, advice):
    assert advice in preemption.instead_of(finding(), True, is_saving).advice


@pytest.mark.parametrize(
    ("reason", "step", "headline"),
    [
        ("signal", 5, "every rank saved at step 5, to stop after a SIGTERM"),
        ("time_limit", None, "every rank saved, to stop before its time limit"),
        ("hardware", 0, "every rank saved at step 0, to stop on request"),
    ],
)
def test_a_stop_stays_as_it_is_and_outranks_the_exits_that_follow(reason, step, headline):
    stop = preemption.stopped(reason, step)
    assert (stop.headline, stop.is_stop, stop.launcher_may_restart) == (headline, True, False)
    assert stop.cause < Cause.SIGNAL
    assert preemption.instead_of(stop, True, True) == stop


def test_a_sigterm_with_no_save_gives_the_problem_or_else_suspects_sigkill():
    known, unknown = preemption.unconfirmed("gpu-1", "rank 1 raised"), preemption.unconfirmed("gpu-1")
    assert (known.kind_name, known.notes, known.is_stop) == (PREEMPTED, ("rank 1 raised",), False)
    assert (unknown.kind_name, unknown.advice) == (PREEMPTED, time_limits.ALLOW_LONGER)


@pytest.fixture
def hold():
    hold = SignalHold()
    hold.update({"hold": [SIGTERM, SIGUSR1], "for_s": 60})
    return hold


def test_no_signal_is_held_until_the_sidecar_asks():
    assert [SignalHold().receive(number, 0) for number in (SIGTERM, SIGUSR1)] == [None, None]


# The signals with their times; then the message for the last, and when the SIGTERM is passed on.
SIGNALS = {
    "SIGTERM": ([(SIGTERM, 0)], {"held": SIGTERM}, 61),
    "SIGUSR1": ([(SIGUSR1, 0), (SIGUSR1, 1)], {"held": SIGUSR1}, None),
    "Ctrl-C": ([(SIGINT, 0)], None, None),
    "Ctrl-C during the save": ([(SIGTERM, 0), (SIGINT, 5)], None, 61),
    "one SIGTERM from two senders": ([(SIGTERM, 0), (SIGTERM, 0.2)], {}, 61),
    "a second SIGTERM": ([(SIGTERM, 0), (SIGTERM, 5)], {"signalled": SIGTERM}, 5.5),
    "a third adds no delay": ([(SIGTERM, 0), (SIGTERM, 5), (SIGTERM, 5.4)], {"signalled": SIGTERM}, 5.5),
}


@pytest.mark.parametrize(("signals", "message", "due_at"), SIGNALS.values(), ids=SIGNALS)
def test_a_held_sigterm_is_passed_on_once_even_if_the_sidecar_is_silent(hold, signals, message, due_at):
    assert [hold.receive(number, now) for number, now in signals][-1] == message
    assert hold.is_holding is (due_at is not None)
    assert [now / 10 for now in range(1000) if hold.take_due(now / 10)] == ([due_at] if due_at else [])


def test_a_release_passes_the_sigterm_on_at_once_and_holds_no_other(hold):
    hold.receive(SIGTERM, 0)
    hold.update({"release": True})
    assert (hold.take_due(1), hold.receive(SIGTERM, 2), hold.receive(SIGUSR1, 2)) == (True, None, None)


def test_a_sigterm_stays_held_when_the_sidecar_stops_asking_for_new_ones(hold):
    hold.receive(SIGTERM, 0)
    hold.update({"hold": []})
    assert (hold.take_due(1), hold.receive(SIGUSR1, 2), hold.take_due(61)) == (False, None, True)
