"""Under gevent, signals arrive, and waiting for all greenlets returns."""

from gevent import monkey

monkey.patch_all()

import os
import signal

import gevent
from _training import train

signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
gevent.spawn(train).join()
print(signal.pthread_sigmask(signal.SIG_BLOCK, []))
os.kill(os.getpid(), signal.SIGUSR1)
gevent.spawn_later(0.1, print, "the last greenlet")
print(gevent.wait(timeout=5))
