"""os._exit keeps its status, and neither flushes files nor runs exit handlers."""

import atexit
import os

from _training import train

atexit.register(print, "an exit handler ran")
train()
print("flushed", flush=True)
print("left in the buffer")
os._exit(7)
