"""Reads the usage of processes of which most are asleep, such as a rank's loader workers in a long step."""

import time
from collections.abc import Iterable

from collectors.processes import Process, usage_of
from watchdog.core.samples import Usage


class UsageCache:
    """Reads a process's files in /proc again only if its CPU clock has moved, which one system call shows.

    A coarse clock, as in a sandbox, may hide a change until a later read. So a count may be too low, never too high.
    """

    def __init__(self) -> None:
        self._known: dict[Process, tuple[int | None, Usage]] = {}

    def read(self, processes: Iterable[Process]) -> list[Usage]:
        """Return the usage of each process, and forget all others."""
        known, self._known = self._known, {}
        for process in processes:
            cpu_ns, last = _cpu_ns(process.pid), known.get(process)
            if last is None or cpu_ns is None or cpu_ns != last[0]:
                last = cpu_ns, usage_of(process.stat())
            self._known[process] = last
        return [usage for _, usage in self._known.values()]


def _cpu_ns(pid: int) -> int | None:
    try:
        return time.clock_gettime_ns(~pid << 3 | 2)  # Linux's id for the clock, as clock_getcpuclockid(3) gives it.
    except OSError:
        return None
