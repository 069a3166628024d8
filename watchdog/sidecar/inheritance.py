"""Starting the command of `meshdog run` with the descriptors, signals and variables it would have without meshdog."""

import contextlib
import errno
import os
import shutil
import signal
import subprocess
from collections.abc import Iterable

from watchdog.common.stderr import print_notice


def fill_closed_streams() -> None:
    """Open /dev/null in place of a closed stdin, stdout or stderr. The command still finds the stream closed.

    Otherwise a socket would get that number, and messages for stderr would be written into it.
    """
    with contextlib.suppress(OSError):
        while (fd := os.open(os.devnull, os.O_RDWR | os.O_CLOEXEC)) <= 2:
            pass
        os.close(fd)


def original_environment() -> dict[str, str]:
    """Return the environment without the LC_CTYPE that Python sets for itself if the locale is C."""
    env = {name: value for name, value in os.environ.items() if name}
    with contextlib.suppress(OSError), open("/proc/self/environ", "rb") as file:
        given = [entry for entry in file.read().split(b"\0") if entry.startswith(b"LC_CTYPE=")]
        if given:
            env["LC_CTYPE"] = os.fsdecode(given[0].partition(b"=")[2])
        else:
            env.pop("LC_CTYPE", None)
    return env


def start_command(
    command: list[str], env: dict[str, str], blocked: Iterable[int], ignored: Iterable[int]
) -> "subprocess.Popen[bytes]":
    """Start the command with these signals blocked and ignored.

    posix_spawn is not used: it cannot set a signal to be ignored, and it leaves two of glibc's own signals ignored.
    """

    def restore_signals() -> None:
        for number in ignored:
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    try:
        return subprocess.Popen(command, env=env, close_fds=False, preexec_fn=restore_signals)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    shell = ["/bin/sh", shutil.which(command[0]) or command[0], *command[1:]]  # As execvp does for a missing #!.
    return subprocess.Popen(shell, env=env, close_fds=False, preexec_fn=restore_signals)


def report_failed_start(program: str, error: OSError) -> int:
    """Say why the command could not be started, and return the exit status that a shell gives for that."""
    print_notice(f"cannot run {program}: {error.strerror}; give the command after --")
    return 127 if error.errno == errno.ENOENT else 126


def release_descriptors() -> None:
    """Close our copies of the command's descriptors, except stderr, so that a pipe ends when the command closes it."""
    with contextlib.suppress(OSError):
        null = os.open(os.devnull, os.O_RDWR | os.O_CLOEXEC)
        os.dup2(null, 0)
        os.dup2(null, 1)
        os.close(null)
        for fd in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):  # The descriptor that listdir used is already closed.
                if fd > 2 and os.get_inheritable(fd):
                    os.close(fd)
