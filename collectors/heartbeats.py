"""A rank's shared memory. It is read with `pread`, so nothing that a rank does to it can fault the daemon."""

import contextlib
import fcntl
import math
import os
import struct

from watchdog.core.samples import Heartbeat, Phase
from watchdog.hook import record

_CELLS = struct.Struct(f"{record.CELLS}q")
_GET_SEALS = 1034  # conda's Python lacks the name.


def is_memory_file(fd: int) -> bool:
    """Unlike a file on a disk or a FUSE mount, such a file never blocks its reader."""
    try:
        fcntl.fcntl(fd, _GET_SEALS)
        os.pread(fd, 1, 0)
    except OSError:
        return False
    return True


def open_memory_file(pid: int, number: int) -> int:
    """Open a hook's memory file through /proc. Raises OSError if that descriptor is anything else."""
    path = os.open(f"/proc/{pid}/fd/{number}", os.O_PATH)  # Opening a device or a pipe could have effects.
    try:
        if not os.readlink(link := f"/proc/self/fd/{path}").startswith("/memfd:meshdog"):
            raise FileNotFoundError(f"descriptor {number} of pid {pid} is no longer the hook's")
        return os.open(link, os.O_RDWR)
    finally:
        os.close(path)


def read_heartbeat(fd: int) -> Heartbeat:
    data = os.pread(fd, record.SIZE, 0).ljust(record.SIZE, b"\0")
    cells = _CELLS.unpack_from(data)
    beats = cells[record.BEATS]
    between_tasks = cells[record.BETWEEN_TASKS] if cells[record.PHASE_BUDGET_MS] == record.NO_PHASE else 0
    return Heartbeat(
        beats=beats,
        step=None if cells[record.STEP] == record.NO_STEP else cells[record.STEP],
        ticks=cells[record.TICKS],
        waiting_ticks=cells[record.WAITING_TICKS],
        hook_cpu_s=cells[record.HOOK_CPU_NS] / 1e9,
        hook_busy=bool(cells[record.HOOK_BUSY]),
        collective_changes=cells[record.COLLECTIVE_CHANGES],
        automatic=cells[record.AUTOMATIC] == beats + 1,
        owes_reason=bool(cells[record.VERDICT_UNHEARD]),
        enqueued=cells[record.COLLECTIVES_ENQUEUED],
        completed=cells[record.COLLECTIVES_COMPLETED],
        pending=bool(cells[record.COLLECTIVE_PENDING]),
        waiting=bool(cells[record.WAITING]),
        still_s=(cells[record.STILL_MS] - 1) / 1000 if cells[record.STILL_MS] > 0 else None,
        spinning_groups=cells[record.SPINNING_GROUPS],
        python_cpu_s=cells[record.PYTHON_CPU_NS] / 1e9,
        timeout_s=cells[record.COLLECTIVE_TIMEOUT_MS] / 1000 or None,
        beats_are_collectives=bool(cells[record.BEATS_ARE_COLLECTIVES]),
        replays=cells[record.REPLAYS],
        debugger=bool(cells[record.DEBUGGER]),
        unattended=cells[record.DEBUGGER] == record.UNATTENDED,
        asking=cells[record.DEBUGGER] == record.ASKING,
        groups_destroyed=cells[record.GROUPS_DESTROYED_AT] == beats + 1,
        between_tasks=bool(between_tasks),
        may_have_a_task=between_tasks == record.MAY_HAVE_A_TASK,
        socket_ticks=cells[record.SOCKET_TICKS],
        asleep_s=cells[record.ASLEEP_MS] / 1000,
        phase_changes=cells[record.PHASE_CHANGES],
        phase=_phase(cells, data[record.PHASE_NAME]),
        done=cells[record.DONE_AT] == beats + 1,
        shutting_down=cells[record.SHUTDOWN_AT] == beats + 1,
        exit_status=_exit_status(cells),
    )


def _exit_status(cells: tuple[int, ...]) -> int | None:
    if cells[record.FINAL_STATUS] & 0xFFFF == record.FINAL_STATUS_MARK:
        return cells[record.FINAL_STATUS] >> 16 & 0xFF
    return cells[record.EXIT_STATUS] - 1 if cells[record.EXIT_STATUS] > 0 else None


def _phase(cells: tuple[int, ...], name: bytes) -> Phase | None:
    budget_ms = cells[record.PHASE_BUDGET_MS]
    if budget_ms == record.NO_PHASE:
        return None
    budget_s = budget_ms / 1000 if budget_ms > 0 else math.inf if budget_ms == record.ENDLESS_BUDGET else None
    text = "".join(char if char.isprintable() else "?" for char in name.rstrip(b"\0").decode(errors="replace"))
    return Phase(text, budget_s, bool(cells[record.PHASE_PROTECTED]))


def mark_condemned(fd: int) -> None:
    with contextlib.suppress(OSError):
        os.pwrite(fd, struct.pack("q", 1), record.CONDEMNED * 8)
