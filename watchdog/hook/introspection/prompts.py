"""Whether the program stands in a debugger or at a prompt, and whether anybody could answer it."""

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

# The function in which each waits for its user, and parts of the path of its file.
_WITH_A_CLIENT = {"do_wait_suspend": ("/pydevd",), "start": ("/ipykernel/",), "main": ("/idlelib/",)}
_ON_A_STREAM = {
    "interaction": ("/pdb.py", "/pdbpp", "/IPython/", "/pudb/"),
    "interact": ("/code.py", "/IPython/", "/_pyrepl/"),
    "run_multiline_interactive_console": ("/_pyrepl/",),
    "embed": ("/ptpython/",),
}
_ASKING = {"unix_getpass": ("getpass.py",), "_raw_input": ("getpass.py",), "prompt_func": ("/click/",)}


def prompt_of(ident: int, frame: Frame | None) -> int:
    """Return the value of the DEBUGGER cell for a thread whose innermost frame is this."""
    found = shm_layout.NO_DEBUGGER
    for each in outwards(frame):
        if _is_in(each, _WITH_A_CLIENT):
            return shm_layout.ATTENDED
        if _is_in(each, _ON_A_STREAM) and not found:
            found = shm_layout.ATTENDED if _has_a_user(ident, frame, each) else shm_layout.UNATTENDED
    if found:
        return found
    if frame is not None and (_is_in(frame, _ASKING) or _reads_stdin(frame)) and posix.isatty(0):
        return shm_layout.ASKING
    if is_interactive_interpreter():
        return shm_layout.ATTENDED if posix.isatty(0) else shm_layout.UNATTENDED
    return shm_layout.NO_DEBUGGER


def is_interactive_interpreter() -> bool:
    """Return whether Python itself was started to give a prompt. `sys.ps1` alone outlives an embedded shell."""
    return bool(sys.flags.interactive) or (hasattr(sys, "ps1") and sys.argv[:1] in ([""], ["-"]))


def _is_in(frame: Frame, places: Mapping[str, tuple[str, ...]]) -> bool:
    words = places.get(frame.function)
    return words is not None and any(word in frame.file for word in words)


def _has_a_user(ident: int, innermost: Frame | None, loop: Frame) -> bool:
    if posix.isatty(0) or (innermost is not None and innermost.file.endswith(("/socket.py", "/ssl.py"))):
        return True
    if any(word in each.file for each in outwards(innermost) for word in ("rpdb", "remote_pdb", "web_pdb")):
        return True
    with contextlib.suppress(Exception):  # pdb may have been given a terminal of its own.
        return posix.isatty(frames.variables_of(ident, loop.function)["self"].stdin.fileno())
    return False


def _reads_stdin(frame: Frame) -> bool:
    names = frame.code.co_names
    return ("input" in names or "stdin" in names) and frame.line in _lines_that_read_stdin(frame.code)


@functools.lru_cache(maxsize=256)
def _lines_that_read_stdin(code: CodeType) -> set[int | None]:
    named = [each for each in dis.get_instructions(code) if each.opcode in dis.hasname]
    # Many scripts call a batch `input`.
    is_builtin = not any(each.argval == "input" and each.opname.startswith("STORE") for each in named)
    loads = [each for each in named if each.opname in ("LOAD_NAME", "LOAD_GLOBAL")]
    offsets = [each.offset for each in loads if is_builtin and each.argval == "input"]
    offsets += [second.offset for first, second in pairwise(named) if (first.argval, second.argval) == ("sys", "stdin")]
    return {line for start, end, line in code.co_lines() if any(start <= offset < end for offset in offsets)}
