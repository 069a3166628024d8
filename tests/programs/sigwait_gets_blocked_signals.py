"""A signal that the program blocks just after its first beat stays pending until it calls sigwait."""

import os
import signal

from _training import train

import watchdog

watchdog.beat(0)
for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGRTMAX - 3):
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])
    os.kill(os.getpid(), number)
    train(0.15)
    print(signal.sigpending(), signal.sigwait([number]))
