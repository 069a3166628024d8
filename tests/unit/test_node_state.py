"""One node's side of a restart, as tables: its vote, its last step, and what it waits for."""

import pytest
from msgspec.structs import replace

from watchdog.core.failures import Failure, Next, NextStep
from watchdog.core.hardware import Gpu, GpuProcess, GpuReading
from watchdog.core.health.freed_memory import GpuHistory, is_held
from watchdog.core.limits import Limits
from watchdog.core.processes import launcher_policy
from watchdog.core.processes.launcher_policy import LauncherState
from watchdog.core.retries import node_state
from watchdog.core.retries.node_state import NodeState
from watchdog.core.startup.launch import Launch
from watchdog.core.startup.launcher_table import Launcher, LauncherTable
from watchdog.core.verdicts import Cause, Finding, Kind

RESTART, EXIT = NextStep(Next.RESTART, "again"), NextStep(Next.EXIT, "the leader's reason")
BUG, STOP = NextStep(Next.BUG, "a bug"), NextStep(Next.STOP, "killed")
READY = NodeState("n1", RESTART, is_clear=True)
KILLED = {"proposal": STOP, "is_decided_by_verdict": True}
GIB = 1 << 30


@pytest.mark.parametrize(
    ("facts", "state", "words"),
    [
        ({}, "ready", "again"),
        ({"proposal": BUG}, "ready", "a bug"),
        ({"is_clear": False}, "ending", ""),
        ({"proposal": None}, "ending", ""),
        ({"proposal": None, "was_signalled": True}, "ending", ""),
        ({"proposal": None, "has_gone_on": True}, "training", ""),
        (KILLED | {"is_clear": False}, "leaving", "killed"),
        ({"was_signalled": True}, "leaving", "told to stop on n1"),
        ({"was_signalled": True, "proposal": BUG}, "leaving", "a bug"),
        ({"is_orphaned": True}, "leaving", "was killed on n1"),
        ({"is_past_time_limit": True}, "leaving", "--time-limit"),
        ({"departed": ("n2",)}, "leaving", "has exited on n2"),
        ({"without_restarts": "n2"}, "leaving", "n2 allows no restart"),
        ({"obstacle": node_state.outlived_sigkill(7, "n1"), "is_clear": False}, "leaving", "without n1, because pid 7"),
    ],
)
def test_vote(facts, state, words):
    vote = node_state.vote(replace(READY, **facts))
    assert (vote.state, words in vote.step.text) == (state, True)
    assert node_state.may_restart(replace(READY, **facts), RESTART) == (state == "ready")


@pytest.mark.parametrize("decision", [None, EXIT, BUG])
def test_a_ready_node_restarts_only_if_that_was_decided(decision):
    assert not node_state.may_restart(READY, decision)


@pytest.mark.parametrize(
    ("facts", "decision", "action", "words"),
    [
        ({}, EXIT, Next.EXIT, "the leader's reason"),
        ({"proposal": BUG}, EXIT, Next.EXIT, "the leader's reason"),
        (KILLED, EXIT, Next.STOP, "killed"),
        (KILLED, RESTART, Next.STOP, "killed"),
        ({"was_signalled": True}, RESTART, Next.EXIT, "told to stop"),
        ({"proposal": BUG}, None, Next.BUG, "a bug"),
        ({}, None, Next.EXIT, "too late"),
    ],
)
def test_last_step(facts, decision, action, words):
    step = node_state.last_step(replace(READY, **facts), decision)
    assert (step.action, words in step.text) == (action, True)


def test_a_command_that_went_on_keeps_its_own_status_whatever_was_decided():
    assert node_state.last_step(NodeState("n1"), EXIT) is None


@pytest.mark.parametrize(
    ("kind", "cause", "failure", "expected"),
    [
        (Kind.CRASH, Cause.EXCEPTION, Failure(may_pass=False, may_be_hardware=True), True),
        (Kind.CRASH, Cause.SIGNAL, Failure(may_pass=False, may_be_hardware=True), True),
        (Kind.CRASH, Cause.COMMUNICATION, Failure(), True),
        (Kind.CRASH, Cause.SIGNAL, Failure(), False),
        (Kind.CRASH, Cause.EXCEPTION, Failure(may_pass=False), False),
        (Kind.HANG, Cause.TIMEOUT, Failure(may_be_hardware=True), False),
    ],
)
def test_which_failures_wait_for_the_drivers_report(kind, cause, failure, expected):
    assert node_state.may_hide_a_gpu_fault(Finding(kind, "", cause=cause, failure=failure)) == expected


