"""The exit status: noting it in case the kernel forgets it, and keeping a condemned rank from exiting with 0.

For a healthy job on a current kernel, no function is wrapped.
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

_REMEMBERS_SINCE = (6, 15)


def kernel_forgets() -> bool:
    """Return whether this kernel forgets a status as soon as the parent has reaped the process."""
    try:
        return tuple(map(int, posix.uname().release.split("-")[0].split(".")[:2])) < _REMEMBERS_SINCE
    except ValueError:
        return True


class _Wrapper:
    """Stands in for an exit function. Like the original it does not bind `self`, and it pickles as the original."""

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
    def __init__(self, cells: memoryview, address: int) -> None:
        self._cells, self._address = cells, address
        self._pid = posix.getpid()
        self._wraps_hard_exit = self._wraps_soft_exit = self._asked_to_fail = False

    def forbid_success(self) -> None:
        """Turn a later exit with 0 into one with 75."""
        self.wrap_hard_exit()
        if not self._wraps_soft_exit:
            self._wraps_soft_exit = True
            sys.exit = _Wrapper(sys.exit, self._before_soft_exit)

    def at_exit(self, has_failed: bool) -> None:
        """Have the C library act once the interpreter has run all of its clean-up."""
        if self._cells[shm_layout.CONDEMNED] and not (has_failed or self._asked_to_fail):
            libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(shm_layout.EXIT_RETRY), None)
        else:
            # glibc calls this with the status and the address, and srand48_r stores its first argument at its second.
            with contextlib.suppress(AttributeError):
                libc.on_exit(libc.srand48_r, ctypes.c_void_p(self._address + 8 * shm_layout.FINAL_STATUS))

    def wrap_hard_exit(self) -> None:
        """Where the kernel forgets a status, only this can tell `os._exit(0)` from a kill."""
        original = getattr(os._exit, "__wrapped__", os._exit)  # A forked child has its parent's wrapper.
        if not self._wraps_hard_exit and original is posix._exit:
            self._wraps_hard_exit = True
            os._exit = _Wrapper(original, self._before_hard_exit)

    def _before_hard_exit(self, status: Any) -> Any:
        if posix.getpid() == self._pid and isinstance(status, int):
            status = shm_layout.EXIT_RETRY if self._cells[shm_layout.CONDEMNED] and not status else status
            self._cells[shm_layout.EXIT_STATUS] = status % 256 + 1
        return status

    def _before_soft_exit(self, status: Any) -> Any:
        if posix.getpid() == self._pid:
            self._asked_to_fail = status not in (None, 0)
        return status
