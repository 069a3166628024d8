"""A daemon that is restarted goes on where the last one stopped."""

import signal
import time

import pytest
from harness.daemons import Daemon
from harness.jobs import SHORT

FAULTS = {
    "asleep": "sleep_for_ever()",
    "stopped": "os.kill(os.getpid(), signal.SIGSTOP)",
    "holding the GIL": "ctypes.PyDLL(None).sleep(3600)",
}


def restart(node, number=signal.SIGKILL):
    node.process.send_signal(number)
    node.restart()


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_hang_is_ended_although_no_daemon_lives_as_long_as_stall(gloo, folder, fault):
    node = Daemon(folder, "node0").ready()
    # The fault repeats, because a daemon continues a rank to take its stack, and may be killed just after that.
    job = gloo(
        f"train(lambda: [{fault} for _ in range(100)])", nodes=[node], timeouts=SHORT | {"stall": 8, "busy": 600}
    )
    job.read("fault")
    for number in (signal.SIGKILL, signal.SIGTERM) * 4:
        deadline = time.monotonic() + 4
        job.wait(lambda deadline=deadline: time.monotonic() > deadline or node.verdicts(job), "the next restart")
        if node.verdicts(job):
            break
        restart(node, number)
    assert node.verdicts(job), node.log
    job.statuses()
    job.verdict("hang", [3])


def test_a_pause_outlasts_a_restart(gloo, folder):
    node = Daemon(folder, "node0").ready()
    job = gloo("train_until_told(lambda: wait_for('wake'))", nodes=[node])
    job.watched()
    assert node.run("pause", job.name).returncode == 0
    job.touch("strike")
    job.read("fault")
    restart(node, signal.SIGTERM)
    job.assert_runs_for(3 * SHORT["stall"])
    assert node.status(job)["state"] == "paused"
    job.touch("finish"), job.touch("wake")
    job.assert_left_alone()


def test_a_job_that_was_suspended_while_no_daemon_ran_is_left_alone(gloo, folder):
    node = Daemon(folder, "node0").ready()
    job = gloo("train_until_told(lambda: wait_for('wake'))", nodes=[node], timeouts=SHORT | {"stall": 12})
    job.watched()
    job.touch("strike")
    job.wait(lambda: node.status(job)["state"] == "waiting", "the pause")
    node.process.terminate()
    node.process.wait()
    job.signal(signal.SIGSTOP)
    time.sleep(12)
    job.signal(signal.SIGCONT)
    node.restart()
    job.assert_runs_for(3.5)
    job.touch("finish"), job.touch("wake")
    job.assert_left_alone()
