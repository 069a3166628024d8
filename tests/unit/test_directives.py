"""Directives: every node of a job ends up with the same one of each kind, and they always fit the wire format."""

import msgspec
import pytest
from harness.gossip_network import KEYS, Network, formed

from watchdog.core.mesh import packets, wire
from watchdog.core.mesh.directives import PAUSE, Directives
from watchdog.core.verdicts import Culprit, Finding, Kind

KINDS = [f"kind-{number}" for number in range(wire.MAX_DIRECTIVES)]
PAUSE_FIELD = 16  # Its position in a datagram of the last release.


def active(node, now):
    """Return the payload of each directive that has time left on this node, by kind."""
    directives = node.state.directives.to_send(now).values()
    return {directive.kind: directive.payload for directive in directives if directive.left_s}


def everywhere(network):
    return [active(node, network.now) for node in network.nodes.values()]


@pytest.mark.parametrize("loss", [0, 0.3])
@pytest.mark.parametrize("seed", range(3))
def test_a_directive_reaches_every_node_and_one_that_joins_later_and_so_does_its_end(seed, loss):
    network = Network(6, seed, loss)
    for rank in range(5):
        network.start(rank, rank)
    network.run(5)
    network.nodes[2].start_directive("save", 600, network.now, "step 40")
    network.nodes[2].outbox.clear()  # The datagrams that announce it are lost.
    ends_at = network.now + 600
    network.run(5)
    assert everywhere(network) == [{"save": "step 40"}] * 5
    network.start(5, 5)
    network.run(5)
    assert everywhere(network) == [{"save": "step 40"}] * 6
    assert all(abs(node.state.directives.ends_at("save") - ends_at) < 0.2 for node in network.nodes.values())
    network.nodes[4].start_directive("save", 0, network.now)
    network.run(5)
    assert everywhere(network) == [{}] * 6


@pytest.mark.parametrize(
    ("first", "second", "kept"),
    [
        ((60, "b"), (600, "a"), "a"),  # The longer one wins.
        ((600, "a"), (60, "b"), "a"),
        ((0, ""), (60, "b"), "b"),
        ((60, "a"), (60, "b"), "b"),  # They are equally long, so the payload decides.
        ((60, "b"), (60, "a"), "b"),
    ],
)
def test_of_two_concurrent_directives_all_nodes_keep_the_same(first, second, kept):
    network = formed(4)
    for name, (seconds, payload) in enumerate((first, second)):
        network.nodes[name].start_directive("save", seconds, network.now, payload)
    network.run(3)
    assert everywhere(network) == [{"save": kept}] * 4


def full_table():
    directives = Directives()
    for kind in KINDS:
        directives.start(kind, 60, 0)
    return directives


@pytest.mark.parametrize(("kind", "is_adopted"), [(KINDS[0], True), (PAUSE, True), ("one more", False)])
def test_at_the_limit_a_peers_directive_is_adopted_only_if_it_adds_no_kind_or_is_a_pause(kind, is_adopted):
    directives = full_table()
    directives.merge(wire.Directive(kind, 2**40, 600), 0)
    assert (directives.ends_at(kind) == 600) == is_adopted


@pytest.mark.parametrize(
    ("table", "kind", "payload"),
    [(full_table, "one more", ""), (Directives, "k" * 17, ""), (Directives, "save", "p" * 33)],
)
def test_a_directive_that_peers_could_not_decode_is_not_started(table, kind, payload):
    """Every message would carry it, so the peers would refuse all of this node's gossip."""
    directives = table()
    before = directives.to_send(0)
    with pytest.raises((ValueError, msgspec.ValidationError)):
        directives.start(kind, 60, 0, payload)
    assert directives.to_send(0) == before


def test_a_pause_is_sent_and_read_in_its_released_field():
    network = formed(2)
    network.nodes[0].start_directive(PAUSE, 60, network.now)
    _, message = network.nodes[0].outbox[-1]
    assert message.directives == ()
    fields = msgspec.msgpack.decode(msgspec.msgpack.encode(message))
    assert fields[PAUSE_FIELD][1] == pytest.approx(60)
    network.deliver(0, 1, packets.seal(fields[: PAUSE_FIELD + 1], KEYS))
    assert network.nodes[1].state.paused_until == pytest.approx(network.now + 60)


@pytest.mark.parametrize(("letter", "all_fit"), [("x", True), ("\U0001f600", False)])
def test_the_most_directives_and_the_largest_verdict_fit_one_datagram(letter, all_fit):
    network = formed(2)
    node = network.nodes[0]
    node.state.members.update_me(
        node=letter * 64, ranks=tuple((n, n) for n in range(130_000, 130_000 + wire.MAX_SPANS))
    )
    node.start_directive(PAUSE, 60, network.now)
    for number in range(wire.MAX_DIRECTIVES):
        node.start_directive(f"{number}{letter * 15}", 60, network.now, letter * 32)
    culprits = tuple(Culprit(rank, "n" * 64) for rank in range(5000))
    network.issue(0, Finding(Kind.STARTUP, "h" * 400, culprits, detail="é" * 900, notes=("x" * 900,) * 9))
    received = packets.unseal(
        packets.seal(node.outbox[-1][1], KEYS), wire.Gossip, KEYS
    )  # This refuses an oversized one.
    assert received.verdict.tag == node.state.attempts.current.verdict.tag
    assert received.pause[1] == pytest.approx(60)
    assert (len(received.directives) == wire.MAX_DIRECTIVES) == all_fit
