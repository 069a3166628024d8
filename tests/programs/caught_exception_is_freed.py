"""A caught exception frees its frames' objects when its handler ends, as a retry after running out of memory needs."""

import gc
import time
import weakref

from _training import train

import watchdog


class Batch:
    pass


def step():
    batch = Batch()
    batches.append(weakref.ref(batch))
    raise MemoryError


gc.disable()
batches = []
for _ in range(2):
    try:
        with watchdog.phase("try a batch size"):
            step()
    except MemoryError:
        train(0.05)
        time.sleep(0.3)
    print(batches[-1]() is None)
