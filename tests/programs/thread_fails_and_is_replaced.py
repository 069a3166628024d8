"""An exception or sys.exit in a helper thread ends only that thread."""

import sys
import threading

from _training import train

threading.excepthook = lambda failure: print(failure.thread.name, failure.exc_type.__name__)
for target in (lambda: 1 / 0, lambda: sys.exit(3), train):
    thread = threading.Thread(target=lambda work=target: (train(0.1), work()))
    thread.start()
    thread.join()
train()
