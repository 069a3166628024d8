"""The rules of the sender election, as tables: who gets, keeps and loses the lease for an alert."""

import pytest

from watchdog.core.mesh.members import SenderOrder
from watchdog.core.mesh.sender_lease import DONE, GRANTED, REFUSED, STILL_OPEN, Lease, LeaseTable
from watchdog.core.mesh.wire import LeaseRequest

PEERS = (("a", 1), ("b", 1), ("c", 1))
SINCE = 1000.0


def node(position=1, others=PEERS, **state):
    """Return the table of a node with the id "m", and its lease for an alert with the keys "key" and "alias"."""
    table, lease = LeaseTable("m"), Lease(("key", "alias"), SenderOrder(position, others), SINCE, **state)
    table.own.add(lease)
    return table, lease


def ask(table, sender="z", keys=("key",), position=2, done=False, is_still_open=False, now=SINCE):
    return table.answer(LeaseRequest("", sender, "", keys, position, 7, done), "peer", is_still_open, now)


def test_the_answers_are_those_of_earlier_releases():
    assert (GRANTED, REFUSED, DONE, STILL_OPEN) == ("go", "wait", "done", "open")


REQUESTING, HOLDING = {"is_requested": True}, {"is_held": True}
# Our state at position 1, the request, our answer, and whether the lease is with the peer afterwards.
ANSWERS = {
    "we have not asked yet": ({}, {}, GRANTED, True),
    "we hold the lease": (HOLDING, {"position": 0}, REFUSED, False),
    "we hold it under another key": (HOLDING, {"keys": ("new", "alias")}, REFUSED, False),
    "we hold that of another alert": (HOLDING, {"keys": ("other",)}, GRANTED, False),
    "both ask, and we are ahead": (REQUESTING, {"position": 2, "sender": "a"}, REFUSED, False),
    "both ask, and the peer is ahead": (REQUESTING, {"position": 0}, GRANTED, True),
    "a tie, and our id is lower": (REQUESTING, {"position": 1, "sender": "z"}, REFUSED, False),
    "a tie, and the peer's id is lower": (REQUESTING, {"position": 1, "sender": "a"}, GRANTED, True),
    "both ask, and we have yielded": (REQUESTING | {"times_yielded": 1}, {"position": 3}, GRANTED, True),
    "our own request": (REQUESTING, {"position": 0, "sender": "m"}, GRANTED, False),
    "the warning is open here": ({}, {"is_still_open": True}, STILL_OPEN, False),
    "the peer has sent it": (HOLDING, {"done": True, "is_still_open": True}, DONE, False),
}


@pytest.mark.parametrize(("state", "asked", "answer", "is_with_peer"), ANSWERS.values(), ids=ANSWERS)
def test_the_answer_to_a_request(state, asked, answer, is_with_peer):
    table, lease = node(**state)
    assert (ask(table, **asked), table.is_with_peer(lease)) == (answer, is_with_peer)
    assert lease.refused == ({("peer", 7)} if answer == REFUSED else set())
    assert table.is_done(lease.keys) == (answer == DONE)


@pytest.mark.parametrize(
    ("answers", "result"),
    [
        (set(), "held"),
        ({GRANTED}, "held"),
        ({GRANTED, None}, "held"),
        ({GRANTED, REFUSED}, "with a peer"),
        ({GRANTED, STILL_OPEN}, "with a peer"),
        ({"an answer of a later release"}, "with a peer"),
        ({REFUSED, DONE}, "done"),
    ],
)
def test_the_result_of_our_request(answers, result):
    table, lease = node(**REQUESTING)
    table.finish_request(lease, answers, SINCE)
    states = {"held": lease.is_held, "with a peer": table.is_with_peer(lease), "done": table.is_done(lease.keys)}
    assert [name for name, is_so in states.items() if is_so] == [result]


def test_a_node_that_grants_a_request_during_its_own_does_not_get_the_lease():
    table, lease = node(**REQUESTING)
    assert ask(table, position=0) == GRANTED
    table.finish_request(lease, {GRANTED}, SINCE)
    assert not lease.is_held


@pytest.mark.parametrize(
    ("position", "peer_won_s", "request_s"),
    [
        (0, None, 0),
        (1, None, 0.5),
        (1023, None, 5),
        (0, -10, 0),  # The peer's lease ran out before this node had the alert.
        (1, 1, 1 + 4 + 0.5),
        (0, 100, 100 + 25),  # A lease grows with the alert's age,
        (0, 86400, 86400 + 120),  # up to a limit.
    ],
)
def test_when_a_node_requests_the_lease(position, peer_won_s, request_s):
    table, lease = node(position)
    if peer_won_s is not None:
        ask(table, now=SINCE + peer_won_s)
    assert table.request_at(lease) == SINCE + request_s


@pytest.mark.parametrize(("others", "is_held", "position", "request_s"), [(PEERS, False, 7, 5.5), ((), True, 3, 1)])
def test_a_node_that_cannot_reach_the_target_yields_unless_it_is_alone(others, is_held, position, request_s):
    table, lease = node(3, others, **REQUESTING)
    table.finish_request(lease, {GRANTED}, SINCE)
    lease.yield_to_others(SINCE)
    assert (lease.is_held, lease.position, table.request_at(lease)) == (is_held, position, SINCE + request_s)


def test_a_lease_that_we_took_over_and_yielded_is_not_with_the_earlier_peer():
    table, lease = node()
    ask(table)
    lease.is_requested = True
    table.finish_request(lease, {None}, SINCE + 5)
    lease.yield_to_others(SINCE + 6)
    assert not table.is_with_peer(lease)


def test_an_alert_is_done_under_all_its_keys_until_4096_others_are():
    table = LeaseTable("m")
    table.mark_done(["key"])
    assert ask(table, keys=("new", "key")) == DONE
    table.mark_done(map(str, range(4095)))
    assert (table.is_done(["key"]), table.is_done(["new"])) == (False, True)
