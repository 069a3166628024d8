"""In Python's development mode, with warnings as errors, nothing warns: not a phase, a fork or the exit."""

import gc
import os

from _training import train

import watchdog

watchdog.init()
with watchdog.phase("load"):
    train()
if os.fork() == 0:
    watchdog.beat(1)
    gc.collect()
    os._exit(0)
print(os.wait()[1])
watchdog.done()
