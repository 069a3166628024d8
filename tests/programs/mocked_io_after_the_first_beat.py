"""Mocks of open and of functions in os, json, select and socket keep their answers for the program."""

from _mocks import MESSAGING, SYSTEM, beat_with_mocks
from _training import train

train()
beat_with_mocks(SYSTEM + MESSAGING)
train()
