"""The program's own use of faulthandler writes to its own file."""

import faulthandler
import signal

from _training import train

with open("stacks.txt", "w") as file:
    faulthandler.register(signal.SIGUSR1, file, all_threads=False)
    train()
    signal.raise_signal(signal.SIGUSR1)
    print(faulthandler.is_enabled(), faulthandler.unregister(signal.SIGUSR1))
