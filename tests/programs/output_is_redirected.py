"""A program that points its output at files with dup2 finds only its own text there."""

import os
import sys

from _training import train

train()
for number, name in ((1, "out.txt"), (2, "err.txt")):
    with open(name, "w") as file:
        os.dup2(file.fileno(), number)
train()
print("loss 0.5")
print("a warning", file=sys.stderr)
