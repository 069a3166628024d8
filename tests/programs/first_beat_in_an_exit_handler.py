"""A program may make its first call to meshdog while Python shuts down."""

import atexit

from _training import train

import watchdog


@atexit.register
def save():
    with watchdog.phase("save"):
        train()
    print("saved")
