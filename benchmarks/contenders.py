"""The tools to compare, and how each one starts a job of two nodes with two ranks each."""

import functools
import json
import subprocess
import sys
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

from harness.daemons import Daemon, start_nodes
from harness.processes import clean_env, free_port
from harness.slurm import Slurm, needs_slurm

HERE = Path(__file__).resolve().parent
NODES = 2
TORCHRUN, _FT_LAUNCHER = "torch.distributed.run", "nvidia_resiliency_ext.fault_tolerance.launcher"
SIZE_FLAGS = [f"--nnodes={NODES}", "--nproc-per-node=2"]
NVRX_QUICK = ("--ft-workload-check-interval=0.1", "--monitor-interval=0.1", "--workers-stop-timeout=1")
_NVRX_TIGHT = ("--ft-rank-heartbeat-timeout=1", "--ft-rank-section-timeouts=step:1,pause:60", *NVRX_QUICK)
# NVRx releases that lack the exception hook need this policy to end the other nodes without restarting the job.
_NVRX_HOOK, _NVRX_POLICY = "--ft-install-exception-hook", "--ft-restart-policy=min-healthy"
# NVRx's flags differ between releases, so only those in its --help are passed.
_NVRX_ALWAYS = (
    "--ignore-missing-fault-tol-cfg",
    "--ft-enable-nic-monitor=false",  # It looks for GPUs and InfiniBand.
    "--ft-rank-section-timeouts=step:none,pause:none",  # A section must be listed before it is used.
)
_NVRX_VERSION = "from importlib.metadata import version; print(version('nvidia-resiliency-ext'))"


class Testbed:
    """The daemons, Slurm cluster and fork servers that jobs share. Each starts when it is first needed."""

    def __init__(self, folder: Path, nvrx_python: str, cold: bool) -> None:
        self.folder, self.nvrx_python, self.cold = folder, nvrx_python, cold
        self._fork_servers: dict[str, subprocess.Popen] = {}

    @functools.cached_property
    def daemons(self) -> list[Daemon]:
        return start_nodes(self.folder, NODES)

    @functools.cached_property
    def slurm(self) -> Slurm:
        return Slurm(self.folder)

    @functools.cached_property
    def nvrx_help(self) -> str:
        """Return the help text of NVRx's launcher, or nothing if it cannot be imported."""
        done = subprocess.run([self.nvrx_python, "-m", _FT_LAUNCHER, "--help"], capture_output=True, text=True)
        return "" if done.returncode else done.stdout

    def fork_server(self, python: str) -> subprocess.Popen:
        """Return the warm.py process that forks launchers for this interpreter."""
        if python not in self._fork_servers:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
            self._fork_servers[python] = subprocess.Popen([python, "-u", HERE / "warm.py"], env=clean_env(), **pipes)
            if not self._fork_servers[python].stdout.readline():
                sys.exit(f"{python} cannot import torch; install it there")
        return self._fork_servers[python]

    def launch(self, python: str, arguments: list[str], folder: Path, node: int, env: dict[str, object]) -> None:
        """Start one node's launcher: as a new process with --cold, and otherwise from the fork server."""
        log, variables = folder / f"node{node}.log", clean_env(TMPDIR=folder, **env)
        if self.cold:
            spawn([python, "-m", *arguments], log, variables)
        else:
            fork_server = self.fork_server(python)
            request = {"arguments": arguments, "cwd": str(folder), "log": str(log), "env": variables}
            print(json.dumps(request), file=fork_server.stdin, flush=True)
            fork_server.stdout.readline()


def spawn(command: list[str], log: Path, env: dict[str, str]) -> None:
    with open(log, "ab") as file:
        streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
        subprocess.Popen(command, cwd=log.parent, env=env, start_new_session=True, **streams)


def _torchrun() -> list[str]:
    return [TORCHRUN, *SIZE_FLAGS, "--master-addr=127.0.0.1", f"--master-port={free_port()}"]


