"""open() gets the lowest free numbers, straight after the first beat and later."""

import os

from _training import train

import watchdog

watchdog.beat(0)
for _ in range(4):
    print(os.open(os.devnull, os.O_RDONLY))
    train(0.1)
