"""Meters that decide whether a rank is working or idle, from the resources that it uses."""

import math
from collections.abc import Set

from watchdog.core.samples import Heartbeat, Usage

# Up to these rates per second, a process may be only polling, logging or keeping a connection alive.
_IDLE_RATES = Usage(
    cpu_s=0.05,
    file_bytes=4096,
    disk_bytes=262144,
    major_faults=10,
    socket_bytes=4096,
    gpu_s=0.05,
    gpu_memory_s=0.02,
    kernel_io_s=0.5,
    runnable_s=0.5,
)
_SPINNING_CORES_PER_GROUP = 2  # A pipeline stage has a communicator, and so a thread, for each neighbour.


class WorkMeter:
    """Records when a rank last worked, judged by some fields of `Usage`."""

    def __init__(self, fields: tuple[str, ...] = Usage.__struct_fields__) -> None:
        self.worked_at = -math.inf
        self._excess = dict.fromkeys(fields, 0.0)

    def add(self, before: Usage, after: Usage, elapsed_s: float, window_s: float, now: float) -> None:
        """Add the usage between two samples.

        Use above the idle rate adds up. It counts as work once it equals half the idle rate over `window_s`, so that
        rare short bursts do not hide a hang.
        """
        for field, excess in self._excess.items():
            if not (used := getattr(after, field) - getattr(before, field)) and not excess:
                continue
            rate = getattr(_IDLE_RATES, field)
            excess = max(0, excess + used - rate * elapsed_s)
            if excess >= rate * min(max(window_s, 1), 120) / 2:
                self.worked_at, excess = now, 0
            self._excess[field] = excess


class RunnableMeter:
    """Adds up the time for which a rank was running or ready to run. On a crowded host it may get no CPU time."""

    def __init__(self) -> None:
        self.total_s = 0.0
        self._was_runnable = False
        self._last_threads: Set[int] = frozenset()

    def add(self, elapsed_s: float, main_is_runnable: bool, threads: Set[int], hook_is_runnable: bool) -> None:
        """Count one sample of the threads' states for all of `elapsed_s`. `threads` are the runnable ones."""
        # A thread that only polls is runnable for a moment, and so not in two samples in a row.
        is_runnable = main_is_runnable or not self._last_threads.isdisjoint(threads)
        if hook_is_runnable:
            # Keep the last state: the rank may be asleep only until the hook's thread gets a CPU and frees the GIL.
            is_runnable, threads = is_runnable or self._was_runnable, threads or self._last_threads
        self._was_runnable, self._last_threads = is_runnable, threads
        self.total_s += elapsed_s if is_runnable else 0


class SpinMeter:
    """Adds up the CPU time that NCCL's own threads spend spinning on a pending operation, which is not work."""

    def __init__(self) -> None:
        self.total_s = 0.0
        self._last: tuple[float, float, float] | None = None

    def add(self, process_cpu_s: float, heartbeat: Heartbeat | None, now: float) -> None:
        """Add one sample. `heartbeat` is None while the hook does not tick, and then all CPU time counts as work."""
        if heartbeat is None or heartbeat.spinning_groups <= 0:
            self._last = None
            return
        last, self._last = self._last, (process_cpu_s, heartbeat.python_cpu_s, now)
        if last is not None:
            # The hook reads its clocks a little earlier, so this may be negative. The errors cancel.
            native_s = (process_cpu_s - last[0]) - (heartbeat.python_cpu_s - last[1])
            self.total_s += min(native_s, (now - last[2]) * heartbeat.spinning_groups * _SPINNING_CORES_PER_GROUP)
