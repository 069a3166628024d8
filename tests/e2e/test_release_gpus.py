"""`meshdog release-gpus`: the daemon closes NVML for a while, so that a GPU can be reset."""

import json
import subprocess

import psutil
from harness.hardware import take_gpus
from harness.jobs import UNTIL_TOLD
from harness.processes import wait_for
from harness.users import as_user, needs_other_users


def nvml_processes(machine):
    return psutil.Process(machine.daemon.process.pid).children()


def health(machine):
    return [gpu["healthy"] for gpu in machine.status()["gpus"] if gpu.get("uuid")]


def test_nvml_is_closed_for_the_reset_that_the_advice_asks_for_and_then_opened_again(machine):
    machine.gpu(1, recovery=1)
    machine.start().ready()
    assert "meshdog release-gpus" in machine.warning("needs a reset")["advice"]
    assert "released for 10m" in machine.daemon.run("release-gpus").stdout
    assert (nvml_processes(machine), health(machine)) == ([], [])
    assert "released" in machine.collector("nvml")["detail"]
    machine.gpu(1, recovery=0)
    assert machine.daemon.run("release-gpus", "--for", "0").returncode == 0
    wait_for(lambda: health(machine) == [True] * 3, machine.status)
    machine.warning("needs a reset", resolved=True)
    assert len(machine.warnings()) == 1


def test_a_release_waits_for_jobs_to_be_paused_and_expires(machine, plain):
    job = take_gpus(plain(UNTIL_TOLD, nodes=[machine.start().ready().daemon], size=1), [machine])
    [first] = nvml_processes(machine)
    refused = machine.daemon.run("release-gpus", "--for", "1s")
    assert (refused.returncode, "meshdog pause" in refused.stderr, nvml_processes(machine)) == (1, True, [first])
    assert machine.daemon.run("pause", job.name).returncode == 0
    assert machine.daemon.run("release-gpus", "--for", "1s").returncode == 0
    assert not first.is_running()
    wait_for(lambda: health(machine) == [True] * 3, machine.status)
    job.touch("finish")
    job.assert_left_alone()


def test_a_release_fails_while_a_call_hangs_and_starts_no_second_process(machine):
    machine.start().ready()
    [first] = nvml_processes(machine)
    machine.gpu(0, hang="")
    machine.warning("does not answer")
    assert "still open" in machine.daemon.run("release-gpus", "--for", "1s").stderr
    assert nvml_processes(machine) == [first]
    machine.gpu(0, hang=None)
    wait_for(lambda: health(machine) == [True] * 3, machine.status)


@needs_other_users
def test_another_user_may_not_release_the_gpus(machine):
    machine.start().ready()
    script = (
        "import socket, sys; s = socket.socket(socket.AF_UNIX); s.connect(sys.argv[1]);"
        " s.sendall(sys.argv[2].encode() + b'\\n'); print(s.makefile().readline())"
    )
    command = json.dumps({"type": "command", "name": "release-gpus", "seconds": 60})
    assert b"only root" in subprocess.check_output([*as_user(61002), "-c", script, machine.daemon.socket, command])
    assert len(nvml_processes(machine)) == 1
