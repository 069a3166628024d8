"""Steady comparison at a cost that does not grow with the job: each rank is compared with the next in its group.

Equal neighbours make equal groups. Only if neighbours differ does one node gather every rank's readings.
"""

import math
from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from watchdog.common import check_protocol
from watchdog.common.check_protocol import CheckKind
from watchdog.core.checks.readings import Series

_MAX_RECEIVED = 4096  # Series.
_FIRST_STEPS = 4  # Readings up to this index are sent at once, so that a fault from the start is found early.
_GATHER_S, _SEND_INTERVAL_S = 0.35, 2.5  # Later ones wait for the node's other ranks, and share a message.
_TURN_S = 0.3  # Time for one node's review to reach the next in the order, so that it need not start its own.
_TURN_S_PER_NODE = 0.001
_REST_S, _REST_S_PER_NODE = 1.0, 0.005  # After a review. It doubles with each that changes nothing.


class NeighbourReadings:
    """What this node has sent to its neighbours, and what it has received from them."""

    def __init__(self) -> None:
        self._received: dict[tuple[str, int], Series] = {}
        self._sent: dict[str, dict[tuple[str, int], int]] = {}  # By member id, check and rank: the last index.
        self._sent_at = -math.inf

    @property
    def received(self) -> tuple[Series, ...]:
        return tuple(self._received.values())

    def receive(self, series: Iterable[Series]) -> None:
        for new in series:
            known = self._received.pop((new.check, new.rank), None)
            readings = list(known.readings) if known else []
            for reading in new.readings:
                if not readings or reading.index > readings[-1].index:
                    check_protocol.keep(readings, reading)
            self._received[new.check, new.rank] = replace(new, readings=tuple(readings))
            if len(self._received) > _MAX_RECEIVED:
                del self._received[next(iter(self._received))]

    def send_at(self, series: Iterable[Series], now: float) -> float:
        """Return when to send, given that this node's series have just changed."""
        is_early = all(one.readings[-1].index <= _FIRST_STEPS for one in series)
        return now if is_early else max(now + _GATHER_S, self._sent_at + _SEND_INTERVAL_S)

    def unsent(self, series: Sequence[Series], next_member: Callable[[Series], str | None]) -> dict[str, list[Series]]:
        """Return the new readings for each neighbour, by member id.

        `next_member` gives the member with the next rank in a series' group, or None if that is this node. Losses go
        there from all the group's ranks here, since ranks that seed by their local rank match only on other nodes.
        """
        members = {(one.check, one.rank): next_member(one) for one in series}
        for_losses = {one.check: member for one in series if (member := members[one.check, one.rank])}
        found: dict[str, list[Series]] = {}
        for one in series:
            if member := for_losses.get(one.check) if one.kind == CheckKind.LOSSES else members[one.check, one.rank]:
                sent = self._sent.get(member, {}).get((one.check, one.rank), -1)
                if readings := tuple(reading for reading in one.readings if reading.index > sent):
                    found.setdefault(member, []).append(replace(one, readings=readings))
        return found

    def record_sent(self, member: str, series: Iterable[Series], now: float) -> None:
        sent, self._sent_at = self._sent.setdefault(member, {}), now
        sent |= {(one.check, one.rank): one.readings[-1].index for one in series}
        while len(sent) > _MAX_RECEIVED:
            del sent[next(iter(sent))]


class ReviewSchedule:
    """Decides when this node reviews the whole job. Many nodes see the same fault, so they take turns."""

    def __init__(self) -> None:
        self.due_at = math.inf
        self._rest_until = -math.inf
        self._fruitless = 0  # Reviews in a row that changed no warning.

    def want(self, nodes: int, position: int, now: float) -> None:
        """Plan a review, unless one is planned. `position` is this node's place in the order."""
        if self.due_at == math.inf:
            turn_s = max(_TURN_S, nodes * _TURN_S_PER_NODE)
            self.due_at = max(now, self._rest_until) + turn_s * math.log2(1 + position)

    def cancel(self) -> None:
        self.due_at = math.inf

    def record_review(self, nodes: int, now: float) -> None:
        """Record that this node or another has begun a review. It counts as fruitless until `record_change`."""
        self.due_at = math.inf
        if now >= self._rest_until:
            self._rest_until = now + (_REST_S + nodes * _REST_S_PER_NODE) * 2 ** min(self._fruitless, 10)
            self._fruitless += 1

    def record_change(self, now: float) -> None:
        """Record that a warning has been raised or resolved."""
        self._fruitless, self._rest_until = 0, min(self._rest_until, now + _REST_S)
