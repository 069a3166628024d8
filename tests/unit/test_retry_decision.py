"""What follows a verdict, as a table. A case is the job's verdicts in order, and the step after the last one."""

import itertools

import pytest
from msgspec.structs import replace

from watchdog.core.failures import Failure, NextStep
from watchdog.core.incident import Incident
from watchdog.core.mesh.wire import Member
from watchdog.core.retries.decision import Restarts, combine, decide, exit_because, is_decided_by_verdict
from watchdog.core.retries.history import RestartHistory
from watchdog.core.verdicts import Culprit

_ids = itertools.count()


def verdict(kind, fault_of="", rank=3, node="b", restart=True, severity="info", action="killed", **failure):
    culprits = (Culprit(rank, node),) if node else ()
    fields = {"restart": restart, "severity": severity, "action": action, "culprits": culprits, "fault_of": fault_of}
    failure = Failure(**{"step": 50, "node_count": 3} | failure)
    return Incident(
        format=1, id=f"{next(_ids):010x}", job="j", kind=kind, summary="", time=0, failure=failure, **fields
    )


def raised(**fields):
    return verdict("crash", "code", **{"signature": "line 7", "may_pass": False} | fields)


def cuda_error(**fields):
    return verdict("crash", "unknown", **{"signature": "line 9", "may_pass": False, "may_be_hardware": True} | fields)


def nan(**fields):
    return verdict("nonfinite", "unknown", signature="nan", may_pass=False, **fields)


def mismatch(**fields):
    return verdict("desync", **{"signature": "two sites", "may_pass": False} | fields)


def slept(**fields):
    return verdict("hang", "code", **{"signature": "line 3"} | fields)


def stuck_gpu(**fields):
    return verdict("hang", "unknown", **{"signature": "line 4", "may_be_hardware": True} | fields)


def killed(**fields):
    return verdict("crash", "unknown", **{"signature": "SIGKILL"} | fields)


def transport(**fields):
    return verdict("crash", "network", node=None, **fields)


RESTART, BUG, STOP, EXIT, LEAVE_B = ("restart",), ("bug",), ("stop",), ("exit",), ("replace_node", "b")
CASES = {
    "a hang": ([slept()], RESTART),
    "a signal": ([killed()], RESTART),
    "a transport error": ([transport()], RESTART),
    "a first exception": ([raised()], RESTART),
    "abort(restart=True), again and again": ([verdict("abort")] * 3, RESTART),
    "a transport error, again and again": ([transport()] * 3, RESTART),
    "the same sleep, again and again": ([slept()] * 3, RESTART),
    "SIGKILL of one rank, again and again": ([killed()] * 3, RESTART),
    "the same exception at the same step": ([raised(), raised()], BUG),
    "the same exception on another node": ([raised(), raised(rank=0, node="a")], BUG),
    "the same exception before the first step": ([raised(step=None), raised(step=None)], BUG),
    "the same mismatch": ([mismatch(), mismatch()], BUG),
    "the same exception, with steps counted from a checkpoint": ([raised(), raised(step=10, trained_s=30)], BUG),
    "a lower step after hours, as in a later epoch": ([raised(), raised(step=10, trained_s=7200)], RESTART),
    "the same step after hours": ([raised(trained_s=7200), raised(trained_s=7200)], BUG),
    "the same count of steps after hours": ([raised(is_counted=True, trained_s=7200)] * 2, RESTART),
    "nearly the same count of steps": ([raised(), raised(step=52, is_counted=True)], BUG),
    "a far higher count of steps": ([raised(), raised(step=80, is_counted=True)], RESTART),
    "the same exception after progress": ([raised(), raised(step=51)], RESTART),
    "the same exception once training has begun": ([raised(step=None), raised(step=0)], RESTART),
    "another exception at the same step": ([raised(), raised(signature="line 8")], RESTART),
    "an exception that an attempt between has passed": ([raised(), slept(step=70), raised()], RESTART),
    "an exception around an earlier hang": ([raised(), slept(step=45), raised()], BUG),
    "an exception around a failed start": ([raised(), transport(step=None), raised()], BUG),
    "verdicts of an earlier release, with no signature": ([raised(signature="")] * 2, RESTART),
    "a NaN twice on one rank": ([nan(), nan()], BUG),
    "NaNs on several ranks of one node": ([nan(rank=rank, step=rank * 100) for rank in (1, 2, 3)], RESTART),
    "a first CUDA error": ([cuda_error()], RESTART),
    "a CUDA error twice on one node": ([cuda_error(), cuda_error()], LEAVE_B),
    "a CUDA error on two nodes": ([cuda_error(), cuda_error(rank=0, node="a")], BUG),
    "a CUDA error that moved with the job": ([cuda_error(), cuda_error(), cuda_error(node="d")], BUG),
    "a CUDA error twice, with progress": ([cuda_error(), cuda_error(step=900)], RESTART),
    "a GPU that sticks twice": ([stuck_gpu(), stuck_gpu()], LEAVE_B),
    "a stuck GPU that moved with the job": ([stuck_gpu(), stuck_gpu(), stuck_gpu(node="d")], RESTART),
    "a GPU fault": ([verdict("gpu_fault")], LEAVE_B),
    "a lost node": ([verdict("node_lost")], LEAVE_B),
    "cut off from most nodes": ([verdict("node_lost", "network")], EXIT),
    "a node's broken Fabric Manager": ([verdict("crash", "node")], LEAVE_B),
    "two ranks of one node of three": ([killed(), killed(rank=2, step=90)], RESTART),
    "three failures on one node of three": ([killed(), killed(rank=2, step=90), killed(step=99)], LEAVE_B),
    "two ranks of one node of eight": ([killed(), killed(rank=2, step=90, node_count=8)], LEAVE_B),
    "ranks of the job's only node": ([killed(rank=rank, step=rank, node_count=1) for rank in range(6)], RESTART),
    "sleeps on different ranks of one node": ([slept(rank=rank, node_count=8) for rank in range(4)], RESTART),
    "signals that also hit another node": ([killed(node="a"), killed(), killed(rank=2, node_count=8)], RESTART),
    "preempted": ([verdict("preempted", node=None, severity="silent")], EXIT),
    "Ctrl-C on a rank": ([verdict("crash", severity="silent")], EXIT),
    "meshdog kill": ([verdict("manual", restart=False)], STOP),
    "teardown": ([verdict("teardown", restart=False)], STOP),
    "abort(restart=False)": ([verdict("abort", restart=False)], STOP),
    "a GPU fault after abort(restart=False)": ([verdict("gpu_fault", restart=False)], STOP),
    "a verdict that is only observed": ([raised(), raised(action="observed")], ("continue",)),
    "a warning": ([verdict("gpu_warning", "node", action="warned")], ("continue",)),
}


