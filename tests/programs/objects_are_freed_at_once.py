"""A function's objects are freed as it returns, and on its own thread, even while meshdog takes stacks."""

import gc
import sys
import threading
import time

from _training import train

import watchdog


class Batch:
    def __del__(self):
        freed_on.append(threading.get_ident())


def step(pause_s):
    _batch = Batch()
    if pause_s:
        time.sleep(pause_s)


train()
gc.disable()
sys.setswitchinterval(1e-5)
freed_on, late = [], 0
for pause_s in (0.25, 0.001, 0):
    until = time.monotonic() + 0.4
    while time.monotonic() < until:
        step(pause_s)
        late += freed_on != [threading.get_ident()]
        freed_on.clear()
        watchdog.beat()
print(late)
