"""Properties of the two decoders that take bytes from outside: any input is either decoded or refused."""

import contextlib
import json
import random
import zlib

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from watchdog.core.mesh import packets, wire
from watchdog.core.mesh.attempts import Assignment
from watchdog.core.mesh.gossip import JobGossip
from watchdog.core.mesh.job_state import JobState
from watchdog.core.samples import NodeStatus, Phase
from watchdog.core.verdicts import AttemptId, Culprit, Finding, Kind, Verdict
from watchdog.daemon.net import unix_messages

settings.register_profile("repeatable", deadline=None, database=None, derandomize=True, max_examples=300)
settings.load_profile("repeatable")

KEYS = [b"k" * 32]
MEMBER = wire.Member("a" * 16, 3, "node", ((0, 7),), True, address=("10.0.0.1", 7947))
VERDICT = Verdict(AttemptId(1, "b" * 10), "a" * 16, Finding(Kind.CRASH, "it crashed", (Culprit(1, "node"),)))
GOSSIP = wire.Gossip("job", MEMBER, "to", 9, 1.5, VERDICT.attempt, broadcasts=(MEMBER,), verdict=VERDICT, former_id="x")
PACKET = packets.seal(GOSSIP, KEYS)
LINES = [
    {"type": "hello", "protocol": 1, "memory_fd": 3, "identity": {"name": "job", "rank": 1, "world_size": 2}},
    {"type": "crash", "error": {"type": "E", "stack": [["f", 1, "g"]]}, "snapshot": {"groups": [{"name": "0"}]}},
    {"type": "command", "name": "pause", "seconds": 1},
]
scalars = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text(max_size=70)
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=2), max_leaves=5
)


@st.composite
def altered(draw, value):
    """Return the value with one part, at any depth, replaced by an arbitrary value."""
    if isinstance(value, (list, tuple, dict)) and value and draw(st.integers(0, 9)):
        copy = dict(value) if isinstance(value, dict) else list(value)
        key = draw(st.sampled_from(list(copy) if isinstance(copy, dict) else range(len(copy))))
        copy[key] = draw(altered(copy[key]))
        return copy
    return draw(values)


def signed(body, context=b""):
    return PACKET[:3] + packets._mac(KEYS[0], context, body) + body


@given(st.binary(max_size=1500) | st.binary().map(PACKET[:3].__add__))
def test_unsigned_bytes_are_refused(packet):
    with pytest.raises(wire.Refused):
        packets.unseal(packet, wire.Gossip, KEYS)


@given(st.integers(0, len(PACKET) - 1), st.integers(1, 255))
def test_a_packet_that_is_cut_short_or_has_any_byte_changed_is_refused(index, change):
    assert packets.unseal(PACKET, wire.Gossip, [b"a newer key", *KEYS]) == GOSSIP
    for damaged in (PACKET[:index], PACKET[:index] + bytes([PACKET[index] ^ change]) + PACKET[index + 1 :]):
        with pytest.raises(wire.Refused):
            packets.unseal(damaged, wire.Gossip, KEYS)


@given(st.binary(max_size=200), st.sampled_from([b"", b"ask"]))
def test_signed_rubbish_is_refused(body, context):
    with pytest.raises(wire.Refused, match="malformed"):
        packets.unseal(signed(body, context), wire.AnyRequest, KEYS, context)


@given(altered(msgspec.msgpack.decode(PACKET[19:])))
def test_any_message_that_decodes_is_handled_and_answered_in_one_datagram(document):
    node = JobGossip("job", JobState(16, "here", random.Random(0)), 0)
    node.state.attempts.assign(Assignment(8, -1), 0)
    with contextlib.suppress(wire.Refused):
        message = packets.unseal(packets.seal(document, KEYS), wire.Gossip, KEYS)
        node.receive(replace(message, to=node.state.member_id, wants_answer=True), ("10.0.0.1", 7947), 0)
    node.tick(0.1)
    assert all(len(packets.seal(message, KEYS)) <= packets.MAX_DATAGRAM for _, message in node.outbox)


@given(st.text(max_size=3000), st.text(max_size=3000), st.integers(0, 3000), st.integers(0, 6))
def test_any_verdict_fits_a_datagram_beside_the_largest_member_entry(headline, note, culprits, broadcasts):
    member = replace(MEMBER, node="n" * 64, ranks=tuple((130_000 + n, 130_000 + n) for n in range(wire.MAX_SPANS)))
    finding = Finding(Kind.HANG, headline * 9, (Culprit(9, "n" * 64),) * culprits, (1,) * culprits, note, (note,), note)
    message = replace(
        GOSSIP, sender=member, broadcasts=(member,) * broadcasts, status=NodeStatus(phase=Phase("\U0001f600" * 24, 1))
    )
    fitted = packets.fit(replace(message, verdict=replace(VERDICT, finding=finding), hosts=("h" * 40,) * 6))
    assert (
        packets.unseal(packets.seal(fitted, KEYS), wire.Gossip, KEYS).verdict.tag
        == replace(VERDICT, finding=finding).tag
    )


def test_fields_of_a_later_release_are_ignored():
    later = [*msgspec.msgpack.decode(PACKET[19:]), "a new field"]
    assert packets.unseal(packets.seal(later, KEYS), wire.Gossip, KEYS) == GOSSIP


def test_a_stream_message_counts_only_under_its_own_challenge_and_within_the_limit():
    with pytest.raises(wire.Refused, match="key"):
        packets.unseal(packets.seal(True, KEYS, b"ask1"), bool, KEYS, b"ask2")
    with pytest.raises(wire.Refused, match="oversized"):
        packets.unseal(signed(zlib.compress(bytes(packets.MAX_UNPACKED_BYTES * 2), 1), b"ask"), bool, KEYS, b"ask")


@given(st.binary() | st.sampled_from(LINES).flatmap(altered).map(lambda line: json.dumps(line).encode()))
def test_a_hooks_line_is_unreadable_or_survives_being_sent_on(line):
    try:
        decoded = unix_messages.decode(line)
    except unix_messages.InvalidMessage:
        return
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(decoded), type=unix_messages.AnyMessage) == decoded


@pytest.mark.parametrize("number", [2**64, -(2**64), 10**30])
def test_a_number_that_the_mesh_could_not_carry_is_unreadable(number):
    assert unix_messages.decode(json.dumps(LINES[1]).encode()).error.stack == (("f", 1, "g"),)
    with pytest.raises(unix_messages.InvalidMessage):
        unix_messages.decode(json.dumps(LINES[1]).replace(" 1,", f" {number},").encode())
