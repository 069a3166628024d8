"""The phases that are open in this process, published as the one whose budget applies."""

import math
from typing import Any, NamedTuple

from watchdog.common import shm_layout
from watchdog.common.durations import parse_duration
from watchdog.common.stderr import say_once
from watchdog.hook.isolation.unpatched import thread


class _Open(NamedTuple):
    phase: Any
    thread: int
    budget_ms: int


class Phases:
    def __init__(self, memory: memoryview, cells: memoryview) -> None:
        self._memory, self._cells = memory, cells
        self._open: list[_Open] = []
        self.lock = thread.RLock()  # Re-entrant: a signal handler may open a phase.

    def enter(self, phase: Any) -> None:
        with self.lock:
            self._open.append(_Open(phase, thread.get_ident(), _budget_ms(phase)))
            self._publish()

    def leave(self, phase: Any) -> None:
        with self.lock:
            mine = [index for index, entry in enumerate(self._open) if entry.phase is phase]
            here = [index for index in mine if self._open[index].thread == thread.get_ident()]
            if mine:
                del self._open[(here or mine)[-1]]
            self._publish()

    def _publish(self) -> None:
        innermost = {entry.thread: entry for entry in self._open}.values()
        longest = max(innermost, key=_length, default=None)
        if longest is not None:
            name = str(longest.phase.name).encode(errors="replace")[: shm_layout.PHASE_NAME_BYTES]
            self._memory[shm_layout.PHASE_NAME] = name.ljust(shm_layout.PHASE_NAME_BYTES, b"\0")
        # The change comes first, so that the daemon never sets an old gap against the new budget.
        self._cells[shm_layout.PHASE_CHANGES] += 1
        self._cells[shm_layout.PHASE_PROTECTED] = any(entry.phase.protect for entry in self._open)
        self._cells[shm_layout.PHASE_BUDGET_MS] = longest.budget_ms if longest else shm_layout.NO_PHASE


def _length(entry: _Open) -> tuple[int, int]:
    return {shm_layout.ENDLESS_BUDGET: 2, shm_layout.DEFAULT_BUDGET: 1}.get(entry.budget_ms, 0), entry.budget_ms


def _budget_ms(phase: Any) -> int:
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
        say_once(f"timeout of phase {phase.name!r}: {error}. Using the `busy` timeout.")
        return shm_layout.DEFAULT_BUDGET
    return shm_layout.ENDLESS_BUDGET if seconds > 1e12 else math.ceil(seconds * 1000)
