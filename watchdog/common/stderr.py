"""Writes meshdog's own lines to stderr, and gives the daemon a descriptor for writing to a rank's stderr."""

import contextlib
import os
import posix
import sys
from collections.abc import Iterator

_PATH = "/proc/self/fd/2"
_printed: set[str] = set()


def print_notice(text: str) -> None:
    """Print one line that starts with `meshdog:`, with unprintable characters escaped."""
    line = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text[:2000])
    write(f"meshdog: {line}\n")


def write(lines: str) -> None:
    """Write to descriptor 2, bypassing `sys.stderr`, which the program may have replaced. Errors are ignored."""
    with contextlib.suppress(OSError):
        if _is_open():
            posix.write(2, lines.encode())


def print_notice_once(text: str) -> None:
    """Print a notice unless it has been printed before. At most 100 different ones are printed."""
    if text not in _printed and len(_printed) < 100:
        _printed.add(text)
        print_notice(text)


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def _is_open() -> bool:
    """Return whether descriptor 2 is still stderr. If the program closes it, its next file gets that number."""
    try:
        return sys.__stderr__ is not None and posix.get_inheritable(2)
    except OSError:
        return False


@contextlib.contextmanager
def handle_for_daemon() -> Iterator[int]:
    """Yield a descriptor through which the daemon can write to this process's stderr."""
    path, flags = (_PATH, os.O_PATH) if _is_open() else (os.devnull, os.O_WRONLY)
    # Pass a pipe with O_PATH. If a frozen daemon held its write end, `trainer | tee` would never end.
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
