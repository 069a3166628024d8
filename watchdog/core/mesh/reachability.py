"""Whether other nodes' kernels answer this node's TCP connections.

A kernel accepts or refuses a connection even if its daemon is frozen or gone, so an answer shows that the node is up.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from watchdog.core.mesh.members import MAX_MEMBERS
from watchdog.core.mesh.wire import Address
from watchdog.core.view import NodeCheck

_MAX_ADDRESSES = 2 * MAX_MEMBERS
_MIN_WAIT_S = 0.5  # A connection that is abandoned sooner may only have been slow, so it does not count.
_MIN_UNANSWERED = 8  # Fewer unanswered connections in a row could all be due to packet loss.


@dataclass(slots=True)
class _Contact:
    """The results of the connections to one address."""

    answered_at: float = -math.inf
    queued: bool = False  # The kernel accepted the last answered connection, but no daemon has read from it.
    refused: bool = False  # The kernel refused the last answered connection.
    came_back: bool = False  # It went unanswered for long, and has only refused connections since.
    first_unanswered_at: float | None = None  # When a connection first went unanswered since the last answer.
    unanswered_at: float = -math.inf  # When a connection last went unanswered, after `_MIN_UNANSWERED` in a row.
    unanswered: int = 0  # How many connections in a row have gone unanswered.


class Reachability:
    """The results of this daemon's TCP connections, by address."""

    def __init__(self) -> None:
        self.failed_here_at = -math.inf  # When this daemon last ran out of descriptors, memory or buffers.
        self._contacts: dict[Address, _Contact] = {}

    def _contact(self, address: Address) -> _Contact:
        contact = self._contacts.pop(address, None) or _Contact()
        self._contacts[address] = contact
        if len(self._contacts) > _MAX_ADDRESSES:
            del self._contacts[next(iter(self._contacts))]
        return contact

    def record_answer(self, address: Address, now: float, queued: bool = False, refused: bool = False) -> None:
        """Record that a connection was accepted or refused. It is `queued` until a daemon responds on it."""
        contact = self._contact(address)
        contact.came_back = refused and (contact.came_back or contact.unanswered >= _MIN_UNANSWERED)
        contact.answered_at, contact.queued, contact.refused = now, queued, refused
        contact.first_unanswered_at, contact.unanswered = None, 0

    def record_no_answer(self, address: Address, began: float, now: float) -> None:
        """Record that a connection got no answer, unless this daemon may be at fault or another got one meanwhile."""
        contact = self._contact(address)
        if max(self.failed_here_at, contact.answered_at) < began:
            contact.unanswered += 1
            if contact.unanswered >= _MIN_UNANSWERED:
                contact.unanswered_at = now
            if contact.first_unanswered_at is None:
                contact.first_unanswered_at = now

    def record_timeout(self, address: Address, began: float, now: float) -> None:
        """Record that this node stopped waiting for a connection."""
        if now - began >= _MIN_WAIT_S:
            self.record_no_answer(address, began, now)

    def check(self, member_id: str, address: Address, now: float) -> NodeCheck:
        """Return what the connections so far show about the node at this address."""
        contact = self._contacts.get(address) or _Contact()
        since = now if contact.first_unanswered_at is None else contact.first_unanswered_at
        answered_s, unanswered_s = now - contact.answered_at, now - contact.unanswered_at
        check = NodeCheck(member_id, answered_s, contact.queued, unanswered_s, now - since)
        return replace(check, refused=contact.refused, came_back=contact.came_back)


def merged(checks: Sequence[NodeCheck]) -> NodeCheck:
    """Combine several nodes' checks of one node. Evidence that it is up overrides evidence that it is down."""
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
        refused=latest.refused,
        came_back=any(check.came_back for check in checks),
    )
