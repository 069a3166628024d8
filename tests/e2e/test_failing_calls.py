"""While a daemon's own calls fail, it ends no healthy job. Once they work again, it ends every broken one."""

import contextlib
import errno
import json
import signal
import sys
import threading
import time
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

import pytest
from harness.daemons import MESHDOG, Daemon
from harness.failing_calls import CALLS, FailingCalls, build_library, short_of_descriptors
from harness.jobs import SHORT, Job
from harness.processes import wait_for

from watchdog.cli.client import Failure

OLD_KERNEL = [sys.executable, Path(__file__).parent.parent / "harness/old_kernel.py"]
# A job that is ended in these tests is not ended by one of the long timeouts.
TIMEOUTS = SHORT | {"uneven": 3, "busy": 600, "startup": 600, "teardown": 600}
STALL_S = TIMEOUTS["stall"]
FREEZE_S = 0.6  # A daemon that wakes up late looks again at whether each rank lives.


@dataclass(frozen=True)
class Fault:
    calls: tuple[str, ...] = ()
    error: int = 0  # EMFILE, ENOMEM or EIO at random, if none is given.
    percent: int = 100
    seed: int = 0
    free_descriptors: int | None = None  # In place of failing calls: the kernel's own limit.
    nodes: int = 2
    on_every_node: bool = False  # Otherwise only on the last, which has the last rank of each job.
    kernel: str = "new"

    def __str__(self):
        if self.free_descriptors is not None:
            what = f"{self.free_descriptors}-free-descriptors"
        elif self.percent < 100:
            what = f"{self.percent}-percent-of-all-seed-{self.seed}"
        else:
            what = f"{'+'.join(self.calls)}-{errno.errorcode[self.error]}"
        return f"{what}-on-{self.nodes if self.on_every_node else 1}-of-{self.nodes}-{self.kernel}"


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build_library(tmp_path_factory.mktemp("failing-calls"))


class Cluster:
    """Daemons that are ready for one fault, and their jobs."""

    def __init__(self, folder, library, fault):
        self._folder, self._fault, self._calls = folder, fault, FailingCalls(folder, library)
        command = MESHDOG if fault.kernel == "new" else [*OLD_KERNEL, fault.kernel]
        self.nodes, self._faulty = [], []
        for index in range(fault.nodes):
            is_faulty = fault.on_every_node or index == fault.nodes - 1
            env = self._calls.env if is_faulty else None
            self.nodes.append(Daemon(folder, f"node{index}", self.nodes[:1], command=command, env=env))
            if is_faulty:
                self._faulty.append(self.nodes[-1])
        for node in self.nodes:
            node.ready()

    def start(self, name, body, size):
        return Job(self._folder, self.nodes, body, name=name, size=size, timeouts=TIMEOUTS)

    @contextlib.contextmanager
    def in_fault(self):
        """The fault lasts for the block, and then for three times `stall`."""
        fault = self._fault
        with contextlib.ExitStack() as stack:
            if fault.calls:
                stack.enter_context(self._calls.failing(fault.calls, fault.error, fault.percent, fault.seed))
            else:
                for node in self._faulty:
                    stack.enter_context(short_of_descriptors(node.process.pid, fault.free_descriptors))
            self._freeze_briefly()
            self._ask_in_the_background()
            yield
            time.sleep(3 * STALL_S)
            if fault.calls:
                wait_for(lambda: self._calls.failures, "the daemon to make a call that fails", timeout=15)

    def _freeze_briefly(self):
        for node in self._faulty:
            node.process.send_signal(signal.SIGSTOP)
        time.sleep(FREEZE_S)
        for node in self._faulty:
            node.process.send_signal(signal.SIGCONT)

    def _ask_in_the_background(self):
        """As an operator and Prometheus would. They may get no answer, but they must do no harm."""

        def attempt(ask, question):
            with contextlib.suppress(Failure, OSError, HTTPException):
                ask(question)

        for node in self.nodes:
            for arguments in ((node.ask, "status"), (node.ask, "stacks"), (node.get, "/metrics")):
                threading.Thread(target=attempt, args=arguments, daemon=True).start()

    def sees_every_rank(self, job):
        return all(node.status(job).get("ranks_seen") == job.size for node in self.nodes)

    def wait_until_healthy(self):
        def is_healthy(node):
            with contextlib.suppress(OSError):
                return node.get("/healthz") == "ok\n"

        for node in self.nodes:
            wait_for(lambda node=node: is_healthy(node), lambda node=node: f"/healthz:\n{node.log}", timeout=20)
            assert "meshdog_job_info{" in node.get("/metrics")


