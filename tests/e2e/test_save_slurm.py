"""examples/save_and_resume.py on real Slurm: it saves, is requeued, and ends with an unbroken run's weights."""

import contextlib
import math
import os
import re
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
from harness.jobs import Job
from harness.saves import PATIENT
from harness.sidecars import BIN, Launch
from harness.slurm import Slurm, needs_slurm

from watchdog.cli.client import ask
from watchdog.common.sockets import UNDER_RUN

pytestmark = needs_slurm
EXAMPLES = Path(__file__).parents[2] / "examples"
TIMEOUTS = PATIENT | {"stall": 60, "busy": 300, "startup": 300}
TORCHRUN = (BIN / "torchrun", "--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=n0:29400")
# Runs the example, and writes a digest of its weights. Slurm's first run waits for the file `go`, and is then so slow
# that it cannot finish.
EXAMPLE = f"""
import hashlib, os, runpy, sys, time, torch, watchdog
from pathlib import Path

def slow_beat(step, beat=watchdog.beat):
    if step == 1:
        Path("run-" + os.environ["SLURMD_NODENAME"]).write_text(os.environ.get("{UNDER_RUN}", ""))
        Path("socket-" + os.environ["SLURMD_NODENAME"]).write_text(os.environ["MESHDOG_SOCKET"])
    while not os.path.exists("go"):
        time.sleep(0.1)
    time.sleep(0.5)
    beat(step)

if "SLURM_JOB_ID" in os.environ and "SLURM_RESTART_COUNT" not in os.environ:
    watchdog.beat = slow_beat
sys.argv[1:] = ["--steps=300"]
runpy.run_path("{EXAMPLES}/save_and_resume.py", run_name="__main__")
if os.environ["RANK"] == "0":
    weights = torch.cat([tensor.flatten() for tensor in torch.load("checkpoints/weights.pt").values()])
    Path("digest").write_text(hashlib.sha256(bytes(weights.view(torch.uint8).tolist())).hexdigest())
"""


@pytest.fixture
def slurm(folder):
    return Slurm(folder)


@pytest.fixture
def unbroken(folder, forks):
    env = {"TEST_OWN_GROUP": 1, "CUDA_VISIBLE_DEVICES": ""}
    return Job(folder, [None], EXAMPLE, forks=forks, size=2, env=env)


def submit(folder, slurm, *launcher):
    """Submit the example, and return its launch once each node's rank waits for the file `go`."""
    (prolog := folder / "prolog").write_text("#!/bin/sh\necho export MESHDOG_STATE_DIR=$PWD/$SLURMD_NODENAME")
    prolog.chmod(0o755)
    env = {"PATH": f"{BIN}:{os.environ['PATH']}", "SLURM_TASK_PROLOG": prolog, "CUDA_VISIBLE_DEVICES": ""}
    env["SQUEUE_STATES"] = "PENDING"  # A user's default, which must not hide the job from meshdog.
    launch = Launch(folder, EXAMPLE, TIMEOUTS, **slurm.env, **env, MESHDOG_JOB=None, MESHDOG_BIND=None)
    sbatch = ["sbatch", "--nodes=2", "--time=10", "--output=log0", EXAMPLES / "requeue.sbatch"]
    launch.start(*slurm.inside, *sbatch, *launcher, "train.py", node="any")
    launch.read("socket-n0"), launch.read("socket-n1")
    return launch


def assert_resumes(launch, slurm, unbroken, why):
    slurm.wait(lambda job: job["Restarts"] != "0" or job["JobState"] != "RUNNING", launch.log)
    slurm.ask("scontrol", "update", "JobId=1", "TimeLimit=10")
    job = slurm.wait(lambda job: job["JobState"] in ("COMPLETED", "FAILED", "TIMEOUT"), launch.log)
    assert (job["JobState"], job["Restarts"]) == ("COMPLETED", "1"), launch.log()
    first, step = re.findall(r"Training from step (\d+)", launch.log())
    expected = ("preempted", f"every rank saved at step {step}, to stop {why}")
    assert [(verdict["kind"], verdict["headline"]) for verdict in launch.verdicts()] == [expected] * 2, launch.log()
    assert int(first) == 0 < int(step) < 299
    assert launch.read("digest") == unbroken.read("digest")


def test_a_job_saves_before_its_time_limit_and_resumes(folder, slurm, unbroken):
    launch = submit(folder, slurm, sys.executable)
    # The shortest limit that leaves ample time, however long the start has taken.
    ran_s = time.time() - time.mktime(time.strptime(slurm.job()["StartTime"], "%Y-%m-%dT%H:%M:%S"))
    slurm.ask("scontrol", "update", "JobId=1", f"TimeLimit={math.ceil((ran_s + 30) / 60)}")
    (launch.folder / "go").touch()
    assert_resumes(launch, slurm, unbroken, "before its time limit")


def test_sigterm_to_one_node_saves_and_a_later_cut_save_is_passed_over(folder, slurm, unbroken):
    launch = submit(folder, slurm, *TORCHRUN)
    (cut := launch.folder / "checkpoints/step-299").mkdir(parents=True)
    (cut / "__0_0.distcp").write_bytes(b"cut short")
    (launch.folder / "go").touch()
    launch.wait(lambda: any(job["can_save"] for job in ask(launch.read("socket-n1"), "status")["jobs"]), "training")
    run = psutil.Process(int(launch.read("run-n1")))
    for process in [run, *run.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):  # Such as the sidecar's squeue.
            process.send_signal(signal.SIGTERM)
    assert_resumes(launch, slurm, unbroken, "after a SIGTERM")
