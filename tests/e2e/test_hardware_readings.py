"""What the collectors read, on every kind of driver, and how it reaches `status` and the metrics."""

import os
import shutil
import sys

import psutil
import pytest
from harness.daemons import MESHDOG
from harness.hardware import GIB, HEALTHY, details, write
from harness.jobs import SHORT, UNTIL_TOLD, Job
from harness.processes import is_running, wait_for

from watchdog.daemon.base.tasks import _SPARE_THREADS

needs_root = pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("unshare"), reason="needs root and unshare")


def readings(machine, index=0):
    """Return the GPU's readings, or {} before the first. GPUs are read separately, so they appear in any order."""
    return next((gpu["readings"] for gpu in machine.status()["gpus"] if gpu["uuid"] == machine.uuid(index)), {})


def values(machine):
    return {name: reading.get("value", reading["state"]) for name, reading in readings(machine).items()}


def test_every_reading_comes_through_the_real_binding(machine):
    machine.gpu(0, utilization=93, memory_utilization=41)
    machine.gpu(0, memory=f"{GIB} {80 * GIB}", throttle=4, nvlinks="4 3 2", rows="5 6 0 0")
    machine.start().ready()
    wait_for(lambda: readings(machine), "a reading")
    assert values(machine) == {
        "utilization_ratio": 0.93,
        "memory_utilization_ratio": 0.41,
        "memory_used_bytes": GIB,
        "memory_total_bytes": 80 * GIB,
        "power_watts": 250.5,
        "temperature_celsius": 55,
        "throttle_reasons": 4,
        "pcie_replays": 7,
        "ecc_corrected": 3,
        "ecc_uncorrected": 0,
        "nvlinks_active": 3,
        "nvlink_errors": 24,
        "remapped_corrected": 5,
        "remapped_uncorrected": 6,
        "remap_pending": 0,
        "remap_failed": 0,
        "fabric_state": 3,
        "fabric_unhealthy": 0,
        "recovery_action": 0,
        "mig_enabled": 0,
    }
    metric, uuid = machine.daemon.metric, machine.uuid(0)
    assert metric("meshdog_gpu_power_watts", uuid=uuid) == 250.5
    assert metric("meshdog_gpu_memory_utilization_ratio", uuid=uuid) == 0.41
    assert metric("meshdog_gpu_ecc_corrected_total", uuid=uuid) == 3
    assert metric("meshdog_gpu_throttled", uuid=uuid) == metric("meshdog_gpu_throttled", reason="power_cap") == 1
    assert metric("meshdog_link_up") == metric("meshdog_link_up", link="mlx5_0:1") == 1
    assert metric("meshdog_link_events_total", event="symbol_error") == 40
    assert machine.warnings() == machine.warnings("link_warning") == []


def test_nvlink_5s_errors_are_read_from_its_field_values(machine):
    machine.gpu(0, nvlink5="2 5 1")
    machine.start().ready()
    assert wait_for(lambda: values(machine), "a reading")["nvlink_errors"] == 6
    machine.gpu(0, nvlink5="2 50 1")
    machine.warning("new NVLink errors")


def test_an_old_driver_is_read_through_its_older_calls_and_the_rest_is_unsupported(machine):
    machine.gpu(0, **dict.fromkeys(HEALTHY))
    machine.gpu(0, old_memory="1 2", old_celsius=44, old_throttle=1, old_pages_pending=0, milliwatts="error 999")
    machine.start().ready()
    found = wait_for(lambda: readings(machine) and values(machine), "a reading")
    assert (found["memory_total_bytes"], found["temperature_celsius"], found["remap_pending"]) == (2, 44, 0)
    assert {found[name] for name in ("utilization_ratio", "recovery_action", "nvlinks_active")} == {"unsupported"}
    assert readings(machine)["power_watts"] == {"state": "failed", "error": "Unknown"}
    assert 'meshdog_gpu_power_watts{gpu="0"' not in machine.daemon.get("/metrics")
    assert machine.warnings() == []


