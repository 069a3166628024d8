"""Whether other nodes' kernels answer this node's TCP connections, which they do with or without a daemon."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from watchdog.core.mesh.wire import Address
from watchdog.core.view import NodeCheck

_MAX_ADDRESSES = 16384
_LEAST_WAIT_S = 0.5  # A connection that is given up sooner shows nothing.
_LEAST_UNANSWERED = 8  # Fewer connections in a row may all have met lost packets.


@dataclass(slots=True)
class _Contact:
    answered_at: float = -math.inf
    queued: bool = False
    first_unanswered_at: float | None = None
    unanswered_at: float = -math.inf
    unanswered: int = 0


class Reachability:
    def __init__(self) -> None:
        self.failed_here_at = -math.inf  # When this daemon last lacked the means to send or receive.
        self._contacts: dict[Address, _Contact] = {}

    def _of(self, address: Address) -> _Contact:
        contact = self._contacts.pop(address, None) or _Contact()
        self._contacts[address] = contact
        if len(self._contacts) > _MAX_ADDRESSES:
            del self._contacts[next(iter(self._contacts))]
        return contact

    def answered(self, address: Address, now: float, queued: bool = False) -> None:
        """Note that a connection was accepted or refused. It is `queued` until a daemon takes it."""
        contact = self._of(address)
        contact.answered_at, contact.queued, contact.first_unanswered_at, contact.unanswered = now, queued, None, 0

    def unreachable(self, address: Address, began: float, now: float) -> None:
        """Note that a connection got no answer, unless the fault may be here or another got one meanwhile."""
        contact = self._of(address)
        if max(self.failed_here_at, contact.answered_at) < began:
            contact.unanswered += 1
            if contact.unanswered >= _LEAST_UNANSWERED:
                contact.unanswered_at = now
            if contact.first_unanswered_at is None:
                contact.first_unanswered_at = now

    def gave_up(self, address: Address, began: float, now: float) -> None:
        if now - began >= _LEAST_WAIT_S:
            self.unreachable(address, began, now)

    def check(self, member: str, address: Address, now: float) -> NodeCheck:
        contact = self._contacts.get(address) or _Contact()
        first_at = now if contact.first_unanswered_at is None else contact.first_unanswered_at
        return NodeCheck(member, now - contact.answered_at, contact.queued, now - contact.unanswered_at, now - first_at)


def merged(checks: Sequence[NodeCheck]) -> NodeCheck:
    """Combine what several nodes know of one. Any sign of life outranks the signs of its end."""
    if not checks:
        return NodeCheck()
    latest = min(checks, key=lambda check: check.answered_s)
    failing = [check for check in checks if check.unanswered_s < latest.answered_s]
    return NodeCheck(
        latest.member,
        latest.answered_s,
        latest.queued,
        unanswered_s=min((check.unanswered_s for check in failing), default=math.inf),
        unreachable_s=max((min(check.unreachable_s, latest.answered_s) for check in failing), default=0),
        ranks_run=max((check.ranks_run for check in checks if check.ranks_run is not None), default=None),
        connected=any(check.connected for check in checks),
        closed_s=min(check.closed_s for check in checks),
    )
