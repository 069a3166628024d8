"""Whether a quiet rank's work is seen: when it gets almost no CPU, and in the usual gap of a slow step."""

import contextlib
import ctypes
import itertools
import os
import subprocess
import sys
import threading
import time
from unittest import mock

import pytest
from harness.processes import wait_for
from msgspec.structs import replace

from collectors import processes
from collectors.families import ProcessTable, ProcessTree
from collectors.processes import ThreadStates
from collectors.traffic import SocketTable, Traffic
from watchdog.core.limits import Limits
from watchdog.core.progress.rank_timers import RankTimers
from watchdog.core.samples import Heartbeat, Phase, ProcessState, Usage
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


def stepping_timers(step_s, **heartbeat):
    """Return the timers of a rank that has taken five such steps, the last at time 0."""
    timers = RankTimers(-6 * step_s)
    for beats in range(1, 7):
        timers.read_heartbeat(Heartbeat(beats=beats, ticks=beats, **heartbeat), (beats - 6) * step_s)
    return timers


@pytest.mark.parametrize(
    ("step_s", "quiet_s", "limits", "heartbeat", "is_usual"),
    [
        (3, 4.4, Limits(), {}, True),
        (10, 14, Limits(), {}, True),
        (3, 4.6, Limits(), {}, False),
        (60, 16, Limits(), {}, False),
        (10, 4, Limits(stall=30), {}, False),
        (10, 4, Limits(uneven=30), {}, False),
        (10, 4, Limits(node_lost=6), {}, False),
        (3, 1, Limits(deadlock=4), {}, False),
        (3, 1, Limits(), {"phase": Phase("save")}, False),
        (3, 1, Limits(), None, False),
    ],
)
def test_a_gap_is_usual_only_while_the_hook_ticks_and_no_timeout_is_near(step_s, quiet_s, limits, heartbeat, is_usual):
    timers = stepping_timers(step_s, **heartbeat or {})
    timers.read_heartbeat(replace(timers.heartbeat, ticks=timers.heartbeat.ticks + (heartbeat is not None)), quiet_s)
    assert timers.is_in_usual_gap(limits, quiet_s) == is_usual


@pytest.mark.parametrize(
    ("limits", "heartbeat", "is_allowed"),
    [
        (Limits(), {}, True),
        (Limits(), {"phase": Phase("save")}, True),
        (Limits(), {"phase": Phase("load", 30)}, False),
        (Limits(), {"done": True}, False),
        (Limits(stall=30), {}, False),
        (Limits(deadlock=2), {}, False),
    ],
)
def test_a_hook_may_tick_slowly_only_with_long_timeouts(limits, heartbeat, is_allowed):
    assert stepping_timers(1, **heartbeat).allows_slow_ticks(limits) == is_allowed
    assert not RankTimers(0).allows_slow_ticks(limits)


WORKER = """
import socket, sys, time
listener = socket.create_server(("127.0.0.1", 0))
sender, (receiver, _) = socket.create_connection(listener.getsockname()), listener.accept()
def compute():
    until = time.process_time() + 0.3
    while time.process_time() < until:
        pass
def download():
    sender.sendall(bytes(50_000))
    receiver.recv(50_000, socket.MSG_WAITALL)
def write():
    with open("/dev/null", "wb") as file:
        file.write(bytes(50_000))
while not print(flush=True):
    eval(sys.stdin.readline())
"""


@pytest.mark.parametrize(
    ("before", "during", "seen_at_once", "is_work"),
    [
        ("0", "0", False, False),
        ("0", "compute()", True, True),
        ("0", "write()", True, True),
        ("0", "download()", False, True),
        ("compute(), write(), download(), time.sleep(1.5)", "0", False, False),
    ],
)
def test_quick_samples_and_the_full_one_after_them_miss_no_work_in_the_gap(before, during, seen_at_once, is_work):
    """The work is a loader worker's. The times are made up, so that however slow the test is, the rates are high."""
    with (
        subprocess.Popen(["sleep", "600"]) as head,
        subprocess.Popen([sys.executable, "-c", WORKER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker,
    ):

        def run(code):
            os.write(worker.stdin.fileno(), f"{code}\n".encode())
            worker.stdout.readline()

        try:
            worker.stdout.readline()
            tree = ProcessTree(processes.find(head.pid), ProcessTable(), ())
            tree.descendants.add(processes.find(worker.pid))
            gpus, timers, limits = mock.Mock(**{"busy_s.return_value": (0, 0)}), stepping_timers(10), Limits()
            sampler = usage_sampler.UsageSampler(tree, timers, gpus, Traffic(SocketTable()))
            run(before)
            sampler.measure_quickly(limits, 0.6)
            began_at = time.monotonic()
            assert not sampler.is_incomplete(0.6)
            run(during)
            sampler.measure_quickly(limits, 1.2)
            assert (timers.activity.worked_at > 0) == seen_at_once
            now = 1.3 + time.monotonic() - began_at
            assert sampler.is_incomplete(now)
            sampler.measure(limits, None, now)
            assert (timers.activity.worked_at > 0, sampler.is_incomplete(now)) == (is_work, False)
        finally:
            head.kill()
            worker.kill()
