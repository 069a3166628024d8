"""Turns the messages of `wire` into signed packets and back, and shortens gossip to fit a datagram.

This format is released: daemons of different versions share a mesh.
"""

import hmac
import zlib
from collections.abc import Sequence
from functools import lru_cache
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from watchdog.core import unknown_values
from watchdog.core.mesh.wire import Gossip, Refused
from watchdog.core.verdicts import Finding

MAX_DATAGRAM = 1400  # Fits one Ethernet frame.
MAX_UNPACKED_BYTES = 64 << 20
_MAGIC, _VERSION = b"MD", 1
_MAC_BYTES = 16
_HEADER_BYTES = len(_MAGIC) + 1 + _MAC_BYTES
T = TypeVar("T")


def seal(message: object, keys: Sequence[bytes], context: bytes = b"") -> bytes:
    """Encode a message, and sign it with the first key.

    Over TCP, `context` holds the connection's random challenge, so that the message is valid on no other connection.
    Such a message is also compressed, so that the reports of many similar ranks are little larger than one.
    """
    body = msgspec.msgpack.encode(message)
    body = zlib.compress(body, 1) if context else body
    return _MAGIC + bytes([_VERSION]) + _mac(keys[0], context, body) + body


def refusal() -> bytes:
    """Return an unsigned packet. Unsealing it fails, which shows the receiver that its key or version differs."""
    return _MAGIC + bytes([_VERSION]) + bytes(_MAC_BYTES)


def unseal(packet: bytes, kind: type[T], keys: Sequence[bytes], context: bytes = b"") -> T:
    """Check a packet's signature against each key, and decode it. Raise `Refused` if either fails."""
    if not context and len(packet) > MAX_DATAGRAM:
        raise Refused("oversized")
    if len(packet) < _HEADER_BYTES or not packet.startswith(_MAGIC):
        raise Refused("malformed")
    if packet[len(_MAGIC)] != _VERSION:
        raise Refused("version")
    mac, body = packet[_HEADER_BYTES - _MAC_BYTES : _HEADER_BYTES], packet[_HEADER_BYTES:]
    if not any(hmac.compare_digest(mac, _mac(key, context, body)) for key in keys):
        raise Refused("key")
    return _decode(body, kind, is_compressed=bool(context))


def unseal_answer(packet: bytes, kind: type[T], keys: Sequence[bytes], context: bytes) -> T | None:
    """Unseal the answer to a request, which may be None. As `msgspec.Raw`, any answer is left encoded."""
    return unseal(packet, kind if kind is msgspec.Raw else kind | None, keys, context)  # type: ignore[arg-type]


def pack(answers: Sequence[msgspec.Raw]) -> bytes:
    """Compress several members' encoded answers together. The packet that carries them signs them."""
    return zlib.compress(msgspec.msgpack.encode(answers), 1)


def unpack(data: bytes, kind: type[T]) -> tuple[T | None, ...]:
    """Decode the answers that `pack` was given. Raise `Refused` if that fails."""
    return _decode(data, tuple[kind | None, ...], is_compressed=True)  # type: ignore[valid-type]


def _decode(body: bytes, kind: type[T], is_compressed: bool) -> T:
    try:
        return unknown_values.decode(msgspec.msgpack, _decompress(body) if is_compressed else body, kind)
    except (msgspec.DecodeError, ValueError, TypeError, RecursionError, zlib.error) as error:
        raise Refused("malformed") from error


def _decompress(body: bytes) -> bytes:
    stream = zlib.decompressobj()
    unpacked = stream.decompress(body, MAX_UNPACKED_BYTES)
    if stream.unconsumed_tail:
        raise Refused("oversized")
    return unpacked


@lru_cache(maxsize=64)
def _keyed(key: bytes) -> hmac.HMAC:
    """Return an HMAC to copy. Creating one costs several times as much as signing a datagram."""
    return hmac.new(key, digestmod="sha256")


def _mac(key: bytes, context: bytes, body: bytes) -> bytes:
    mac = _keyed(key).copy()
    mac.update(bytes([_VERSION, len(context)]) + context + body)
    return mac.digest()[:_MAC_BYTES]


def fit(message: Gossip) -> Gossip:
    """Shorten a message until it fits one datagram. Receivers fetch a verdict's full text with the evidence."""
    while len(msgspec.msgpack.encode(message)) + _HEADER_BYTES > MAX_DATAGRAM:
        if message.broadcasts:
            message = replace(message, broadcasts=message.broadcasts[: len(message.broadcasts) // 2])
        elif message.pids:
            message = replace(message, pids=None)
        elif message.name:
            message = replace(message, name=None)
        elif message.verdict and (shorter := _shorten(message.verdict.finding)) != message.verdict.finding:
            message = replace(message, verdict=replace(message.verdict, finding=shorter))
        elif message.hosts:
            message = replace(message, hosts=message.hosts[:-1])
        elif message.directives:
            message = replace(message, directives=message.directives[:-1])
        else:
            break
    return message


def _shorten(finding: Finding) -> Finding:
    """Return a somewhat shorter finding, or an equal one if nothing more can be cut."""
    if len(finding.culprits) > 2 or len(finding.suspects) > 8:
        culprits = finding.culprits[: max(2, len(finding.culprits) // 2)]
        return replace(finding, culprits=culprits, suspects=finding.suspects[:8])
    if finding.notes:
        return replace(finding, notes=finding.notes[:-1])
    longest = max(("detail", "advice", "headline"), key=lambda name: len(getattr(finding, name).encode()))
    text = getattr(finding, longest)
    return replace(finding, **{longest: text[: len(text) * 3 // 4]})
