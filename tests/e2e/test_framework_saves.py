"""Saving on request through the Lightning and Transformers callbacks."""

import importlib.util
import json
import os
import signal
import subprocess
import sys

import pytest
from harness.daemons import meshdog
from harness.framework_jobs import SCRIPTS, FrameworkJob
from harness.processes import clean_env
from harness.saves import training

frameworks = pytest.mark.parametrize(
    "framework",
    [
        pytest.param(name, marks=pytest.mark.skipif(not importlib.util.find_spec(name), reason=f"needs {name}"))
        for name in ("lightning", "transformers")
    ],
)


@frameworks
@pytest.mark.timeout(600)  # Two jobs, one after the other.
def test_a_job_that_is_saved_and_then_preempted_resumes_to_the_weights_of_an_unbroken_run(folder, framework):
    checkpoints = folder / "checkpoints"
    job = training(FrameworkJob(folder, framework, checkpoints, "--step-s=0.05").start_ranks())
    done = meshdog("save", "--json", env=clean_env(MESHDOG_SOCKET=job.read("socket-1")))
    assert done.returncode == 0, done.stderr + job.log()
    saved = json.loads(done.stdout)["step"]
    assert len(os.listdir(checkpoints)) == 1
    job.wait(lambda: job.recorded("steps", 1)[-1] > saved + 13, "training to go on into another epoch")

    job.processes[1].send_signal(signal.SIGTERM)
    stopped = job.assert_ended("preempted", [])["last_save"]["step"]
    assert job.recorded("saves", 0) == job.recorded("saves", 1) == [saved, stopped]
    assert job.recorded("steps", 0)[-1] == job.recorded("steps", 1)[-1] == stopped
    assert "Traceback" not in job.log()
    if framework == "lightning":
        assert os.listdir(checkpoints) == ["last-meshdog.ckpt"]
    else:
        assert os.listdir(checkpoints) == [f"checkpoint-{stopped}"]
        assert job.recorded("on-save", 0) == [saved, stopped]  # That callback comes after meshdog's.

    resumed = FrameworkJob(folder, framework, checkpoints, f"--steps={stopped + 15}", "--compare").start_ranks()
    assert resumed.statuses() == [0, 0], resumed.log()
    assert resumed.recorded("steps", 0) == [*range(stopped + 1, stopped + 16), *range(1, stopped + 16)]
    assert len(resumed.digests("weights") | resumed.digests("unbroken")) == 1
    assert (resumed.verdicts(), resumed.recorded("saves", 0)) == ([], [])


@frameworks
def test_the_callback_in_one_process(folder, framework):
    """The checks run in a child, because they import the framework and start a hook."""
    command = [sys.executable, "-m", "pytest", "-qx", "--noconftest", "-pno:cacheprovider", f"--basetemp={folder}/tmp"]
    env = clean_env(HF_HUB_OFFLINE=1, MESHDOG_SOCKET=folder / "none", PYTEST_DISABLE_PLUGIN_AUTOLOAD=1)
    done = subprocess.run([*command, SCRIPTS / f"check_{framework}.py"], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