def c10d_flags(port: int, node: int) -> list[str]:
    endpoint = [f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"]
    return ["--rdzv-backend=c10d", *endpoint, f"--rdzv-conf=is_host={int(node == 0)}"]


@dataclass(frozen=True)
class Contender:
    """One tool with one set of settings. This base class runs plain torchrun."""

    label: str
    tool: str = "bare"  # Which tool's calls peer_trainer.py makes.
    flags: tuple[str, ...] = ()
    env: dict[str, object] = field(default_factory=dict)

    def skip_reason(self, bed: Testbed) -> str:
        """Return why this contender cannot run and how to fix that, or nothing if it can run."""
        return ""

    def prepare(self, bed: Testbed) -> dict[str, str]:
        """Start what this contender's jobs share, before any is timed. Return the versions in use."""
        if not bed.cold:
            bed.fork_server(sys.executable)
        return {"torch": version("torch")}

    def imports_torch(self, bed: Testbed) -> bool:
        """Return whether starting a job imports torch, which is slow enough to disturb other jobs' timing."""
        return bed.cold

    def start(self, bed: Testbed, folder: Path, trainer: list[str]) -> None:
        torchrun = _torchrun()
        for node in range(NODES):
            arguments = [*torchrun, f"--node-rank={node}", *trainer]
            bed.launch(sys.executable, arguments, folder, node, self._env(bed, folder, node))

    def _env(self, bed: Testbed, folder: Path, node: int) -> dict[str, object]:
        return self.env


class Meshdog(Contender):
    """torchrun, with a meshdog daemon on each node."""

    def prepare(self, bed: Testbed) -> dict[str, str]:
        assert bed.daemons
        return super().prepare(bed) | {"meshdog": version("meshdog")}

    def _env(self, bed: Testbed, folder: Path, node: int) -> dict[str, object]:
        return self.env | {"MESHDOG_SOCKET": bed.daemons[node].socket, "MESHDOG_JOB": folder.name}


class Nvrx(Contender):
    """The fault-tolerant launcher of nvidia-resiliency-ext."""

    def skip_reason(self, bed: Testbed) -> str:
        fix = "`pip install nvidia-resiliency-ext` beside torch in another environment, and give --nvrx-python"
        return "" if bed.nvrx_help else f"{bed.nvrx_python} cannot import it; {fix}"

    def prepare(self, bed: Testbed) -> dict[str, str]:
        if not bed.cold:
            bed.fork_server(bed.nvrx_python)
        return {"NVRx": subprocess.check_output([bed.nvrx_python, "-c", _NVRX_VERSION], text=True).strip()}

    def start(self, bed: Testbed, folder: Path, trainer: list[str]) -> None:
        port = free_port()
        known = [flag for flag in (*_NVRX_ALWAYS, *self.flags) if flag.partition("=")[0] in bed.nvrx_help]
        if self.flags:
            known.append(f"{_NVRX_HOOK}=true" if _NVRX_HOOK in bed.nvrx_help else _NVRX_POLICY)
        for node in range(NODES):
            flags = [*SIZE_FLAGS, *c10d_flags(port, node), *known]
            env = {"NVRX_ENABLE_MULTI_LAUNCHERS_PER_NODE": 1}
            bed.launch(bed.nvrx_python, [_FT_LAUNCHER, *flags, *trainer], folder, node, env)


class Srun(Contender):
    """`srun --kill-on-bad-exit`, with one torchrun on each node."""

    def skip_reason(self, bed: Testbed) -> str:
        return f"it {needs_slurm.kwargs['reason']}, which are Debian's packages" if needs_slurm.args[0] else ""

    def prepare(self, bed: Testbed) -> dict[str, str]:
        return {"Slurm": bed.slurm.ask("srun", "--version").split()[-1], "torch": version("torch")}

    def imports_torch(self, bed: Testbed) -> bool:
        return True

    def start(self, bed: Testbed, folder: Path, trainer: list[str]) -> None:
        python = [sys.executable, "-m"] if bed.cold else [sys.executable, "-u", str(HERE / "warm.py")]
        # torchrun reads its node rank from the variable when the flag is left out.
        task = ["sh", "-c", 'PET_NODE_RANK=$SLURM_NODEID exec "$@"', "sh", *python, *_torchrun(), *trainer]
        self._srun(bed, folder, ["--ntasks-per-node=1", *task], "srun-nodes.log")

    def _srun(self, bed: Testbed, folder: Path, task: list[str], log: str, **env: object) -> None:
        command = ["srun", "--kill-on-bad-exit", f"--nodes={NODES}", "--output=node%n.log", *task]
        spawn([*bed.slurm.inside, *command], folder / log, clean_env(TMPDIR=folder, **bed.slurm.env, **env))


class SrunTasks(Srun):
    """`srun --kill-on-bad-exit`, with one task for each rank and no torchrun."""

    def skip_reason(self, bed: Testbed) -> str:
        return super().skip_reason(bed) or ("" if bed.cold else "Slurm's tasks cannot be forked warm; give --cold")

    def start(self, bed: Testbed, folder: Path, trainer: list[str]) -> None:
        task = ["--ntasks-per-node=2", sys.executable, "-u", *trainer]
        self._srun(bed, folder, task, "all-nodes.log", MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port())


CONTENDERS = {
    "torchrun": Contender("torchrun"),
    "torchrun-1s": Contender("torchrun, 1 s collective timeout", "timeout"),
    "srun": Srun("srun -K, with torchrun"),
    "srun-tasks": SrunTasks("srun -K, a task a rank"),
    "nvrx": Nvrx("NVRx", "nvrx"),
    "nvrx-1s": Nvrx("NVRx, 1 s", "nvrx", flags=_NVRX_TIGHT),
    "meshdog": Meshdog("meshdog", "meshdog"),
    "meshdog-1s": Meshdog("meshdog, 1 s", "meshdog", env={"MESHDOG_TIMEOUT_STALL": 1}),
}
