"""A timer's signal interrupts the main thread's sleep, read and wait for a lock."""

import os
import signal
import threading
import time

from _training import train


def give_up(number, frame):
    raise TimeoutError


signal.signal(signal.SIGALRM, give_up)
signal.alarm(1000)
train()
print(signal.alarm(0) > 900)
reader, writer = os.pipe()
for wait in (lambda: time.sleep(1000), lambda: os.read(reader, 1), threading.Event().wait):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        wait()
    except TimeoutError:
        print("interrupted")
