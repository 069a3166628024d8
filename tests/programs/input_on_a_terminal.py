"""A program may wait in input() for someone at a terminal."""

import os

from _training import train, type_after_a_long_time

train()
output = os.dup(1)
os.dup2(type_after_a_long_time("yes\n"), 1)
answer = input("Overwrite the checkpoint?\n")
os.dup2(output, 1)
print(answer)
