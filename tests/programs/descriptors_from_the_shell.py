"""A descriptor that the shell opened reaches the program, and a child inherits no other."""

import os
import subprocess

from _training import train

train()
os.write(7, b"through descriptor 7\n")
subprocess.run(["ls", "/proc/self/fd"], close_fds=False, check=True)