def stored_verdicts(node, job):
    incidents = (json.loads(path.read_text()) for path in node.state_dir.glob("incidents/*.json"))
    return [incident for incident in incidents if incident["job"] == job.name and incident["action"] != "warned"]


BEATS_UNTIL = """
    for step in steps(together=None, pace=0.1):
        if os.path.exists({name}):
            break
"""
# The last rank does `work`, with no beat, until it is told to finish. The other rank waits for it.
PAUSE = """
    from contextlib import nullcontext
    warm_up(5)
    with {phase}:
        while LAST and not os.path.exists("finish"):
            {work}
    sync()
    warm_up(3)
"""
READ = "open(sys.executable, 'rb').read(1 << 14), time.sleep(0.05)"
HEALTHY = {
    "beats": BEATS_UNTIL.format(name="'finish'"),
    "one-rank-leaves-with-0": BEATS_UNTIL.format(name="'leave' if LAST else 'finish'"),
    "sleeps-in-a-phase": PAUSE.format(phase="watchdog.phase('upload')", work="time.sleep(0.1)"),
    "computes": PAUSE.format(phase="nullcontext()", work="compute(0.1)"),
    "reads-files": PAUSE.format(phase="nullcontext()", work=READ),
}


@pytest.mark.parametrize(
    "fault",
    [
        Fault(("proc_open",), errno.EMFILE),
        Fault(("proc_open",), errno.ENOMEM, nodes=1, kernel="no-pidfd"),
        Fault(("proc_read",), errno.EIO, kernel="no-exit-status"),
        Fault(("proc_readlink", "proc_stat", "proc_list"), errno.EIO, nodes=1),
        Fault(("pidfd_open",), errno.EMFILE, nodes=1),
        Fault(("accept",), errno.EMFILE),
        Fault(("open", "dup", "socket", "thread"), errno.EMFILE, on_every_node=True),
        Fault(CALLS, percent=20, seed=1, on_every_node=True),
        Fault(CALLS, percent=50, seed=2, kernel="no-pidfd"),
        Fault(free_descriptors=0),
        Fault(free_descriptors=2, nodes=1, kernel="no-pidfd"),
    ],
    ids=str,
)
def test_no_healthy_job_is_ended_during_a_fault_or_after_it(folder, library, fault):
    cluster = Cluster(folder, library, fault)
    jobs = {name: cluster.start(name, body, size=2) for name, body in HEALTHY.items()}
    for job in jobs.values():
        job.watched()

    with cluster.in_fault():
        jobs["one-rank-leaves-with-0"].touch("leave")
        for name in ("beats", "reads-files"):
            jobs[f"late-{name}"] = cluster.start(f"late-{name}", HEALTHY[name], size=2)
            jobs[f"late-{name}"].pid(1)
    cluster.wait_until_healthy()
    time.sleep(2 * STALL_S)  # The first readings after a gap are the likeliest to be misread.

    verdicts = [incident for node in cluster.nodes for job in jobs.values() for incident in node.verdicts(job)]
    assert not verdicts, "\n".join(f"{verdict['job']}: {verdict['summary']}" for verdict in verdicts)
    for name, job in jobs.items():
        if name.startswith("late-"):
            job.wait(lambda job=job: cluster.sees_every_rank(job), f"{name} to be watched", timeout=20)
        job.touch("finish")
    for job in jobs.values():
        job.assert_left_alone()


