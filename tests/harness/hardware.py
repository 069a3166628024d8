"""A fake node's hardware: GPUs behind a stand-in NVML, a kernel log, and an InfiniBand tree."""

import importlib.metadata
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from harness.daemons import Daemon
from harness.processes import wait_for

GIB = 2**30
HEALTHY = {
    "name": "Stand-in H100",
    "utilization": 0,
    "memory_utilization": 0,
    "memory": f"0 {80 * GIB}",
    "milliwatts": 250_500,
    "celsius": 55,
    "throttle": 0,
    "ecc": "3 0",
    "rows": "1 0 0 0",
    "nvlinks": "4 4 0",
    "pcie_replays": 7,
    "fabric": "3 0 1",
    "recovery": 0,
    "mig": 0,
    "event_types": 0xA,
    "processes": "",
}


def build_library(folder):
    if not shutil.which("gcc"):
        pytest.skip("needs gcc, to compile the stand-in for NVML")
    header = next(file for file in importlib.metadata.files("nvidia-nvml-dev") if file.name == "nvml.h").locate()
    source = Path(__file__).with_name("nvml_stand_in.c")
    flags = ["-shared", "-fPIC", "-Werror", "-Wno-deprecated-declarations", f"-I{header.parent}"]
    subprocess.run(["gcc", *flags, source, "-o", folder / "libnvidia-ml.so.1"], check=True)
    return folder


def write(path, value):
    """Write a file atomically, because the daemon may read it at any time. None removes the file."""
    if value is None:
        path.unlink(missing_ok=True)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".new").write_text(str(value))
    os.replace(path.with_suffix(".new"), path)


class Machine:
    """One node's fake hardware, as files that a test changes, and the daemon that reads them."""

    def __init__(self, folder, name, library, gpus=3):
        self.name, self.folder = name, folder / f"{name}-hardware"
        self.nvml(count=gpus)
        for index in range(gpus):
            # Device files are not numbered as NVML's indices are.
            self.gpu(index, **HEALTHY, uuid=self.uuid(index), bus=0x1A + index, minor=gpus - 1 - index)
        self.port("mlx5_0", state="4: ACTIVE", phys_state="5: LinkUp", rate="400 Gb/sec (4X NDR)")
        self.port("mlx5_0", link_layer="InfiniBand", **{"counters/link_downed": 2, "counters/symbol_error": 40})
        self.port("mlx5_1", state="1: DOWN", phys_state="3: Disabled")
        (self.folder / "kmsg").touch()
        self.env = {
            "LD_LIBRARY_PATH": library,
            "STAND_IN_NVML": self.folder / "nvml",
            "MESHDOG_KERNEL_LOG": self.folder / "kmsg",
            "MESHDOG_INFINIBAND": self.folder / "infiniband",
            "MESHDOG_COLLECT_INTERVAL": "100ms",
            "MESHDOG_COLLECT_TIMEOUT": "2s",
        }

    def uuid(self, index):
        return f"GPU-{index}{index}{index}{index}aaaa-0000-0000-0000-{self.name}"

    def nvml(self, **files):
        for name, value in files.items():
            write(self.folder / "nvml" / name, value)

    def gpu(self, index, **files):
        self.nvml(**{f"{index}/{name}": value for name, value in files.items()})

    def port(self, device, **files):
        for name, value in files.items():
            write(self.folder / "infiniband" / device / "ports/1" / name, f"{value}\n")

    def log(self, message):
        with open(self.folder / "kmsg", "a") as file:
            print(f"4,1,{time.monotonic_ns() // 1000},-;{message}", file=file)

    def xid(self, index, code, text="pid='<unknown>', name=<unknown>, an error"):
        self.log(f"NVRM: Xid (PCI:0000:{0x1A + index:02x}:00): {code}, {text}")

    def start(self, peers=(), **options):
        self.daemon = Daemon(self.folder.parent, self.name, peers, env=self.env, **options)
        return self

    def status(self):
        return self.daemon.ask("status")

    def collector(self, name):
        return next((entry for entry in self.status()["collectors"] if entry["name"] == name), {})

    def ready(self, nvml="ok"):
        self.daemon.ready()
        wanted = {"nvml": nvml, "kernel_log": "ok", "infiniband": "ok"}
        wait_for(lambda: all(self.collector(n).get("state") == s for n, s in wanted.items()), self.status)
        return self

    def warnings(self, kind="gpu_warning"):
        return [incident for incident in self.daemon.ask("incidents") if incident["kind"] == kind]

    def warning(self, words, kind="gpu_warning", resolved=False):
        """Wait for a warning that contains `words`, and return it."""

        def find():
            found = (incident for incident in self.warnings(kind) if words in incident["summary"])
            return next((incident for incident in found if bool(incident["resolved"]) == resolved), None)

        return wait_for(find, lambda: f"a warning with {words!r} among {self.warnings(kind)}", timeout=20)


def start_machines(folder, library, **options):
    first = Machine(folder, "node0", library).start(**options)
    second = Machine(folder, "node1", library).start([first.daemon], **options)
    return [first.ready(), second.ready()]


def details(job, asked=0):
    """Return every rank's entry in one node's status."""
    nodes = job.nodes[asked].status(job).get("node_details", [])
    return {rank["rank"]: rank for node in nodes for rank in node["ranks"]}


def take_gpus(job, machines, first=0):
    """List each node's ranks on its GPUs in turn, from index `first`, and wait until the daemons have seen that."""
    job.watched()
    per_node = job.size // len(machines)
    for rank in range(job.size):
        machines[rank // per_node].gpu(first + rank % per_node, processes=f"{job.pid(rank)} {GIB}")
    job.wait(lambda: sum(rank["gpus_sure"] for rank in details(job).values()) == job.size, "the GPUs", interval=0.05)
    return job
