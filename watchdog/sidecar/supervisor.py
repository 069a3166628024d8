"""The process of `meshdog run`. It is small and separate from the sidecar, whose crash cannot harm the command."""

import contextlib
import ctypes
import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from watchdog.common import sockets
from watchdog.common.launcher_env import RESTART_COUNT
from watchdog.common.reaped_statuses import reap_children
from watchdog.common.stderr import expect_job_output, print_notice
from watchdog.hook.collectives import recorder_settings
from watchdog.hook.start_sidecar import import_path
from watchdog.sidecar import inheritance
from watchdog.sidecar.signals import ENDING_SIGNALS, FORWARDED_SIGNALS, OTHER_SIGNALS, SignalHold, SignalProbe
from watchdog.sidecar.standby import Standby

_PR_SET_CHILD_SUBREAPER = 36
_SI_KERNEL = 0x80  # The si_code of a signal that comes from a key press on the terminal.
_READY_S = 30  # The longest that a sidecar which hangs as it starts may delay the command.
_SILENT_S = 30  # After the command's exit, kill a sidecar silent for this long. It sends far more often.
_HOLD_POLL_S = 0.05  # While a signal is held back, the sidecar's messages are read this often.
_BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")
_START = (
    "import sys; sys.path[:] = sys.argv[2:]; from watchdog.sidecar.main import serve_run; serve_run(int(sys.argv[1]))"
)


class _Sidecar:
    """The sidecar's process, and a socket to it that carries lines of JSON."""

    def __init__(self, statuses_fd: int) -> None:
        self._channel, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-Wignore", "-c", _START, str(theirs.fileno()), *import_path()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), statuses_fd],
                start_new_session=True,
            )
        self._unread = b""

    def send(self, **message: object) -> None:
        with contextlib.suppress(OSError):
            self._channel.send(json.dumps(message).encode() + b"\n", socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)

    def receive(self, timeout_s: float) -> dict[str, Any] | None:
        """Return the next message, or None if the sidecar has exited or the timeout has passed."""
        readable = select.poll()
        readable.register(self._channel, select.POLLIN)
        with contextlib.suppress(OSError, ValueError):
            while b"\n" not in self._unread and readable.poll(timeout_s * 1000) and (data := self._channel.recv(65536)):
                self._unread += data
            if b"\n" in self._unread:
                line, _, self._unread = self._unread.partition(b"\n")
                return dict(json.loads(line))
        return None

    def next_message(self) -> dict[str, Any] | None:
        """Wait up to `_SILENT_S` for a message, a second at a time, so that a freeze of the node does not count."""
        messages = (self.receive(1) for _ in range(_SILENT_S))
        return next((message for message in messages if message is not None), None)


