"""Mocks of the clocks keep their answers for the program."""

from _mocks import CLOCKS, beat_with_mocks
from _training import train

train()
beat_with_mocks(CLOCKS)
train()
