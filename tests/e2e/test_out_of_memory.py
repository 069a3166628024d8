"""A container runs out of memory, and `meshdog run` is killed with its ranks, as on Kubernetes."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
from harness.cgroups import memory_cgroup
from harness.daemons import meshdog
from harness.jobs import SHORT
from harness.last_release import last_release
from harness.namespaces import Cable, needs_namespaces
from harness.sidecars import Launch

from watchdog.cli.client import ask
from watchdog.core.failures import Failure
from watchdog.core.mesh import packets, wire
from watchdog.core.samples import Activity, Memory, NodeStatus
from watchdog.core.verdicts import AttemptId, Finding, Kind, Verdict

pytestmark = needs_namespaces
OWN_PIDS = ["unshare", "--pid", "--fork", "--mount-proc"]

# Rank 1 takes memory up to the share of its limit that the file `share` gives.
# Without gloo, the ranks do as NCCL's do: they also keep an idle connection, and wait for ever for a dead peer.
TRAINS = """
    import contextlib, itertools, os, socket, time, watchdog
    from pathlib import Path
    from collectors.memory import find_limit, read_use

    RANK, held = int(os.environ["RANK"]), []

    def fill():
        share = float(Path("share").read_text())
        limit = find_limit(os.environ["COUNTER"])
        while RANK == 1 and (memory := read_use(limit)).used_bytes < share * memory.limit_bytes:
            held.append(b"x" * 2**22)

    def connect(port):
        if RANK == 0:
            return socket.create_server(("10.0.0.1", port)).accept()[0]
        while True:
            with contextlib.suppress(OSError):
                return socket.create_connection(("10.0.0.1", port))
            time.sleep(0.02)

    if os.environ["BACKEND"] == "gloo":
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        exchange = lambda: dist.all_reduce(torch.ones(1))
    else:
        peer, idle = connect(20000), connect(20001)
        def exchange():
            with contextlib.suppress(OSError):
                if peer.send(b"x") and peer.recv(1):
                    return
            time.sleep(3600)

    Path(f"socket-{RANK}").write_text(os.environ["MESHDOG_SOCKET"])
    for step in itertools.count():
        fill()
        time.sleep(3600 if RANK == 1 and Path("stall").exists() else 0.03)
        exchange()
        watchdog.beat(step)
"""


class Pods:
    """A job of two nodes, of which the second is a container with a memory limit."""

    def __init__(self, folder, cgroup, share, backend="sockets"):
        self.cable, self.cgroup = Cable(), cgroup
        timeouts = SHORT | dict.fromkeys(("stall", "uneven", "busy", "startup"), 300) | {"node_lost": 2, "external": 2}
        variables = {"COUNTER": cgroup.counter, "BACKEND": backend, "GLOO_SOCKET_IFNAME": "wire"}
        self.launch = launch = Launch(folder, TRAINS, timeouts, MESHDOG_BIND=None, **variables)
        self.use(share)
        cgroup.kill_as_a_whole()
        for rank, wrapper in enumerate([OWN_PIDS, [*cgroup.inside, *OWN_PIDS]]):
            command = [*self.cable.meshdog(rank, wrapper), "run", "--restarts", 2, "--", sys.executable, "train.py"]
            launch.rank(rank, command=command, MASTER_ADDR="10.0.0.1")
        self.advance(20)

    def use(self, share):
        (new := self.launch.folder / "new").write_text(str(share))
        new.replace(self.launch.folder / "share")

    def advance(self, steps):
        """Wait until the first node has seen both ranks, and then this many more steps."""

        def step():
            jobs = ask(self.launch.read("socket-0"), "status")["jobs"]
            return max((job["step"] or 0 for job in jobs if job.get("ranks_seen") == 2), default=0)

        first = self.launch.wait(step, "the sidecars to meet")
        self.launch.wait(lambda: step() >= first + steps, "more steps")

    def run_out(self):
        """Only for gloo. A rank may stall at its limit, and then a peer that is in no collective waits for `busy`."""
        self.use(2)
        self.cgroup.wait_for_kill()

    def verdict(self):
        """Return the first node's verdict, once it has exited without a restart, and the nodes that it suspects."""
        assert self.launch.statuses()[0] == 75, self.launch.log()
        [verdict] = self.launch.verdicts()
        assert verdict["culprits"] == [{"rank": 1, "node": "node1"}], self.launch.log()
        assert verdict["next_step"]["silent_nodes"] == ["node1"]
        return verdict, meshdog("nodes", "--exclude", "--state-dir", self.launch.folder / "node0").stdout.strip()

    def assert_out_of_memory(self):
        verdict, suspects = self.verdict()
        assert (verdict["kind"], verdict["severity"], verdict["fault_of"]) == ("crash", "info", "code"), verdict
        assert (verdict["next_step"]["action"], verdict["next_step"]["exclude"], suspects) == ("exit", [], "")
        assert "for being out of memory" in verdict["summary"]
        assert "of its 600 MiB of host memory" in json.dumps(verdict)


