"""Starts the hook's thread, and hides it from the program.

`threading` does not list it, it receives no signals, profilers do not see it, and `os.fork` does not warn about it.
"""

import contextlib
import ctypes
import re
import sys
import warnings
from collections.abc import Callable
from typing import Any

from watchdog.hook.isolation.unpatched import libc, posix, thread, time

_START_S = 30  # Generous for a busy node. It only keeps a thread that dies at once from blocking the trainer.
_SIG_BLOCK, _SIGSET_BYTES = 0, 128
_SET_NAME = 15
_FORK_FILTER = ("ignore", re.compile(r"This process \(pid=\d+\) is multi-threaded"), DeprecationWarning, None, 0)
_FORK_S = 1.0  # How long _FORK_FILTER stays. Python may warn after the fork handlers run, so they cannot remove it.
_filtered: list[tuple[float, Any]] = []  # When the filter was added, and to which list of filters.


def start(run: Callable[[], None]) -> None:
    """Call `run` on a new hidden thread, and wait for it to start. Raises RuntimeError if it cannot start."""
    # Load libgcc now. glibc needs it to end a thread when Python exits, and aborts if no descriptor is free by then.
    with contextlib.suppress(OSError):
        ctypes.CDLL("libgcc_s.so.1")
    running = thread.allocate_lock()
    running.acquire()

    def begin() -> None:
        # Block all signals here: one delivered to this thread would not interrupt the program's system calls.
        libc.sigfillset(signals := ctypes.create_string_buffer(_SIGSET_BYTES))
        libc.pthread_sigmask(_SIG_BLOCK, signals, None)
        libc.prctl(_SET_NAME, b"meshdog", 0, 0, 0)
        _hide_from_profilers()
        running.release()
        run()

    thread.start_new_thread(begin, ())
    if not running.acquire(timeout=_START_S):
        raise RuntimeError("its thread did not start")


def _hide_from_profilers() -> None:
    """Turn tracing off for this thread. From Python 3.12, cProfile and coverage get the events of all threads."""
    if sys.version_info >= (3, 12):
        with contextlib.suppress(AttributeError):
            api = ctypes.PyDLL(None)
            api.PyThreadState_Get.restype = ctypes.c_void_p
            api.PyThreadState_EnterTracing(ctypes.c_void_p(api.PyThreadState_Get()))


def hide_from_fork() -> None:
    """Silence the warning of Python 3.12 and later about a fork with threads, if the only other thread is ours."""
    if sys.version_info >= (3, 12):
        with contextlib.suppress(OSError):
            restore_warnings(at_once=True)
            if posix.stat("/proc/self/task").st_nlink - 2 == 2:  # The folder has two links, plus one for each thread.
                filters: Any = warnings.filters
                filters.insert(0, _FORK_FILTER)  # filterwarnings() would make warnings that were shown once show again.
                _filtered.append((time.monotonic(), filters))


def restore_warnings(at_once: bool = False) -> None:
    """Remove the filter that `hide_from_fork` added, once the fork is over."""
    with contextlib.suppress(IndexError, ValueError):
        if _filtered and (at_once or time.monotonic() > _filtered[-1][0] + _FORK_S):
            _filtered.pop()[1].remove(_FORK_FILTER)
