"""The hook's own lines on the job's stderr, and the handle through which the daemon writes there."""

import contextlib
import os
import posix
import sys
from collections.abc import Iterator

_PATH = "/proc/self/fd/2"
_said: set[str] = set()


def say(text: str) -> None:
    line = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text[:2000])
    write(f"meshdog: {line}\n")


def write(lines: str) -> None:
    with contextlib.suppress(OSError):
        if _is_open():
            posix.write(2, lines.encode())


def say_once(text: str) -> None:
    if text not in _said and len(_said) < 100:
        _said.add(text)
        say(text)


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def _is_open() -> bool:
    """Return whether descriptor 2 is stderr. Once that is closed, the program's next file gets the number."""
    try:
        return sys.__stderr__ is not None and posix.get_inheritable(2)
    except OSError:
        return False


@contextlib.contextmanager
def handle_for_daemon() -> Iterator[int]:
    """Give a descriptor through which the daemon can write to stderr."""
    path, flags = (_PATH, os.O_PATH) if _is_open() else (os.devnull, os.O_WRONLY)
    # A pipe goes as a path and not as a writer: a frozen daemon must not keep `trainer | tee` from ending.
    if path == _PATH and not _is_reopenable_pipe():
        yield 2
        return
    fd = posix.open(path, flags | os.O_CLOEXEC)
    try:
        yield fd
    finally:
        posix.close(fd)


def _is_reopenable_pipe() -> bool:
    try:
        return posix.readlink(_PATH).startswith("pipe:") and posix.access(_PATH, os.W_OK)
    except OSError:
        return False
