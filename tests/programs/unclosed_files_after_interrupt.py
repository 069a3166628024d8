"""A file that was never closed is flushed after Ctrl-C."""

import atexit
import signal
import time

from _training import train

signal.signal(signal.SIGINT, signal.default_int_handler)
metrics = open("metrics.csv", "w")
metrics.write("step,loss\n")
train()
atexit.register(time.sleep, 0.35)  # Time for meshdog to look at the exception.
signal.raise_signal(signal.SIGINT)
