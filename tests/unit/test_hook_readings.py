"""The parts of the hook's checks that need no torch: the schedule, the losses, the outbox and the queue of values."""

import itertools
import json
import math

import msgspec
import pytest

from watchdog.common.check_protocol import HASH_CHARS, MAX_CHECKS, MAX_NAMED_PARAMETERS
from watchdog.core.checks.readings import HookReadings
from watchdog.hook.checks import losses, transfers
from watchdog.hook.checks.losses import LoggedLoss, Losses, is_precise
from watchdog.hook.checks.outbox import Outbox
from watchdog.hook.checks.rank_groups import RankGroup
from watchdog.hook.checks.schedule import Schedule

NAN, INF = math.nan, math.inf
GROUP = RankGroup("group", size=4, rank=1, next_rank=2)


def due_times(step_times, first=0):
    """Return the time of each count that is due, by count."""
    schedule, times = Schedule(), itertools.accumulate(step_times)
    return {count: now for count, now in enumerate(times, first) if schedule.is_due(count, now)}


def gaps(times):
    return [later - earlier for earlier, later in itertools.pairwise(times)]


@pytest.mark.parametrize("first", [0, 1])
def test_readings_begin_at_the_powers_of_two(first):
    assert list(due_times([0.001] * 200, first)) == [0, 1, 2, 4, 8, 16, 32, 64, 128][first:]


@pytest.mark.parametrize("step_s", [0.005, 0.039, 0.04, 0.3, 1.25, 4.9, 5.1, 9.9])
def test_later_readings_are_5_to_10_s_apart(step_s):
    found = gaps(now for now in due_times([step_s] * int(120 / step_s)).values() if now > 20)
    assert len(found) >= 9
    assert 5 < min(found) <= max(found) <= 10


def test_every_step_is_read_if_steps_take_over_10_s():
    assert list(due_times([60] * 20)) == list(range(20))


def test_readings_keep_up_when_steps_become_slow():
    found = due_times([0.01] * 5000 + [1.0] * 100)
    assert max(gaps(found.values())) <= 15
    assert max(gaps(now for count, now in found.items() if count > 5000)) <= 10


def test_ranks_whose_clocks_disagree_still_share_a_reading_about_every_10_s():
    faster, slower = due_times([0.0780] * 2000), due_times([0.0782] * 2000)  # 64 steps take about 5 s.
    assert faster.keys() < slower.keys()
    assert max(gaps(faster.values())) <= 10


@pytest.mark.parametrize(
    ("value", "expected"), [(0.0, False), (3.0, False), (0.6943359375, False), (0.6931472, True), (-1e-30, True)]
)
def test_a_loss_is_precise_if_half_precision_cannot_hold_it(value, expected):
    assert is_precise(value) == expected


class Rank:
    """Logs a loss each second. Each loss follows as many calls of `should_save()` as its index."""

    def __init__(self):
        self.outbox, self.index = Outbox(), 0
        self.losses = Losses(self.outbox)

    def log(self, *values, **fields):
        """Log the losses, with a reading due at the last. Return the message for the daemon."""
        for number, value in enumerate(values, 1):
            self.index += 1
            groups = [GROUP] if number == len(values) else None
            self.losses.add(
                LoggedLoss(self.index, self.index, self.index, 100 + self.index, groups=groups, **fields), value
            )
        self.losses.report_nonfinite(self.index)
        return self.outbox.take() or {"readings": [], "nonfinite": None}


@pytest.fixture(autouse=True)
def no_scaler(monkeypatch):
    monkeypatch.setattr(losses, "may_have_a_scaler", lambda: False)


@pytest.mark.parametrize(
    ("values", "counted"),
    [
        ([0.1, 0.2, 0.3], [3]),
        ([0.1, 0.2, 0.3, 0.4, 0.6, 0.7, 0.8, 0.9], [5]),
        ([0.1, 0.2], []),
        ([0.1, 0.1, 0.1], []),
        ([0.1, 0.2, 0.5], []),
        ([0.1, 0.2, 0.3, NAN, 0.6, 0.7, 0.8, 0.9], []),
    ],
)
def test_losses_are_compared_only_if_three_differ_and_are_precise(values, counted):
    assert [reading["losses"] for reading in Rank().log(*values)["readings"]] == counted


def test_a_digest_depends_on_the_last_losses_and_their_order_only():
    def digest(*values):
        return Rank().log(*values)["readings"][0]["digest"]

    assert digest(0.7, 0.1, 0.2, 0.3) == digest(0.9, 0.1, 0.2, 0.3)
    assert len({digest(0.1, 0.2, 0.3), digest(0.2, 0.1, 0.3), digest(0.1, 0.2, math.nextafter(0.3, 1))}) == 3


