"""A rank that gets almost no CPU: whether the states of its threads show work."""

import contextlib
import ctypes
import itertools
import os
import threading
from unittest import mock

import pytest
from harness.processes import wait_for

from collectors import processes
from collectors.processes import ThreadStates
from watchdog.core.limits import Limits
from watchdog.core.progress.rank_timers import RankTimers
from watchdog.core.samples import Heartbeat, ProcessState, Usage
from watchdog.daemon.ranks import usage_sampler

_PR_SET_NAME = 15


def longest_idle_s(samples, stall):
    """Repeat the samples, a letter each, eight times a second.

    R: the main thread is runnable. T: another is. S: all sleep. H: only the hook's is runnable.
    W: another and the hook's are. B: the hook is busy with a snapshot. E: the threads cannot be read.
    """
    family, gpus, traffic = mock.Mock(descendants=()), mock.Mock(), mock.Mock()
    gpus.busy_s.return_value, traffic.read.return_value = (0, 0), (0, [])
    timers, longest_s = RankTimers(0), 0
    sampler = usage_sampler.UsageSampler(family, timers, gpus, traffic)

    def read_thread_states(tree):
        if sample == "E":
            raise OSError
        return ThreadStates(False, {"R": {1}, "T": {2}, "W": {2}}.get(sample, set()), hook_is_runnable=sample in "HW")

    with mock.patch.multiple(usage_sampler, read_thread_states=read_thread_states, read_usage=lambda tree: Usage()):
        for tick, sample in zip(range(1, stall * 40), itertools.cycle(samples)):
            family.head.state.return_value = ProcessState(1, "running" if sample == "R" else "sleeping", "", "")
            timers.read_heartbeat(Heartbeat(ticks=tick, hook_busy=sample == "B"), now := tick / 8)
            with contextlib.suppress(OSError):
                sampler.measure(Limits(stall=stall), None, now)
            longest_s = max(longest_s, now - max(timers.work.worked_at, 0))
    return longest_s


@pytest.mark.parametrize(
    ("samples", "is_work"),
    [
        ("R", True),
        ("T", True),
        ("RBBB", True),
        ("RE", True),
        ("RH", True),
        ("TTHH", True),
        ("W", True),
        ("WH", True),
        ("S", False),
        ("H", False),
        ("SBBB", False),
        ("SHHH", False),
        ("RSS", False),
        ("TS", False),
        ("WS", False),
        ("RSHH", False),
    ],
)
@pytest.mark.parametrize("stall", [1, 120])
def test_a_rank_works_if_its_own_threads_are_mostly_runnable(samples, is_work, stall):
    assert (longest_idle_s(samples, stall) < stall) == is_work


def test_the_hooks_thread_is_told_from_the_programs():
    process, stop = processes.find(os.getpid()), threading.Event()

    def spin():
        ctypes.CDLL(None).prctl(_PR_SET_NAME, b"meshdog", 0, 0, 0)
        while not stop.is_set():
            pass

    (thread := threading.Thread(target=spin)).start()
    try:
        wait_for(lambda: processes.read_thread_states([process]).hook_is_runnable, "the hook's thread to be seen")
        assert thread.native_id not in processes.read_thread_states([process]).runnable
    finally:
        stop.set()
        thread.join()
