"""Forked children may raise, exit or be killed, and their parent trains on."""

import os
import signal
import sys

from _training import train

train()
for end in (lambda: sys.exit(5), lambda: os._exit(6), lambda: 1 / 0, lambda: signal.raise_signal(signal.SIGKILL)):
    if os.fork() == 0:
        train(0.05)
        end()
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
    train(0.1)
