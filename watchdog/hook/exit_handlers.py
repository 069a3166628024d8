"""Detects when the interpreter begins to shut down, and which exception, if any, ended the program."""

import atexit
import contextlib
import dis
import sys
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any, NoReturn

from watchdog.common import shm_layout
from watchdog.hook.introspection import frames
from watchdog.hook.introspection.frames import outwards
from watchdog.hook.introspection.prompts import is_interactive_interpreter
from watchdog.hook.isolation.unpatched import posix

_INTERRUPTED = 130  # The shell's status for Ctrl-C: 128 + SIGINT.


class ExitHandlers:
    """Runs callbacks when the program crashes and when it exits, and marks the shutdown in shared memory."""

    def __init__(
        self, cells: memoryview, on_crash: Callable[[BaseException], None], on_exit: Callable[[], None]
    ) -> None:
        self.has_failed = False
        self._cells, self._on_crash, self._on_exit = cells, on_crash, on_exit
        self._pid, self._main = posix.getpid(), frames.main_thread()
        self._shutting_down = False
        stack = list(outwards(frames.frame_of(self._main)))
        self._script = stack[-1].code if stack else None
        self._is_spawned_by_torch = any(frame.file.endswith("torch/multiprocessing/spawn.py") for frame in stack)

    def install(self) -> None:
        atexit.register(self._at_exit)
        # `_at_shutdown` runs after the traceback is printed, but before the interpreter waits for other threads.
        with contextlib.suppress(AttributeError, RuntimeError):
            threading._register_atexit(self._at_shutdown)  # type: ignore[attr-defined]
        if self._is_spawned_by_torch and (spawn := sys.modules.get("torch.multiprocessing.spawn")) is not None:
            vars(spawn)["sys"] = _SysOfSpawn(self._crash_if_ours)

    def uncaught(self) -> BaseException | None:
        """Return the exception that ended the main script, if any.

        This reads `sys.last_value` and does not set `sys.excepthook`, which the program could replace.
        """
        error: BaseException | None = getattr(sys, "last_value", None)
        trace = getattr(error, "__traceback__", None)
        if trace is None or trace.tb_frame.f_code is not self._script or is_interactive_interpreter():
            return None
        still_runs = any(frame.code is self._script for frame in outwards(frames.frame_of(self._main)))
        return error if _has_left_its_frame(trace) and not still_runs else None

    def _crash_if_ours(self, error: BaseException) -> None:
        """Report a crash, unless this is a forked child that has inherited the handlers."""
        if posix.getpid() == self._pid:
            self.has_failed = True
            self._cells[shm_layout.EXIT_STATUS] = 1 + 1  # The cell holds the status plus one.
            self._on_crash(error)

    def _at_shutdown(self) -> None:
        if self._shutting_down or posix.getpid() != self._pid:
            return
        self._shutting_down = True
        with contextlib.suppress(Exception):
            if isinstance(error := self.uncaught(), KeyboardInterrupt):
                self.has_failed = True
                self._cells[shm_layout.EXIT_STATUS] = _INTERRUPTED + 1
            elif error is not None:
                self._crash_if_ours(error)
        self._cells[shm_layout.SHUTDOWN_AT] = self._cells[shm_layout.BEATS] + 1

    def _at_exit(self) -> None:
        if posix.getpid() == self._pid:
            self._at_shutdown()
            # Set SHUTDOWN_AT again, because other threads may have beaten since the shutdown began.
            self._cells[shm_layout.SHUTDOWN_AT] = self._cells[shm_layout.BEATS] + 1
            with contextlib.suppress(Exception):
                self._on_exit()


def _has_left_its_frame(trace: TracebackType) -> bool:
    """Return whether the exception ended its outermost frame. A script may put a caught one in `sys.last_value`."""
    frame = trace.tb_frame
    operation, argument = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
    raises_again = dis.opname[operation] == "RERAISE" or (dis.opname[operation], argument) == ("RAISE_VARARGS", 0)
    return raises_again or frame.f_lasti == trace.tb_lasti


class _SysOfSpawn:
    """Replaces `sys` inside `torch.multiprocessing.spawn`, to report a rank's exception.

    That module catches the exception and calls `sys.exit`, so the crash would otherwise look like a plain exit.
    """

    def __init__(self, on_crash: Callable[[BaseException], None]) -> None:
        self._on_crash = on_crash

    def __getattr__(self, name: str) -> Any:
        return getattr(sys, name)

    def exit(self, status: int | None = None) -> NoReturn:
        if isinstance(error := sys.exc_info()[1], Exception):
            self._on_crash(error)
        sys.exit(status)
