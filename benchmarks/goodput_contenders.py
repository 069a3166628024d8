"""The contenders of goodput.py, and the command with which each starts one node."""

import signal
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from contenders import TORCHRUN, c10d_flags
from goodput_schedule import DECLARED_TIMEOUT_S, NODES, TIMEOUT_S
from harness.daemons import MESHDOG

_RESTARTS = 100  # More than any run uses.
_SIZE = (f"--nnodes={NODES}", "--nproc-per-node=1")
_FORKING = ("--run-path", "--start-method=fork")  # Ranks are forks of the launcher, which has imported torch already.
_RESTARTING = (*_SIZE, f"--max-restarts={_RESTARTS}", "--monitor-interval=0.05")
_TORCHRUN_ENV = {
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1,  # Otherwise new ranks read the addresses of dead ones from the store.
    # After a timeout on NCCL, end the rank at once, and wait for no dump of the Flight Recorder.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": 0,
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 0,
}
_PRELOAD = ("--preload=torch", "--preload=torch._dynamo")
_SIGNALS = "SIGTERM,SIGINT,SIGUSR1"
_NVRX_ENV = _TORCHRUN_ENV | {"NVRX_ENABLE_MULTI_LAUNCHERS_PER_NODE": 1, "TORCHELASTIC_SIGNALS_TO_HANDLE": _SIGNALS}
_NVRX_FLAGS = (
    f"--ft-rank-section-timeouts=step:{TIMEOUT_S},pause:{DECLARED_TIMEOUT_S}",
    "--ft-workload-check-interval=0.05",
    "--ft-install-exception-hook=true",  # A rank exits at once after an exception.
    "--workers-stop-timeout=0.1",
    "--ft-max-no-progress-cycles=0",
    "--ft-gpu-memory-reclaim-timeout=0",
    "--ft-enable-nic-healthcheck=false",
)


@dataclass(frozen=True)
class Node:
    """What one node's command depends on."""

    index: int
    port: int  # Where the nodes meet. Each launch has a new one.
    python: Path
    folder: Path


@dataclass(frozen=True)
class Contender:
    """One tool with one set of settings."""

    label: str
    tool: str  # Its class in goodput_tools.py.
    launcher: Callable[[Node], list[str]]  # The words before the trainer's path.
    env: dict[str, object] = field(default_factory=dict)
    notice: int = signal.SIGTERM  # What the scheduler sends before a preemption.
    packages: str = ""  # A folder in the environment with packages that only this contender may see.


def _python(node: Node) -> list[str]:
    """Start the rank itself, as `srun` does."""
    return [str(node.python), "-u"]


def _torchrun(node: Node) -> list[str]:
    flags = [*_RESTARTING, *_FORKING, *c10d_flags(node.port, node.index), f"--signals-to-handle={_SIGNALS}"]
    return [str(node.python), "-m", TORCHRUN, *flags]


def _ft_launcher(node: Node) -> list[str]:
    """It cannot fork its ranks: it ends a rank by signalling its process group, which would then be its own."""
    flags = [*_RESTARTING, *c10d_flags(node.port, node.index), *_NVRX_FLAGS]
    return [str(node.python), "-m", "nvidia_resiliency_ext.fault_tolerance.launcher", *flags]


def _static_torchrun(node: Node) -> list[str]:
    place = ["--master-addr=127.0.0.1", f"--master-port={node.port}", f"--node-rank={node.index}"]
    return [str(node.python), "-m", TORCHRUN, *_SIZE, *_FORKING, *place]


def _meshdog(label: str, launcher: Callable[[Node], list[str]], *flags: str) -> Contender:
    def command(node: Node) -> list[str]:
        place = [f"--node=node{node.index}", "--bind=127.0.0.1", f"--state-dir={node.folder}/state"]
        return [*MESHDOG, "run", f"--restarts={_RESTARTS}", *flags, *place, "--", *launcher(node)]

    return Contender(label, "Meshdog", command, {"MESHDOG_TIMEOUT_STALL": TIMEOUT_S, "MESHDOG_JOB": "goodput"})


FAULT_FREE = Contender("No faults, and no tool", "Tool", _python)
CONTENDERS = {
    "torchrun": Contender("torchrun", "Torchrun", _torchrun, _TORCHRUN_ENV, signal.SIGUSR1),
    "nvrx": Contender("NVRx", "Nvrx", _ft_launcher, _NVRX_ENV, signal.SIGUSR1),
    "nvrx-in-process": Contender("NVRx, in-process", "NvrxInProcess", _torchrun, _TORCHRUN_ENV, signal.SIGUSR1),
    "lm-resiliency": Contender("lm-resiliency", "LmResiliency", _torchrun, _TORCHRUN_ENV, packages="lm-resiliency"),
    "meshdog": _meshdog("meshdog", _python, *_PRELOAD),
    "meshdog-cold": _meshdog("meshdog, without --preload", _python),
    "meshdog-torchrun": _meshdog("meshdog, around torchrun", _static_torchrun, *_PRELOAD),
}
