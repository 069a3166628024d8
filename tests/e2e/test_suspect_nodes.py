"""`meshdog nodes`, on what real sidecars and node services have recorded."""

import json

from harness.daemons import meshdog
from harness.hardware import take_gpus
from harness.jobs import SHORT, UNTIL_TOLD, Job
from harness.processes import clean_env
from harness.sidecars import UNCHANGED, Launch

from watchdog.cli.nodes import suspect_names
from watchdog.common import sockets


def test_a_script_that_sleeps_makes_no_suspect_however_often_it_runs(folder):
    state = folder / "state"
    script = UNCHANGED + "dist.init_process_group('gloo')\ntrain()"
    for _ in range(2):
        job = Launch(folder, script, HANG=1)
        for rank in range(2):
            job.rank(rank, MESHDOG_STATE_DIR=state / f"nodes/node{rank}")
        assert job.statuses() == [75, 75], job.log()
    incidents = json.loads(meshdog("incidents", "--state-dir", state, "--kind", "hang", "--json").stdout)
    assert [(item["culprits"], item["fault_of"]) for item in incidents] == [
        ([{"rank": 1, "node": "node1"}], "code")
    ] * 2
    listed = meshdog("nodes", "--state-dir", state)
    assert (listed.stdout, listed.stderr) == ("No node is a suspect.\n", "")
    assert "Nodes blamed" not in meshdog("incidents", "--state-dir", state).stdout


def test_a_gpu_fault_makes_a_suspect_until_it_is_forgiven_and_throttling_does_not(folder, machines, monkeypatch):
    service = machines[0].daemon

    def nodes(*flags):
        done = meshdog("nodes", *flags, env=clean_env(MESHDOG_STATE_DIR=folder / "own"))
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    machines[0].gpu(2, throttle=0x40)
    machines[0].warning("is throttled")
    job = Job(folder, [machine.daemon for machine in machines], UNTIL_TOLD, size=2, timeouts=SHORT | {"stall": 60})
    take_gpus(job, machines)
    machines[1].gpu(0, fail=15)  # It has fallen off the bus.
    fault = job.verdict("gpu_fault", [1])
    (suspect,) = json.loads(nodes("--json", "--socket", service.socket))
    assert (suspect["node"], [item["id"] for item in suspect["evidence"]]) == ("node1", [fault["id"]])
    assert nodes("--exclude", "--host", service.http) == "node1\n"
    monkeypatch.setenv("MESHDOG_SOCKET", service.socket)
    monkeypatch.setenv("MESHDOG_STATE_DIR", str(folder / "own"))
    monkeypatch.setattr(sockets, "user_folder", lambda: str(folder / "user"))
    assert suspect_names(None, None) == ["node1"]

    assert "Forgave node1" in nodes("--forgive", "node1", "--socket", service.socket)
    assert nodes("--exclude", "--socket", service.socket) == ""
