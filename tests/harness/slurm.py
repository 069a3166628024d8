"""A real Slurm with the nodes n0, n1 and so on, in namespaces of its own."""

import contextlib
import os
import re
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from harness.namespaces import Island
from harness.processes import clean_env, wait_for

needs_slurm = pytest.mark.skipif(
    os.geteuid() != 0 or not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged", "ip", "nsenter"))),
    reason="needs root, slurmctld, slurmd, slurm-client, munge and iproute2",
)
USER = 54321  # The uid of an ordinary user, who exists only inside the namespaces.
AS_USER = ["setpriv", f"--reuid={USER}", f"--regid={USER}", "--clear-groups"]
_CONFIG = """
ClusterName=test
SlurmctldHost=n0(127.0.0.1)
SlurmUser=root
AuthInfo=socket={0}/munge.sock,cred_expire=5
StateSaveLocation={0}/state
SlurmdSpoolDir={0}/spool-%n
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/slurmd-%n.pid
ProctrackType=proctrack/{1}
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1
SlurmdParameters=config_overrides
PartitionName=all Nodes=ALL Default=YES
"""
# A node's init. It adopts the node's orphans (36 is PR_SET_CHILD_SUBREAPER). Slurm waits until they are reaped.
_INIT = """
import ctypes, os, sys
ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)
os.spawnvp(os.P_NOWAIT, sys.argv[1], sys.argv[1:])
while True:
    os.wait()
"""


class Slurm:
    def __init__(self, folder, nodes=2, cpus=4, proctrack="linuxproc", config=""):
        (folder := folder / "slurm").mkdir()
        hosts = {f"n{index}": f"127.0.0.{index + 1}" for index in range(nodes)}
        lines = [f"NodeName={name} NodeAddr={hosts[name]} Port={6820 + int(name[1:])} CPUs={cpus}\n" for name in hosts]
        (folder / "slurm.conf").write_text("".join(lines) + _CONFIG.format(folder, proctrack) + config)
        (folder / "munge.key").write_bytes(os.urandom(64))
        (folder / "munge.key").chmod(0o600)
        self.env = {"SLURM_CONF": folder / "slurm.conf"}
        self._folder, self._island = folder, Island(folder, "n0", hosts)
        self.inside = self._island.inside
        self._log = folder / "servers.txt"
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        self._serve("munged", "--foreground", "--force", f"--socket={folder}/munge.sock", *files)
        wait_for((folder / "munge.sock").exists, self._log.read_text)
        self._serve("slurmctld", "-D")
        self._inits = {node: self._serve(sys.executable, "-ISc", _INIT, "slurmd", "-D", "-N", node) for node in hosts}
        wait_for(lambda: self.ask("sinfo", "-h", "-o", "%D %t") == f"{nodes} idle", self._log.read_text, interval=0.2)

    def _serve(self, *command):
        with open(self._log, "ab") as log:
            return subprocess.Popen([*self.inside, *command], env=clean_env(**self.env), stdout=log, stderr=log)

    def add_user(self):
        """Add USER, and let it reach this Python and this checkout. Only the mounts inside the namespaces change."""
        entries = {"passwd": f"trainer:x:{USER}:{USER}::/nonexistent:/bin/sh", "group": f"trainer:x:{USER}:"}
        for name, entry in entries.items():
            (self._folder / name).write_text(f"{Path('/etc', name).read_text()}{entry}\n")
            self._mount("--bind", self._folder / name, f"/etc/{name}")
        os.makedirs(private := f"/tmp/meshdog-{USER}", exist_ok=True)  # Other tests' clusters have this user too.
        self._mount("--types=tmpfs", f"--options=mode=700,uid={USER}", "tmpfs", private)
        needed = {Path(path).resolve() for path in (sys.base_prefix, sys.prefix, Path(__file__).parents[2])}
        covers = {}  # For each folder that is closed to other users: an open one with only what is needed of it.
        for path in sorted(needed):
            if closed := [parent for parent in path.parents if not parent.stat().st_mode & stat.S_IXOTH]:
                cover = covers.setdefault(closed[-1], self._folder / f"cover{len(covers)}")
                if not cover.exists():
                    cover.mkdir()
                    self._mount("--types=tmpfs", "--options=mode=755", "tmpfs", cover)
                self._mount("--rbind", "--mkdir", path, cover / path.relative_to(closed[-1]))
        for closed, cover in covers.items():
            self._mount("--move", cover, closed)
        return self

    def _mount(self, *arguments):
        subprocess.run([*self.inside, "mount", *arguments], check=True)

    def freeze(self, node):
        """Stop a node's slurmd, its slurmstepds and their tasks, and return them. Their kernel still answers."""
        found = psutil.Process(self._inits[node].pid).children(recursive=True)
        for process in found:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()
        return found

    def power_off(self, node):
        """Freeze a node, and drop all that is sent to its ports. Return its processes."""
        found = self.freeze(node)
        pids, lines = {str(process.pid) for process in found}, self.ask("ss", "-HOlntup").splitlines()
        ports = {line.split()[4].rpartition(":")[2] for line in lines if pids & set(re.findall(r"pid=(\d+)", line))}
        rule = f"meta l4proto {{ tcp, udp }} th dport {{ {', '.join(ports)} }} drop"
        table = f"table inet off {{ chain in {{ type filter hook input priority 0; {rule}; }}; }}"
        subprocess.run([*self.inside, "nft", table], check=True)
        return found

    def ask(self, *command):
        done = subprocess.run([*self.inside, *command], env=clean_env(**self.env), capture_output=True, text=True)
        return done.stdout.strip()

    def job(self, job_id=1):
        """Return the fields of `scontrol show job`."""
        return dict(re.findall(r"(\w+)=(\S*)", self.ask("scontrol", "show", "job", str(job_id))))

    def wait(self, condition, what, job_id=1):
        """Wait until a job's fields pass a test, and return them. Each look starts a process, so it looks seldom."""
        return wait_for(lambda: (job := self.job(job_id)) and condition(job) and job, what, timeout=200, interval=0.5)
