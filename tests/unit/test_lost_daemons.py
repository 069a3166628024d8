"""A lost daemon is told from a lost node by what its kernel does, and by what can be seen of its ranks."""

import math

import pytest
from simulator.lost_daemons import is_ended
from simulator.scale import Cluster
from simulator.world import simulation

from watchdog.core.judge import judge
from watchdog.core.limits import Limits
from watchdog.core.mesh.reachability import Reachability, merged
from watchdog.core.samples import (
    Activity,
    Collective,
    Error,
    Exit,
    Group,
    LastStatus,
    NodeStatus,
    Phase,
    RankReport,
    Snapshot,
)
from watchdog.core.view import Absence, NodeCheck, View

MOVING = NodeStatus(Activity.MOVING)
DOWN, REFUSES = {"unanswered_s": 0}, {"answered_s": 1}
THERE = ("10.0.0.2", 7947)


def verdict(quiet_s, *checks, status=MOVING, silent_s=None, **fields):
    """Return the kind and the culprits. Rank 0 waits, and each check is of a silent node with one more rank."""
    snapshot = Snapshot(groups=(Group("0", (), (Collective(10, "all_reduce", pending=True),)),))
    ages = dict.fromkeys(("quiet_s", "beat_age_s", "synced_age_s"), quiet_s)
    ranks = {0: RankReport(0, "n0", beats=5, step=5, snapshot=snapshot, **ages, **fields)}
    word = LastStatus("id", silent_s or quiet_s + 0.2, status)
    absences = tuple(Absence(f"n{n}", (n,), True, 0, word, NodeCheck(**check)) for n, check in enumerate(checks, 1))
    finding = judge(View(1 + len(checks), ranks, answered=frozenset({"n0"}), absences=absences)).verdict
    return finding and (finding.kind.value, [culprit.rank for culprit in finding.culprits])


CHECKS = {
    "its kernel does not answer": (DOWN, True),
    "its kernel answered only while its daemon did": (DOWN | {"answered_s": 61, "queued": True}, True),
    "its kernel refuses": (REFUSES, False),
    "its kernel accepts for a frozen daemon": (REFUSES | {"queued": True}, False),
    "the queue was full at once": (DOWN | {"answered_s": 59.5, "queued": True, "unreachable_s": 59}, False),
    "the frozen daemon's queue is full": (DOWN | {"answered_s": 50, "queued": True, "unreachable_s": 49}, False),
    "it refused, and has lately stopped answering": (DOWN | {"answered_s": 50, "unreachable_s": 29}, False),
    "it refused, and has not answered for node_lost": (DOWN | {"answered_s": 50, "unreachable_s": 31}, True),
    "it answers again": (REFUSES | {"unanswered_s": 5}, False),
    "nobody could ask it": ({}, False),
    "it missed a connection only before it fell silent": ({"unanswered_s": 99}, False),
    "its ranks' pids are gone or stopped": (REFUSES | {"ranks_run": False, "connected": True}, True),
    "its ranks' pids run": (DOWN | {"ranks_run": True, "closed_s": 60}, False),
    "it closed the ranks' connections as it fell silent": (REFUSES | {"closed_s": 59}, True),
    "it closed one, and keeps another": (REFUSES | {"closed_s": 59, "connected": True}, False),
    "it closed one long before": (REFUSES | {"closed_s": 70}, False),
    "it closed one long after": (REFUSES | {"closed_s": 40}, False),
}


@pytest.mark.parametrize(("check", "is_lost"), CHECKS.values(), ids=CHECKS)
def test_a_node_is_lost_only_on_evidence(check, is_lost):
    assert verdict(60, check) == (("node_lost", [1]) if is_lost else None)


def test_the_ranks_of_a_node_that_is_up_get_busy_whatever_its_last_word_was():
    for status in (MOVING, NodeStatus(Activity.IDLE), NodeStatus(phase=Phase("save", 60))):
        assert verdict(1799, REFUSES, status=status, silent_s=1798) is None
        assert verdict(1801, REFUSES, status=status, silent_s=1800) == ("hang", [])


def test_a_node_that_is_up_is_not_named_with_those_that_are_lost():
    assert verdict(60, DOWN, REFUSES, {}) == ("node_lost", [1, 3])
    assert verdict(60, REFUSES, {}) is None


@pytest.mark.parametrize(
    "failure",
    [{"error": Error("RuntimeError", "Connection reset", origin="collective")}, {"exit": Exit(-15), "alive": False}],
    ids=["a connection breaks", "the launcher ends its ranks"],
)
def test_a_failure_here_as_the_daemon_falls_silent_names_its_node_at_once(failure):
    assert verdict(2, REFUSES, **failure) == ("node_lost", [1])