class Supervisor:
    """The parent of the command and the sidecar. It forwards signals, reaps orphans and chooses the exit status."""

    def __init__(self, command: Sequence[str], flags: Mapping[str, Any], automatic: bool) -> None:
        self._command, self._flags, self._automatic = list(command), flags, automatic
        self._sidecar: _Sidecar | None = None
        self._pid: int | None = None
        self._status: int | None = None
        self._restarts: int = flags.get("restarts", 0)
        self._outcome: int | None = None  # The exit status for the sidecar's verdict.
        self._sidecar_pid: int | None = None
        self._interrupted = False  # This process has received a SIGINT.
        self._interrupted_after_command = False
        self._missed: set[int] = set()  # Signals that arrived before the command had started.
        self._hold = SignalHold()
        self._statuses_fd = -1  # The writing end of the pipe for exit statuses.
        self._count = 0  # How often the command has been restarted.

    def run(self) -> int:
        """Run the command, and return the status to exit with. After Ctrl-C, die of SIGINT instead."""
        warnings.simplefilter("ignore", ResourceWarning)  # Popen would warn, because `_reap` reaps its children.
        inheritance.fill_closed_streams()
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        ignored = [signal.SIGCHLD] if signal.signal(signal.SIGCHLD, signal.SIG_DFL) == signal.SIG_IGN else []
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, {*FORWARDED_SIGNALS, signal.SIGCHLD})
        with contextlib.closing(SignalProbe(self._command)) as probe:
            self._env, self._blocked, self._ignored = self._start_sidecar(), blocked, ignored
            self._standby = Standby(self._command, self._flags.get("preload", ()) if self._sidecar else (), _BOOT)
            while self._run_command(probe):
                self._count += 1
            self._standby.end()
        assert self._status is not None
        outcome = self._outcome
        # Ctrl-C on every rank may be judged a crash, but whoever pressed it wants no retry.
        died_of_sigint = self._status == -signal.SIGINT and (self._interrupted or not outcome)
        if died_of_sigint or self._interrupted_after_command:
            _die_of_sigint()
        return outcome or (self._status if self._status >= 0 else 128 - self._status)

    def _run_command(self, probe: SignalProbe) -> bool:
        """Run the command once, and return whether to run it again."""
        has_restarts = self._count < self._restarts
        self._status, self._hold, self._missed = None, SignalHold(), set(signal.sigpending())
        try:
            self._process = self._standby.release() or self._spawn(self._count, self._standby.ask_for_report())
            self._pid = self._process.pid
        except OSError as error:
            self._status = inheritance.report_failed_start(self._command[0], error)
        if not has_restarts or self._sidecar is None:  # No later run will need them.
            inheritance.release_descriptors()
        self._send(command=self._pid or 0)
        while self._status is None:
            self._wait_for_signal(probe)
        if not has_restarts:
            probe.close()
        self._send(status=self._status)
        return self._wait_for_sidecar(probe, has_restarts)

    def _spawn(self, count: int, variables: dict[str, str]) -> "subprocess.Popen[bytes]":
        env = self._env | variables | {RESTART_COUNT: str(count)}
        return inheritance.start_command(self._command, env, self._blocked, self._ignored)

    def _start_sidecar(self) -> dict[str, str]:
        """Start the sidecar, and return the command's environment, with no additions if the sidecar did not start."""
        env, ready = inheritance.original_environment(), None
        with contextlib.suppress(OSError):
            # The reading end stays open here too, so that a write never raises SIGPIPE.
            statuses_fd, self._statuses_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            self._sidecar = _Sidecar(statuses_fd)
            self._sidecar_pid = self._sidecar.process.pid
            command = [word[:300] for word in self._command[:100]]
            self._sidecar.send(flags=self._flags, command=command, statuses_fd=statuses_fd)
            ready = self._sidecar.receive(_READY_S)
        if ready is None:
            print_notice("the sidecar did not start, so the command runs without it")
            self._kill_sidecar()
            return env
        env |= {"MESHDOG_SOCKET": ready["socket"], sockets.UNDER_RUN: str(os.getpid())}
        recorder_settings.turn_on_for_command(env)
        if self._automatic:
            env["PYTHONPATH"] = os.pathsep.join(filter(None, (_BOOT, env.get("PYTHONPATH"))))
        return env

    def _send(self, **message: object) -> None:
        if self._sidecar is not None:
            self._sidecar.send(**message)

    def _wait_for_signal(self, probe: SignalProbe) -> None:
        """Handle the next signal, pass on a SIGTERM that need be held back no longer, and reap children."""
        wanted = {*FORWARDED_SIGNALS, signal.SIGCHLD}
        info = signal.sigtimedwait(wanted, _HOLD_POLL_S) if self._hold.is_holding else signal.sigwaitinfo(wanted)
        while self._sidecar is not None and (message := self._sidecar.receive(0)) is not None:
            self._hold.update(message)
            if message.get("trains"):
                self._standby.start(partial(self._spawn, self._count + 1))
                self._send(standby=self._standby.pid or 0)
        if info is not None and info.si_signo != signal.SIGCHLD:
            self._handle_signal(info.si_signo, probe)
        if self._reap():
            expect_job_output()
            print_notice("the sidecar has ended, so the command runs on without it")
            self._sidecar = None
            self._standby.end()
            inheritance.release_descriptors()
            self._hold.update({"release": True})
        if self._hold.take_due(time.monotonic()) and self._pid is not None:
            self._send(signalled=signal.SIGTERM)
            os.kill(self._pid, signal.SIGTERM)

    def _handle_signal(self, number: int, probe: SignalProbe) -> None:
        """Forward a signal, unless it is held back for a save or the command has received it too."""
        assert self._pid is not None
        if (message := self._hold.receive(number, time.monotonic())) is not None:
            self._send(**message)
            probe.also_received(number)  # The probe must not take this signal for a later one.
            return
        if number in ENDING_SIGNALS:
            self._send(signalled=number)
        if not probe.also_received(number) or number in self._missed or os.getpgid(self._pid) != os.getpgrp():
            os.kill(self._pid, number)
        self._missed.discard(number)
        self._interrupted |= number == signal.SIGINT

    def _reap(self) -> bool:
        """Reap all children that have exited, including adopted orphans. Return whether the sidecar was reaped."""
        found = False
        for pid, status in reap_children(self._statuses_fd):
            if pid == self._pid:
                self._status, self._pid = status, None
            elif pid == self._sidecar_pid:
                self._sidecar_pid, found = None, True
            elif pid == self._standby.pid:
                self._standby.forget()
        return found

    def _wait_for_sidecar(self, probe: SignalProbe, has_restarts: bool) -> bool:
        """Wait for the sidecar to exit, or to ask for a restart. Return whether to run the command again.

        The sidecar stays while any rank outlives the command, and until the other nodes know how the command ended.
        """
        was_signalled, was_interrupted = False, self._interrupted
        while self._sidecar is not None and (message := self._sidecar.next_message()) is not None:
            self._outcome = message.get("outcome", self._outcome)
            self._reap()
            was_signalled |= self._forward_to_sidecar()
            if message.get("restart") and was_signalled:
                self._send(command=None)
            elif message.get("restart"):
                # These were meant for the last run. The next has no handlers yet, so they would kill it.
                while (info := signal.sigtimedwait(OTHER_SIGNALS, 0)) is not None:
                    probe.also_received(info.si_signo)
                self._interrupted = False
                return True
        self._reap()
        self._kill_sidecar()
        self._forward_to_sidecar()
        # Whoever interrupts the wait for a restart wants no retry either, even without a terminal.
        if has_restarts and self._outcome and self._interrupted and not was_interrupted:
            self._interrupted_after_command = True
        return False

    def _forward_to_sidecar(self) -> bool:
        """Report a pending SIGTERM, SIGINT, SIGHUP or SIGQUIT to the sidecar, and return whether there was one."""
        if (info := signal.sigtimedwait(ENDING_SIGNALS, 0)) is not None:
            message = self._hold.receive(info.si_signo, time.monotonic()) if self._hold.is_holding else None
            self._send(**{"signalled": info.si_signo} if message is None else message)
            if info.si_signo == signal.SIGINT:
                self._interrupted = True
                self._interrupted_after_command |= info.si_code == _SI_KERNEL
        return info is not None

    def _kill_sidecar(self) -> None:
        if self._sidecar_pid is not None:
            os.kill(self._sidecar_pid, signal.SIGKILL)
            os.waitpid(self._sidecar_pid, 0)
        self._sidecar = self._sidecar_pid = None


def _die_of_sigint() -> None:
    """End this process by SIGINT, because that stops a shell's loop or script, and exit status 130 does not.

    This function returns if the signal is ignored, as it is for a container's first process.
    """
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
        signal.raise_signal(signal.SIGINT)