@pytest.fixture
def cgroup(folder):
    with memory_cgroup(600 * 2**20) as cgroup:
        yield cgroup


def test_a_pod_whose_network_stays_is_out_of_memory(folder, cgroup):
    pods = Pods(folder, cgroup, share=0.92, backend="gloo")
    pods.run_out()
    pods.assert_out_of_memory()


def test_a_pod_that_stalls_at_its_limit_before_the_kill_is_out_of_memory(folder, cgroup):
    pods = Pods(folder, cgroup, share=0.92, backend="gloo")
    (pods.launch.folder / "stall").touch()
    time.sleep(2)  # The rank crawls, while the kernel looks for pages to drop.
    for pid in cgroup.pids():
        os.kill(pid, signal.SIGSTOP)
    time.sleep(3)  # Now its daemon does too.
    cgroup.kill()
    pods.assert_out_of_memory()


def test_a_pod_whose_network_goes_once_its_processes_have_is_out_of_memory(folder, cgroup):
    pods = Pods(folder, cgroup, share=0.92)
    cgroup.kill()
    pods.cable.drop()
    pods.assert_out_of_memory()


def test_a_pod_whose_memory_was_rising_is_out_of_memory_even_if_nothing_more_comes_from_it(folder, cgroup):
    pods = Pods(folder, cgroup, share=0.3)
    pods.use(0.92)
    pods.advance(30)
    pods.cable.drop()
    cgroup.kill()
    pods.assert_out_of_memory()


def test_a_node_that_loses_power_while_near_its_limit_is_lost(folder, cgroup):
    pods = Pods(folder, cgroup, share=0.92)
    pods.cable.drop()
    cgroup.kill()
    verdict, suspects = pods.verdict()
    assert (verdict["kind"], verdict["severity"], verdict["fault_of"]) == ("node_lost", "critical", "node")
    assert (verdict["next_step"]["exclude"], suspects) == (["node1"], "node1")
    assert "of its 600 MiB of host memory" in json.dumps(verdict)


def test_the_last_release_reads_gossip_that_has_the_memory_and_such_a_verdict(tmp_path_factory):
    attempt, status = AttemptId(1, "b"), NodeStatus(Activity.MOVING, memory=Memory(9, 10, True, True))
    verdict = Verdict(attempt, "a", Finding(Kind.CRASH, "killed", failure=Failure(daemon_killed=True)))
    message = wire.Gossip("job", wire.Member("a", 1, "node"), "to", 1, 0, attempt, status=status, verdict=verdict)
    reads = f"""{last_release(tmp_path_factory).use_in_python}
import msgspec
from watchdog.core import wire
message = wire.unseal({packets.seal(message, [b"key"])}, wire.Gossip, [b"key"])
print(msgspec.structs.astuple(message.pulse)[0].name, message.verdict.finding.headline)"""
    assert subprocess.check_output([sys.executable, "-c", reads], text=True) == "MOVING killed\n"
