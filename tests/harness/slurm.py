"""A real Slurm of two nodes, n0 and n1, in namespaces of its own."""

import os
import re
import shutil
import subprocess

import pytest

from harness.namespaces import Island
from harness.processes import clean_env, wait_for

needs_slurm = pytest.mark.skipif(
    os.geteuid() != 0 or not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged", "ip", "nsenter"))),
    reason="needs root, slurmctld, slurmd, slurm-client, munge and iproute2",
)
_CONFIG = """
ClusterName=test
SlurmctldHost=n0(127.0.0.1)
SlurmUser=root
AuthInfo=socket={0}/munge.sock,cred_expire=5
StateSaveLocation={0}/state
SlurmdSpoolDir={0}/spool-%n
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1
SlurmdParameters=config_overrides
NodeName=n0 NodeAddr=127.0.0.1 Port=6820 CPUs=4
NodeName=n1 NodeAddr=127.0.0.2 Port=6821 CPUs=4
PartitionName=all Nodes=n[0-1] Default=YES
"""


class Slurm:
    def __init__(self, folder):
        (folder := folder / "slurm").mkdir()
        (folder / "slurm.conf").write_text(_CONFIG.format(folder))
        (folder / "munge.key").write_bytes(os.urandom(64))
        (folder / "munge.key").chmod(0o600)
        self.env = {"SLURM_CONF": folder / "slurm.conf"}
        self.inside = Island(folder, "n0", {"n0": "127.0.0.1", "n1": "127.0.0.2"}).inside
        self._log = folder / "servers.txt"
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        self._serve("munged", "--foreground", "--force", f"--socket={folder}/munge.sock", *files)
        wait_for((folder / "munge.sock").exists, self._log.read_text)
        self._serve("slurmctld", "-D")
        for node in ("n0", "n1"):
            self._serve("slurmd", "-D", "-N", node)
        wait_for(lambda: self.ask("sinfo", "-h", "-o", "%D %t") == "2 idle", self._log.read_text, interval=0.2)

    def _serve(self, *command):
        with open(self._log, "ab") as log:
            subprocess.Popen([*self.inside, *command], env=clean_env(**self.env), stdout=log, stderr=log)

    def ask(self, *command):
        done = subprocess.run([*self.inside, *command], env=clean_env(**self.env), capture_output=True, text=True)
        return done.stdout.strip()

    def job(self, job_id=1):
        """Return the fields of `scontrol show job`."""
        return dict(re.findall(r"(\w+)=(\S*)", self.ask("scontrol", "show", "job", str(job_id))))

    def wait(self, condition, what, job_id=1):
        """Wait until a job's fields pass a test, and return them. Each look starts a process, so it looks seldom."""
        return wait_for(lambda: (job := self.job(job_id)) and condition(job) and job, what, timeout=200, interval=0.5)
