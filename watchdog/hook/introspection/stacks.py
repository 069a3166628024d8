"""Formats stacks and exceptions for the hook's messages to the daemon."""

import itertools
import os
import traceback
from typing import Any

from watchdog import common, hook
from watchdog.hook.introspection import frames
from watchdog.hook.introspection.call_kinds import C10D

MAX_FRAMES = 64
_MAX_MESSAGE = 4000
_POINT_TO_POINT = ("send", "recv", "isend", "irecv", "send_object_list", "recv_object_list")
_OUR_FOLDERS = (os.path.dirname(hook.__file__), os.path.dirname(common.__file__))
_COLLECTIVE_ERRORS = ("DistBackendError", "DistNetworkError", "DistStoreError")
_COLLECTIVE_WORDS = ("gloo/transport", "NCCL error", "NCCL communicator", "NCCL Last Error", "monitoredBarrier")

Location = tuple[str, int, str]  # File, line and function.


def walk(frame: frames.Frame | None) -> list[Location]:
    """Return the stack, innermost first, without the hook's own frames."""
    theirs = (outer for outer in frames.outwards(frame) if not outer.file.startswith(_OUR_FOLDERS))
    return [(clean(outer.file, 300), outer.line, outer.function) for outer in itertools.islice(theirs, MAX_FRAMES)]


def clean(text: str, limit: int) -> str:
    """Return the first `limit` characters, with any that UTF-8 cannot encode escaped."""
    return text[:limit].encode(errors="backslashreplace").decode()


def failed_point_to_point(error: BaseException) -> bool:
    """Return whether the exception came from a send or a receive of torch.distributed."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(code.co_filename.endswith(C10D) and code.co_name in _POINT_TO_POINT for code in codes)


def describe(error: BaseException) -> dict[str, Any]:
    """Return an exception's type, message, stack and origin. For a group or a chain, prefer the rank's own error."""
    if inner := _members(error):
        described = describe(next((member for member in inner if _origin(member) == "own"), inner[0]))
        group = f"1 of {len(inner)} in {type(error).__name__}: {_message(error)}"
        return described | {"message": clean(f"{described['message']} ({group})", _MAX_MESSAGE)}
    # A communication error raised while handling the rank's own error is only its consequence.
    if _origin(error) != "own" and isinstance(error.__context__, Exception) and _origin(error.__context__) == "own":
        return describe(error.__context__)
    return _describe(error)


def _members(error: BaseException) -> tuple[BaseException, ...]:
    """Return an exception group's members. The class is matched by name, because Python 3.10 has only a backport."""
    is_group = any(base.__name__ == "BaseExceptionGroup" for base in type(error).__mro__)
    return tuple(getattr(error, "exceptions", ())) if is_group else ()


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
    """Cut out the middle of a long message, so that NCCL's "Last error" is not lost behind a C++ stack."""
    start = message.lower().find("last error")
    if start < _MAX_MESSAGE // 2:
        return message
    return f"{message[: _MAX_MESSAGE // 2]}\n{message[start:]}"


def _origin(error: BaseException) -> str:
    """Return "collective" or "connection" for an error that another rank may have caused, and otherwise "own"."""
    if type(error).__name__ in _COLLECTIVE_ERRORS or (
        isinstance(error, RuntimeError) and any(word in _message(error) for word in _COLLECTIVE_WORDS)
    ):
        return "collective"
    return "connection" if isinstance(error, (ConnectionError, EOFError)) else "own"
