"""The wakeup descriptor stays the program's, and gets one byte for each of its signals."""

import os
import signal

from _training import train

reader, writer = os.pipe2(os.O_NONBLOCK)
signal.set_wakeup_fd(writer)
signal.signal(signal.SIGUSR1, lambda *_: None)
for _ in range(3):
    train(0.1)
    os.kill(os.getpid(), signal.SIGUSR1)
print(os.read(reader, 100), signal.set_wakeup_fd(-1) == writer)
