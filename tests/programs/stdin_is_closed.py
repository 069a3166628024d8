"""With no standard input, reading it fails as usual, and the next file takes its number."""

import os
import sys

from _training import train

train()
try:
    print(os.read(0, 8))
except OSError as error:
    print(error.strerror, sys.stdin)
print(os.open(os.devnull, os.O_RDONLY))