@pytest.mark.parametrize(("verdicts", "expected"), CASES.values(), ids=CASES)
def test_the_step_after_a_verdict(verdicts, expected):
    step = decide(verdicts[-1], verdicts[:-1], Restarts(allowed=10, used=len(verdicts) - 1))
    assert (step.action, *step.exclude) == expected
    assert ", because " in step.text
    assert step.forbids_retry == (expected in (BUG, STOP))


@pytest.mark.parametrize(
    ("verdicts", "restarts", "expected", "words"),
    [
        ([slept()], Restarts(), EXIT, "--restarts N"),
        ([slept()], Restarts(limited_by="c"), EXIT, "c allows no restart"),
        ([slept()], Restarts(2, limited_by="c"), RESTART, "restart 1 of 2, as c allows no more"),
        ([slept()] * 3, Restarts(2, 2), EXIT, "used its 2 restarts"),
        ([killed()] * 2, Restarts(1, 1), ("exit", "b"), "all on that node"),
        ([killed(node_count=1)] * 2, Restarts(1, 1), EXIT, "used its 1 restart"),
        ([killed(node="a"), killed()], Restarts(1, 1), EXIT, "used its 1 restart"),
        ([killed(signature="")] * 2, Restarts(1, 1), EXIT, "used its 1 restart"),
        ([raised()] * 2, Restarts(1, 1), BUG, "this is a bug"),
        ([raised()] * 2, Restarts(5, by_launcher=True), ("launcher_restart",), "its launcher"),
        ([verdict("abort", restart=False)], Restarts(5, by_launcher=True), STOP, "abort(restart=False)"),
    ],
)
def test_the_restarts_that_are_left(verdicts, restarts, expected, words):
    step = decide(verdicts[-1], verdicts[:-1], restarts)
    assert (step.action, *step.exclude) == expected
    assert words in step.text


def test_the_delay_doubles_while_there_is_no_progress_and_progress_ends_it():
    steps = [50] * 8 + [60, 60]
    hangs = [slept(step=step) for step in steps]
    delays = [decide(hang, hangs[:count], Restarts(99)).delay_s for count, hang in enumerate(hangs)]
    assert delays == [0, 2, 4, 8, 16, 32, 60, 60, 0, 2]


def test_only_a_verdict_that_could_restart_needs_a_vote():
    decided = {name for name, (verdicts, _) in CASES.items() if is_decided_by_verdict(verdicts[-1])}
    assert {"a GPU fault", "a lost node", "preempted", "meshdog kill"} <= decided
    assert decided.isdisjoint({"a hang", "the same exception at the same step", "a CUDA error twice on one node"})


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([NextStep("restart"), NextStep("restart")], RESTART),
        ([NextStep("restart"), exit_because("x")], EXIT),
        ([NextStep("restart"), exit_because("x", ["c"]), NextStep("replace_node", exclude=("b",))], (*LEAVE_B, "c")),
        ([NextStep("bug"), NextStep("replace_node", exclude=("b",))], BUG),
        ([NextStep("restart"), NextStep("from a later release")], ("from a later release",)),
    ],
)
def test_nodes_that_differ_take_the_step_that_allows_least_in_any_order(steps, expected):
    (step,) = {combine(order) for order in itertools.permutations(steps)}
    assert (step.action, *step.exclude) == expected


def test_the_node_with_the_fewest_restarts_sets_the_limit_for_all():
    members = [Member("1", 0, "a", restarts=5), Member("2", 0, "b", restarts=1)]
    steps = {RestartHistory(member.restarts, used=1).decide(slept(), members) for member in members}
    assert [(step.action, "that b allows" in step.text) for step in steps] == [("exit", True)]


def test_a_verdict_is_no_repeat_of_itself_and_without_restarts_none_is_looked_for():
    history, first = RestartHistory(allowed=3), raised()
    history.add(first)
    assert history.decide(replace(first, id="renamed", aliases=(first.id,))).action == "restart"
    assert history.decide(raised()).action == "bug"
    assert RestartHistory(verdicts=[first]).decide(raised()).action == "exit"
