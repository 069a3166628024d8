"""Files that were never closed are flushed after an uncaught exception, also those held by a function."""

import atexit
import time

from _training import train


def fit():
    local = open("local.txt", "w")
    local.write("held by a frame\n")
    train()
    atexit.register(time.sleep, 0.35)  # Time for meshdog to look at the exception.
    raise RuntimeError("the loss is not finite")


metrics = open("global.txt", "w")
metrics.write("held by the module\n")
fit()
