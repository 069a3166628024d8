"""Threads and a signal handler may beat and enter phases at the same time, from the first call on."""

import signal
import threading

from _training import train

import watchdog


def work(steps):
    for step in range(steps):
        with watchdog.phase("step"):
            watchdog.beat(step)


signal.signal(signal.SIGALRM, lambda *_: work(1))
signal.setitimer(signal.ITIMER_REAL, 0.001, 0.005)
threads = [threading.Thread(target=work, args=[2000]) for _ in range(3)]
for thread in threads:
    thread.start()
work(2000)
train()
for thread in threads:
    thread.join()
signal.setitimer(signal.ITIMER_REAL, 0)
print("finished")
