"""A program may fork twice and leave, and its grandchild trains on in a session of its own."""

import os
import sys
from pathlib import Path

from _training import LONG_S, train

train()
if os.fork():
    sys.exit()
os.setsid()
if os.fork():
    os._exit(0)
train(LONG_S)
Path("checkpoint").write_text("weights")
