"""Takes stacks of processes whose hook cannot answer, such as frozen ranks and data loader workers.

`dump_by_signal` sends signals to the process. `spy` does not.
"""

import asyncio
import contextlib
import json
import os
import re
import shutil
import signal
import sys
from typing import Any

from collectors.processes import Process
from watchdog.core.samples import Thread

_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_MAX_FRAMES = 64
_DUMP_POLLS, _DUMP_POLL_S = 150, 0.001  # The kill waits for the dump, so give up on a process that does not write it.


def spy_program() -> str | None:
    """Return the path of py-spy, or None if it is not installed."""
    return shutil.which("py-spy", path=os.pathsep.join((os.path.dirname(sys.executable), os.environ.get("PATH", ""))))


async def spy(process: Process, timeout_s: float) -> list[Thread]:
    """Return the threads from py-spy, the main one first, or none on failure. It only reads memory, so it is safe."""
    with contextlib.suppress(OSError, RuntimeError, ValueError, LookupError, TypeError, asyncio.TimeoutError):
        if (program := spy_program()) is None or not process.is_alive():
            return []
        child = await asyncio.create_subprocess_exec(
            *(program, "dump", "--nonblocking", "--json", "--pid", str(process.pid)),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,
        )
        try:
            output, _ = await asyncio.wait_for(child.communicate(), timeout_s)
        finally:
            if child.returncode is None:
                child.kill()
        threads = json.loads(output)
        main = next((thread for thread in threads if thread["thread_name"] == "MainThread"), threads[-1])
        return [_from_spy(thread) for thread in (main, *(other for other in threads if other is not main))]
    return []


def _from_spy(thread: dict[str, Any]) -> Thread:
    """Return the thread with its functions named as the hook names them: py-spy puts a method's class first."""
    frames = ((f["filename"], int(f["line"]), f["name"].rpartition(".")[2]) for f in thread["frames"][:_MAX_FRAMES])
    return Thread(tuple(frames), str(thread["thread_name"] or "")[:100])


async def dump_by_signal(process: Process, number: int, dump_fd: int) -> list[Thread]:
    """Send the hook's `faulthandler` signal and SIGCONT, and return the threads from the dump, the main one first.

    The signal interrupts sleeps in native code, so use this only on a condemned process. Nothing is sent unless the
    process has a handler for that signal.
    """
    if not signal.SIGRTMIN <= number <= signal.SIGRTMAX or not _is_in_mask(process, "SigCgt", number):
        return []
    start = size = os.fstat(dump_fd).st_size
    process.send_signal(number)
    process.send_signal(signal.SIGCONT)
    for _ in range(_DUMP_POLLS):
        await asyncio.sleep(_DUMP_POLL_S)
        before, size = size, os.fstat(dump_fd).st_size
        if start < before == size and not _is_in_mask(process, "SigBlk", number):  # Blocked while its handler runs.
            break
    return parse_dump(os.pread(dump_fd, 1 << 20, start).decode(errors="replace"))


def _is_in_mask(process: Process, field: str, number: int) -> bool:
    """Return whether a signal is in one of the masks in the process's /proc status."""
    mask = process.status_field(field)
    return bool(mask and int(mask[0], 16) >> number - 1 & 1)


def parse_dump(text: str) -> list[Thread]:
    """Return the threads in a dump of `faulthandler`, the main one first, or none if the dump lacks that one."""
    if text.endswith("\n...\n"):  # It stops after 100 threads, and the main thread, as the oldest, comes last.
        return []
    threads = [
        Thread(tuple((file, int(line), function) for file, line, function in _FRAME.findall(part)[:_MAX_FRAMES]))
        for part in reversed(text.split("most recent call first")[1:])
    ]
    return threads if threads and threads[0].stack else []
