"""What the training thread is doing, read from the hook's thread."""

import gc
import os
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from watchdog.hook.call_kinds import C10D

MAX_FRAMES = 64
_MAX_MESSAGE = 4000
_POINT_TO_POINT = ("send", "recv", "isend", "irecv", "send_object_list", "recv_object_list")
_DEBUGGER_LOOPS = {"interaction": ("pdb", "debugger"), "do_wait_suspend": ("pydevd",)}
_COLLECTIVE_ERRORS = ("DistBackendError", "DistNetworkError", "DistStoreError")
_COLLECTIVE_WORDS = ("gloo/transport", "NCCL error", "NCCL communicator", "NCCL Last Error", "monitoredBarrier")

Frame = tuple[str, int, str]


def _without_gc(read: Callable[[], dict[int, Any]]) -> dict[int, Any]:
    # Python 3.11 can deadlock if a collection starts while it holds its lock on the thread list.
    if sys.version_info[:2] != (3, 11) or not gc.isenabled():
        return read()
    gc.disable()
    try:
        return read()
    finally:
        gc.enable()


def current_frames() -> dict[int, FrameType]:
    return _without_gc(sys._current_frames)


def frame_of(*threads: int | None) -> FrameType | None:
    """The innermost frame of the first of these threads that exists."""
    frames = current_frames()
    try:
        return next((frames[thread] for thread in threads if thread in frames), None)
    finally:
        frames.clear()  # It holds this very frame: a cycle that would keep the trainer's tensors alive.


def walk(frame: FrameType | None) -> list[Frame]:
    """Innermost first, without the hook's own frames."""
    stack: list[Frame] = []
    while frame is not None and len(stack) < MAX_FRAMES:
        if not frame.f_code.co_filename.startswith(os.path.dirname(__file__)):
            stack.append((clean(frame.f_code.co_filename, 300), frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return stack


def clean(text: str, limit: int) -> str:
    return text[:limit].encode(errors="backslashreplace").decode()


def is_debugged(frame: FrameType | None) -> bool:
    while frame is not None:
        for word in _DEBUGGER_LOOPS.get(frame.f_code.co_name, ()):
            if word in frame.f_code.co_filename:
                return True
        frame = frame.f_back
    return False


def exception_in_flight(thread: int) -> BaseException | None:
    """The exception that a `finally` or `except` block of that thread is handling."""
    found = _without_gc(sys._current_exceptions).get(thread)
    error = found[1] if isinstance(found, tuple) else found
    return error if isinstance(error, Exception) else None


def failed_point_to_point(error: BaseException) -> bool:
    frames = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(code.co_filename.endswith(C10D) and code.co_name in _POINT_TO_POINT for code in frames)


def describe(error: BaseException) -> dict[str, Any]:
    # A communication error raised while handling the rank's own error is only its consequence.
    if _origin(error) != "own" and error.__context__ is not None and _origin(error.__context__) == "own":
        return describe(error.__context__) if isinstance(error.__context__, Exception) else _describe(error)
    return _describe(error)


def _describe(error: BaseException) -> dict[str, Any]:
    stack = [
        (clean(frame.f_code.co_filename, 300), line or 0, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    return {
        "type": clean(type(error).__name__, 100),
        "message": clean(_shortened(_message(error)), _MAX_MESSAGE),
        "stack": stack[::-1][:MAX_FRAMES],
        "origin": _origin(error),
    }


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<the exception cannot be printed>"


def _shortened(message: str) -> str:
    """NCCL gives its reason after "Last error", which a long C++ stack may push beyond the limit."""
    start = message.lower().find("last error")
    if start < _MAX_MESSAGE // 2:
        return message
    return f"{message[: _MAX_MESSAGE // 2]}\n{message[start:]}"


def _origin(error: BaseException) -> str:
    if type(error).__name__ in _COLLECTIVE_ERRORS or (
        isinstance(error, RuntimeError) and any(word in _message(error) for word in _COLLECTIVE_WORDS)
    ):
        return "collective"
    return "connection" if isinstance(error, (ConnectionError, EOFError)) else "own"
