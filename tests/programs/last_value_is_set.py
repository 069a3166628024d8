"""A program that keeps a caught exception in sys.last_value, as pytest does, has not crashed."""

import sys

from _training import train

train()
try:
    raise ValueError("one bad batch")
except ValueError as error:
    sys.last_type, sys.last_value, sys.last_traceback = sys.exc_info()
    sys.last_exc = error
train(1.5)
print("trained on")
