"""A seed gives the same random numbers, and no thread draws from the program's generator."""

import random

from _training import train

random.seed(11)
for _ in range(3):
    train(0.15)
    print(random.random())
