"""A phase on a generator covers its pauses, and send, throw and the return value pass through."""

import inspect
import time

from _training import LONG_S, train

import watchdog


@watchdog.phase("load")
def shards():
    print((yield "first"))
    time.sleep(LONG_S)
    try:
        yield "second"
    except KeyError:
        yield "recovered"
    return "all"


train()
loader = shards()
print(next(loader), loader.send("sent"), loader.throw(KeyError()))
try:
    next(loader)
except StopIteration as end:
    print(end.value)
assert inspect.isgeneratorfunction(shards)
