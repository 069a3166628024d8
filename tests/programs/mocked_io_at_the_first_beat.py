"""Mocks of I/O that are in place at the first beat keep their answers, and the program is watched later."""

from _mocks import MESSAGING, SYSTEM, beat_with_mocks
from _training import train

beat_with_mocks(SYSTEM + MESSAGING)
train()
