"""Forwarding signals to the command so that it receives each exactly once.

A terminal or a scheduler signals a whole process group, including the command. Forwarding that signal would deliver
it twice, and a second SIGTERM can cut the command's shutdown short. A signal does not show whether it was sent to a
group, so the supervisor asks an idle process in the same group, the signal probe, whether it received the signal too.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence

ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_OTHER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGURG, signal.SIGXCPU, signal.SIGWINCH)
FORWARDED_SIGNALS = (*ENDING_SIGNALS, *_OTHER_SIGNALS)
_TOGETHER_S = 0.1  # How long the probe waits for the same signal, since a sender may signal processes one by one.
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
