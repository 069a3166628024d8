"""Exit handlers run last in, first out, after the threads have ended, and one that fails stops no other."""

import atexit
import sys
import threading

from _training import train

sys.unraisablehook = lambda failure: print("failed:", failure.exc_value)
atexit.register(print, "registered before the first beat")
train()
atexit.register(int, "not a number")
atexit.register(print, "registered after it")
threading.Timer(0.1, print, ["the thread"]).start()
