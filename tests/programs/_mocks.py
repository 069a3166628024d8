"""Replaces functions by mocks that have one answer each, as a program's own unit test would."""

import contextlib
from time import sleep
from unittest import mock

import watchdog

CLOCKS = ["time.monotonic", "time.time", "time.perf_counter", "time.monotonic_ns", "time.thread_time_ns", "time.sleep"]
SYSTEM = ["os.getpid", "os.open", "os.close", "os.write", "os.fstat", "os.readlink", "os.listdir", "builtins.open"]
MESSAGING = ["json.dumps", "json.loads", "select.poll", "select.select", "socket.socket"]


def beat_with_mocks(names):
    """Beat while the functions are replaced. Then print how often each was called, and its answer."""
    with contextlib.ExitStack() as stack:
        mocks = {name: stack.enter_context(mock.patch(name, side_effect=[7])) for name in names}
        for step in range(10):
            with watchdog.phase("step"):
                sleep(0.05)
            watchdog.beat(step)
    for name, function in mocks.items():
        print(name, function.call_count, function.called or function())
