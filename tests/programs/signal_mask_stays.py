"""The program's signal mask is the same after a beat, and its children inherit that mask."""

import signal
import subprocess

from _training import train

signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGUSR2])
train()
print(signal.pthread_sigmask(signal.SIG_BLOCK, []), flush=True)
subprocess.run(["grep", "SigBlk", "/proc/self/status"], check=True)
