"""How the Flight Recorder's durations become each step's waits."""

import pytest

from watchdog.hook.timing.gpu import Waits, waits_by_step


def entries(*rows):
    """Each row is a time, a name, the milliseconds or None, and optionally the thread."""
    found = []
    for number, (at, name, milliseconds, *thread) in enumerate(rows):
        entry = {"record_id": number, "pg_id": 0, "time_created_ns": at, "profiling_name": f"nccl:{name}"}
        entry |= {"is_p2p": name in ("send", "recv"), "thread_name": "".join(thread)}
        found.append(entry if milliseconds is None else entry | {"duration_ms": milliseconds})
    return found


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([(10, "all_gather", 250), (12, "all_reduce", 500)], Waits(0.75, 0, 0, 0)),
        ([(10, "all_reduce", 250, "pt_autograd_0"), (12, "all_reduce", 500, "pt_autograd_0")], Waits(0.5, 0, 0, 0)),
        ([(10, "recv", 250), (11, "send", 500), (12, "send", 250)], Waits(0, 1, 0.75, 2)),
        ([(10, "barrier", 0), (11, "send", None), (12, "recv", None), (13, "coalesced", 500)], Waits(0, 0.5, 0, 1)),
    ],
    ids=["collectives add up", "DDP's buckets overlap", "transfers", "a batch of transfers"],
)
def test_a_steps_waits(rows, expected):
    assert waits_by_step(entries(*rows), [10, 20]) == {0: expected}


def test_steps_from_before_timing_began_and_steps_that_the_gpu_has_not_finished_are_left_out():
    rows = [(at, "all_reduce", ms) for at, ms in ((1, None), (11, None), (12, 5), (21, 5), (31, 5), (32, None))]
    assert list(waits_by_step(entries(*rows), [0, 10, 20, 30, 40])) == [2]
