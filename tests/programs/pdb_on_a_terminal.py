"""A program may wait in pdb, also if its first call to meshdog came from another thread."""

import io
import pdb
from concurrent.futures import ThreadPoolExecutor

from _training import train, type_after_a_long_time

import watchdog

downloads = ThreadPoolExecutor(1)
print(downloads.submit(watchdog.phase("download")(str.upper), "data").result())
train()
type_after_a_long_time("!rate = 0.01\ncontinue\n")
rate = 0.1
pdb.Pdb(stdout=io.StringIO(), readrc=False).set_trace()
print(rate)
