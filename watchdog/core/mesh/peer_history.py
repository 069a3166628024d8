"""What this node has received directly from each peer, and the check for replayed messages."""

import math
from dataclasses import dataclass
from itertools import takewhile

from watchdog.core.mesh.members import MAX_MEMBERS
from watchdog.core.mesh.wire import Gossip, Pids, Refused
from watchdog.core.samples import LastStatus, NodeStatus, Phase

_MAX_PEERS = 2 * MAX_MEMBERS
_WINDOW = 1024  # A message counts as a replay if its `seq` is this far behind the sender's latest.
_MAX_JOINS = 1024


@dataclass(slots=True)
class PeerRecord:
    """What one peer's own messages have said, as opposed to what other members broadcast about it."""

    seq: int = 0  # The highest so far.
    seen: int = 0  # Bit n is set once the message `seq - n` has arrived.
    received_at: float = -math.inf  # When its latest message arrived.
    ran_at: float | None = None  # When it last reported live ranks.
    ran_after: float | None = None  # When we sent the last request that it answered with live ranks.
    status: NodeStatus | None = None
    attempt_random_id: str = ""  # The random id that the peer uses for its current attempt.
    pids: Pids | None = None
    sent_verdict_tag: str = ""  # The tag of the last verdict that we sent it in a reply.


class PeerHistory:
    """A `PeerRecord` for each peer of one job, by member id. When full, it drops the peer silent for longest."""

    def __init__(self) -> None:
        self._records: dict[str, PeerRecord] = {}
        self._joins: dict[tuple[str, int], None] = {}  # The sender's id and `seq` of each recent join request.

    def get(self, member_id: str) -> PeerRecord | None:
        return self._records.get(member_id)

    def record(self, message: Gossip, now: float) -> bool:
        """Record a message, and return whether it is the sender's latest. Raise `Refused` if it is a replay."""
        peer = self._records.pop(message.sender.id, None) or PeerRecord()
        self._records[message.sender.id] = peer
        if len(self._records) > _MAX_PEERS:
            del self._records[next(iter(self._records))]
        behind = peer.seq - message.seq
        if behind >= 0:
            if behind >= _WINDOW or peer.seen >> behind & 1:
                raise Refused("replay")
            peer.seen |= 1 << behind
            return False
        peer.seen = (peer.seen << -behind | 1) & ((1 << _WINDOW) - 1) if -behind < _WINDOW else 1
        peer.seq, peer.received_at, peer.status = message.seq, now, message.status
        peer.attempt_random_id, peer.pids = message.attempt.random_id, message.pids or peer.pids
        if message.has_live_ranks:
            peer.ran_at, peer.ran_after = now, message.echo or peer.ran_after
        return True

    def record_join(self, message: Gossip) -> None:
        """Record a message that is not addressed to our member id. Raise `Refused` if it has arrived before."""
        if (message.sender.id, message.seq) in self._joins:
            raise Refused("replay")
        self._joins[message.sender.id, message.seq] = None
        if len(self._joins) > _MAX_JOINS:
            del self._joins[next(iter(self._joins))]

    def phase_since(self, moment: float) -> Phase | None:
        """Return a phase that a peer has reported since `moment`, if one has."""
        recent = takewhile(lambda peer: peer.received_at > moment, reversed(self._records.values()))
        return next((peer.status.phase for peer in recent if peer.status and peer.status.phase), None)

    def last_statuses(self, member_ids: tuple[str, ...], now: float) -> tuple[LastStatus, ...]:
        """Return the last node status that each of these members sent to this node, if it sent any."""
        peers = ((key, self._records[key]) for key in member_ids if key in self._records)
        return tuple(LastStatus(key, now - peer.received_at, peer.status) for key, peer in peers if peer.status)
