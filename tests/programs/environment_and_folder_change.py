"""A program may change its variables in a tight loop, clear them, and delete its working folder."""

import os
import time

from _training import train

import watchdog

train()
os.mkdir("scratch")
os.chdir("scratch")
os.rmdir("../scratch")
for step in range(10):
    for number in range(200):
        os.environ[f"SHARD_{number}"] = str(step)
    os.environ.clear()
    watchdog.beat(step)
    time.sleep(0.05)
print(dict(os.environ))
