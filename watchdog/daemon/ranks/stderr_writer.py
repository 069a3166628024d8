"""Writes verdicts and warnings to the job's own stderr, without ever blocking the daemon."""

import contextlib
import os
from collections.abc import Iterable
from functools import partial

from watchdog.common.stderr import with_time
from watchdog.core import fmt
from watchdog.core.fmt import printable
from watchdog.core.incident import Incident
from watchdog.daemon.base.tasks import in_thread, may_fail, spawn, until
from watchdog.daemon.ranks.rank import Rank

_WRITE_TIMEOUT_S = 0.1  # A write that takes longer is blocked, and the kill must not wait for it.
_MAX_WRITES_PER_USER = 256
_MAX_BACKLOG_BYTES = 16384
_WRITING = "write to a job's stderr"
_backlogs: dict[tuple[int, str], bytes] = {}  # By uid and file: the text still to write to each stderr in use.


def format_incident(opening: str, incident: Incident) -> str:
    """Return the lines that announce an incident, with any control characters in users' text escaped."""
    outlook = fmt.fault_and_next(incident.fault_of, incident.next_step.text)
    lines = [*incident.notes, incident.advice, outlook, f"Details: meshdog explain {incident.id}"]
    body = "".join(f"  {printable(line)}\n" for line in lines if line)
    return f"meshdog: {printable(f'{opening}: {incident.summary}').rstrip('.')}.\n{body}"


def print_warning(ranks: Iterable[Rank], incident: Incident) -> None:
    """Write a warning to these ranks' stderr, in the background."""
    spawn(write(ranks, format_incident(f"warning for job {incident.job} ({incident.kind})", incident)))


async def write(ranks: Iterable[Rank], text: str) -> None:
    """Write the text once to each distinct stderr of these ranks, after any earlier text that is still waiting.

    A newline goes first, because a progress bar leaves its line unfinished, and the daemon cannot read the output.
    """
    text = "\n" + with_time(text)
    targets: dict[tuple[int, str], int] = {}
    for rank in ranks:
        if rank.hook.stderr_fd is not None:
            with may_fail(_WRITING):
                # Unlike fstat, readlink never waits on the file's own file system.
                targets[rank.uid, os.readlink(f"/proc/self/fd/{rank.hook.stderr_fd}")] = rank.hook.stderr_fd
    for target, fd in targets.items():
        if target in _backlogs:
            _backlogs[target] += text.encode() if len(_backlogs[target]) < _MAX_BACKLOG_BYTES else b""
        elif sum(uid == target[0] for uid, _ in _backlogs) < _MAX_WRITES_PER_USER:
            with may_fail(_WRITING):
                spawn(_drain(target, os.dup(fd)))
                _backlogs[target] = text.encode()
    await until(lambda: _backlogs.keys().isdisjoint(targets), _WRITE_TIMEOUT_S)


async def _drain(target: tuple[int, str], fd: int) -> None:
    try:
        with may_fail(_WRITING):
            while data := _backlogs[target]:
                _backlogs[target] = b""
                copy = os.dup(fd)
                try:
                    await in_thread(partial(_write, copy, target[1], data))
                except OSError:  # No thread started, so `_write` will not close the copy.
                    os.close(copy)
                    raise
    finally:
        del _backlogs[target]
        os.close(fd)


def _write(fd: int, target: str, data: bytes) -> None:
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        stack.callback(os.close, fd)
        # The hook passes a pipe as an O_PATH descriptor, which must be reopened. Never reopen a named file.
        if target.startswith("pipe:"):
            with contextlib.suppress(PermissionError):
                fd = os.open(f"/proc/self/fd/{fd}", os.O_WRONLY | os.O_NONBLOCK)
                stack.callback(os.close, fd)
        os.write(fd, data)
