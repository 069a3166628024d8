"""Reads a rank's shared memory, and writes the daemon's cells in it.

The daemon uses `pread` and never maps the memory, so nothing that a rank does to it can crash the daemon.
"""

import contextlib
import fcntl
import math
import os
import struct
from collections.abc import Sequence

from watchdog.common import shm_layout
from watchdog.core.samples import Heartbeat, Phase, SaveCells

_CELLS = struct.Struct(f"{shm_layout.CELLS}q")
_GET_SEALS = 1034  # fcntl.F_GET_SEALS, which conda's Python lacks.


def is_memory_file(fd: int) -> bool:
    """Return whether `fd` is a readable in-memory file. Unlike one on a disk or FUSE, it never blocks its reader."""
    try:
        fcntl.fcntl(fd, _GET_SEALS)
        os.pread(fd, 1, 0)
    except OSError:
        return False
    return True


def open_memory_file(pid: int, number: int) -> int:
    """Open a hook's memory file through /proc. Raises OSError if that descriptor is anything else."""
    path = os.open(f"/proc/{pid}/fd/{number}", os.O_PATH)  # Really opening a device or a pipe has side effects.
    try:
        if not os.readlink(link := f"/proc/self/fd/{path}").startswith("/memfd:meshdog"):
            raise FileNotFoundError(f"descriptor {number} of pid {pid} is no longer the hook's")
        return os.open(link, os.O_RDWR)
    finally:
        os.close(path)


def read_heartbeat(fd: int) -> Heartbeat:
    data = os.pread(fd, shm_layout.SIZE, 0).ljust(shm_layout.SIZE, b"\0")
    cells = _CELLS.unpack_from(data)
    beats = cells[shm_layout.BEATS]
    between_tasks = cells[shm_layout.BETWEEN_TASKS] if cells[shm_layout.PHASE_BUDGET_MS] == shm_layout.NO_PHASE else 0
    return Heartbeat(
        beats=beats,
        step=_step(cells[shm_layout.STEP]),
        ticks=cells[shm_layout.TICKS],
        waiting_ticks=cells[shm_layout.WAITING_TICKS],
        hook_cpu_s=cells[shm_layout.HOOK_CPU_NS] / 1e9,
        hook_busy=bool(cells[shm_layout.HOOK_BUSY]),
        collective_changes=cells[shm_layout.COLLECTIVE_CHANGES],
        automatic=cells[shm_layout.AUTOMATIC] == beats + 1,
        reason_unwritten=bool(cells[shm_layout.REASON_UNWRITTEN]),
        enqueued=cells[shm_layout.COLLECTIVES_ENQUEUED],
        completed=cells[shm_layout.COLLECTIVES_COMPLETED],
        pending=bool(cells[shm_layout.COLLECTIVE_PENDING]),
        waiting=bool(cells[shm_layout.WAITING]),
        still_s=(cells[shm_layout.STILL_MS] - 1) / 1000 if cells[shm_layout.STILL_MS] > 0 else None,
        spinning_groups=cells[shm_layout.SPINNING_GROUPS],
        python_cpu_s=cells[shm_layout.PYTHON_CPU_NS] / 1e9,
        timeout_s=cells[shm_layout.COLLECTIVE_TIMEOUT_MS] / 1000 or None,
        beats_are_collectives=bool(cells[shm_layout.BEATS_ARE_COLLECTIVES]),
        replays=cells[shm_layout.REPLAYS],
        debugger=bool(cells[shm_layout.DEBUGGER]),
        unattended=cells[shm_layout.DEBUGGER] == shm_layout.UNATTENDED,
        reads_terminal=cells[shm_layout.DEBUGGER] == shm_layout.ASKING,
        groups_destroyed=cells[shm_layout.GROUPS_DESTROYED_AT] == beats + 1,
        between_tasks=bool(between_tasks),
        may_have_a_task=between_tasks == shm_layout.MAY_HAVE_A_TASK,
        socket_ticks=cells[shm_layout.SOCKET_TICKS],
        asleep_s=cells[shm_layout.ASLEEP_MS] / 1000,
        phase_changes=cells[shm_layout.PHASE_CHANGES],
        phase=_phase(cells, data[shm_layout.PHASE_NAME]),
        done=cells[shm_layout.DONE_AT] == beats + 1,
        shutting_down=cells[shm_layout.SHUTDOWN_AT] == beats + 1,
        exit_status=_exit_status(cells),
        save=save_cells(cells),
        automatic_beats=max(0, cells[shm_layout.AUTOMATIC] - 1),
        saves=cells[shm_layout.PROTECTED_PHASES] // shm_layout.SAVE_COUNT_UNIT,
        protected_s=cells[shm_layout.PROTECTED_PHASES] % shm_layout.SAVE_COUNT_UNIT / 1000,
        progress_seen_at=_progress_seen_at(cells),
    )


