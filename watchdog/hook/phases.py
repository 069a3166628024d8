"""Tracks the phases that are open in this process, and writes the one that applies to shared memory."""

import math
from typing import Any, NamedTuple

from watchdog.common import shm_layout
from watchdog.common.durations import parse_duration
from watchdog.common.stderr import print_notice_once
from watchdog.hook.isolation.unpatched import thread, time


class _OpenPhase(NamedTuple):
    """A phase that a thread has entered and not yet left."""

    phase: Any
    thread: int
    budget_ms: int
    began_ns: int


class Phases:
    """The open phases of all threads, in the order in which they were entered."""

    def __init__(self, memory: memoryview, cells: memoryview) -> None:
        self._memory, self._cells = memory, cells
        self._open: list[_OpenPhase] = []
        self.lock = thread.RLock()  # Re-entrant: a signal handler may open a phase.

    def enter(self, phase: Any) -> None:
        with self.lock:
            self._open.append(_OpenPhase(phase, thread.get_ident(), _budget_ms(phase), time.monotonic_ns()))
            self._publish()

    def leave(self, phase: Any, has_failed: bool = False) -> None:
        """Close the latest entry of this phase, preferring one that the calling thread opened."""
        with self.lock:
            matching = [index for index, entry in enumerate(self._open) if entry.phase is phase]
            on_this_thread = [index for index in matching if self._open[index].thread == thread.get_ident()]
            if matching:
                entry = self._open.pop((on_this_thread or matching)[-1])
                if phase.protect:  # It is taken to be a save, whose duration shows how early the next must begin.
                    took_ms = (time.monotonic_ns() - entry.began_ns) // 10**6 + 1
                    self._cells[shm_layout.LONGEST_SAVE_MS] = max(took_ms, self._cells[shm_layout.LONGEST_SAVE_MS])
                    self._count_save(took_ms, has_failed)
            self._publish()

    def _count_save(self, took_ms: int, has_failed: bool) -> None:
        """Add a protected phase to the totals for `meshdog report`, unless it is a part of another."""
        if not any(entry.phase.protect for entry in self._open):
            added = took_ms if has_failed else took_ms + shm_layout.SAVE_COUNT_UNIT
            self._cells[shm_layout.PROTECTED_PHASES] = (self._cells[shm_layout.PROTECTED_PHASES] + added) % 2**63

    def _publish(self) -> None:
        """Take each thread's innermost phase, and write the one with the longest timeout to shared memory."""
        innermost = {entry.thread: entry for entry in self._open}.values()
        longest = max(innermost, key=_budget_order, default=None)
        if longest is not None:
            name = str(longest.phase.name).encode(errors="replace")[: shm_layout.PHASE_NAME_BYTES]
            self._memory[shm_layout.PHASE_NAME] = name.ljust(shm_layout.PHASE_NAME_BYTES, b"\0")
        # Count the change first, so that the daemon never compares the time before the change with the new timeout.
        self._cells[shm_layout.PHASE_CHANGES] += 1
        self._cells[shm_layout.PHASE_PROTECTED] = any(entry.phase.protect for entry in self._open)
        # Only the daemon knows whether the `busy` timeout is longer than another thread's own, so give it both.
        self._cells[shm_layout.PHASE_AT_LEAST_MS] = max([0, *(entry.budget_ms for entry in innermost)])
        self._cells[shm_layout.PHASE_BUDGET_MS] = longest.budget_ms if longest else shm_layout.NO_PHASE


def _budget_order(entry: _OpenPhase) -> tuple[int, int]:
    """Return a sort key that puts explicit timeouts first, then the default one, then no limit."""
    return {shm_layout.ENDLESS_BUDGET: 2, shm_layout.DEFAULT_BUDGET: 1}.get(entry.budget_ms, 0), entry.budget_ms


def _budget_ms(phase: Any) -> int:
    """Return the phase's timeout as a value of the PHASE_BUDGET_MS cell. An invalid one gives the default."""
    timeout = phase.timeout
    if timeout is None:
        return shm_layout.DEFAULT_BUDGET
    if hasattr(timeout, "total_seconds"):
        timeout = timeout.total_seconds()
    try:
        seconds = math.inf if isinstance(timeout, float) and timeout > 1e12 else parse_duration(timeout)
        if seconds == 0:
            raise ValueError("0 leaves no time at all; write a longer one, or off")
    except ValueError as error:
        print_notice_once(f"timeout of phase {phase.name!r}: {error}. Using the `busy` timeout.")
        return shm_layout.DEFAULT_BUDGET
    return shm_layout.ENDLESS_BUDGET if seconds > 1e12 else math.ceil(seconds * 1000)
