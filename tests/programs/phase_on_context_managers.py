"""A phase works above and below @contextmanager. Below it, it covers a pause in the manager's own code."""

import contextlib
import time

from _training import LONG_S, train

import watchdog


@contextlib.contextmanager
@watchdog.phase("upload")
def uploading():
    try:
        yield "bucket"
    except OSError as error:
        time.sleep(LONG_S)
        print("retried after", error)


@watchdog.phase("lock")
@contextlib.contextmanager
def locked():
    yield "lock"
    print("unlocked")


train()
with locked() as lock, uploading() as bucket:
    print(lock, bucket)
    raise OSError("a timeout")
