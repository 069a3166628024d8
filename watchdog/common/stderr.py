"""Writes meshdog's own lines to stderr, and gives the daemon a descriptor for writing to a rank's stderr."""

import contextlib
import math
import os
import posix
import stat
import sys
from collections.abc import Iterator
from time import strftime  # By name, because the program may patch the module.

from watchdog.common import launcher_env

TIME_FORMAT = "%Y-%m-%d %H:%M:%S %Z"
_PATH = "/proc/self/fd/2"
_printed: set[str] = set()
_after_job_output = 0.0  # How many of the coming messages may follow a line that the job has left unfinished.


def print_line(text: str) -> None:
    """Print a command's error or remark: one line that starts with `meshdog:`, with unprintable characters escaped."""
    write(_line(text))


def print_notice(text: str) -> None:
    """Print such a line into a job's output, with the time."""
    print_message(_line(text))


def _line(text: str) -> str:
    escaped = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text[:2000])
    return f"meshdog: {escaped}\n"


def print_message(lines: str) -> None:
    """Print whole lines into a job's output, with the time, and not on the end of a progress bar."""
    global _after_job_output
    # While a bar may be drawn, reading the file back proves nothing: the bar may come just after that.
    is_mid_line = _after_job_output == math.inf or _may_have_a_progress_bar() or _file_ends_mid_line()
    if is_mid_line is None:
        is_mid_line = _after_job_output > 0
    _after_job_output = max(0, _after_job_output - 1)
    write("\n" + with_time(lines) if is_mid_line else with_time(lines))


def with_time(lines: str) -> str:
    """Add the time to the first line. It goes at the end, because people search logs for how that line begins."""
    first, newline, rest = lines.partition("\n")
    return f"{first} [{strftime(TIME_FORMAT)}]{newline}{rest}"


def expect_job_output(has_ended: bool = False) -> None:
    """Say that a job writes to this stderr too. Once it `has_ended`, only the next message can follow its output."""
    global _after_job_output
    _after_job_output = 1 if has_ended else math.inf


def _file_ends_mid_line() -> bool | None:
    """Return whether stderr's last line is unfinished, or None if it cannot be read back, as a pipe or terminal."""
    with contextlib.suppress(OSError):
        if stat.S_ISREG(posix.fstat(2).st_mode):
            fd = posix.open(_PATH, os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC)
            try:
                return posix.pread(fd, 1, max(0, posix.fstat(fd).st_size - 1)) not in (b"", b"\n")
            finally:
                posix.close(fd)
    return None


def _may_have_a_progress_bar() -> bool:
    """Return whether a bar may be drawn on stderr: on a terminal by anything, and otherwise by any rank's tqdm."""
    with contextlib.suppress(Exception):
        if posix.isatty(2):
            return True
        if (tqdm := sys.modules.get("tqdm.std")) is not None:
            size = (launcher_env.rank_and_size(os.environ) or ("0", "1"))[1]
            return size != "1" or len(tqdm.tqdm._instances) > 0
    return False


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
