"""After an uncaught exception, finalisers of every kind run, and in the same order."""

import atexit
import os
import time
import weakref

from _training import train


class Writer:
    def __del__(self, write=os.write):
        write(1, b"__del__\n")


def batches():
    try:
        yield
    finally:
        print("generator closed", flush=True)


writer, loader = Writer(), batches()
weakref.finalize(writer, print, "weakref.finalize", flush=True)
next(loader)
train()
atexit.register(time.sleep, 0.35)  # Time for meshdog to look at the exception.
raise KeyError("label")
