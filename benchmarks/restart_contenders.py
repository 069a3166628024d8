"""The tools that restarts.py compares, each set up to restart a job of two nodes with two ranks each."""

import sys
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from contenders import NODES, NVRX_QUICK, SIZE_FLAGS, TORCHRUN, Contender, Nvrx, Testbed, c10d_flags, spawn
from harness.daemons import MESHDOG
from harness.processes import clean_env, free_port
from trainer_tools import WORLD_SIZE

_RESTARTS = 1000  # More than any run of the benchmark uses.
_MAX_RESTARTS = f"--max-restarts={_RESTARTS}"
# Otherwise torchrun's store outlives an attempt, and new ranks read the addresses of dead ones from it.
# A static rendezvous has no such setting.
_NEW_STORE = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}


@dataclass(frozen=True)
class Launchers(Contender):
    """A torchrun on each node, or with no rendezvous just the ranks."""

    rendezvous: str | None = "c10d"

    def start(self, bed: Testbed, folder: Path, trainer: list[str]) -> None:
        port = free_port()
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": WORLD_SIZE}
        for node in range(NODES):
            if self.rendezvous is None:
                for rank in range(node * WORLD_SIZE // NODES, (node + 1) * WORLD_SIZE // NODES):
                    self._spawn(folder, node, ["-u", *trainer], address | {"RANK": rank})
                continue
            static = ["--master-addr=127.0.0.1", f"--master-port={port}", f"--node-rank={node}"]
            place = static if self.rendezvous == "static" else c10d_flags(port, node)
            self._spawn(folder, node, ["-m", TORCHRUN, *SIZE_FLAGS, *place, *self.flags, *trainer], {})

    def _spawn(self, folder: Path, node: int, arguments: list[str], env: dict[str, object]) -> None:
        command = [*self._prefix(folder, node), sys.executable, *arguments]
        spawn(command, folder / f"node{node}.log", clean_env(TMPDIR=folder, **self.env, **env))

    def _prefix(self, folder: Path, node: int) -> list[str]:
        return []


class MeshdogRun(Launchers):
    """`meshdog run --restarts` in front of each command."""

    @property
    def restarts_the_command(self) -> bool:
        return _MAX_RESTARTS not in self.flags

    def prepare(self, bed: Testbed) -> dict[str, str]:
        return super().prepare(bed) | {"meshdog": version("meshdog")}

    def _spawn(self, folder: Path, node: int, arguments: list[str], env: dict[str, object]) -> None:
        super()._spawn(folder, node, arguments, env | {"MESHDOG_JOB": folder.name, "XDG_CONFIG_HOME": folder})

    def _prefix(self, folder: Path, node: int) -> list[str]:
        place = [f"--node=node{node}", "--bind=127.0.0.1", f"--state-dir={folder}/state"]
        return [*MESHDOG, "run", f"--restarts={_RESTARTS}", *place, "--"]


def restart_contenders(timeout_s: float) -> dict[str, Contender]:
    """Return the contenders, each of which takes `timeout_s` without a step for a hang."""
    stall = {"MESHDOG_TIMEOUT_STALL": timeout_s}
    nvrx = (_MAX_RESTARTS, f"--ft-rank-heartbeat-timeout={timeout_s}", *NVRX_QUICK)
    both = "meshdog, torchrun c10d with --max-restarts"
    return {
        "meshdog-plain": MeshdogRun("meshdog, plain ranks", "meshdog", env=stall, rendezvous=None),
        "meshdog-static": MeshdogRun("meshdog, torchrun static", "meshdog", env=stall, rendezvous="static"),
        "meshdog-c10d": MeshdogRun("meshdog, torchrun c10d", "meshdog", env=stall),
        "meshdog-max-restarts": MeshdogRun(both, "meshdog", (_MAX_RESTARTS,), stall | _NEW_STORE),
        "torchrun": Launchers("torchrun c10d with --max-restarts", "timeout", (_MAX_RESTARTS,), _NEW_STORE),
        "nvrx": Nvrx("NVRx", "nvrx", nvrx),
    }
