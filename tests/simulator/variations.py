"""Changes to the daemon that a seed may make, in any kind of story. None of them replaces a decision."""

from unittest import mock

from watchdog.core.mesh import packets, tree
from watchdog.daemon.control import tick_interval
from watchdog.daemon.job.relays import Relays

_SLOW_TICKS_SHARE = 0.5
_TREE_SHARE = 0.75  # Of the seeds with four nodes or more. A smaller job needs no relay at any fan-out.
_ENCODED_SHARE = 0.1  # Encoding, signing and decoding datagrams is a tenth of a seed's time, and decides nothing.


class _Datagram:
    """A gossip message on its way, which has not been encoded. Messages are immutable, so nodes can share one."""

    __slots__ = ("message",)

    def __init__(self, message):
        self.message = message

    def __len__(self):
        return 0


def _unencoded_datagrams():
    seal, unseal = packets.seal, packets.unseal

    def seal_only_calls(message, keys, context=b""):
        return seal(message, keys, context) if context else _Datagram(message)

    def unseal_only_calls(packet, kind, keys, context=b""):
        return unseal(packet, kind, keys, context) if context else packet.message

    return mock.patch.multiple(packets, seal=seal_only_calls, unseal=unseal_only_calls)


def _counted_relays(story):
    answer, has_relayed = Relays.answer, False

    def count_and_answer(*arguments):
        nonlocal has_relayed
        story.count("seeds in which a request went through a relay", not has_relayed)
        has_relayed = True
        return answer(*arguments)

    return mock.patch.object(Relays, "answer", count_and_answer)


def choose(story, rng):
    """Yield the patches for one seed."""
    # A daemon ticks slowly only with longer timeouts than most stories have.
    if rng.random() < _SLOW_TICKS_SHARE:
        yield mock.patch.object(tick_interval, "SHORT_TIMEOUT_S", 0)
    if rng.random() >= _ENCODED_SHARE:
        yield _unencoded_datagrams()
    if rng.random() < _TREE_SHARE:
        yield mock.patch.object(tree, "FANOUT", 2)
        yield _counted_relays(story)
