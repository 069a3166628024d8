"""`meshdog run --restarts` on two nodes whose network is split: the job never runs twice at once."""

import sys

import pytest
from harness.jobs import SHORT
from harness.namespaces import Cable, needs_namespaces
from harness.sidecars import Launch

from watchdog.cli.client import ask

pytestmark = needs_namespaces
# A sidecar that could see the other side's ranks in /proc would know that their node is not lost.
OWN_PIDS = ["unshare", "--pid", "--fork", "--mount-proc"]

# The ranks step together over the cable. As with NCCL, a rank whose peer has gone waits for ever.
# In the first attempt, rank 0 raises once the file `fail` exists. Rank 1 then outlasts SIGTERM until `release` does.
TRAINS = """
    import contextlib, os, signal, socket, time, watchdog

    RANK, RESTART = int(os.environ["RANK"]), int(os.environ["MESHDOG_RESTART_COUNT"])

    def log(event):
        with open("times", "a") as times:
            times.write(f"{event} {RESTART} {RANK} {time.monotonic()}\\n")

    def end(*_):
        if RANK == 1 and os.path.exists("fail"):
            log("held")
            while not os.path.exists("release"):
                time.sleep(0.02)
        log("end")
        os._exit(143)

    def connect():
        if RANK == 0:
            return socket.create_server(("10.0.0.1", 40000 + RESTART)).accept()[0]
        while True:
            try:
                return socket.create_connection(("10.0.0.1", 40000 + RESTART))
            except OSError:
                time.sleep(0.02)

    def exchange():
        with contextlib.suppress(OSError):
            peer.send(b"x")
            return peer.recv(1)

    signal.signal(signal.SIGTERM, end)
    log("start")
    with open(f"socket-{RANK}", "w") as file:
        file.write(os.environ["MESHDOG_SOCKET"])
    peer = connect()
    for step in range(10 if RESTART else 10**9):
        time.sleep(0.03)
        if not exchange():
            time.sleep(3600)
        watchdog.beat(step)
        if RANK == 0 and not RESTART and os.path.exists("fail"):
            log("end")
            raise ValueError("a bad batch")
    log("end")
    watchdog.done()
"""


@pytest.fixture
def cable(folder):
    return Cable()


def start(folder, cable, node_lost):
    """Return a job that trains, once each sidecar sees both ranks. Only a lost node or an exception can end it."""
    timeouts = SHORT | {"node_lost": node_lost} | dict.fromkeys(("stall", "uneven", "busy", "startup", "grace"), 300)
    timeouts["external"] = node_lost  # Unlike a wait in a collective, one in `recv()` may be for a service.
    launch = Launch(folder, TRAINS, timeouts, MESHDOG_BIND=None)
    for rank in range(2):
        command = [*cable.meshdog(rank, OWN_PIDS), "run", "--restarts", 2, "--", sys.executable, "train.py"]
        launch.rank(rank, command=command, MASTER_ADDR="10.0.0.1")

    def sees_both(rank):
        jobs = ask(launch.read(f"socket-{rank}"), "status")["jobs"]
        return any(job.get("ranks_seen") == 2 and (job["step"] or 0) > 10 for job in jobs)

    launch.wait(lambda: sees_both(0) and sees_both(1), "the sidecars to meet")
    return launch


def times(launch, event):
    """Return when this event happened, by restart and rank."""
    lines = (line.split() for line in launch.read("times").splitlines())
    return {(int(restart), int(rank)): float(at) for name, restart, rank, at in lines if name == event}


def split_after_the_verdict(launch, cable):
    (launch.folder / "fail").touch()
    launch.wait(lambda: times(launch, "held"), "the verdict to reach rank 1")
    cable.drop("meta l4proto tcp", "meta l4proto udp")


def assert_no_restart(launch):
    assert launch.statuses() == [75, 75], launch.log()
    assert times(launch, "start").keys() == times(launch, "end").keys() == {(0, 0), (0, 1)}


def test_neither_side_of_a_split_during_training_restarts(folder, cable):
    launch = start(folder, cable, node_lost=2)
    cable.drop()
    assert_no_restart(launch)
    steps = [(verdict["kind"], verdict["next_step"]["silent_nodes"]) for verdict in launch.verdicts()]
    assert steps == [("node_lost", ["node1"]), ("node_lost", ["node0"])]


def test_a_leader_that_is_cut_off_after_the_verdict_does_not_restart_beside_a_rank_that_lives(folder, cable):
    launch = start(folder, cable, node_lost=10)
    split_after_the_verdict(launch, cable)
    launch.wait(lambda: launch.processes[0].poll() is not None or len(times(launch, "start")) > 2, "the leader")
    assert (len(times(launch, "start")), times(launch, "end").keys()) == (2, {(0, 0)}), launch.log()
    (launch.folder / "release").touch()
    assert_no_restart(launch)
    for side in range(2):
        assert f"node{1 - side} did not agree to a restart" in launch.log(side)
    assert [(verdict["fault_of"], verdict["next_step"]["exclude"]) for verdict in launch.verdicts()] == [
        ("code", [])
    ] * 2


def test_a_job_restarts_once_a_split_after_the_verdict_has_healed(folder, cable):
    launch = start(folder, cable, node_lost=300)
    split_after_the_verdict(launch, cable)
    (launch.folder / "release").touch()
    launch.wait(lambda: (0, 1) in times(launch, "end"), "rank 1 to end")
    before = cable.dropped(0)[0]
    launch.wait(lambda: cable.dropped(0)[0] >= before + 8, "some votes to be lost")
    assert len(times(launch, "start")) == 2, launch.log()
    cable.fix()
    assert launch.statuses() == [0, 0], launch.log()
    started, ended = times(launch, "start"), times(launch, "end")
    assert started.keys() == ended.keys() == {(0, 0), (0, 1), (1, 0), (1, 1)}
    assert max(ended[0, 0], ended[0, 1]) < min(started[1, 0], started[1, 1])
