"""Tracks which thread trains, whether it still runs Python, and how much CPU time Python's threads use."""

import contextlib
import ctypes
import sys
import threading
from collections.abc import Callable
from typing import Any

from watchdog.hook.introspection import call_kinds, frames, pools
from watchdog.hook.introspection.frames import Frame
from watchdog.hook.isolation.unpatched import posix, thread, time

_SEMAPHORE_BYTES = 64


class TrainingThread:
    """The thread that calls `beat()`.

    The main thread is used before the first beat, and if the calling thread has ended or is idle in a thread pool.
    """

    def __init__(self, on_error: Callable[[BaseException], None] = lambda error: None) -> None:
        self.main = self.ident = self._beating = frames.main_thread()
        self.kind = call_kinds.OTHER
        self.ran_at = time.monotonic()  # When the training thread was last seen to run Python.
        self._on_error = on_error
        self._positions: list[tuple[int, int]] = []
        self._pending_call: _PendingCall | None = None

    @property
    def still_s(self) -> float:
        """Return for how long the thread has run no Python. A loop that only polls does not count as running."""
        return time.monotonic() - self.ran_at

    def follow_caller(self) -> None:
        """Make the calling thread the training thread."""
        self._beating = ident = thread.get_ident()
        if ident != self.main and (listed := listed_threads().get(ident)) is not None:
            _report_errors(listed, self._on_error)

    def frame(self) -> Frame | None:
        """Return the training thread's innermost frame, and update `ident`."""
        self.ident, frame = self._beating, frames.frame_of(self._beating)
        if self.ident != self.main and (frame is None or pools.is_idle_pool_thread(frame)):
            self.ident, frame = self.main, frames.frame_of(self.main)
        return frame

    def sample(self, closely: bool) -> Frame | None:
        """Update `kind` and `ran_at`, and return the frame. With `closely`, even a tight loop counts as running."""
        watched = [frame := self.frame()]
        self.kind = call_kinds.kind_of(frame)
        if self.kind == call_kinds.BACKWARD:  # Autograd's threads may run Python for it, for example to compile.
            started_by_python = {ident for ident, listed in listed_threads().items() if not _is_native(listed)}
            watched += map(frames.frame_of, sorted({*frames.threads()} - started_by_python - {thread.get_ident()}))
        positions = [(id(top.code), top.offset) for top in watched if top is not None]
        ran, self._positions = positions != self._positions, positions
        if self.ident == self.main and (closely or call_kinds.is_in_timed_sleep(frame)):
            self._pending_call = self._pending_call or _PendingCall()
            ran |= self._pending_call.has_run()
        if ran and not call_kinds.is_polling(frame):
            self.ran_at = time.monotonic()
        return frame


class _ErrorReporter:
    """Wraps one `threading.Thread`'s private `_invoke_excepthook`, to report the exception that ends the thread."""

    def __init__(self, original: Callable[[Any], None], on_error: Callable[[BaseException], None]) -> None:
        self._original, self._on_error, self._pid = original, on_error, posix.getpid()

    def __call__(self, dying: Any) -> None:
        self._original(dying)
        if isinstance(error := sys.exc_info()[1], Exception) and posix.getpid() == self._pid:
            with contextlib.suppress(Exception):
                self._on_error(error)


def _report_errors(listed: threading.Thread, on_error: Callable[[BaseException], None]) -> None:
    original = vars(listed).get("_invoke_excepthook")
    if original is not None and not isinstance(original, _ErrorReporter):
        vars(listed)["_invoke_excepthook"] = _ErrorReporter(original, on_error)


class _PendingCall:
    """Detects whether the main thread runs any bytecode, by queueing a `sem_post` with `Py_AddPendingCall`.

    Sampling the frame is not enough: a thread releases the GIL at few instructions, so a tight loop is always seen at
    the same one. The queued call runs no Python and interrupts no system call.
    """

    def __init__(self) -> None:
        self._api = ctypes.PyDLL(None)
        self._api.calloc.restype = ctypes.c_void_p
        # Never freed, since the last call may run as the interpreter ends.
        self._semaphore = ctypes.c_void_p(self._api.calloc(1, _SEMAPHORE_BYTES))
        self._api.sem_init(self._semaphore, 0, 0)
        self._is_queued = False

    def has_run(self) -> bool:
        """Return whether the main thread has run Python since this method was last called."""
        if self._is_queued and self._api.sem_trywait(self._semaphore) != 0:
            return False
        self._is_queued = self._api.Py_AddPendingCall(self._api.sem_post, self._semaphore) == 0
        return True


class PythonCpu:
    """A running total of the CPU time of Python's threads, other than the caller."""

    def __init__(self) -> None:
        self._total_ns = 0
        self._by_thread: dict[int, int] = {}

    def total_ns(self) -> int:
        readings = {}
        # After a fork, `threading` may still give the parent's id for the main thread, whose id is the pid.
        tasks = {posix.getpid(), *(listed.native_id for listed in listed_threads().values())}
        for task in tasks - {thread.get_native_id()}:
            with contextlib.suppress(OSError):
                if task is not None:
                    # Compute Linux's clock id for the thread: pthread_getcpuclockid may crash if the thread has ended.
                    readings[task] = time.clock_gettime_ns(~task << 3 | 6)
        self._total_ns += sum(max(0, ns - self._by_thread.get(task, 0)) for task, ns in readings.items())
        self._by_thread = readings
        return self._total_ns


def listed_threads() -> dict[int, threading.Thread]:
    """Return `threading`'s threads by ident. Not with `enumerate()`, whose lock gevent may have replaced."""
    return dict(getattr(threading, "_active", {}))


def _is_native(listed: threading.Thread) -> bool:
    """Return whether native code, and not `threading`, started this thread."""
    return type(listed).__name__ == "_DummyThread"
