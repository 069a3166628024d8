"""Runs `meshdog` with a stopwatch on its event loop, for holds.py. Usage: timed_daemon.py LOG daemon FLAGS...

A hold is the time for which the loop cannot notice an event: one pass over its callbacks, and any wait for the GIL
after it. Each long one adds a line of JSON to LOG. Until SIGUSR1, no job that has ended is forgotten.
"""

import asyncio
import gc
import json
import math
import selectors
import signal
import sys
import time
from collections import Counter

from watchdog.cli.main import main
from watchdog.daemon.control import garbage, job_controller

LOGGED_S = 0.005
WAKE_S = 0.005  # The loop sleeps no longer, so that a thread which keeps the GIL shows as a late wake-up.


class Stopwatch:
    """Times each pass of the event loop, and the callbacks and garbage collections in it."""

    def __init__(self, log):
        self._log, self._spent = log, Counter()
        self._began, self._began_cpu_s, self._collecting_since = time.monotonic(), math.inf, 0

    def install(self):
        select, run = selectors.EpollSelector.select, asyncio.Handle._run

        def timed_select(selector, timeout=None):
            timeout, began = min(WAKE_S, math.inf if timeout is None else timeout), time.monotonic()
            events = select(selector, timeout)
            self._end_pass(slept_s=min(time.monotonic() - began, timeout))
            return events

        def timed_run(handle):
            callback, began = handle._callback, time.thread_time()
            run(handle)
            task = getattr(callback, "__self__", None)
            code = task.get_coro() if isinstance(task, asyncio.Task) else callback
            self._spent[getattr(code, "__qualname__", "a callback")] += time.thread_time() - began

        selectors.EpollSelector.select, asyncio.Handle._run = timed_select, timed_run
        gc.callbacks.append(self._on_collection)

    def _on_collection(self, phase, info):
        if phase == "start":
            self._collecting_since = time.thread_time()
        else:
            self._spent["garbage collection"] += time.thread_time() - self._collecting_since

    def _end_pass(self, slept_s):
        now, cpu_s, spent, self._spent = time.monotonic(), time.process_time(), self._spent, Counter()
        wall_s, used_s = now - self._began - slept_s, cpu_s - self._began_cpu_s
        if wall_s > LOGGED_S and used_s > 0:
            hold = {"at": now, "wall_s": wall_s, "cpu_s": min(used_s, wall_s), "spent": spent.most_common(3)}
            print(json.dumps(hold), file=self._log, flush=True)
        self._began, self._began_cpu_s = now, cpu_s


def keep_ended_jobs():
    """Remember every job until SIGUSR1, so that their number does not depend on how fast the machine runs them."""
    job_controller._LINGER_S = job_controller._CONDEMNED_LINGER_S = math.inf

    def forget(*_):
        job_controller._LINGER_S = job_controller._CONDEMNED_LINGER_S = 2
        garbage.EMPTY_AFTER_TICKS = 20

    signal.signal(signal.SIGUSR1, forget)


if __name__ == "__main__":
    with open(sys.argv.pop(1), "w") as file:
        Stopwatch(file).install()
        keep_ended_jobs()
        main()
