"""Handlers that are set after the first beat get no signal from meshdog, even when it is asked for stacks."""

import ctypes
import signal

from _training import train

got = []
train()
for number in (signal.SIGUSR1, signal.SIGUSR2, *range(signal.SIGRTMIN, signal.SIGRTMAX + 1)):
    signal.signal(number, lambda number, frame: got.append(number))
train(0.5)
ctypes.PyDLL(None).sleep(2)  # It holds the GIL, so no thread can answer for this process.
train()
print(got)