def gpu(*pids, used=0):
    processes = tuple(GpuProcess(pid, GIB) for pid in pids)
    return Gpu(0, readings={"memory_used_bytes": GpuReading("value", used * GIB)}, processes=processes)


@pytest.mark.parametrize(
    ("now", "first", "expected"),
    [
        (gpu(), gpu(), False),
        (gpu(used=8), gpu(), True),
        (gpu(used=8), gpu(used=8), False),
        (gpu(1), gpu(), True),
        (gpu(1), gpu(1), True),  # The first reading came after the rank had started.
        (gpu(2), gpu(), True),
        (gpu(2), gpu(2), False),
        (gpu(50, used=8), gpu(), False),
    ],
)
def test_held_memory_if_pid_1_was_a_rank_and_only_pid_50_is_alive(now, first, expected):
    assert is_held(now, GpuHistory(first, rank_pids=frozenset([1])), lambda pid: pid != 50) == expected


@pytest.mark.parametrize(
    ("now", "before_kill", "expected"),
    [
        (gpu(70), gpu(70), True),
        (gpu(70), None, True),
        (gpu(50), gpu(50, 70), False),
        (gpu(50, 70), gpu(50, 70), True),
        (gpu(50), gpu(), False),
    ],
)
def test_held_memory_in_a_container(now, before_kill, expected):
    assert is_held(now, GpuHistory(gpu(), before_kill, frozenset([1])), None) == expected


@pytest.mark.parametrize(
    ("launch", "nodes", "expected"),
    [
        (Launch("job", "a"), 1, Launch("job", "a-2")),
        (Launch("job", "a", ("host",), 2, 4, 3), 3, Launch("job", "a-2", ("host",), 2, 4, 3)),
        (Launch("job", "a", ("host",), index=0), 3, Launch("job", "leader-2", (), 3, 3, 1)),
    ],
)
def test_the_launch_after_a_restart(launch, nodes, expected):
    assert launch.restarted(2, "leader", nodes, 1) == expected


@pytest.mark.parametrize(
    ("other", "stays", "records"),
    [
        (None, True, False),
        ({}, True, False),
        ({"has_peers": True}, False, True),
        ({"state": "training"}, False, False),
        ({"state": "gone"}, False, False),
        ({"state": "failed"}, False, False),
    ],
)
def test_a_task_that_failed_at_import_stays_while_another_may_need_it(other, stays, records):
    table, state = LauncherTable(2, 2, "incident"), LauncherState(Launch("job", "a", (), 2, 2, 1), "n1", status=1)
    if other is not None:
        table.check_in(Launcher("a", "n0", 1, 0, has_restarts=True, **other))
    me = launcher_policy.check_in(state, Launcher("b", "n1", 1, 1, has_restarts=True), None)
    reply = table.check_in(me)
    assert launcher_policy.may_learn_of_peers(state, reply) == stays
    assert bool(launcher_policy.failure_to_record(state, me, reply)) == records
    without_restarts = table.check_in(replace(me, has_restarts=False))
    assert not launcher_policy.may_learn_of_peers(state, without_restarts)
    assert not launcher_policy.failure_to_record(state, me, without_restarts)


def test_the_check_in_names_launchers_that_will_not_vote():
    table = LauncherTable(3, 3, "incident")
    table.check_in(Launcher("a", "n0", 1, 0))
    table.check_in(Launcher("b", "n1", 1, 1, "failed", has_restarts=True, is_leaving=True))
    reply = table.check_in(Launcher("c", "n2", 1, 2, has_restarts=True))
    assert (reply.without_restarts, reply.departed) == ("n0", "n1")


@pytest.mark.parametrize(("has_restarts_left", "expected"), [(False, launcher_policy.BRIEF_S), (True, 1000)])
def test_a_launcher_that_delays_a_restart_is_ended_soon_unless_it_has_restarts(has_restarts_left, expected):
    assert launcher_policy.idle_timeout_s(Limits(startup=1000), True, True, True, has_restarts_left, True) == expected
