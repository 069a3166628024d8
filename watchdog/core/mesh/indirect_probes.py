"""SWIM's indirect probes, as seen by the node in the middle."""

_MAX_OPEN = 64
_TIMEOUT_S = 1.0  # The requester asks again several times a second, so an older request is not worth keeping.


class IndirectProbes:
    """The members that this node has pinged for other members, which now wait for an indirect ack."""

    def __init__(self) -> None:
        self._deadlines: dict[tuple[str, str], float] = {}  # By the member ids of the requester and the target.

    def begin(self, requester: str, target: str, now: float) -> bool:
        """Record a request to ping `target`. Return False if too many are open."""
        if len(self._deadlines) >= _MAX_OPEN:
            return False
        self._deadlines[requester, target] = now + _TIMEOUT_S
        return True

    def pop_requesters(self, member_id: str, now: float) -> list[str]:
        """Remove and return the ids of those that wait for an ack from this member. Also drop expired requests."""
        requesters = []
        for (requester, target), deadline in list(self._deadlines.items()):
            if target == member_id or now > deadline:
                del self._deadlines[requester, target]
                if now <= deadline:
                    requesters.append(requester)
        return requesters
