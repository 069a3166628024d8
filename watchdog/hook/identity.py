"""Which job and rank this process is. Asked again and again, since launchers set variables late."""

import contextlib
import io
import os
import posix
import sys
from typing import Any

from watchdog.common import gpu_devices, launcher_env
from watchdog.common.stderr import say_once
from watchdog.hook.collectives.groups import distributed

MAX_WORLD_SIZE = 2**20
_NOT_FOR_THE_DAEMON = ("MESHDOG_JOB", "MESHDOG_SOCKET", "MESHDOG_DISABLE", "MESHDOG_KEY")


class Identity:
    def __init__(self, given: dict[str, Any]) -> None:
        self.hint: tuple[int, int] | None = None  # From a framework. It yields only to torch itself, and to init().
        self.is_worker = bool(given.get("is_worker"))  # Of some pool. On its own, it is only observed.
        self.is_in_pool = False  # Its stack shows that it is a process pool's worker.
        self._given: dict[str, Any] = {}
        self._from_torch: tuple[int, int] | None = None  # Outlives the process group, as between two fits.
        self._store = ("", "")
        self._namespace = _pod_namespace()
        self._network = _network_namespace()
        self._gpu_minors = gpu_devices.permitted_minors()
        self._overrides = 0  # Counted, since what was given may be tensors, which do not compare plainly.
        self._kept: tuple[object, dict[str, Any]] = (None, {})
        self.override(given)

    def override(self, given: dict[str, Any]) -> None:
        self.hint = given.get("hint", self.hint)
        self._given = self._given | {key: value for key, value in given.items() if value is not None}
        self._overrides += 1

    @property
    def is_alone(self) -> bool:
        """Return whether it was the only rank of its job, when last resolved."""
        return bool(self._kept[1].get("world_size", 1) == 1)

    def resolve(self) -> dict[str, Any]:
        """Worked out afresh only after a change, since the trainer waits for the GIL meanwhile."""
        self._ask_torch()
        variables = dict(getattr(os.environ, "_data", os.environ))  # Undecoded, which is far quicker.
        sources = (variables, self._overrides, self.hint, self.is_worker, self._from_torch, self._store)
        if sources != self._kept[0]:
            # From the same copy, or a variable that the trainer sets for a moment would be kept for good.
            env = {os.fsdecode(name): os.fsdecode(value) for name, value in variables.items()}
            self._kept = (sources, self._describe(env))
        return self._kept[1] | {"versions": _versions()}

    def _describe(self, env: launcher_env.Env) -> dict[str, Any]:
        place = self._place(env)
        host, port = launcher_env.rendezvous(env)
        if not host:
            host, port = self._store
        name, run_id = self._given.get("job") or env.get("MESHDOG_JOB", ""), env.get("TORCHELASTIC_RUN_ID", "none")
        scheduler = env.get("SLURM_JOB_ID") or self._namespace
        local_rank, local_size = launcher_env.local_place(env)
        is_alone = place is None or place[1] == 1
        return {
            "name": _text(name),
            "nickname": _text(env.get("SLURM_JOB_NAME") or ("" if run_id == "none" else run_id)),
            "scheduler": _text(scheduler),
            "scheduler_job": _text(launcher_env.scheduler_job(env)),
            "run": _text(launcher_env.run_id(env)) if not (port or name) else "",
            "host": _text(host),
            "port": _text(port),
            "network": self._network,
            "in_pool": self.is_in_pool and is_alone,
            "peers": [_text(each) for each in launcher_env.hosts(env)],
            "rank": place[0] if place else None,
            "world_size": place[1] if place else 1,
            "local_rank": local_rank,
            "local_size": local_size,
            "restarts_left": launcher_env.restarts_left(env),
            "gpu_minors": self._gpu_minors,
            "variables": {_text(name): _text(env[name], 1000) for name in gpu_devices.variable_names(env)},
            "settings": {
                _text(key): _text(value)
                for key, value in env.items()
                if key.startswith("MESHDOG_") and key not in _NOT_FOR_THE_DAEMON
            }
            | ({"MESHDOG_MODE": "observe"} if self.is_worker and is_alone else {}),
        }

    def _ask_torch(self) -> None:
        with contextlib.suppress(Exception):
            # Any other question would start XLA's runtime. One of its processes may hold several replicas.
            if (xla := sys.modules.get("torch_xla")) is not None and xla._XLAC._xla_runtime_is_initialized():
                self._from_torch = (xla.runtime.process_index(), xla.runtime.process_count())
                return
        if (dist := distributed()) is None:
            return
        with contextlib.suppress(Exception):
            self._from_torch = (dist.get_rank(), dist.get_world_size())
            store = dist.distributed_c10d._get_default_store()
            while hasattr(store, "underlying_store"):
                store = store.underlying_store
            self._store = (store.host, str(store.port)) if hasattr(store, "host") else ("", store.path)

    def _place(self, env: launcher_env.Env) -> tuple[int, int] | None:
        found: tuple[Any, Any] = self._from_torch or self.hint or launcher_env.place(env) or (None, None)
        rank, size = self._given.get("rank", found[0]), self._given.get("world_size", found[1])
        if rank is None and size is None:
            return None
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if 0 <= int(rank) < int(size) <= MAX_WORLD_SIZE:
                return int(rank), int(size)
        say_once(
            f"rank {rank!r} of world size {size!r} is no place in a job, so this process is watched alone;"
            " set RANK and WORLD_SIZE to whole numbers with 0 <= RANK < WORLD_SIZE"
        )
        return None


def _versions() -> dict[str, str]:
    found = {"Python": ".".join(map(str, sys.version_info[:2]))}
    with contextlib.suppress(Exception):
        torch = vars(sys.modules["torch"])
        found["torch"] = _text(torch["__version__"])
        packed = torch["_C"]._nccl_version()
        found["NCCL"] = f"{packed >> 32}.{packed >> 16 & 0xFFFF}.{packed & 0xFFFF}"
    return found


def _text(value: object, limit: int = 200) -> str:
    return str(value)[:limit].encode(errors="backslashreplace").decode()[:1200]


def _network_namespace() -> int:
    try:
        return posix.stat("/proc/thread-self/ns/net").st_ino
    except OSError:
        return 0


def _pod_namespace() -> str:
    try:
        with io.FileIO("/var/run/secrets/kubernetes.io/serviceaccount/namespace") as file:
            return file.read().decode(errors="replace").strip()
    except OSError:
        return ""
