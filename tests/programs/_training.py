"""What the programs share. tests/e2e/test_differential.py runs every other file here."""

import os
import threading
import time

import watchdog

_LIMITS = [float(os.environ[f"MESHDOG_TIMEOUT_{name}"]) for name in ("STALL", "TEARDOWN")]
LONG_S = max(_LIMITS) + 1.2  # Long enough for a verdict on a process that is wrongly taken for hung.


def train(seconds=0.3):
    """Beat until the test has seen that this program is watched, and then for so many seconds."""
    while not os.path.exists(os.environ["TEST_SEEN"]):
        watchdog.beat(0)
        time.sleep(0.02)
    for step in range(round(seconds / 0.05)):
        watchdog.beat(step)
        time.sleep(0.05)


def trial(seconds, says_done=False):
    """One trial of a sweep."""
    train(seconds)
    if says_done:
        watchdog.done()
    return seconds


def type_after_a_long_time(text):
    """Make a terminal the standard input, and have someone type there later. Return the terminal."""
    keyboard, terminal = os.openpty()
    os.dup2(terminal, 0)
    threading.Timer(LONG_S, os.write, [keyboard, text.encode()]).start()
    return terminal
