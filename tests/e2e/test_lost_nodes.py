"""Nodes that are lost with their ranks, and daemons that are lost without them."""

import os
import signal
import sys

import pytest
from harness.daemons import Daemon, start_nodes
from harness.jobs import SHORT
from harness.lost_daemons import LOSES_ITS_DAEMON, lose_daemon_as_a_pause_begins, pass_time

TIMEOUTS = SHORT | {"node_lost": 2}
OBEDIENT = """
    for step in steps():
        if RANK == 0 and os.path.exists("evaluate") and not os.path.exists("evaluated"):
            mark("evaluating")
            while not os.path.exists("enough"):
                compute(0.1)
            mark("evaluated")
        if LAST and os.path.exists("hang"):
            sleep_for_ever()
"""


@pytest.mark.parametrize(
    ("lost", "how", "together"),
    [(2, signal.SIGSTOP, "sync"), (0, signal.SIGSTOP, "spin"), (0, signal.SIGKILL, "sync")],
    ids=["frozen", "rank 0's, with spinning waiters", "vanished"],
)
def test_a_node_that_is_lost_with_its_ranks_is_named_by_all_the_others(gloo, folder, lost, how, together):
    nodes = start_nodes(folder, 3)
    body = f"for step in steps(together={together}): step == 3 and mark('training')"
    job = gloo(body, nodes=nodes, size=3, timeouts=TIMEOUTS)
    control = gloo(body.replace("spin", "sync"), nodes=[None] * 3, size=3)
    for index in range(3):
        job.watched(index)
    job.advance(10)
    control.read("training")
    os.kill(nodes[lost].process.pid, how)
    job.signal(how, [lost])
    control.signal(signal.SIGSTOP, [lost])
    others = [index for index in range(3) if index != lost]
    incident = job.verdict("node_lost", [lost], on=[nodes[index] for index in others])
    job.wait(lambda: all(job.processes[index].poll() for index in others), "the other ranks to end")
    assert f"node node{lost} (rank {lost}) fell silent" in incident["summary"]
    assert len(control.running()) == 3
    if how == signal.SIGSTOP:
        os.kill(nodes[lost].process.pid, signal.SIGCONT)
        assert 0 not in job.statuses()
        assert job.verdict("node_lost", [lost])["id"] == incident["id"]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM], ids=lambda how: how.name)
@pytest.mark.parametrize("evaluating", ["afterwards", "already"])
def test_a_job_outlives_rank_0s_daemon_through_a_long_evaluation_and_a_later_hang_is_caught(
    gloo, folder, how, evaluating
):
    first, second = nodes = start_nodes(folder)
    job = gloo(OBEDIENT, nodes=nodes, timeouts=TIMEOUTS)
    job.watched(0), job.watched(1)
    if evaluating == "already":
        job.touch("evaluate")
        job.wait(lambda: (second.status(job)["budget"] or {}).get("name") == "busy", "the pause to show", interval=0.1)
    first.process.send_signal(how)
    if evaluating == "afterwards":
        job.advance(0 if how == signal.SIGTERM else 45, node=1)
        job.touch("evaluate")
    job.read("evaluating")
    pass_time(job, 2 * TIMEOUTS["node_lost"])
    assert (len(job.running()), second.verdicts(job)) == (4, [])
    assert second.status(job)["silent_nodes"] == ([] if how == signal.SIGTERM else ["node0"])
    job.wait(lambda: second.warnings(job, "unwatched"), "the warning")
    first.process.send_signal(signal.SIGCONT) if how == signal.SIGSTOP else first.restart()
    job.watched(0), job.watched(1)
    job.touch("enough")
    job.wait(lambda: all(each["resolved"] for each in second.warnings(job, "unwatched")), "the warning to resolve")
    job.read("evaluated")
    job.touch("hang")
    job.assert_ended("hang", [3])


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=lambda how: how.name)
def test_a_job_outlives_a_daemon_that_is_lost_just_as_its_rank_pauses(gloo, folder, how):
    first, _ = nodes = start_nodes(folder)
    job = gloo(LOSES_ITS_DAEMON, nodes=nodes, timeouts=TIMEOUTS)
    lose_daemon_as_a_pause_begins(job, how)
    first.process.send_signal(signal.SIGCONT) if how == signal.SIGSTOP else first.restart()
    job.touch("enough")
    job.watched(0), job.watched(1)
    job.advance(5)


def test_ranks_that_are_killed_with_their_daemon_are_known_by_their_pids(plain, folder):
    first, second = nodes = start_nodes(folder)
    job = plain("for step in steps(): pass", nodes=nodes, timeouts=TIMEOUTS | {"busy": 600})
    job.watched(0), job.watched(1)
    job.advance(20)
    first.process.kill()
    job.signal(signal.SIGKILL, [0, 1])
    job.verdict("node_lost", [0, 1], on=[second])


ONLY_RANK_0_BEATS = """
    watchdog.init()
    for step in range(10**9):
        time.sleep(0.03)
        sync()
        if RANK == 0:
            watchdog.beat(step)
"""


def test_a_job_in_which_only_rank_0_beats_outlives_that_nodes_daemon(plain, folder):
    first, second = nodes = start_nodes(folder)
    job = plain(ONLY_RANK_0_BEATS, nodes=nodes, size=2, timeouts=TIMEOUTS | {"startup": 2, "busy": 2})
    job.watched(1)
    job.advance(20)
    first.process.kill()
    pass_time(job, 4)
    assert (len(job.running()), second.status(job)["state"]) == (2, "held")


@pytest.mark.parametrize("lost", [0, 1])
def test_a_lost_node_is_named_also_where_only_rank_0_beats(gloo, folder, lost):
    nodes = start_nodes(folder)
    job = gloo(ONLY_RANK_0_BEATS, nodes=nodes, size=2, timeouts=TIMEOUTS)
    job.watched(1)
    job.advance(30)
    nodes[lost].process.send_signal(signal.SIGSTOP)
    job.signal(signal.SIGSTOP, [lost])
    job.verdict("node_lost", [lost], on=[nodes[1 - lost]])


JUMPING_CLOCK = """
import itertools, time
from watchdog.cli.main import main
real, offsets = time.time, itertools.cycle([3600, -3600, 7200])
time.time = lambda: real() + next(offsets)
time.time_ns = lambda: int(time.time() * 1e9)
main()
"""


def test_a_node_whose_wall_clock_is_off_by_hours_and_jumps_judges_like_the_others(gloo, folder):
    first = Daemon(folder, "node0")
    second = Daemon(folder, "node1", [first], command=[sys.executable, "-c", JUMPING_CLOCK])
    job = gloo(OBEDIENT, nodes=[first.ready(), second.ready()], timeouts=TIMEOUTS)
    job.watched(0), job.watched(1)
    job.advance(30)
    job.touch("evaluate")
    pass_time(job, 3)
    job.touch("enough")
    job.read("evaluated")
    job.touch("hang")
    job.assert_ended("hang", [3])
    assert abs(second.verdicts(job)[0]["time"] - first.verdicts(job)[0]["time"]) > 3000