def _progress_seen_at(cells: Sequence[int]) -> float | None:
    if cells[shm_layout.SEEN_PROGRESS] != shm_layout.count_progress(cells):
        return None
    return cells[shm_layout.SEEN_PROGRESS_AT_NS] / 1e9 or None


def save_cells(cells: Sequence[int]) -> SaveCells | None:
    if cells[shm_layout.SAVE_CALLS] <= 0:
        return None
    return SaveCells(
        calls=cells[shm_layout.SAVE_CALLS],
        every_s=cells[shm_layout.SAVE_EVERY_MS] / 1000,
        state=cells[shm_layout.SAVE_STATE],
        waited_s=cells[shm_layout.SAVE_WAITED_MS] / 1000,
        step=_step(cells[shm_layout.SAVE_STEP]),
        beats=cells[shm_layout.SAVE_BEATS],
        longest_save_s=cells[shm_layout.LONGEST_SAVE_MS] / 1000,
        needs_sigusr1=bool(cells[shm_layout.NEEDS_SIGUSR1]),
        is_ordered=bool(cells[shm_layout.SAVE_ORDERED]),
        order=cells[shm_layout.SAVE_ORDER],
        reason=cells[shm_layout.SAVE_REASON],
        confirmed_step=_step(cells[shm_layout.CONFIRMED_STEP]),
        confirmed_beats=cells[shm_layout.CONFIRMED_BEATS],
        confirmed_at=cells[shm_layout.CONFIRMED_AT_MS] / 1000 or None,
        is_last_call=cells[shm_layout.LAST_SAVE_CALL] == cells[shm_layout.SAVE_CALLS],
        call=cells[shm_layout.SAVE_CALL],
    )


def _step(cell: int) -> int | None:
    return None if cell == shm_layout.NO_STEP else cell


def _exit_status(cells: tuple[int, ...]) -> int | None:
    if cells[shm_layout.FINAL_STATUS] & 0xFFFF == shm_layout.FINAL_STATUS_MARK:
        return cells[shm_layout.FINAL_STATUS] >> 16 & 0xFF
    return cells[shm_layout.EXIT_STATUS] - 1 if cells[shm_layout.EXIT_STATUS] > 0 else None


def _phase(cells: tuple[int, ...], name: bytes) -> Phase | None:
    budget_ms = cells[shm_layout.PHASE_BUDGET_MS]
    if budget_ms == shm_layout.NO_PHASE:
        return None
    budget_s = budget_ms / 1000 if budget_ms > 0 else math.inf if budget_ms == shm_layout.ENDLESS_BUDGET else None
    text = "".join(char if char.isprintable() else "?" for char in name.rstrip(b"\0").decode(errors="replace"))
    at_least_s = 0 if budget_s else cells[shm_layout.PHASE_AT_LEAST_MS] / 1000
    return Phase(text, budget_s, bool(cells[shm_layout.PHASE_PROTECTED]), at_least_s)


def mark_condemned(fd: int) -> None:
    """Set the flag from which the rank's hook learns that its job has a verdict and is being ended."""
    with contextlib.suppress(OSError):
        write_cells(fd, shm_layout.CONDEMNED, 1)


def write_cells(fd: int, first: int, *values: int) -> None:
    """Write consecutive cells, from the index `first`."""
    os.pwrite(fd, struct.pack(f"{len(values)}q", *values), first * 8)
