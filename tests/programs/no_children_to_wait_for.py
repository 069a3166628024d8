"""The program has only the children that it started, so waiting for all of them returns."""

import os

from _training import train

train()
if os.fork() == 0:
    os._exit(3)
try:
    while True:
        print(os.waitstatus_to_exitcode(os.wait()[1]))
except ChildProcessError:
    print("no more children")
