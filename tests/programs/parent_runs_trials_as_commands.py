"""A parent that has beaten may wait for one command after another, for longer than the busy timeout, if they beat."""

import os
import subprocess
import sys

from _training import train

if sys.argv[1:] == ["trial"]:
    train(float(os.environ["MESHDOG_TIMEOUT_BUSY"]) / 2 + 0.5)
else:
    train()
    print([subprocess.run([sys.executable, __file__, "trial"]).returncode for _ in range(2)])
