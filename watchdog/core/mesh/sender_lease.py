"""The rules by which a job's nodes choose the one that sends an alert.

Every node that has the alert waits for a time that grows with its position in the `SenderOrder`, and then requests
the lease from all the others. A node that grants the request waits for the length of a lease before it makes its own.
The node with the lease refuses all requests, sends the alert, and announces that it is done.

A request that gets no answer counts as granted, so a lost node blocks no alert. The price is that both sides of a
network partition may send it.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from watchdog.core.mesh.members import SenderOrder
from watchdog.core.mesh.wire import Address, LeaseRequest

T = TypeVar("T")
LEASE_S = 4.0  # The next node takes over from a lost sender after this long, while sidecars are still running.
_LONGEST_LEASE_S = 120  # Limits the delay if the sender is lost after the alert has waited for hours.
_STAGGER_S = 0.5  # Times log2(1 + position), so that the first node usually asks alone and the last waits only seconds.
_REMEMBERED_KEYS = 4096
# The answers to a request. STILL_OPEN refuses the alert for a warning's end, because the warning is open on that node.
GRANTED, REFUSED, DONE, STILL_OPEN = "go", "wait", "done", "open"


@dataclass(eq=False)
class Lease:
    """This node's state in the election for one notification."""

    keys: tuple[str, ...]  # See `Notification.keys`. Two nodes mean the same notification if they share any key.
    order: SenderOrder
    since: float  # When the notification became due.
    is_requested: bool = False  # Our request is under way, and we have granted no other since it began.
    is_held: bool = False
    won_at: float = -math.inf
    yielded_until: float = -math.inf
    times_yielded: int = 0
    refused: set[Address] = field(default_factory=set)  # Nodes that wait for our announcement, even if not in `order`.

    @property
    def position(self) -> int:
        return self.order.position + self.times_yielded * (len(self.order.others) + 1)

    def yield_to_others(self, now: float) -> None:
        """Give up the lease and move to the end of the order, because this node cannot reach the target."""
        if self.order.others:
            self.is_held, self.times_yielded, self.yielded_until = False, self.times_yielded + 1, now + LEASE_S


class LeaseTable:
    """What this node knows of all elections: its own leases, those of its peers, and which alerts are done."""

    def __init__(self, own_id: str) -> None:
        self.id = own_id
        self.own: set[Lease] = set()
        self.done: dict[str, None] = {}  # Keys, oldest first.
        self._peer_won_at: dict[str, float] = {}  # By key. A peer may ask before this node has the alert.

    def matching(self, keys: Collection[str]) -> list[Lease]:
        """Return this node's `Lease` records, held or not, for the notifications with any of these keys."""
        return [lease for lease in self.own if any(key in keys for key in lease.keys)]

    def is_done(self, keys: Iterable[str]) -> bool:
        """Return whether some node has delivered the notification with these keys, or has failed for good."""
        return any(key in self.done for key in keys)

    def mark_done(self, keys: Iterable[str]) -> None:
        _remember(self.done, keys, None)

    def is_with_peer(self, lease: Lease) -> bool:
        """Return whether a peer was the last to get the lease."""
        return not (lease.is_held or lease.is_requested) and self._last_peer_win(lease) > lease.won_at

    def _last_peer_win(self, lease: Lease) -> float:
        return max(self._peer_won_at.get(key, -math.inf) for key in lease.keys)

    def request_at(self, lease: Lease) -> float:
        """Return the time at which this node should request the lease."""
        won_at = self._last_peer_win(lease)
        # A lease grows with the alert's age, or the nodes would keep asking for every alert while a service is down.
        length_s = min(max(LEASE_S, (won_at - lease.since) / 4), _LONGEST_LEASE_S)
        return max(lease.since, lease.yielded_until, won_at + length_s) + _STAGGER_S * math.log2(1 + lease.position)

    def finish_request(self, lease: Lease, answers: set[str | None], now: float) -> None:
        """Apply the peers' answers to our request. None stands for a peer that did not answer."""
        lease.is_held, lease.is_requested = lease.is_requested and answers <= {GRANTED, None}, False
        if DONE in answers:
            self.mark_done(lease.keys)
        elif lease.is_held:
            lease.won_at = now
        else:
            _remember(self._peer_won_at, lease.keys, now)

    def answer(self, request: LeaseRequest, host: str, is_still_open: bool, now: float) -> str:
        """Answer a request from `host`. If two nodes ask at once, the lower position wins, and then the lower id."""
        if request.sender == self.id:  # The order may contain this node's own address.
            return GRANTED
        if request.done or self.is_done(request.keys):
            self.mark_done(request.keys)
            return DONE
        if is_still_open:
            return STILL_OPEN
        for lease in self.matching(request.keys):
            is_ahead = lease.is_requested and (lease.position, self.id) < (request.position, request.sender)
            if is_ahead or lease.is_held:
                lease.refused.add((host, request.port))
                return REFUSED
            lease.is_requested = False
        _remember(self._peer_won_at, request.keys, now)
        return GRANTED


def _remember(memory: dict[str, T], keys: Iterable[str], value: T) -> None:
    for key in keys:
        memory[key] = value
        if len(memory) > _REMEMBERED_KEYS:
            del memory[next(iter(memory))]