@pytest.mark.parametrize(
    ("code", "state", "words"),
    [
        (None, "absent", "libnvidia-ml.so.1"),
        (9, "absent", "not loaded"),
        (18, "failed", "differ in version"),
        (0, "absent", "no GPU"),
    ],
)
def test_without_a_usable_driver_jobs_are_watched_as_ever(machine, plain, code, state, words):
    if code is None:
        write(machine.folder / "empty/libnvidia-ml.so.1", "not a library")
        machine.env["LD_LIBRARY_PATH"] = machine.folder / "empty"
    machine.nvml(count=f"error {code}" if code else 0)
    machine.start().ready(nvml=state)
    assert words in machine.collector("nvml")["detail"]
    plain("train(sleep_for_ever)", nodes=[machine.daemon]).assert_ended("hang", [3])
    assert machine.daemon.log.count(words) == 1


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"ecc": "3 1"}, "ECC could not correct"),
        ({"rows": "1 1 1 0"}, "waits to be remapped"),
        ({"nvlinks": "4 3 0"}, "only 3 of its 4 NVLinks"),
        ({"fabric": "3 0 2"}, "NVLink fabric"),
        ({"recovery": 1}, "needs a reset"),
        ({"pcie_replays": 5000}, "PCIe"),
    ],
)
def test_a_gpu_fault_with_no_job_on_it_raises_a_warning_for_the_node(machine, files, words):
    machine.start().ready()
    wait_for(lambda: readings(machine, 1), "a reading")
    machine.gpu(1, **files)
    warning = machine.warning(words)
    assert machine.uuid(1) in warning["summary"]
    assert warning["advice"]
    assert [gpu["healthy"] for gpu in machine.status()["gpus"]] == [True, False, True]
    assert words in machine.daemon.run("status").stdout


def test_a_gpu_that_hangs_goes_stale_alone_in_one_child_that_exits_once_its_call_returns(machine):
    machine.start().ready()
    wait_for(lambda: readings(machine), "a reading")
    [child] = psutil.Process(machine.daemon.process.pid).children()
    machine.gpu(0, hang="")
    wait_for(lambda: machine.collector("nvml")["state"] == "hung", "the deadline")
    assert readings(machine)["power_watts"] == {"state": "stale", "value": 250.5}
    machine.gpu(1, utilization=50)
    wait_for(lambda: readings(machine, 1)["utilization_ratio"]["value"] == 0.5, "the other GPU")
    assert machine.daemon.metric("meshdog_collector_success", collector="nvml") == 0
    assert machine.daemon.metric("meshdog_collector_success", collector="kernel_log") == 1
    assert psutil.Process(machine.daemon.process.pid).children() == [child]
    machine.daemon.process.kill()
    machine.daemon.process.wait()
    assert is_running(child.pid)
    machine.gpu(0, hang=None)
    assert child.wait(30) == 0


def test_nvml_that_hangs_as_it_starts_and_a_link_that_blocks_leave_the_rest_on_time(machine, plain):
    machine.nvml(hang="")
    os.mkfifo(machine.folder / "infiniband/mlx5_0/ports/1/counters/port_rcv_errors")
    machine.start().daemon.ready()
    wait_for(lambda: machine.collector("infiniband").get("state") == "hung", machine.status)
    threads = psutil.Process(machine.daemon.process.pid).num_threads() + _SPARE_THREADS  # Idle ones are kept for reuse.
    machine.xid(0, 79)
    machine.warning("the GPU at PCI 0000:1a:00 reported Xid 79")
    plain("train(sleep_for_ever)", nodes=[machine.daemon]).assert_ended("hang", [3])
    machine.warning("NVML hangs as it starts")
    assert machine.collector("nvml")["state"] == "hung"
    assert {machine.collector(name)["state"] for name in ("heartbeats", "processes")} == {"ok"}
    assert machine.daemon.metric("meshdog_collector_duration_seconds", collector="infiniband") >= 2
    wait_for(lambda: psutil.Process(machine.daemon.process.pid).num_threads() <= threads, "no pile of threads")


def test_a_library_that_crashes_takes_only_its_own_process(machine):
    machine.start().ready()
    machine.nvml(crash="")
    wait_for(lambda: "status 139" in machine.collector("nvml").get("detail", ""), machine.status)
    machine.gpu(0, celsius=70)
    machine.nvml(crash=None)
    wait_for(lambda: values(machine).get("temperature_celsius") == 70, "a new child")


