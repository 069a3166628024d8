"""Collects the ranks' steps during one measurement, and says what they show."""

from collections.abc import Iterable
from dataclasses import replace
from statistics import median_low

from msgspec import structs

from watchdog.core.slowdowns import texts
from watchdog.core.slowdowns.causes import Result, find_causes
from watchdog.core.slowdowns.slowdown import Cause, Slowdown, Stragglers
from watchdog.core.slowdowns.step_times import RankTimes, Row, Table, table_of

_OF_A_RANK = (Cause.INPUT, Cause.GARBAGE_COLLECTION, Cause.SLOW_RANK)  # Other causes are built into the job.
_LATEST_ROWS, _LATEST_S = 40, 8.0  # Stragglers are looked for in at least this much of the end of a measurement.
_FEWEST_ROWS, _SHORTEST_S = 16, 3.0  # With less, none is named.
_SMALLEST_EXCESS = 0.03  # Of the time, in each half of those steps: how much longer the others wait than a straggler.
_OWN_DELAYS, _BY_CHANCE = 0.85, 0.001


class Measurement:
    """The steps that have arrived so far, by rank."""

    def __init__(self, world_size: int, left_out: Iterable[int] = ()) -> None:
        """`left_out` are the ranks of a large job that are not asked to time their steps."""
        self._world_size, self._left_out = world_size, frozenset(left_out)
        self._ranks: dict[int, RankTimes] = {}

    def add(self, times: Iterable[RankTimes]) -> None:
        for later in times:
            if later.steps and later.rank < self._world_size:
                self._ranks[later.rank] = self._ranks.get(later.rank, RankTimes()).then(later)

    @property
    def steps(self) -> int:
        """How many steps the usual rank has timed."""
        return median_low([len(rank.steps) for rank in self._ranks.values()] or [0])

    def analyse(self) -> tuple[Result | None, Stragglers]:
        """Return the causes of slowness, or None if there are too few steps to tell, and the stragglers."""
        table = table_of(self._ranks.values())
        if (result := find_causes(table)) is None:
            return None, Stragglers(is_partial=self.steps > _LATEST_ROWS)
        if untimed := sorted(set(range(self._world_size)) - self._left_out - self._ranks.keys()):
            result = replace(result, note=f"{texts.untimed(untimed)} {result.note}".strip())
        if self._left_out:
            result = replace(result, note=f"{texts.sampled(len(self._ranks), self._world_size)} {result.note}".strip())
        latest = _latest(table)
        of_latest = result if latest is table else find_causes(latest)
        found = of_latest.found if of_latest is not None and result.has_waits else ()
        stragglers = tuple(_own_part(slowdown, latest) for slowdown in found if _is_straggler(slowdown, latest))
        return result, Stragglers(stragglers, is_partial=bool(untimed) or not result.has_waits)


def _latest(table: Table) -> Table:
    count = max(_LATEST_ROWS, round(_LATEST_S / table.seconds * len(table.rows)))
    return table if count >= len(table.rows) else Table(table.ranks, table.rows[-count:])


def _own_part(slowdown: Slowdown, table: Table) -> Slowdown:
    """Return a straggler's slowdown, without the share of input that the other ranks wait for as well."""
    if slowdown.cause != Cause.INPUT:
        return slowdown
    named = set(slowdown.ranks)
    inputs = zip(table.ranks, zip(*(row.inputs for row in table.rows), strict=True), strict=True)
    usual_s = median_low(sum(own) for rank, own in inputs if rank.rank not in named)
    return structs.replace(slowdown, share=round(max(slowdown.share - usual_s / table.seconds, 0), 3))


def _stays_on(slow: list[int], delays: list[list[float]], least_s: float) -> bool:
    """Return whether delays fall on these ranks too often for a cause that moves from rank to rank."""
    longest = [(max(row), max(row[index] for index in slow)) for row in delays if max(row) >= least_s]
    theirs = [own_s for any_s, own_s in longest if own_s == any_s]
    by_chance = (len(slow) / len(delays[0])) ** len(theirs)
    return by_chance <= _BY_CHANCE and sum(theirs) >= _OWN_DELAYS * sum(any_s for any_s, _ in longest)


def _is_straggler(slowdown: Slowdown, table: Table) -> bool:
    """Return whether a few ranks keep the others waiting in both halves of the steps, which one hiccup cannot do."""
    if slowdown.cause not in _OF_A_RANK or 2 * slowdown.rank_count > len(table.ranks):
        return False
    if len(table.rows) < _FEWEST_ROWS or table.seconds < _SHORTEST_S:
        return False
    named = set(slowdown.ranks)
    slow = [index for index, rank in enumerate(table.ranks) if rank.rank in named]
    if slowdown.cause != Cause.SLOW_RANK:
        delays = [row.inputs if slowdown.cause == Cause.INPUT else row.collections for row in table.rows]
        if not _stays_on(slow, delays, _SMALLEST_EXCESS * table.seconds / len(table.rows)):
            return False

    def keeps_waiting(rows: list[Row]) -> bool:
        excess_s = sum(sorted(row.waits)[len(row.waits) // 2] - min(row.waits[i] for i in slow) for row in rows)
        return excess_s >= _SMALLEST_EXCESS * sum(row.step_s for row in rows)

    half = len(table.rows) // 2
    return keeps_waiting(table.rows[:half]) and keeps_waiting(table.rows[half:])
