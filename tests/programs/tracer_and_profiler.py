"""A trace function and a profile function stay in place, and see the same events in the program's code."""

import sys

from _training import train

events = []


def note(frame, event, argument):
    if frame.f_code is step.__code__:
        events.append((event, frame.f_lineno))
        return note
    return None


def step():
    train(0.15)
    return len("loss")


sys.settrace(note)
sys.setprofile(note)
step()
step()
print(sys.gettrace() is note, sys.getprofile() is note, events)
