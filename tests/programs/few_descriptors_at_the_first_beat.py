"""A program that has from none to five free descriptors at its first beat ends cleanly."""

import os
import resource
import sys

from _training import train

children = []
for free in range(6):
    if (pid := os.fork()) == 0:
        resource.setrlimit(resource.RLIMIT_NOFILE, (3 + free, 3 + free))
        train(0.5)
        sys.exit()
    children.append(pid)
print([os.waitpid(pid, 0)[1] for pid in children])
