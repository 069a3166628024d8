"""A Future's exception reaches the program as it was raised, and is freed with its Future, however many fail."""

import threading
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

from _training import train


class BadSampleError(Exception):
    pass


def load(number):
    raise BadSampleError(number)


train(0.1)
threading.excepthook = lambda failure: None
with ThreadPoolExecutor(1) as pool:
    for number in range(200):
        threading.Thread(target=load, args=[number]).start()
        future = pool.submit(load, number)
        pool.submit(int).result()
error = weakref.ref(future.exception())
print(repr(error()), [frame.name for frame in traceback.extract_tb(error().__traceback__)])
del future
print("freed:", error() is None)
train()
