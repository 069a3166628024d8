"""`meshdog run`: the command's parent. It is small and apart from the sidecar, whose failure the command outlives."""

import contextlib
import ctypes
import errno
import json
import os
import signal
import socket
import subprocess
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from watchdog.common import sockets
from watchdog.common.stderr import say
from watchdog.hook.collectives import recorder_settings
from watchdog.hook.start_sidecar import import_path
from watchdog.sidecar import inheritance
from watchdog.sidecar.signals import ENDING, PASSED_ON, SignalProbe

_PR_SET_CHILD_SUBREAPER = 36
_SI_KERNEL = 0x80  # The origin of a signal that a terminal's key has sent.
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
                [sys.executable, "-Wignore", "-c", _START, str(theirs.fileno()), *import_path()],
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


class Supervisor:
    def __init__(self, command: Sequence[str], flags: Mapping[str, object], automatic: bool) -> None:
        self._command, self._flags, self._automatic = list(command), flags, automatic
        self._sidecar: _Sidecar | None = None
        self._pid: int | None = None
        self._status: int | None = None
        self._sidecar_pid: int | None = None
        self._interrupted = False  # This process has had a SIGINT.
        self._ctrl_c_after_command = False
        self._missed: set[int] = set()  # Signals that came before the command was there to get them.

    def run(self) -> int:
        """Run the command, and return the status to exit with. After Ctrl-C it does not return."""
        warnings.simplefilter("ignore", ResourceWarning)  # Popen does not know that its children are reaped here.
        inheritance.fill_closed_streams()
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        ignored = [signal.SIGCHLD] if signal.signal(signal.SIGCHLD, signal.SIG_DFL) == signal.SIG_IGN else []
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, {*PASSED_ON, signal.SIGCHLD})
        with contextlib.closing(SignalProbe(self._command)) as witness:
            env = self._start_sidecar()
            self._missed = set(signal.sigpending())
            try:
                self._process = inheritance.start_command(self._command, env, blocked, ignored)
                self._pid = self._process.pid
            except OSError as error:
                say(f"cannot run {self._command[0]}: {error.strerror}; give the command after --")
                self._status = 127 if error.errno == errno.ENOENT else 126
            inheritance.release_descriptors()
            self._tell(command=self._pid or 0)
            while self._status is None:
                self._attend(signal.sigwaitinfo({*PASSED_ON, signal.SIGCHLD}).si_signo, witness)
        self._tell(status=self._status)
        outcome = self._wind_up()
        # Ctrl-C on every rank may be judged a crash, but whoever pressed it wants no retry.
        died_of_sigint = self._status == -signal.SIGINT and (self._interrupted or not outcome)
        if died_of_sigint or self._ctrl_c_after_command:
            _die_of_sigint()
        return outcome or (self._status if self._status >= 0 else 128 - self._status)

    def _start_sidecar(self) -> dict[str, str]:
        env, ready = inheritance.original_environment(), None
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

    def _attend(self, number: int, witness: SignalProbe) -> None:
        if number != signal.SIGCHLD and self._pid is not None:
            if number in ENDING:
                self._tell(signalled=number)
            if not witness.also_got(number) or number in self._missed or os.getpgid(self._pid) != os.getpgrp():
                os.kill(self._pid, number)
            self._missed.discard(number)
            self._interrupted |= number == signal.SIGINT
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
            self._pass_on_to_sidecar()
        self._reap()
        self._dismiss()
        self._pass_on_to_sidecar()
        return outcome

    def _pass_on_to_sidecar(self) -> None:
        if (info := signal.sigtimedwait(ENDING, 0)) is not None:
            self._tell(signalled=info.si_signo)
            if info.si_signo == signal.SIGINT:
                self._interrupted = True
                self._ctrl_c_after_command |= info.si_code == _SI_KERNEL

    def _dismiss(self) -> None:
        if self._sidecar_pid is not None:
            os.kill(self._sidecar_pid, signal.SIGKILL)
            os.waitpid(self._sidecar_pid, 0)
        self._sidecar = self._sidecar_pid = None


def _die_of_sigint() -> None:
    """End this process by SIGINT, since a shell stops its loop or script for that, and not for status 130.

    It returns if the signal is ignored, as it is for a container's first process.
    """
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
        signal.raise_signal(signal.SIGINT)
