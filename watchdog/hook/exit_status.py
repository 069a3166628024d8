"""Records the exit status in shared memory, and keeps a condemned rank from exiting with 0.

The daemon needs the recorded status before Linux 6.15. In a healthy job on a later kernel, no function is wrapped.
"""

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from watchdog.common import shm_layout
from watchdog.hook.isolation.unpatched import libc, posix

_KERNEL_KEEPS_STATUS_SINCE = (6, 15)


def kernel_discards_status() -> bool:
    """Return whether this kernel discards an exit status as soon as the parent has reaped the process."""
    try:
        return tuple(map(int, posix.uname().release.split("-")[0].split(".")[:2])) < _KERNEL_KEEPS_STATUS_SINCE
    except ValueError:
        return True


class _Wrapper:
    """Replaces an exit function. Like the built-in, it does not bind as a method. It pickles as the built-in."""

    def __init__(self, original: Any, adjust: Callable[[Any], Any]) -> None:
        functools.update_wrapper(self, original)
        self._original, self._adjust = original, adjust

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if len(arguments) + len(options) > 1:
            return self._original(*arguments, **options)
        return self._original(self._adjust(next(iter([*arguments, *options.values()]), None)))

    def __reduce__(self) -> tuple[Any, ...]:
        return next, (iter([self._original]),)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def __repr__(self) -> str:
        return repr(self._original)


class ExitStatus:
    """Records or overrides this process's exit status. A forked child's exit is not affected by the wrappers."""

    def __init__(self, cells: memoryview, address: int) -> None:
        self._cells, self._address = cells, address
        self._pid = posix.getpid()
        self._wraps_os_exit = self._wraps_sys_exit = self._asked_to_fail = False

    def forbid_success(self) -> None:
        """Make a later exit with status 0 use status 75 instead."""
        self.wrap_os_exit()
        if not self._wraps_sys_exit:
            self._wraps_sys_exit = True
            sys.exit = _Wrapper(sys.exit, self._before_sys_exit)

    def at_exit(self, has_failed: bool) -> None:
        """Register a C exit handler, which runs after all of the interpreter's clean-up.

        It exits with 75 if a condemned rank is about to exit with 0. Otherwise it records the status.
        """
        if self._cells[shm_layout.CONDEMNED] and not (has_failed or self._asked_to_fail):
            libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(shm_layout.EXIT_RETRY), None)
        else:
            # No Python can run that late, so borrow a C function. glibc calls srand48_r(status, address), which
            # stores the status at that address, next to FINAL_STATUS_MARK.
            with contextlib.suppress(AttributeError):
                libc.on_exit(libc.srand48_r, ctypes.c_void_p(self._address + 8 * shm_layout.FINAL_STATUS))

    def wrap_os_exit(self) -> None:
        """Wrap `os._exit`. If the kernel discards the status, nothing else distinguishes `os._exit(0)` from a kill."""
        original = getattr(os._exit, "__wrapped__", os._exit)  # A forked child has its parent's wrapper.
        if not self._wraps_os_exit and original is posix._exit:
            self._wraps_os_exit = True
            os._exit = _Wrapper(original, self._before_os_exit)

    def _before_os_exit(self, status: Any) -> Any:
        if posix.getpid() == self._pid and isinstance(status, int):
            status = shm_layout.EXIT_RETRY if self._cells[shm_layout.CONDEMNED] and not status else status
            self._cells[shm_layout.EXIT_STATUS] = status % 256 + 1
        return status

    def _before_sys_exit(self, status: Any) -> Any:
        if posix.getpid() == self._pid:
            self._asked_to_fail = status not in (None, 0)
        return status
