"""One rank's GPUs in the daemon: which they are, how busy they are, and which fault affects the rank."""

import math

from collectors.processes import Process
from watchdog.common.gpu_devices import NVIDIA_MAJOR
from watchdog.core.hardware import GpuUse
from watchdog.core.health import placement
from watchdog.core.health.used_gpus import UsedGpus
from watchdog.daemon.hardware.monitor import HardwareMonitor
from watchdog.daemon.net.unix_messages import RankIdentity

_FULLY_BUSY = 0.95


class RankGpus(UsedGpus):
    """Feeds the node's latest GPU readings to `UsedGpus`, and measures the activity of the GPUs that it chooses."""

    def __init__(self, process: Process, started_at: float, monitor: HardwareMonitor) -> None:
        super().__init__(process.pid, monitor.sees_host_pids, lambda: process.open_devices(NVIDIA_MAJOR))
        self.uses_fabric = False  # Whether the rank's job uses several of this node's GPUs.
        self._started_at, self._state, self._fresh_s = started_at, monitor.state, monitor.fresh_s
        self._last_inputs: tuple[object, ...] = ()
        self._busy_s, self._memory_s, self._busy_at = 0.0, 0.0, math.inf

    def refresh(self, identity: RankIdentity) -> None:
        """Decide again which GPUs the rank uses, if a GPU has been read or the identity has changed since last time."""
        state = self._state
        if not state.gpus or self._last_inputs == (inputs := (identity, *state.gpu_read_at.values())):
            return
        self._last_inputs, gpus = inputs, list(state.gpus.values())
        read_since_start = [gpu for gpu in gpus if state.gpu_read_at[gpu.index] >= self._started_at]
        faulty = {entry.fault.gpu for entry in state.fault_log.entries.values()}
        visible = placement.visible(gpus, identity.gpu_minors, identity.variables)
        self.update(read_since_start, faulty, visible, identity.local_rank, identity.local_size)

    def busy_s(self, waiting: bool, pending: bool, now: float) -> tuple[float, float]:
        """Return running totals of the time in which the rank's GPU was busy, and in which it accessed its memory.

        A waiting collective keeps the GPU busy but accesses no memory. So busy time does not count while the rank is
        `waiting`, nor while a collective is `pending` if the memory's utilization can be read instead.
        """
        busy, memory = self._highest("utilization_ratio", now), self._highest("memory_utilization_ratio", now)
        elapsed_s, self._busy_at = min(max(now - self._busy_at, 0), self._fresh_s), now
        if not waiting and not (pending and memory is not None):
            self._busy_s += (busy or 0) * elapsed_s
        self._memory_s += (memory or 0) * elapsed_s
        return self._busy_s, self._memory_s

    def spins(self, now: float) -> bool:
        """Return whether the rank's GPU is fully busy and accesses no memory, as in a collective that waits."""
        if not self.sure or (self._highest("utilization_ratio", now) or 0) < _FULLY_BUSY:
            return False
        return self._highest("memory_utilization_ratio", now) == 0

    def _highest(self, reading: str, now: float) -> float | None:
        """Return the highest value of the named NVML reading among the rank's GPUs, or None if none is recent."""
        state, used = self._state, self.used
        fresh = (gpu for gpu in state.gpus.values() if now - state.gpu_read_at[gpu.index] < self._fresh_s)
        values = (gpu.value(reading) for gpu in fresh if gpu.uuid in used)
        return max((value for value in values if value is not None), default=None)

    def report(self, beat_age_s: float, now: float) -> GpuUse | None:
        """Return the rank's GPUs and the fault that affects it most, or None if it has no GPU."""
        if not self.uuids:
            return None
        pid, age_s = self._pid if self._sees_host_pids else None, now - self._started_at
        rank = placement.GpuUser(self.uuids, self.sure, pid, age_s, beat_age_s, self.uses_fabric, self.stray)
        throttled = self._state.gpu_health.throttled(self.uuids[0], now)
        return placement.gpu_use(rank, self._state.fault_log.faults(now), throttled)
