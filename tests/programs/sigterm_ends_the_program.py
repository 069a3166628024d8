"""With no handler, SIGTERM ends the program at once."""

import os
import signal

from _training import train

train()
print("trained", flush=True)
os.kill(os.getpid(), signal.SIGTERM)
train(1000)
