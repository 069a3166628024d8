"""A program that can start no thread trains for longer than the startup timeout."""

import threading

from _training import LONG_S, train

threading.stack_size(2**60)
train(LONG_S)
try:
    threading.Thread(target=print).start()
except RuntimeError as error:
    print(error, threading.stack_size())
