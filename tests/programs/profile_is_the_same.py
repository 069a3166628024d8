"""A profile holds only the program's own functions, with their true counts."""

import cProfile
import pstats
import time

from _training import train


def step():
    time.sleep(0.05)


def epoch():
    for _ in range(10):
        step()


train()
profile = cProfile.Profile()
profile.runcall(epoch)
print(sorted((name, calls) for (_, _, name), (calls, *_) in pstats.Stats(profile).stats.items()))
