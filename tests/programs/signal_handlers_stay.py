"""Handlers that were set before the first beat stay in place, and each runs once for its signal."""

import os
import signal

from _training import train

NUMBERS = [signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, *range(signal.SIGRTMIN, signal.SIGRTMAX + 1)]
got = []
for number in NUMBERS:
    signal.signal(number, lambda number, frame: got.append(number))
train()
for number in NUMBERS:
    os.kill(os.getpid(), number)
train()
print(got)
