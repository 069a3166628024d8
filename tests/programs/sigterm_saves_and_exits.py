"""A SIGTERM handler saves a checkpoint and exits with 0."""

import os
import signal
import sys
from pathlib import Path

from _training import train


def save(number, frame):
    Path("checkpoint").write_text("weights")
    sys.exit(0)


signal.signal(signal.SIGTERM, save)
train()
os.kill(os.getpid(), signal.SIGTERM)
train(1000)
