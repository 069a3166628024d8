"""A program may replace itself with a fresh copy, which trains on."""

import os
import sys

from _training import train

train()
print(sys.argv[1:], flush=True)
if len(sys.argv) < 3:
    os.execv(sys.executable, [sys.executable, *sys.argv, "again"])
