"""The standby of `meshdog run --preload`: the command's next run, started early so that it can import ahead of time.

It is the command itself, held inside `sitecustomize` by `boot/_meshdog_standby.py`. A command that does not run that
file would train beside the current run. So a standby starts only once an earlier run has shown that it runs the file.
"""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
from collections.abc import Callable, Sequence

from watchdog.common.stderr import print_notice

_REPORT_TO, _STANDBY = "_MESHDOG_REPORT_TO", "_MESHDOG_STANDBY"  # `_meshdog_standby` reads these variables.
_BOOT_FILES = "sitecustomize.py", "_meshdog_standby.py"
_LONGEST_REPORT = 65536  # A pipe's capacity. A longer command line is cut short, and so does not match.

Start = Callable[[dict[str, str]], "subprocess.Popen[bytes]"]  # Starts the next run, with these extra variables.


def is_run_directly(command: Sequence[str], report: bytes) -> bool:
    """Return whether a Python with this command line is the command itself, and not something that it has started."""
    words = [os.fsdecode(word) for word in report.split(b"\0")[:-1]]
    as_script = [shutil.which(command[0]), *command[1:]]  # The kernel puts a #! line's words before these.
    return words == list(command) or (len(words) > len(command) and words[-len(command) :] == as_script)


class Standby:
    """At most one standby process, which waits on a socket until it is released or the socket is closed."""

    def __init__(self, command: Sequence[str], modules: Sequence[str], boot_folder: str) -> None:
        self._command, self._modules, self._boot_folder = command, modules, boot_folder
        self._reports, self._report_to = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC) if modules else (-1, -1)
        self._is_possible: bool | None = None if modules else False  # Unknown until the first run has reported.
        self._waiting: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    @property
    def pid(self) -> int | None:
        return self._waiting[0].pid if self._waiting is not None else None

    def ask_for_report(self) -> dict[str, str]:
        """Return the variables that ask a run for its report. They name the pipe, so the run inherits no descriptor."""
        if self._is_possible is not None:
            return {}
        self._read_report()  # That of a run which failed before its first step.
        return {_REPORT_TO: f"/proc/{os.getpid()}/fd/{self._report_to}"}

    def _read_report(self) -> bytes:
        with contextlib.suppress(OSError):
            return os.read(self._reports, _LONGEST_REPORT)
        return b""

    def _can_be_held(self) -> bool:
        """Return whether the files that hold a standby are still there. meshdog may have been uninstalled or moved."""
        return all(os.access(os.path.join(self._boot_folder, name), os.R_OK) for name in _BOOT_FILES)

    def start(self, start: Start) -> None:
        """Start a standby, if the command allows one. Call this once the current run trains."""
        if self._is_possible is None:
            self._is_possible = is_run_directly(self._command, self._read_report())
            if not self._is_possible:
                print_notice(
                    "--preload is ignored; it needs a command that is Python or a Python script, with no -I or -E"
                )
        if self._is_possible and self._waiting is None and self._can_be_held():
            with contextlib.suppress(OSError):
                ours, theirs = socket.socketpair()
                with theirs:
                    theirs.set_inheritable(True)
                    self._waiting = start({_STANDBY: ",".join([str(theirs.fileno()), *self._modules])}), ours

    def release(self) -> "subprocess.Popen[bytes] | None":
        """Let the standby run the command, and return it. It first finishes its imports. None means there is none."""
        if self._waiting is not None:
            process, channel = self._waiting
            with contextlib.suppress(OSError):
                channel.send(b"\1", socket.MSG_NOSIGNAL)
                self.forget()
                return process
        self.end()
        return None

    def end(self) -> None:
        if (pid := self.pid) is not None:
            os.kill(pid, signal.SIGKILL)
            self.forget()

    def forget(self) -> None:
        """Drop the standby, as is needed once it has been reaped."""
        if self._waiting is not None:
            self._waiting[1].close()
            self._waiting = None
