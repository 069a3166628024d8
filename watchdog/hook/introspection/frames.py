"""Copies other threads' stacks without affecting the program.

A real frame keeps its function's variables alive. If we held one while its function returned, a file that the function
dropped would be closed late, and by the wrong thread. So real frames are touched only by chains of built-in iterators.
Those run no bytecode, and Python switches threads only between bytecodes.

With the GIL off, the other thread runs on while we read. Python 3.14 makes that safe for all but a frame's variables,
and 3.13 does not make it safe at all.
"""

import functools
import gc
import sys
from collections.abc import Callable, Container, Iterable, Iterator
from itertools import accumulate, chain, repeat, starmap, takewhile
from operator import attrgetter, methodcaller
from types import CodeType
from typing import Any, NamedTuple, TypeVar

from watchdog.hook.isolation.unpatched import posix, thread

T = TypeVar("T")
_current_frames, _current_exceptions = sys._current_frames, sys._current_exceptions
_is_collecting, _stop_collecting, _collect_again = gc.isenabled, gc.disable, gc.enable
_has_gil: Callable[[], bool] = getattr(sys, "_is_gil_enabled", lambda: True)


class Frame(NamedTuple):
    """A frame without its variables."""

    code: CodeType
    offset: int  # The bytecode offset of its current instruction.
    caller: "Frame | None"

    @property
    def file(self) -> str:
        return self.code.co_filename

    @property
    def function(self) -> str:
        return self.code.co_name

    @property
    def line(self) -> int:
        return _line_at(self.code, self.offset)


def are_readable() -> bool:
    """Return whether other threads' frames can be read without the risk of a crash."""
    return _has_gil() or sys.version_info >= (3, 14)


def outwards(frame: Frame | None) -> Iterator[Frame]:
    """Yield the frame and then each of its callers."""
    while frame is not None:
        yield frame
        frame = frame.caller


def calls_of(frame: Frame | None, functions: Container[str]) -> list[Frame]:
    """Return the frame and its callers, as far as they run one of these functions. It is quicker than `outwards`."""
    found = []
    while frame is not None:
        if frame.code.co_name in functions:
            found.append(frame)
        frame = frame.caller
    return found


def frame_of(ident: int) -> Frame | None:
    """Return the innermost frame of a thread, or None if it has ended."""
    return linked(positions_of(ident))


def positions_of(ident: int) -> list[tuple[CodeType, int]]:
    """Return the code and the bytecode offset of each of a thread's frames, innermost first."""
    return _atomic_list(map(attrgetter("f_code", "f_lasti"), _real_frames(ident)))


def linked(positions: list[tuple[CodeType, int]]) -> Frame | None:
    frame: Frame | None = None
    for code, offset in reversed(positions):
        frame = tuple.__new__(Frame, (code, offset, frame))  # In a third of the time of Frame().
    return frame


def threads() -> list[int]:
    """Return the idents of the threads that run Python, the newest first."""
    return _atomic_list(chain.from_iterable(_lazily(_current_frames)))


def main_thread() -> int:
    """Return the main thread's ident. Under gevent, `threading` would give a greenlet's."""
    return thread.get_ident() if thread.get_native_id() == posix.getpid() else threads()[-1]


def variables_of(ident: int, function: str) -> dict[str, Any]:
    """Return the variables of a thread's innermost call of this function. Use it only on a thread that waits.

    With the GIL off there are none, because the thread may stop waiting at any moment.
    """
    if not _has_gil():
        return {}
    for frame in _atomic_list(_real_frames(ident)):
        if frame.f_code.co_name == function:
            return dict(frame.f_locals)
    return {}


def exception_in_flight(ident: int) -> Exception | None:
    """Return the exception that a `finally` or `except` block of that thread is handling."""
    (found,) = _atomic_list(map(methodcaller("get", ident), _lazily(_current_exceptions)))
    error = found[1] if isinstance(found, tuple) else found
    return error if isinstance(error, Exception) else None


def _lazily(call: Callable[[], T]) -> Iterator[T]:
    """Return an iterator that makes the call when it is consumed, and yields the one result."""
    return starmap(call, [()])


def _real_frames(ident: int) -> Iterator[Any]:
    """Return an iterator over a thread's real frames, innermost first, that runs no bytecode."""
    innermost: Iterator[Any] = map(methodcaller("get", ident), _lazily(_current_frames))
    return takewhile(bool, accumulate(chain(innermost, repeat("f_back")), getattr))


def _atomic_list(items: Iterable[T]) -> list[T]:
    """Return `list(items)`, with no garbage collection meanwhile.

    Before Python 3.12 a collection may start at any allocation, and in 3.11 that can deadlock on the list of threads.
    The collector is turned off and on within one native call. So no other thread sees it off, and we never undo another
    thread's `gc.disable()`.
    """
    if sys.version_info >= (3, 12):
        return list(items)
    found: list[T] = []
    read = functools.partial(found.extend, items)
    turned_off: list[None] = []
    record_off = functools.partial(turned_off.append, None)
    steps: dict[bool, tuple[Callable[[], None], ...]] = {
        True: (_stop_collecting, record_off, read, _collect_again),
        False: (read,),
    }
    try:
        list(map(methodcaller("__call__"), chain.from_iterable(map(steps.__getitem__, _lazily(_is_collecting)))))
    except BaseException:  # An audit hook may refuse the read.
        if turned_off:
            _collect_again()
        raise
    return found


@functools.lru_cache(maxsize=1024)
def _line_at(code: CodeType, offset: int) -> int:
    return next((line for start, end, line in code.co_lines() if start <= offset < end), None) or 0
