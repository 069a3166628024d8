"""A program may replace itself with one that never beats, and that inherits only the standard descriptors."""

import os

from _training import LONG_S, train

train()
os.execvp("sh", ["sh", "-c", f"sleep {LONG_S}; ls /proc/self/fd"])
