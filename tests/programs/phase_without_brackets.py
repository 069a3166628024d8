"""@watchdog.phase without brackets runs the function or method, keeps its name, and covers its pause."""

import inspect
import time

from _training import LONG_S, train

import watchdog


@watchdog.phase
def upload(name, retries=2):
    """Send a file."""
    time.sleep(LONG_S)
    return name, retries


class Trainer:
    @watchdog.phase
    def save(self, step):
        return step + 1


train()
assert upload("weights", retries=3) == ("weights", 3)
assert Trainer().save(1) == 2
print(upload.__name__, upload.__doc__, inspect.signature(upload))
