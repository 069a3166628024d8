"""What a node has heard first-hand from each of the others, and the guard against replays."""

import math
from dataclasses import dataclass

from watchdog.core.mesh.wire import Gossip, Pids, Refused
from watchdog.core.samples import LastStatus, NodeStatus

MAX_LINKS = 16384
_WINDOW = 1024  # A message that this many of its sender's later ones have overtaken counts as a replay.
_GREETINGS_KEPT = 1024


@dataclass(slots=True)
class PeerRecord:
    seq: int = 0
    seen: int = 0  # Bit n is set once `seq - n` has come.
    heard_at: float = -math.inf
    ran_at: float | None = None  # When it last said that it had live ranks.
    status: NodeStatus | None = None
    nonce: str = ""
    pids: Pids | None = None
    offered: str = ""  # The tag of the last verdict that we sent it in a reply.


class PeerHistory:
    def __init__(self) -> None:
        self._links: dict[str, PeerRecord] = {}
        self._greetings: dict[tuple[str, int], None] = {}

    def get(self, member: str) -> PeerRecord | None:
        return self._links.get(member)

    def admit(self, message: Gossip, now: float) -> bool:
        """Whether it is the sender's latest. Raises Refused for one that has come before."""
        link = self._links.pop(message.sender.id, None) or PeerRecord()
        self._links[message.sender.id] = link
        if len(self._links) > MAX_LINKS:
            del self._links[next(iter(self._links))]
        behind = link.seq - message.seq
        if behind >= 0:
            if behind >= _WINDOW or link.seen >> behind & 1:
                raise Refused("replay")
            link.seen |= 1 << behind
            return False
        link.seen = (link.seen << -behind | 1) & ((1 << _WINDOW) - 1) if -behind < _WINDOW else 1
        link.seq, link.heard_at, link.status, link.nonce = message.seq, now, message.status, message.attempt.nonce
        link.pids = message.pids or link.pids
        if message.sender.running:
            link.ran_at = now
        return True

    def admit_greeting(self, message: Gossip) -> None:
        if (message.sender.id, message.seq) in self._greetings:
            raise Refused("replay")
        self._greetings[message.sender.id, message.seq] = None
        if len(self._greetings) > _GREETINGS_KEPT:
            del self._greetings[next(iter(self._greetings))]

    def last_statuses(self, members: tuple[str, ...], now: float) -> tuple[LastStatus, ...]:
        heard = ((member, self._links.get(member)) for member in members)
        return tuple(
            LastStatus(member, now - link.heard_at, link.status) for member, link in heard if link and link.status
        )
