"""Ranks in network namespaces and cgroups of their own, under one daemon on the host."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from harness.jobs import SHORT, UNTIL_TOLD
from harness.namespaces import Island, needs_namespaces

pytestmark = needs_namespaces
LONG = 3 * SHORT["stall"] + 0.5
# It sends 40 kB a second to whoever connects, and to itself.
STREAM = """
import socket, threading, time
def send(connection):
    while True:
        connection.sendall(b"x" * 4096)
        time.sleep(0.1)
def drain(connection):
    while connection.recv(65536):
        pass
server = socket.create_server(("127.0.0.1", 8000))
threading.Thread(target=drain, args=(socket.create_connection(("127.0.0.1", 8000)),)).start()
print(flush=True)
while True:
    threading.Thread(target=send, args=(server.accept()[0],)).start()
"""


def test_two_containers_jobs_on_the_same_loopback_port_are_two_jobs(plain, folder, nodes):
    pythons = [[*Island(folder, name).inside, sys.executable] for name in "ab"]
    alike = {"nodes": nodes[:1], "size": 2, "name": f"{folder.name}-alike", "port": 29500, "ranks": []}
    healthy = plain(UNTIL_TOLD, **alike)
    broken = plain("for step in steps(together=None): LAST and os.path.exists('strike') and 1 / 0", **alike)

    def ranks_seen():
        return [each["ranks_seen"] for each in nodes[0].ask("status")["jobs"] if each["job"] == healthy.name]

    for count, (side, rank) in enumerate([(0, 0), (1, 1), (1, 0), (0, 1)], 1):
        [healthy, broken][side].start(ranks=[rank], python=pythons[side])
        healthy.wait(lambda count=count: sum(ranks_seen()) == count, "the rank to be watched", timeout=20)
    assert ranks_seen() == [2, 2]
    broken.touch("strike")
    broken.assert_ended("crash", [1])
    healthy.touch("finish")
    assert healthy.statuses() == [0, 0]


@pytest.fixture
def noisy_python(folder):
    """The command of a Python in a namespace where a stranger's traffic flows."""
    python = [*Island(folder, "noisy").inside, sys.executable]
    assert subprocess.Popen([*python, "-c", STREAM], stdout=subprocess.PIPE).stdout.readline()
    return python


def test_a_strangers_traffic_in_the_ranks_namespace_does_not_hide_a_hang(plain, nodes, noisy_python):
    job = plain("train(sleep_for_ever)", nodes=nodes[:1], python=noisy_python, timeouts=SHORT | {"busy": 600})
    assert "rank 3 is idle" in job.assert_ended("hang", [3])


def test_a_ranks_own_download_in_its_namespace_is_work(plain, nodes, noisy_python):
    body = """
        import socket
        for step in steps(20):
            if faulty(step):
                with socket.create_connection(("127.0.0.1", 8000)) as link:
                    for _ in range(int(LONG * 10)):
                        link.recv(4096)
    """
    plain(body, nodes=nodes[:1], python=noisy_python, timeouts=SHORT | {"external": 1}).assert_left_alone()


FREEZERS = [
    ("/sys/fs/cgroup/freezer", "freezer", "freezer.state", "FROZEN", "THAWED"),
    ("/sys/fs/cgroup/unified", "", "cgroup.freeze", "1", "0"),
    ("/sys/fs/cgroup", "", "cgroup.freeze", "1", "0"),
]


@pytest.fixture
def freezers():
    """One context manager that freezes pids, for each kind of freezer that the machine has."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())

    @contextlib.contextmanager
    def frozen(parent, switch, on, off, pids):
        (group := parent / f"meshdog-test-{os.getpid()}").mkdir()
        try:
            for pid in pids:
                (group / "cgroup.procs").write_text(str(pid))
            (group / switch).write_text(on)
            yield
        finally:
            (group / switch).write_text(off)
            for pid in (group / "cgroup.procs").read_text().split():
                (parent / "cgroup.procs").write_text(pid)
            group.rmdir()

    parents = [(Path(root + own[name]), rest) for root, name, *rest in FREEZERS if name in own]
    usable = [(parent, *rest) for parent, rest in parents if os.access(parent / "cgroup.procs", os.W_OK)]
    if not usable:
        pytest.skip("needs a cgroup that can have children")
    return [lambda pids, each=each: frozen(*each, pids) for each in usable]


def test_a_job_in_a_frozen_cgroup_is_suspended_and_not_hung(freezers, gloo):
    job = gloo("train_until_told()")
    for frozen in freezers:
        job.advance(5)
        with frozen([job.pid(rank) for rank in range(4)]):
            job.wait(lambda: job.nodes[0].status(job)["state"] == "held", "the hold", timeout=10)
            time.sleep(LONG)
    job.touch("finish")
    job.assert_left_alone()
