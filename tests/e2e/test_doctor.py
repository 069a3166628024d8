"""`meshdog doctor`, on one node and across several, and the same explanation for a job that does not start."""

import json
import sys

from harness.daemons import MESHDOG, meshdog
from harness.jobs import SHORT
from harness.namespaces import needs_namespaces, two_networks
from harness.processes import clean_env
from harness.sidecars import RUN, Launch
from harness.slurm import Slurm, needs_slurm

PAIR = "n1 cannot reach n2 on eth0 (10.0.0.3)"
FIX = "Set NCCL_SOCKET_IFNAME=eth1"


def checks(folder, *flags, **env):
    done = meshdog("doctor", "--json", *flags, env=clean_env(**Launch(folder).env | env))
    report = json.loads(done.stdout)
    assert done.returncode == (not report["ok"])
    return {(check["topic"], check["level"]): f"{check['text']} {check['mend']}" for check in report["checks"]}


def test_a_healthy_node_has_no_problem(folder, nodes, machine):
    found = checks(folder, "--socket", nodes[0].socket, **machine.env | {"MESHDOG_INFINIBAND": "off"})
    assert {level for _, level in found} <= {"ok", "note"}
    assert {topic for topic, _ in found} >= {"daemon", "key", "exits", "permissions", "gpus", "network"}
    assert "found 3 GPUs" in found["gpus", "ok"]


def test_each_problem_of_a_node_comes_with_its_fix(folder, machine):
    (folder / "key").write_text("a key that all may read\n")
    (folder / "key").chmod(0o644)
    machine.gpu(1, rows="0 1 1 0")
    flags = ["--socket", folder / "absent", "--key-file", folder / "key"]
    found = checks(folder, *flags, **machine.env, NCCL_SOCKET_IFNAME="nothing")
    assert "Start it" in found["daemon", "problem"]
    assert "chmod 600" in found["key", "problem"]
    assert "--gpu-reset" in found["gpus", "problem"]
    assert "Pass /dev/infiniband into the container" in found["infiniband", "problem"]
    assert (
        "no interface with NCCL_SOCKET_IFNAME=nothing Set NCCL_SOCKET_IFNAME to one of" in found["network", "problem"]
    )


def test_nccls_file_and_its_comm_id_decide_the_interface(folder):
    (folder / "nccl.conf").write_text("NCCL_SOCKET_IFNAME=nothing\nNCCL_COMM_ID=127.0.0.9:29500\n")
    found = checks(folder, NCCL_CONF_FILE=folder / "nccl.conf")
    assert "lo (127.0.0.1) with NCCL_COMM_ID=127.0.0.9:29500 from nccl.conf" in found["network", "ok"]


def start_all(launch, islands, *command, env=lambda index: {}):
    for index, island in enumerate(islands):
        launch.start(*island.inside, *command, node=f"n{index}", MESHDOG_BIND=None, **env(index))
    return launch


@needs_namespaces
def test_the_pair_that_cannot_connect_and_the_interface_that_works_are_named(folder):
    islands, doctor = two_networks(folder), [*MESHDOG, "doctor", "--nodes=3", "--peer=10.0.0.1"]
    launch = start_all(Launch(folder), islands, *doctor, env=lambda index: {"NCCL_ALGO": "Tree"} if index == 2 else {})
    assert launch.statuses() == [1] * 3
    for index in range(3):
        assert PAIR in launch.log(index)
        assert FIX in launch.log(index)
        assert "NCCL_ALGO differs: Tree on n2; not set on n0, n1" in launch.log(index)
    assert "n0 cannot reach" not in launch.log()
    fixed = start_all(Launch(folder, NCCL_SOCKET_IFNAME="eth1"), islands, *doctor)
    assert fixed.statuses() == [0] * 3, fixed.log()
    assert "all 3 nodes connect" in fixed.log(1)


@needs_namespaces
def test_a_job_that_does_not_start_gets_the_same_explanation(folder):
    launch = Launch(folder, "import time, watchdog; watchdog.init(); time.sleep(600)", SHORT | {"startup": 4})
    variables = {"WORLD_SIZE": 3, "MASTER_ADDR": "10.0.1.1", "MASTER_PORT": 29500}
    start_all(
        launch, two_networks(folder), *RUN, sys.executable, "train.py", env=lambda index: variables | {"RANK": index}
    )
    incident = launch.assert_ended("startup", [])
    assert PAIR in incident["notes"]
    assert FIX in incident["advice"]
    assert all(PAIR in launch.log(index) for index in range(3))


def test_a_node_that_does_not_come_or_has_another_key_is_reported(folder):
    launch = Launch(folder)
    for index in range(2):
        launch.start(*MESHDOG, "doctor", "--nodes=2", "--peer=127.0.0.1", "--wait=4s", MESHDOG_KEY=f"{index:020}")
    assert launch.statuses() == [1, 1]
    assert "1 of 2 never checked in" in launch.log()
    assert "another key" in launch.log()


@needs_slurm
def test_under_srun_the_doctors_find_each_other(folder):
    slurm = Slurm(folder)
    launch = Launch(folder, **slurm.env, MESHDOG_BIND=None)
    assert launch.start(*slurm.inside, "srun", "-N2", *MESHDOG, "doctor", node="any").statuses() == [0], launch.log()
    assert launch.log().count("all 2 nodes checked in with the same key") == 2