@pytest.mark.parametrize(("value", "is_nan"), [(NAN, True), (INF, False), (-INF, False)])
def test_the_first_nonfinite_loss_is_reported_once(value, is_nan):
    rank = Rank()
    expected = {"index": 3, "step": 103, "is_nan": is_nan, "save_calls": 2, "is_over": False}
    assert rank.log(1, 2, value, NAN)["nonfinite"] == expected
    assert rank.log(NAN, 1, NAN)["nonfinite"] is None


def test_a_rank_recovers_after_10_s_of_finite_losses_and_can_fail_again():
    rank = Rank()
    assert rank.log(NAN, *[1] * 10)["nonfinite"]["is_over"] is False
    assert rank.log(1)["nonfinite"]["is_over"] is True
    again = rank.log(INF)["nonfinite"]
    assert (again["index"], again["is_over"]) == (13, False)


@pytest.mark.parametrize("how", ["found", "recorded"])
def test_with_a_scaler_only_10_s_of_nonfinite_losses_are_reported(monkeypatch, how):
    monkeypatch.setattr(losses, "may_have_a_scaler", lambda: how == "found")
    rank = Rank()
    if how == "recorded":
        rank.losses.record_scaler()
    assert rank.log(*[INF, INF, 1] * 30, *[NAN] * 10)["nonfinite"] is None
    assert rank.log(NAN)["nonfinite"]["index"] == 91


def test_a_nonfinite_loss_waits_a_little_for_its_step():
    rank = Rank()
    assert rank.log(NAN, awaits_step=True)["nonfinite"] is None
    assert rank.log(NAN, NAN, NAN)["nonfinite"]["index"] == 1


def add(outbox, check, index, names=("weight",)):
    place = {"kind": "w", "rank": 0, "size": 2, "next_rank": 1, "digest": 1}
    outbox.add(place | {"check": check, "index": index, "hashes": "0" * HASH_CHARS * len(names)}, list(names))


def taken(outbox):
    """Return the next message's readings, as the daemon decodes them."""
    message = msgspec.json.decode(json.dumps(outbox.take() or {}), type=HookReadings)
    return [(reading.check, reading.index, reading.names) for reading in message.readings]


def test_each_reading_is_sent_once_and_names_go_with_the_first():
    outbox = Outbox()
    add(outbox, "a", 0), add(outbox, "a", 1)
    assert taken(outbox) == [("a", 0, ("weight",)), ("a", 1, ())]
    assert outbox.take() is None
    add(outbox, "a", 2)
    assert taken(outbox) == [("a", 2, ())]


def test_a_new_daemon_is_sent_the_first_and_last_readings_and_the_nonfinite_loss():
    outbox = Outbox()
    for index in range(100):
        add(outbox, "a", index)
    outbox.set_nonfinite({"index": 7})
    first = outbox.take()
    outbox.send_again()
    assert outbox.take() == first
    assert [reading["index"] for reading in first["readings"]] == [0, 1, 2, *range(92, 100)]
    assert (first["readings"][0]["names"], first["nonfinite"]) == (["weight"], {"index": 7})


def test_the_check_with_the_oldest_reading_is_dropped():
    outbox = Outbox()
    for number in range(MAX_CHECKS):
        add(outbox, str(number), 0)
    add(outbox, "0", 1), add(outbox, "new", 0)
    assert {check for check, _, _ in taken(outbox)} == {"0", "new", *map(str, range(2, MAX_CHECKS))}


def test_large_readings_are_spread_over_several_messages():
    outbox = Outbox()
    for index in range(5):
        add(outbox, "a", index, ["weight"] * MAX_NAMED_PARAMETERS)
    assert [[index for _, index, _ in taken(outbox)] for _ in range(4)] == [[0, 1], [2, 3], [4], []]


def test_the_daemon_can_decode_any_name():
    outbox = Outbox()
    add(outbox, "a", 0, ["\udc80", "x" * 1000, "\udc80" * 1000])
    ((_, _, names),) = taken(outbox)
    assert [name[:6] for name in names] == ["\\udc80", "xxxxxx", "\\udc80"]


def test_values_are_delivered_in_order_and_dropped_while_the_queue_is_full(monkeypatch):
    monkeypatch.setattr(transfers, "_MAX_WAITING", 3)
    queue, received = transfers.Transfers(), []
    for values in ([1.0, 2.0, 3.0, 4.0], [5.0]):
        for value in values:
            queue.add(value, received.append)
        queue.deliver()
    assert received == [1, 2, 3, 5]


def test_a_receiver_that_fails_does_not_block_later_values():
    queue, received = transfers.Transfers(), []
    queue.add(0.0, lambda value: 1 / value)
    queue.add(2.0, received.append)
    with pytest.raises(ZeroDivisionError):
        queue.deliver()
    queue.deliver()
    assert received == [2]
