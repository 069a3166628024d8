"""With no standard error, writing to it fails as usual, and the program ends with 0."""

import os
import sys

from _training import train

train()
try:
    os.write(2, b"a native library's warning\n" * 20)
except OSError as error:
    print(error.strerror, sys.stderr)
train()
