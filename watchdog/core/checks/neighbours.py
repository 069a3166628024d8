"""Steady comparison at a cost that does not grow with the job: each rank is compared with the next in its group.

Equal neighbours make equal groups. Only if neighbours differ does one node gather every rank's readings.
"""

import math
from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from watchdog.common import check_protocol
from watchdog.common.check_protocol import CheckKind
from watchdog.core.checks.readings import Reading, Series

_MAX_SERIES = 4096
_FIRST_STEPS = 4  # Readings up to this index are sent at once, so that a fault from the start is found early.
_GATHER_S = 1.0  # Later ones wait this long at most for the node's other ranks, to share a message.
_SEND_INTERVAL_S = 5.0  # On average. Most of a message's cost is its connection. Fingerprints come no more often.
_PROMPT_KINDS = (CheckKind.WEIGHTS, CheckKind.WEIGHTS_AT_BEAT)  # The last readings of a step. The others go with them.
_RETRY_S = (0.5, 30.0)  # The shortest and longest wait after a failed call.
_REFUSED_S = 600.0  # The wait after a refusal, which is what a daemon of an earlier release always answers.


def brief(series: Series, readings: Iterable[Reading]) -> Series:
    """Return a series with these readings, less the fields that only explain a fault. A review fetches those."""
    return replace(series, readings=tuple(replace(reading, save_calls=0, gradient=0) for reading in readings))


def by_neighbour(series: Sequence[Series], next_member: Callable[[Series], str | None]) -> dict[str, list[Series]]:
    """Return the series that each neighbour compares with its own, by member id.

    `next_member` gives the member with the next rank in a series' group, or None if that is this node. Losses go
    there from all the group's ranks here, since ranks that seed by their local rank match only on other nodes.
    """
    members = {(one.check, one.rank): next_member(one) for one in series}
    for_losses = {one.check: member for one in series if (member := members[one.check, one.rank])}
    found: dict[str, list[Series]] = {}
    for one in series:
        if member := for_losses.get(one.check) if one.kind == CheckKind.LOSSES else members[one.check, one.rank]:
            found.setdefault(member, []).append(one)
    return found


class Neighbour:
    """What this node has sent to one neighbour, and when it may send more."""

    def __init__(self) -> None:
        self._sent: dict[tuple[str, int], int] = {}  # By check and rank: the last index.
        self._waiting_since: dict[bool, float] = {}  # Of the unsent readings, by whether they are of a prompt kind.
        self._free_at = self._retry_at = -math.inf
        self._retry_s = 0.0

    def unsent(self, series: Iterable[Series]) -> list[Series]:
        found = []
        for one in series:
            if one.readings[-1].index > (sent := self._sent.get((one.check, one.rank), -1)):
                found.append(brief(one, (reading for reading in one.readings if reading.index > sent)))
        return found

    def send_at(self, series: Sequence[Series], now: float) -> float:
        """Return when to send what is unsent of these series. Call this whenever they change.

        Fingerprints may go one interval early, so that other readings never hold them up.
        """
        unsent = self.unsent(series)
        if any(one.readings[0].index <= _FIRST_STEPS for one in unsent):
            return max(now, self._retry_at)
        prompt = sum(one.kind in _PROMPT_KINDS for one in unsent)
        has_all = prompt == sum(one.kind in _PROMPT_KINDS for one in series)
        due_at = math.inf
        if prompt:
            ready_at = now if has_all else self._waiting_since.setdefault(True, now) + _GATHER_S
            due_at = max(ready_at, self._free_at - _SEND_INTERVAL_S)
        elif unsent:
            due_at = max(self._waiting_since.setdefault(False, now) + _GATHER_S, self._free_at)
        return max(due_at, self._retry_at)

    def record_sent(self, series: Sequence[Series], now: float) -> None:
        self._sent |= {(one.check, one.rank): one.readings[-1].index for one in series}
        while len(self._sent) > _MAX_SERIES:
            del self._sent[next(iter(self._sent))]
        self._waiting_since, self._retry_s = {}, 0
        if all(one.readings[0].index > _FIRST_STEPS for one in series):
            self._free_at = max(self._free_at, now) + _SEND_INTERVAL_S

    def record_failure(self, is_refused: bool, now: float) -> None:
        self._retry_s = min(max(2 * self._retry_s, _RETRY_S[0]), _RETRY_S[1])
        self._retry_at = now + (_REFUSED_S if is_refused else self._retry_s)


class ReceivedReadings:
    """What this node's neighbours have sent."""

    def __init__(self) -> None:
        self._series: dict[tuple[str, int], Series] = {}

    @property
    def series(self) -> tuple[Series, ...]:
        return tuple(self._series.values())

    def add(self, series: Iterable[Series]) -> None:
        for new in series:
            known = self._series.pop((new.check, new.rank), None)
            readings = list(known.readings) if known else []
            for reading in new.readings:
                if not readings or reading.index > readings[-1].index:
                    check_protocol.keep(readings, reading)
            self._series[new.check, new.rank] = replace(new, readings=tuple(readings))
            if len(self._series) > _MAX_SERIES:
                del self._series[next(iter(self._series))]
