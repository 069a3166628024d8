"""Forwarding signals to the command so that it receives each exactly once, and holding one back for a save.

A terminal or a scheduler signals a whole process group, including the command. Forwarding that signal would deliver
it twice, and a second SIGTERM can cut the command's shutdown short. A signal does not show whether it was sent to a
group, so the supervisor asks an idle process in the same group, the signal probe, whether it received the signal too.
"""

import contextlib
import math
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
OTHER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGURG, signal.SIGXCPU, signal.SIGWINCH)
FORWARDED_SIGNALS = (*ENDING_SIGNALS, *OTHER_SIGNALS)
_TOGETHER_S = 0.1  # How long the probe waits for the same signal, since a sender may signal processes one by one.
_REPEAT_S = 0.25  # A SIGTERM this soon after the first is the same one: wrappers and schedulers may each send it.
_RELEASE_S = 0.5  # How long the sidecar gets to prepare the ranks for a SIGTERM that is passed on.
_PROBE_SCRIPT = f"""import contextlib, os, signal
with contextlib.suppress(OSError), open("/proc/self/comm", "w") as name: name.write("signal-probe")
while asked := os.read(0, 1): os.write(1, bytes([signal.sigtimedwait(asked, {_TOGETHER_S}) is not None]))"""


class SignalProbe:
    """An idle child process that receives the same signals as the command. Block the signals before creating it.

    Its command line has the command's words and not meshdog's, so `pkill` matches it only if it matches the command.
    """

    def __init__(self, command: Sequence[str]) -> None:
        self._channel, theirs = socket.socketpair()
        self._channel.settimeout(1 + _TOGETHER_S)
        with theirs, contextlib.suppress(OSError):
            arguments = [os.path.realpath(sys.executable), "-ISc", _PROBE_SCRIPT, *command]
            fd = theirs.fileno()
            self._process = subprocess.Popen(arguments, stdin=fd, stdout=fd, stderr=subprocess.DEVNULL)

    def also_received(self, number: int) -> bool:
        try:
            self._channel.send(bytes([number]), socket.MSG_NOSIGNAL)
            return self._channel.recv(1) == b"\1"
        except OSError:
            self.close()  # A late reply would be mistaken for the reply to the next question.
            return False

    def close(self) -> None:
        self._channel.close()


class SignalHold:
    """The supervisor's record of which signals to hold back, and of a SIGTERM that it holds.

    It has a deadline of its own, so that a sidecar that freezes cannot keep the signal from the command.
    """

    def __init__(self) -> None:
        self._signals: list[int] = []
        self._for_s = 0.0
        self._since: float | None = None
        self._until = math.inf

    @property
    def is_holding(self) -> bool:
        return self._since is not None

    def update(self, message: Mapping[str, Any]) -> None:
        """Apply a message from the sidecar."""
        self._signals, self._for_s = message.get("hold", self._signals), message.get("for_s", self._for_s)
        if message.get("release"):
            self._signals, self._until = [], -math.inf

    def receive(self, number: int, now: float) -> dict[str, int] | None:
        """Return the message for the sidecar if this signal is held back, or None if it must be forwarded."""
        if number == signal.SIGTERM and self._since is not None:
            if now - self._since < _REPEAT_S:
                return {}
            self._until = min(self._until, now + _RELEASE_S)
            return {"signalled": number}
        if number not in self._signals:
            return None
        if number == signal.SIGTERM:
            self._since, self._until = now, now + self._for_s + 2 * _RELEASE_S
        return {"held": number}

    def take_due(self, now: float) -> bool:
        """Return True, once, when the SIGTERM that is held must be passed on."""
        if is_due := self.is_holding and now >= self._until:
            self._signals, self._since = [], None
        return is_due
