"""Jobs under `meshdog run --restarts`, whose ranks record each start and fail as the test tells them to."""

import contextlib
import json
import sys
import textwrap

import psutil

from harness.daemons import MESHDOG, meshdog
from harness.jobs import SHORT
from harness.processes import clean_env
from harness.sidecars import BIN, Launch

# No timeout that a busy machine could reach, so that only the failures that a test causes end an attempt.
PATIENT = SHORT | {"stall": 120, "uneven": 120, "busy": 120, "startup": 120, "deadlock": 5}
PYTHON = (sys.executable, "train.py")
PRELUDE = """
import json, os, signal, subprocess, sys, time
RANK = int(os.environ.get("RANK") or os.environ.get("OMPI_COMM_WORLD_RANK") or 0)
COUNT = int(os.environ["MESHDOG_RESTART_COUNT"])
SIZE = int(os.environ.get("WORLD_SIZE") or os.environ.get("OMPI_COMM_WORLD_SIZE") or 1)
with open("starts", "a") as file:
    file.write(json.dumps({"rank": RANK, "count": COUNT, "pid": os.getpid(), "time": time.time()}) + "\\n")

def write(name, text="x"):
    with open(f"{name}.{os.getpid()}", "w") as file:
        file.write(str(text))
    os.replace(file.name, name)

def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.02)

def all_are_seen():
    '''Return whether every rank's sidecar has seen the whole job train, since the last rank's latest start.'''
    from watchdog.cli.client import ask
    attempt = str(open("starts").read().count(f'"rank": {SIZE - 1},'))
    for job in ask(os.environ["MESHDOG_SOCKET"], "status")["jobs"]:
        pids = [rank["pid"] for node in job["node_details"] for rank in node["ranks"]]
        if job["ranks_seen"] == SIZE and job["step"] and os.getpid() in pids:
            write(f"trains-{RANK}-{COUNT}", attempt)
    paths = [f"trains-{rank}-{COUNT}" for rank in range(SIZE)]
    return all(os.path.exists(path) and open(path).read() == attempt for path in paths)

def train(until=lambda: False):
    '''Beat until `until()`, but at least until all ranks are seen.'''
    import watchdog
    step, seen = 0, False
    while not (seen and until()):
        watchdog.beat(step := min(step + 1, 5))  # So that no attempt gets further than another.
        time.sleep(0.03)
        seen = seen or (step == 5 and all_are_seen())

def run(fault, fails=COUNT == 0, rank=1):
    '''In an attempt that `fails`, one rank calls `fault` and the rest train on. In any other, all finish.'''
    train(lambda: not fails or RANK == rank)
    if fails:
        fault()
        time.sleep(3600)
    write(f"finished-{RANK}")

def die():
    os.kill(os.getpid(), signal.SIGKILL)
"""


def run_with(restarts, *flags, program=MESHDOG):
    return (*program, "run", f"--restarts={restarts}", *flags, "--")


class RestartingLaunch(Launch):
    """A job whose script has the helpers of `PRELUDE`."""

    def __init__(self, folder, body, timeouts=PATIENT, **env):
        super().__init__(folder, PRELUDE + textwrap.dedent(body), timeouts, **env)

    def ranks(self, *restarts, command=PYTHON, **env):
        """Start one node with one rank for each of these values of `--restarts`."""
        for rank, allowed in enumerate(restarts):
            self.rank(rank, len(restarts), (*run_with(allowed), *command), **env)
        return self

    def torchruns(self, restarts, *flags):
        """Start one node with one rank under torchrun for each of these lists of flags."""
        for index, own in enumerate(flags):
            place = [f"--nnodes={len(flags)}", f"--node-rank={index}", f"--master-port={self.port}"]
            self.start(*run_with(restarts), BIN / "torchrun", *place, *own, "train.py")
        return self

    def starts(self, rank=None):
        path = self.folder / "starts"
        starts = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else [])
        return [start for start in starts if rank in (None, start["rank"])]

    def counts(self, rank):
        """Return the MESHDOG_RESTART_COUNT of each start of this rank."""
        return [start["count"] for start in self.starts(rank)]

    def touch(self, name):
        (self.folder / name).write_text("x")

    def supervisor(self, index):
        return psutil.Process(self.processes[index].pid)

    def sidecar(self, index):
        return next(child for child in self.supervisor(index).children() if "serve_run" in " ".join(child.cmdline()))

    def signal_all(self, index, number):
        """Signal every process of a node, as a scheduler does."""
        for process in (supervisor := self.supervisor(index), *supervisor.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def meshdog(self, *arguments):
        return meshdog(*arguments, env=clean_env(**self.env))

    def status(self):
        """Return the job as `meshdog status` shows it, or {}."""
        done = self.meshdog("status", "--json")
        jobs = json.loads(done.stdout)["jobs"] if done.returncode == 0 else []
        return next((job for job in jobs if job["job"] == self.name), {})

    def next_steps(self, node="node0"):
        """Return what followed each of a node's verdicts, oldest first."""
        verdicts = sorted((verdict for verdict in self.verdicts() if verdict["node"] == node), key=_order)
        return [verdict["next_step"] for verdict in verdicts]

    def assert_ran(self, counts, statuses, actions, ranks=2):
        """Assert how often each rank started, how each node exited, and what followed the first node's verdicts."""
        assert self.statuses() == statuses, self.log()
        assert [self.counts(rank) for rank in range(ranks)] == [counts] * ranks, self.log()
        assert [step["action"] for step in self.next_steps()] == actions, self.log()
        assert "internal error" not in self.log()
        if not any(statuses):
            assert len(list(self.folder.glob("finished-*"))) == ranks, self.log()

    def assert_restarted_once(self, ranks=2):
        self.assert_ran([0, 1], [0] * len(self.processes), ["restart"], ranks)


def _order(verdict):
    return verdict["time"]
