"""Detects whether the program waits in a debugger or at a prompt, and whether a user could answer it."""

import contextlib
import dis
import functools
import sys
from collections.abc import Mapping
from itertools import pairwise
from types import CodeType

from watchdog.common import shm_layout
from watchdog.hook.introspection import frames
from watchdog.hook.introspection.frames import Frame, outwards
from watchdog.hook.isolation.unpatched import posix

# The function in which each debugger or shell waits for its user, with parts of the paths of its files.
_WITH_A_CLIENT = {"do_wait_suspend": ("/pydevd",), "start": ("/ipykernel/",), "main": ("/idlelib/",)}
_ON_A_STREAM = {
    "interaction": ("/pdb.py", "/pdbpp", "/IPython/", "/pudb/"),
    "interact": ("/code.py", "/IPython/", "/_pyrepl/"),
    "run_multiline_interactive_console": ("/_pyrepl/",),
    "embed": ("/ptpython/",),
}
_WAITING_FOR_A_USER = {*_WITH_A_CLIENT, *_ON_A_STREAM}
_ASKING = {"unix_getpass": ("getpass.py",), "_raw_input": ("getpass.py",), "prompt_func": ("/click/",)}


def prompt_of(ident: int, frame: Frame | None) -> int:
    """Return the value of the DEBUGGER cell for a thread, given its innermost frame."""
    found = shm_layout.NO_DEBUGGER
    for outer in frames.calls_of(frame, _WAITING_FOR_A_USER):
        if _is_in(outer, _WITH_A_CLIENT):
            return shm_layout.ATTENDED
        if _is_in(outer, _ON_A_STREAM) and not found:
            found = shm_layout.ATTENDED if _has_a_user(ident, frame, outer) else shm_layout.UNATTENDED
    if found:
        return found
    if frame is not None and (_is_in(frame, _ASKING) or _reads_stdin(frame)) and posix.isatty(0):
        return shm_layout.ASKING
    if is_interactive_interpreter():
        return shm_layout.ATTENDED if posix.isatty(0) else shm_layout.UNATTENDED
    return shm_layout.NO_DEBUGGER


def is_interactive_interpreter() -> bool:
    """Return whether Python was started as a REPL. `sys.ps1` is not enough: an embedded shell leaves it set."""
    return bool(sys.flags.interactive) or (hasattr(sys, "ps1") and sys.argv[:1] in ([""], ["-"]))


def _is_in(frame: Frame, functions: Mapping[str, tuple[str, ...]]) -> bool:
    path_parts = functions.get(frame.function)
    return path_parts is not None and any(part in frame.file for part in path_parts)


def _has_a_user(ident: int, innermost: Frame | None, loop: Frame) -> bool:
    """Return whether the debugger or shell running in `loop` reads from a terminal or from a remote client."""
    if posix.isatty(0) or (innermost is not None and innermost.file.endswith(("/socket.py", "/ssl.py"))):
        return True
    if any(part in outer.file for outer in outwards(innermost) for part in ("rpdb", "remote_pdb", "web_pdb")):
        return True
    with contextlib.suppress(Exception):  # pdb may have been given a terminal of its own.
        return posix.isatty(frames.variables_of(ident, loop.function)["self"].stdin.fileno())
    return False


def _reads_stdin(frame: Frame) -> bool:
    names = frame.code.co_names
    return ("input" in names or "stdin" in names) and frame.line in _lines_that_read_stdin(frame.code)


@functools.lru_cache(maxsize=256)
def _lines_that_read_stdin(code: CodeType) -> set[int | None]:
    named = [op for op in dis.get_instructions(code) if op.opcode in dis.hasname]
    # Many scripts have a variable called `input`, which is not the built-in.
    is_builtin = not any(op.argval == "input" and op.opname.startswith("STORE") for op in named)
    loads = [op for op in named if op.opname in ("LOAD_NAME", "LOAD_GLOBAL")]
    offsets = [op.offset for op in loads if is_builtin and op.argval == "input"]
    offsets += [second.offset for first, second in pairwise(named) if (first.argval, second.argval) == ("sys", "stdin")]
    return {line for start, end, line in code.co_lines() if any(start <= offset < end for offset in offsets)}