def test_one_nodes_status_shows_the_others_processes_collectives_and_gpus_with_their_age(on_gpus, machines):
    job = on_gpus("train_until_told()", timeouts=SHORT | {"stall": 60})
    machines[1].gpu(2, rows="0 1 1 0")
    machines[1].warning("remapped")
    job.touch("strike")
    job.wait(lambda: details(job)[2]["collectives"]["changed_s"] > 1, "the wait", interval=0.1)
    other = job.nodes[0].status(job)["node_details"][1]
    waiter, sleeper = other["ranks"]
    assert (other["node"], sleeper["pid"], sleeper["alive"]) == ("node1", job.pid(3), True)
    assert waiter["collectives"]["enqueued"] == waiter["collectives"]["completed"] + 1
    assert (waiter["collectives"]["pending"], sleeper["collectives"]["pending"]) == (True, False)
    assert [(gpu["healthy"], gpu["age_s"] > 0) for gpu in other["gpus"]] == [(True, True)] * 2 + [(False, True)]
    shown = job.nodes[0].run("status").stdout
    assert "node1: 2 of 2 ranks alive; 1 in a collective" in shown
    assert "2 of 3 GPUs healthy, read" in shown
    assert job.nodes[1].metric("meshdog_rank_collective_pending") == 1
    assert job.nodes[1].metric("meshdog_rank_gpu_info", rank="3", uuid=machines[1].uuid(1)) == 1


def test_a_rank_on_a_mig_device_is_placed_on_its_parent(machine, plain):
    machine.gpu(1, mig=1, instances=2, utilization=None, rows=None, memory="error 4", processes="error 4")
    machine.nvml(**{"200/uuid": "MIG-first", "201/uuid": "MIG-second"})
    machine.start().ready()
    job = plain(UNTIL_TOLD, nodes=[machine.daemon], size=1, env={"CUDA_VISIBLE_DEVICES": "MIG-second"})
    job.wait(lambda: details(job).get(0, {}).get("gpus") == [machine.uuid(1)], "its GPU", interval=0.05)
    assert machine.warnings() == []


def in_container(minors, *namespaces):
    """Return a Python command that runs with a private /dev, which has only these GPUs."""
    nodes = "; ".join(f"mknod -m 666 /dev/nvidia{minor} c 195 {minor}" for minor in minors)
    script = f'mount -t tmpfs none /dev; mknod -m 666 /dev/null c 1 3; {nodes}; exec "$@"'
    return ["unshare", "--mount", *namespaces, "sh", "-ec", script, "-", sys.executable]


@needs_root
def test_in_a_container_indices_count_only_the_devices_that_it_has(machine, folder):
    for index in range(3):
        machine.gpu(index, processes=None)
    machine.start().ready()
    body = "device = os.open('/dev/nvidia0', os.O_PATH)\nfor _ in steps(together=None): pass"
    chosen = {"CUDA_VISIBLE_DEVICES": "1"}
    job = Job(folder, [machine.daemon], body, size=1, env=chosen, python=in_container([0, 1]))
    job.wait(lambda: details(job).get(0, {}).get("gpus_sure"), "its GPU", interval=0.05)
    assert details(job)[0]["gpus"] == [machine.uuid(2)]
    machine.xid(1, 79)
    machine.warning("Xid 79")
    job.advance(10)
    machine.xid(2, 79)
    assert machine.uuid(2) in job.assert_ended("gpu_fault", [0])


@needs_root
def test_a_daemon_in_a_container_does_not_take_the_hosts_pid_for_its_ranks(machine, folder):
    machine.start(command=["unshare", "--pid", "--fork", "--mount-proc", *MESHDOG]).ready()
    [inside] = psutil.Process(machine.daemon.process.pid).children()
    python = ["nsenter", "--target", str(inside.pid), "--pid", "--mount", f"--wd={folder}", *in_container([1])]
    write(folder / "train.py", "import time, watchdog\nwhile True: watchdog.beat(1); time.sleep(0.05)")
    job = Job(folder, [machine.daemon], "", size=1, python=python)
    job.watched()
    machine.gpu(0, processes=f"{details(job)[0]['pid']} {GIB}")
    wait_for(lambda: machine.status()["gpus"][0].get("processes"), "the matching pid")
    machine.xid(0, 79)
    machine.warning("Xid 79")
    assert details(job)[0]["gpus"] == [machine.uuid(1)]
    assert machine.daemon.verdicts(job) == []
