"""Which GPUs one rank uses, found without CUDA: by NVML's lists of processes, else by what the rank may see."""

import math

from collectors.processes import Process
from watchdog.common.gpu_devices import NVIDIA_MAJOR
from watchdog.core.hardware import Gpu, GpuUse
from watchdog.core.health import placement
from watchdog.core.health.placement import GpuUser
from watchdog.daemon.hardware.monitor import HardwareMonitor
from watchdog.daemon.net.unix_messages import Identity

_CONTEXT_BYTES = 1 << 30  # A bare CUDA context takes less.
_FULLY_BUSY = 0.95


class RankGpus:
    def __init__(self, process: Process, started_at: float, monitor: HardwareMonitor) -> None:
        self.uuids: tuple[str, ...] = ()  # The main one first.
        self.sure = False
        self.uses_fabric = False
        self._process, self._started_at, self._monitor = process, started_at, monitor
        self._memory: dict[str, int] = {}  # Kept while a GPU cannot be asked, since that is when it matters.
        self._peak: dict[str, int] = {}
        self._seen: tuple[object, ...] = ()
        self._busy_s, self._memory_s, self._busy_at = 0.0, 0.0, math.inf

    @property
    def stray(self) -> tuple[str, ...]:
        """By the peak, since a rank that exits may give its main GPU back first."""
        main = max(self._peak, key=self._peak.__getitem__, default=None)
        lesser = (uuid for uuid in self.uuids if main not in (None, uuid))
        return tuple(uuid for uuid in lesser if self._memory.get(uuid, 0) < _CONTEXT_BYTES)

    @property
    def used(self) -> set[str]:
        return set(self.uuids) - set(self.stray)

    def refresh(self, identity: Identity) -> None:
        monitor = self._monitor
        if not monitor.state.gpus or self._seen == (seen := (identity, *monitor.state.gpu_read_at.values())):
            return
        self._seen, gpus = seen, list(monitor.state.gpus.values())
        sight = placement.visible(gpus, identity.gpu_minors, identity.variables)
        for gpu in gpus:
            if gpu.processes is not None and monitor.state.gpu_read_at[gpu.index] >= self._started_at:
                # In a container the driver's pids may be the host's, and match ours by chance.
                believed = monitor.sees_host_pids or gpu in sight.gpus
                own = [each.memory_bytes or 0 for each in gpu.processes if believed and each.pid == self._process.pid]
                if own:
                    self._memory[gpu.uuid] = sum(own)
                    self._peak[gpu.uuid] = max(sum(own), self._peak.get(gpu.uuid, 0))
                elif gpu.processes or not self._is_troubled(gpu):
                    self._memory.pop(gpu.uuid, None)
        if self._memory:
            self.uuids, self.sure = tuple(sorted(self._memory, key=lambda uuid: -self._memory[uuid])), True
        elif self._peak:  # It is exiting, or has given its GPUs back.
            self.sure = False
        else:
            self._presume(sight, identity)

    def _is_troubled(self, gpu: Gpu) -> bool:
        return any(entry.fault.gpu == gpu.uuid for entry in self._monitor.fault_log.entries.values())

    def _presume(self, sight: placement.Visible, identity: Identity) -> None:
        gpu, inevitable = placement.presumed(sight, identity.local_rank, identity.local_size)
        if (
            gpu is not None
            and self.uuids == (gpu.uuid,)
            and gpu.value("memory_used_bytes") is None
            and self._is_troubled(gpu)
        ):
            return  # It can no longer say whether anybody uses it.
        self.uuids, self.sure = (gpu.uuid,) if gpu else (), False
        if gpu and inevitable and (gpu.processes is None or (gpu.processes and not self._monitor.sees_host_pids)):
            self.sure = gpu.minor in self._process.open_devices(NVIDIA_MAJOR)

    def busy_s(self, waiting: bool, pending: bool, now: float) -> tuple[float, float]:
        """Return running totals of its GPU's busy time, and of the time in which that GPU's memory was in use.

        A collective that waits keeps the GPU busy and leaves its memory alone, so beside one only the memory counts.
        """
        busy, memory = self._highest("utilization_ratio", now), self._highest("memory_utilization_ratio", now)
        elapsed_s, self._busy_at = min(max(now - self._busy_at, 0), self._monitor.fresh_s), now
        if not waiting and not (pending and memory is not None):
            self._busy_s += (busy or 0) * elapsed_s
        self._memory_s += (memory or 0) * elapsed_s
        return self._busy_s, self._memory_s

    def spins(self, now: float) -> bool:
        """Return whether its GPU is fully busy and touches no memory."""
        if not self.sure or (self._highest("utilization_ratio", now) or 0) < _FULLY_BUSY:
            return False
        return self._highest("memory_utilization_ratio", now) == 0

    def _highest(self, reading: str, now: float) -> float | None:
        monitor, used = self._monitor, self.used
        fresh = (
            gpu for gpu in monitor.state.gpus.values() if now - monitor.state.gpu_read_at[gpu.index] < monitor.fresh_s
        )
        values = (gpu.value(reading) for gpu in fresh if gpu.uuid in used)
        return max((value for value in values if value is not None), default=None)

    def report(self, beat_age_s: float, now: float) -> GpuUse | None:
        if not self.uuids:
            return None
        monitor = self._monitor
        pid = self._process.pid if monitor.sees_host_pids else None
        tenant = GpuUser(self.uuids, self.sure, pid, now - self._started_at, beat_age_s, self.uses_fabric, self.stray)
        return placement.gpu_use(
            tenant, monitor.fault_log.faults(now), monitor.state.gpu_health.throttled(self.uuids[0], now)
        )
