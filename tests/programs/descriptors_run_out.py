"""A program that uses up its descriptors while it trains goes on, and ends cleanly."""

import os
import resource

from _training import train

train()
resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
try:
    while True:
        os.open(os.devnull, os.O_RDONLY)
except OSError as error:
    print(error.strerror)
train(0.6)
