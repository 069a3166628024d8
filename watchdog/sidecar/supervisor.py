"""`meshdog run`: the command's parent. It is small and apart from the sidecar, whose failure the command outlives."""

import contextlib
import ctypes
import errno
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from watchdog.hook import recorder_settings, sockets
from watchdog.hook.starter import import_path
from watchdog.hook.stderr import say
from watchdog.sidecar.signals import ENDING, PASSED_ON, Witness

_PR_SET_CHILD_SUBREAPER = 36
_READY_S = 30
_SILENT_S = 30  # A sidecar that is winding up says so every second.
_BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")
_START = (
    "import sys; sys.path[:] = sys.argv[2:]; from watchdog.sidecar.main import serve_run; serve_run(int(sys.argv[1]))"
)


class _Sidecar:
    def __init__(self) -> None:
        self._channel, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), *import_path()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._lines = self._channel.makefile("rb")

    def tell(self, **message: object) -> None:
        with contextlib.suppress(OSError):
            self._channel.send(json.dumps(message).encode() + b"\n", socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)

    def hear(self, timeout_s: float) -> dict[str, Any] | None:
        self._channel.settimeout(timeout_s)
        try:
            return dict(json.loads(self._lines.readline()))
        except (OSError, ValueError):
            return None


def _spawn(command: list[str], env: dict[str, str], mask: Iterable[int]) -> int:
    defaults = (signal.SIGPIPE, signal.SIGXFSZ)  # Python ignores them.
    try:
        return os.posix_spawnp(command[0], command, env, setsigmask=mask, setsigdef=defaults)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    shell = ["/bin/sh", shutil.which(command[0]) or command[0], *command[1:]]  # As execvp does with no #! line.
    return os.posix_spawn(shell[0], shell, env, setsigmask=mask, setsigdef=defaults)


class Supervisor:
    def __init__(self, command: Sequence[str], flags: Mapping[str, object], automatic: bool) -> None:
        self._command, self._flags, self._automatic = list(command), flags, automatic
        self._sidecar: _Sidecar | None = None
        self._pid: int | None = None
        self._status: int | None = None
        self._sidecar_pid: int | None = None

    def run(self) -> int:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*PASSED_ON, signal.SIGCHLD})
        with contextlib.closing(Witness(self._command)) as witness:
            env = self._start_sidecar()
            try:
                self._pid = _spawn(self._command, env, mask)
            except OSError as error:
                say(f"cannot run {self._command[0]}: {error.strerror}; give the command after --")
                self._status = 127 if error.errno == errno.ENOENT else 126
            self._tell(command=self._pid or 0)
            while self._status is None:
                self._attend(signal.sigwaitinfo({*PASSED_ON, signal.SIGCHLD}).si_signo, witness)
        self._tell(status=self._status)
        outcome = self._wind_up()
        return outcome or (self._status if self._status >= 0 else 128 - self._status)

    def _start_sidecar(self) -> dict[str, str]:
        env, ready = dict(os.environ), None
        with contextlib.suppress(OSError):
            self._sidecar = _Sidecar()
            self._sidecar_pid = self._sidecar.process.pid
            self._sidecar.tell(flags=self._flags, command=[word[:300] for word in self._command[:100]])
            ready = self._sidecar.hear(_READY_S)
        if ready is None:
            say("its sidecar did not start, so the command runs without it")
            self._dismiss()
            return env
        env |= {"MESHDOG_SOCKET": ready["socket"], sockets.UNDER_RUN: str(os.getpid())}
        recorder_settings.turn_on_for_command(env)
        if self._automatic:
            env["PYTHONPATH"] = os.pathsep.join(filter(None, (_BOOT, env.get("PYTHONPATH"))))
        return env

    def _tell(self, **message: object) -> None:
        if self._sidecar is not None:
            self._sidecar.tell(**message)

    def _attend(self, number: int, witness: Witness) -> None:
        if number != signal.SIGCHLD and self._pid is not None:
            if number in ENDING:
                self._tell(signalled=number)
            if not witness.also_got(number) or os.getpgid(self._pid) != os.getpgrp():
                os.kill(self._pid, number)
        if self._reap():
            say("its sidecar has ended, so the command runs on without it")
            self._sidecar = None

    def _reap(self) -> bool:
        """The command, and orphans. Returns whether the sidecar was among them."""
        found = False
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._pid:
                    self._status, self._pid = os.waitstatus_to_exitcode(ended[1]), None
                elif ended[0] == self._sidecar_pid:
                    self._sidecar_pid, found = None, True
        return found

    def _wind_up(self) -> int | None:
        """The sidecar stays while ranks outlive the command, and until the other nodes know how it ended."""
        outcome = None
        while self._sidecar is not None and (message := self._sidecar.hear(_SILENT_S)) is not None:
            outcome = message.get("outcome", outcome)
            self._reap()
            if (info := signal.sigtimedwait(ENDING, 0)) is not None:
                self._tell(signalled=info.si_signo)
        self._reap()
        self._dismiss()
        return outcome

    def _dismiss(self) -> None:
        if self._sidecar_pid is not None:
            os.kill(self._sidecar_pid, signal.SIGKILL)
            os.waitpid(self._sidecar_pid, 0)
        self._sidecar = self._sidecar_pid = None
