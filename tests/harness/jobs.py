"""Training jobs across the pretended nodes, and what the tests expect of them."""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from harness.processes import Child, clean_env, free_port, is_running, wait_for
from watchdog.cli.client import Failure

HERE = Path(__file__).parent
SHORT = {"stall": 1, "deadlock": 1, "uneven": 2, "busy": 60, "startup": 60, "teardown": 30, "grace": 1}
UNTIL_TOLD = """
    for step in steps(together=None):
        if os.path.exists("finish"):
            break
"""
_numbers = itertools.count()


class ForkServer:
    def __init__(self, python=sys.executable, env=None, imports=()):
        command = [python, HERE / "fork_server.py", *imports]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=clean_env(**env or {})
        )

    def start(self, script, cwd, env, log):
        request = {"script": str(script), "cwd": str(cwd), "env": env, "log": str(log)}
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return Child(int(self._process.stdout.readline()))


class Job:
    """Ranks are dealt to the nodes in order. A node that is None has no daemon."""

    python = sys.executable

    def __init__(
        self, folder, nodes, body, *, forks=None, size=4, name=None, port=None, timeouts=SHORT, env=None, **launch
    ):
        self.nodes, self.size, self._forks = nodes, size, forks
        self.folder = folder / f"job{next(_numbers)}"
        self.name, self.port = name or self.folder.name, port or free_port()
        self.folder.mkdir()
        self.folder.chmod(0o777)
        self._prepare_folder()
        (self.folder / "train.py").write_text("from trainer import *\n" + textwrap.dedent(body))
        limits = {f"MESHDOG_TIMEOUT_{key.upper()}": value for key, value in timeouts.items()}
        common = {"MESHDOG_JOB": self.name, "TEST_STALL": timeouts.get("stall", 120), "TEST_TORCH": int(bool(forks))}
        self._env = {key: str(value) for key, value in (limits | common | (env or {})).items()}
        self.processes = []
        self.start(**launch)

    def _prepare_folder(self):
        shutil.copy(HERE / "trainer.py", self.folder)

    def node_index(self, rank):
        return rank * len(self.nodes) // self.size

    def _node_env(self, index):
        node = self.nodes[index]
        return self._env | ({"MESHDOG_SOCKET": node.socket} if node else {"MESHDOG_DISABLE": "1"})

    def _rank_env(self, rank):
        return {"RANK": rank, "WORLD_SIZE": self.size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": self.port}

    def start(self, ranks=None, torchrun=None, python=(sys.executable,), rank_env=lambda rank: {}):
        if torchrun is not None:
            self.processes += [self.torchrun(index, torchrun) for index in range(len(self.nodes))]
            return
        for rank in range(self.size) if ranks is None else ranks:
            index = self.node_index(rank)
            place = self._rank_env(rank) | rank_env(rank)
            env = self._node_env(index) | {key: str(value) for key, value in place.items()}
            if self._forks:
                self.processes.append(self._forks.start("train.py", self.folder, env, self.folder / f"log{index}"))
            else:
                self.processes.append(self._popen([*python, "train.py"], index, env))

    def torchrun(self, index, flags):
        command = [self.python, "-m", "torch.distributed.run", f"--nnodes={len(self.nodes)}"]
        command += [f"--node-rank={index}", f"--nproc-per-node={self.size // len(self.nodes)}"]
        command += ["--master-addr=127.0.0.1", f"--master-port={self.port}", *flags, "train.py"]
        return self._popen(command, index, self._node_env(index) | {"TMPDIR": self.folder})

    def _popen(self, command, index, env):
        with open(self.folder / f"log{index}", "ab") as log:
            return subprocess.Popen(
                command, cwd=self.folder, env=clean_env(**env), stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def log(self, index=None):
        pattern = "log*" if index is None else f"log{index}"
        return "".join(path.read_text(errors="replace") for path in sorted(self.folder.glob(pattern)))

    def wait(self, condition, what, **options):
        return wait_for(condition, lambda: f"{what}; the job's output:\n{self.log()}", **options)

    def read(self, name):
        path = self.folder / name
        return self.wait(lambda: path.exists() and path.read_text(), name)

    def touch(self, name):
        (self.folder / name).touch()

    def pid(self, rank):
        return int(self.read(f"pid-{rank}"))

    def signal(self, number, ranks=None):
        for rank in range(self.size) if ranks is None else ranks:
            os.kill(self.pid(rank), number)

    def running(self):
        return [process for process in self.processes if process.poll() is None]

    def statuses(self):
        wait_for(lambda: not self.running(), lambda: f"the job to end; {self._summaries()}; its output:\n{self.log()}")
        self.ended_at = time.monotonic()
        return [process.returncode for process in self.processes]

    def _summaries(self):
        """What the daemons that still answer make of the job."""
        statuses = []
        for node in filter(None, self.nodes):
            with contextlib.suppress(Failure):
                statuses.append(node.status(self))
        return [{key: status.get(key) for key in ("summary", "budget", "ranks_seen")} for status in statuses]

    def watched(self, node=0):
        """Wait until a node sees every rank at work."""

        def seen():
            status = self.nodes[node].status(self)
            return status.get("ranks_seen") == self.size and status["step"] is not None and status

        return self.wait(seen, "all ranks to be seen", interval=0.05)

    def advance(self, steps, node=0):
        """Wait until a node has seen the job take this many more steps."""
        goal = self.wait(lambda: self.nodes[node].status(self).get("step"), "a step") + steps
        self.wait(lambda: (self.nodes[node].status(self).get("step") or 0) >= goal, "more steps", interval=0.1)

    def verdict(self, kind, culprits, number=0, on=None):
        """The verdict, once every node has settled on this one."""
        nodes = [node for node in on or self.nodes if node]
        self.wait(lambda: any(len(node.verdicts(self)) > number for node in nodes), "a verdict")
        expected = [{"rank": rank, "node": self._blamed_node(rank)} for rank in culprits]
        found = []

        def settled():
            found[:] = [(node.verdicts(self)[number:] or [{}])[0] for node in nodes]
            alike = all(each.get(key) == found[0].get(key) for each in found for key in ("id", "summary", "notes"))
            return alike and all((each.get("kind"), each.get("culprits")) == (kind, expected) for each in found)

        wait_for(settled, lambda: f"{kind} blaming {culprits}, but got {found}\n{self.log()}", timeout=10)
        return found[0]

    def _blamed_node(self, rank):
        started = (self.folder / f"pid-{rank}").exists()
        return self.nodes[self.node_index(rank)].name if started else None

    def assert_ended(self, kind, culprits):
        """Returns all that the report says, as text."""
        statuses = self.statuses()
        incident = self.verdict(kind, culprits)
        assert incident["action"] == "killed"
        assert 0 not in [status for rank, status in enumerate(statuses) if rank not in culprits], statuses
        for index in range(len(self.nodes)):
            assert f"meshdog: ending job {self.name}: " in self.log(index), self.log()
        if (self.folder / "keeper").exists():
            self.wait(lambda: not is_running(int(self.read("keeper"))), "the orphan to be ended")
        return "\n".join([incident["summary"], *incident["notes"], incident["advice"]])

    def assert_left_alone(self, statuses=None):
        assert self.statuses() == (statuses or [0] * len(self.processes)), self.log()
        for node in filter(None, self.nodes):
            assert f"watching job {self.name} " in node.log
            assert node.verdicts(self) == [], node.log

    def assert_runs_for(self, seconds):
        time.sleep(seconds)
        assert self.running() == self.processes, self.log()

    def assert_outlives(self, watched):
        """As a control: this copy has no watchdog, and is still there well after the other was ended."""
        lasted = watched.ended_at - float(watched.read("fault"))
        until = float(self.read("fault")) + lasted + 0.5
        self.wait(lambda: time.monotonic() > until or not self.running(), "the control")
        assert self.running(), f"the job ends even without meshdog:\n{self.log()}"
