"""Asking for saves, and reading which saves the ranks of `trainer.save_if_asked` have made."""

import json
import os
import shutil
import sys

from harness.jobs import HERE, SHORT
from harness.sidecars import RUN, Launch
from watchdog.cli.client import ask

# A rank may wait for twice `deadlock` while a save is agreed. That must be ample on a busy machine.
PATIENT = SHORT | {"deadlock": 5, "stall": 2, "grace": 5}


def saves_of(job, rank):
    """Return one rank's saves, each as its step, its reason and whether it was a stop."""
    path = job.folder / f"saves-{rank}"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [(int(step), reason, stop == "True") for step, reason, stop in map(str.split, lines)]


def common_saves(job):
    """Return the job's saves, which must be the same on every rank."""
    saves = [saves_of(job, rank) for rank in range(job.size)]
    assert all(own == saves[0] for own in saves), f"{saves}\n{job.log()}"
    return saves[0]


def training(job):
    """Wait until every rank's daemon sees the whole job, and has seen `should_save()` called. Return the job."""

    def is_ready(socket):
        jobs = [status for status in ask(socket, "status")["jobs"] if status["job"] == job.name]
        return jobs and jobs[0]["can_save"] and jobs[0]["ranks_seen"] == job.size

    sockets = {job.read(f"socket-{rank}") for rank in range(job.size)}
    job.wait(lambda: all(map(is_ready, sockets)), "the daemons to see every rank")
    return job


def ask_to_save(node, job, *flags):
    """Run `meshdog save --json` on a node. Return its JSON, with its exit status and stderr as two more keys."""
    done = node.run("save", job.name, "--json", *flags)
    assert done.stdout, done.stderr
    return json.loads(done.stdout) | {"status": done.returncode, "stderr": done.stderr}


class SavingLaunch(Launch):
    """A job under `meshdog run` whose script has the helpers of `trainer.py`."""

    def __init__(self, folder, body, timeouts=PATIENT, torch=False, size=2, **env):
        super().__init__(folder, body, timeouts, TEST_STALL=timeouts["stall"], TEST_TORCH=int(torch), **env)
        self.size = size
        script = self.folder / "train.py"
        script.write_text("from trainer import *\n" + script.read_text())
        shutil.copy(HERE / "trainer.py", self.folder)

    def start_ranks(self, *flags, **env):
        """Start each rank as a node of its own, with these flags of `meshdog run`, and wait until all train."""
        for rank in range(self.size):
            self.rank(rank, self.size, (*RUN[:-1], *flags, "--", sys.executable, "train.py"), **env)
        return training(self)

    def signal(self, number, node=-1):
        os.kill(self.processes[node].pid, number)