# The last rank does `failure` once the file `strike` exists, and the others then block as if in a collective.
BROKEN = """
    {prepare}
    for step in steps(together=None, pace=0.1):
        if LAST and step > 3 and os.path.exists("strike"):
            mark(f"fails-at-{{step}}")
        sync()
        if os.path.exists(f"fails-at-{{step}}"):
            if not LAST:
                threading.Event().wait()
            mark("fault")
            {failure}
"""
HANG = BROKEN.format(prepare="", failure="sleep_for_ever()")
RAISE = BROKEN.format(prepare="", failure="raise ValueError('a bad batch')")
KILL = BROKEN.format(prepare="", failure="os.kill(os.getpid(), signal.SIGKILL)")
# Its other ranks need SIGKILL, which falls due during the fault.
STUBBORN = BROKEN.format(prepare="signal.signal(signal.SIGTERM, signal.SIG_IGN)", failure="raise ValueError")
RANKS = 3


def strike(*jobs):
    for job in jobs:
        job.touch("strike")
    for job in jobs:
        job.read("fault")


def assert_ended_everywhere(job, kind):
    job.wait(lambda: not job.running(), f"{job.name} to be ended", timeout=30)
    assert 0 not in job.statuses(), job.log()

    def recorded_alike():
        stored = [stored_verdicts(node, job) for node in job.nodes]
        return all(len(verdicts) == 1 and verdicts[0]["id"] == stored[0][0]["id"] for verdicts in stored)

    job.wait(recorded_alike, f"one verdict on {job.name} on each node's disk", timeout=20)
    for node in job.nodes:
        (verdict,) = stored_verdicts(node, job)
        assert (verdict["kind"], verdict["action"]) == (kind, "killed"), verdict["summary"]
        # With little evidence it may blame nobody, but never a victim.
        assert {culprit["rank"] for culprit in verdict["culprits"]} <= {RANKS - 1}, verdict["summary"]


@pytest.mark.parametrize(
    "fault",
    [
        Fault(("proc_open",), errno.EMFILE, on_every_node=True),
        Fault(("proc_read",), errno.EIO, nodes=1, kernel="no-pidfd"),
        Fault(("proc_readlink", "proc_stat", "proc_list"), errno.ENOMEM, kernel="no-exit-status"),
        Fault(("open", "thread"), errno.EIO),
        Fault(("dup",), errno.EMFILE, nodes=1),
        Fault(("connect",), errno.ENOMEM, on_every_node=True),
        Fault(("accept",), errno.EIO),
        Fault(("pidfd_open", "socket"), errno.EMFILE),
        Fault(CALLS, percent=20, seed=3, on_every_node=True),
        Fault(CALLS, percent=50, seed=4, nodes=1, kernel="no-pidfd"),
        Fault(free_descriptors=0, on_every_node=True),
    ],
    ids=str,
)
def test_every_broken_job_is_ended_and_recorded_once_a_fault_has_passed(folder, library, fault):
    cluster = Cluster(folder, library, fault)
    bodies = {"hangs-before": HANG, "raises-before": STUBBORN, "hangs": HANG, "raises": RAISE, "is-killed": KILL}
    jobs = {name: cluster.start(name, body, RANKS) for name, body in bodies.items()}
    for job in jobs.values():
        job.watched()

    strike(jobs["hangs-before"], jobs["raises-before"])
    with cluster.in_fault():
        jobs["starts-and-hangs"] = cluster.start("starts-and-hangs", HANG, RANKS)
        strike(*jobs.values())

    for name, job in jobs.items():
        assert_ended_everywhere(job, "hang" if "hangs" in name else "crash")
    cluster.wait_until_healthy()