def test_silence_counts_only_after_many_fair_waits_and_with_no_failure_here():
    def give_up(began, now, times=8):
        for _ in range(times):
            contacts.record_timeout(THERE, began, now)
        assert contacts.check("id", THERE, 20).unanswered_s == math.inf

    contacts = Reachability()
    give_up(10, 10.2)
    contacts.failed_here_at = 11.5
    give_up(11, 12)
    give_up(12, 13, times=7)
    contacts.record_answer(THERE, 13.1)
    give_up(13, 14)
    give_up(15, 16, times=7)
    contacts.record_no_answer(THERE, 18, 18)
    check = contacts.check("id", THERE, 20)
    assert (check.unanswered_s, check.unreachable_s) == (2, 4)


def test_an_answer_to_any_node_outranks_the_silence_before_it():
    unanswered = NodeCheck(unanswered_s=3, unreachable_s=40, ranks_run=False, closed_s=9)
    check = merged([unanswered, NodeCheck(answered_s=2, ranks_run=True, connected=True)])
    assert check == NodeCheck(answered_s=2, ranks_run=True, connected=True, closed_s=9)
    assert merged([unanswered, NodeCheck(answered_s=10)]).unreachable_s == 10


@pytest.mark.parametrize("loss", ["killed", "frozen"])
@pytest.mark.parametrize(("step_s", "offset_s"), [(0.2, 0), (2, -1.5), (10, -8), (10, 12)])
def test_a_daemon_that_is_lost_as_its_rank_pauses_does_not_end_the_job(loss, step_s, offset_s):
    assert is_ended("cut off", step_s, offset_s)  # As a control: this offset is one that silence alone misjudges.
    assert not is_ended(loss, step_s, offset_s)


@pytest.mark.parametrize("loss", ["killed", "frozen"])
def test_nor_does_it_with_packet_loss(loss):
    assert not is_ended(loss, 0.2, 0, nodes=4, packet_loss=0.3)


def lose_a_node(cluster, kernel_lives):
    machine = cluster.world.machines[0]
    cluster.launch.broken = True
    if not kernel_lives:
        machine.freeze()
        return
    machine.kill_daemon()
    for process in cluster.launch.on(machine):
        process.end(-9)


def ended_as(cluster):
    return {job.current.verdict.finding.kind.value for job in (cluster.job_on(1), cluster.job_on(2))}


@pytest.mark.parametrize(
    ("kernel_lives", "uses_tcp", "kind", "timeout"),
    [(False, False, "node_lost", "node_lost"), (True, True, "node_lost", "node_lost"), (True, False, "hang", "busy")],
    ids=["the kernel is silent", "the ranks' connections close", "nothing shows that the ranks have gone"],
)
def test_ranks_that_are_lost_with_their_daemon_end_the_job(kernel_lives, uses_tcp, kind, timeout):
    with simulation(0, 3) as world:
        cluster = Cluster(world, limits := Limits(busy=200))
        cluster.form(0.2)
        cluster.launch.uses_tcp = uses_tcp
        lose_a_node(cluster, kernel_lives)
        seconds = cluster.seconds_until(lambda: not cluster.launch.living(), 300)
        assert (ended_as(cluster), seconds) == ({kind}, pytest.approx(getattr(limits, timeout) + 1, abs=1.5))


def test_a_daemon_that_can_send_and_receive_nothing_ends_no_job_until_it_can():
    with simulation(0, 3) as world:
        cluster = Cluster(world)
        cluster.form(0.2)
        cluster.launch.processes[0].working = True
        meshes = [machine.daemon.mesh for machine in world.machines[1:]]
        for mesh in meshes:
            mesh.is_short = True
        world.cut(world.machines[:1])
        world.machines[0].kill_daemon()
        cluster.wait(200)
        assert not any(cluster.job_on(index).current.verdict for index in (1, 2))
        lose_a_node(cluster, kernel_lives=False)
        for mesh in meshes:
            mesh.is_short = False
        cluster.seconds_until(lambda: not cluster.launch.living(), 15)
        assert ended_as(cluster) == {"node_lost"}


def test_a_daemon_that_comes_back_and_cannot_yet_see_its_ranks_does_not_end_the_job():
    with simulation(0, 3) as world:
        cluster, machine = Cluster(world), world.machines[0]
        cluster.form(0.2)
        for process in machine.processes:
            process.working, process.registered = True, False  # They hold the GIL, so their hooks cannot reconnect.
        machine.kill_daemon()
        machine.start_daemon()
        cluster.wait(100)
        assert len(cluster.launch.living()) == cluster.spec.world_size
