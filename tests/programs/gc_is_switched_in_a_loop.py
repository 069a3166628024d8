"""The collector is always as the program last set it, however often the threads take turns."""

import gc
import sys
import time

from _training import train

import watchdog

train()
sys.setswitchinterval(1e-6)
surprises, until = 0, time.monotonic() + 1
while time.monotonic() < until:
    watchdog.beat()
    for switch, expected in ((gc.disable, False), (gc.enable, True)):
        switch()
        for _ in range(20):
            surprises += gc.isenabled() != expected
print(surprises)
