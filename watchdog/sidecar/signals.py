"""Passing signals on exactly once.

A terminal or a scheduler signals a whole group, command included, and a second SIGTERM would cut its shutdown short.
Nothing in a signal says how it was sent, so an idle process beside the command is asked whether it got one too.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence

ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
PASSED_ON = (*ENDING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGURG, signal.SIGXCPU, signal.SIGWINCH)
_TOGETHER_S = 0.1
_WITNESS = f"""import contextlib, os, signal
with contextlib.suppress(OSError), open("/proc/self/comm", "w") as name: name.write("signal-witness")
while asked := os.read(0, 1): os.write(1, bytes([signal.sigtimedwait(asked, {_TOGETHER_S}) is not None]))"""


class SignalProbe:
    def __init__(self, command: Sequence[str]) -> None:
        """The caller has blocked the signals.

        `pkill` must find it when it finds the command, and not when it finds meshdog, hence its arguments.
        """
        self._channel, theirs = socket.socketpair()
        self._channel.settimeout(1 + _TOGETHER_S)
        with theirs, contextlib.suppress(OSError):
            arguments = [os.path.realpath(sys.executable), "-ISc", _WITNESS, *command]
            fd = theirs.fileno()
            self._process = subprocess.Popen(arguments, stdin=fd, stdout=fd, stderr=subprocess.DEVNULL)

    def also_got(self, number: int) -> bool:
        try:
            self._channel.send(bytes([number]), socket.MSG_NOSIGNAL)
            return self._channel.recv(1) == b"\1"
        except OSError:
            self.close()  # A late answer would be taken for the next.
            return False

    def close(self) -> None:
        self._channel.close()
