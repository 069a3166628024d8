"""A signal that the shell ignores, as under nohup, is ignored by the program."""

import os
import signal

from _training import train

train()
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGUSR1):
    print(signal.getsignal(number))
    os.killpg(0, number)
train()
