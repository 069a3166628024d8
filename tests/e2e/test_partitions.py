"""Split networks and blocked ports, between network namespaces."""

import signal

import pytest
from harness.jobs import SHORT
from harness.lost_daemons import LOSES_ITS_DAEMON, lose_daemon_as_a_pause_begins
from harness.namespaces import MESH, Cable, needs_namespaces

pytestmark = needs_namespaces
TIMEOUTS = SHORT | {"node_lost": 2}
TRAINS = """
    for step in steps():
        if step == 3:
            mark("training")
        if LAST and os.path.exists("hang"):
            sleep_for_ever()
"""


@pytest.fixture
def cable(folder):
    return Cable()


@pytest.fixture
def start(gloo, cable, folder):
    def start(nodes=None):
        return gloo(TRAINS, nodes=nodes or cable.daemons(folder), timeouts=TIMEOUTS, rank_env=cable.rank_env)

    return start


@pytest.fixture
def job(start):
    job = start()
    job.watched(0), job.watched(1)
    job.advance(10)
    return job


@pytest.fixture
def control(start):
    control = start([None, None])
    control.read("training")
    return control


def test_each_side_of_a_split_ends_its_ranks_and_names_the_other(cable, job, control):
    cable.drop()
    assert 0 not in job.statuses()
    left, right = job.verdict("node_lost", [2, 3], on=job.nodes[:1]), job.verdict("node_lost", [0, 1], on=job.nodes[1:])
    assert left["id"] == right["id"]
    assert len(control.running()) == 4
    cable.fix()
    job.verdict("node_lost", [0, 1])


def test_when_only_training_traffic_is_dropped_nobody_is_blamed(cable, job, control):
    cable.drop(sparing=MESH)
    assert "all ranks wait in one collective" in job.assert_ended("hang", [])
    assert len(control.running()) == 4


def test_a_job_outlives_a_cut_between_its_daemons_and_a_later_hang_is_caught(cable, job):
    cable.drop(*MESH)
    for node in job.nodes:
        job.wait(lambda node=node: node.warnings(job, "unwatched"), "the warning")
        job.wait(lambda node=node: "or port 7947 is blocked" in node.troubles(), "the trouble", interval=0.2)
    assert len(job.running()) == 4
    cable.fix()
    job.watched(0), job.watched(1)
    job.touch("hang")
    job.assert_ended("hang", [3])


@pytest.mark.parametrize("protocol", ["udp", "tcp"])
def test_a_blocked_port_is_named_in_the_log_and_in_status_until_it_is_opened(cable, start, protocol):
    cable.drop(f"{protocol} dport 7947")
    job = start()
    expected = f"its {protocol.upper()} port 7947 is blocked"
    node = job.wait(lambda: next((each for each in job.nodes if expected in each.log), None), "the log", interval=0.2)
    assert expected in node.run("status").stdout
    cable.fix()
    job.watched(0), job.watched(1)
    job.wait(lambda: not node.troubles(), "the trouble to clear", interval=0.2)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=lambda how: how.name)
def test_a_daemon_that_is_lost_as_its_rank_pauses_is_no_lost_node_while_its_kernel_answers(gloo, cable, folder, how):
    job = gloo(LOSES_ITS_DAEMON, nodes=cable.daemons(folder), timeouts=TIMEOUTS, rank_env=cable.rank_env)
    lose_daemon_as_a_pause_begins(job, how)
    if how == signal.SIGKILL:
        cable.drop()
        job.verdict("node_lost", [0, 1], on=job.nodes[1:])


# As with NCCL, the ranks keep a connection that they never read, so no error tells them of a peer's end.
CONNECTED = """
    import socket

    if RANK == 0:
        server = socket.create_server(("10.0.0.1", 5000))
        mark("listening")
        connection = server.accept()
    elif RANK == 2:
        wait_for("listening")
        connection = socket.create_connection(("10.0.0.1", 5000))

    def together():
        Path(f"sync-{step}-{RANK}").touch()
        for rank in range(WORLD):
            wait_for(f"sync-{step}-{rank}")

    for step in steps(together=together):
        pass
"""


def test_ranks_that_are_killed_with_their_daemon_are_known_by_their_closed_connections(gloo, cable, folder):
    nodes, timeouts = cable.daemons(folder), TIMEOUTS | {"busy": 600}
    job = gloo(CONNECTED, nodes=nodes, timeouts=timeouts, rank_env=cable.rank_env, env={"TEST_OWN_GROUP": 1})
    job.watched(0), job.watched(1)
    job.advance(10)
    nodes[0].process.kill()
    job.signal(signal.SIGKILL, [0, 1])
    job.verdict("node_lost", [0, 1], on=nodes[1:])
