"""What a survey finds out about some ranks. A summary is as small for 100,000 ranks as for 8, so relays merge them.

A summary decides nothing. It only shows whether a roll call, a review or a measurement is worth its cost.
"""

import math
import zlib
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Annotated

from msgspec import Meta

from watchdog.core.checks.comparisons import is_telling
from watchdog.core.checks.readings import NodeReadings
from watchdog.core.grouping import group_by
from watchdog.core.limits import Limits
from watchdog.core.rules import laggards
from watchdog.core.samples import RankReport, Sample
from watchdog.core.view import NodeReport, View
from watchdog.core.warning_rules import Mark, crossed_marks, marks_of

HASHES_PER_SURVEY = 256  # Of one reading of each rank. More would find a pair of equal ones sooner, at more traffic.
_MAX_HASHES = 4 * HASHES_PER_SURVEY
_MARKED_BEATS = 3
_WINDOW_SURVEYS = 4  # Waiting is counted over this many intervals, since a longer count has less noise.
_LONGEST_THRESHOLD_S = 5.0  # As for a roll call in a small job, which bounds how late a warning can be.


class Waiting(Sample, frozen=True, array_like=True):
    """For which share of their hooks' ticks some ranks have lately been waiting for others."""

    ranks: Annotated[int, Meta(ge=1)]
    ticks: Annotated[int, Meta(ge=1)]  # The fewest from which a share was taken.
    total: float  # The sum of the shares.
    least: float
    least_rank: int


class Summary(Sample, frozen=True, array_like=True):
    """Some nodes' answers to a survey. Sent as an array, so new fields go at the end."""

    ranks: int = 0
    unusual: int = 0  # How many of them do not simply train.
    unusual_sum: int = 0  # The sum of their numbers, which changes if they are other ranks than before.
    steps: tuple[int, int] | None = None  # The lowest and the highest.
    step_s: float = math.inf  # The shortest usual step.
    marks: tuple[Mark, ...] = ()  # For each of the last beats, those with the fewest and the most collectives.
    has_crossed_marks: bool = False
    warning_ids: tuple[tuple[str, ...], ...] = ()  # Up to two different sets of a node's open warnings.
    waiting: Waiting | None = None
    hashes: tuple[int, ...] = ()  # Of those readings that should differ, the ones that fall into the survey's slice.
    has_equal_readings: bool = False


def stall_threshold_s(limits: Limits, shortest_s: float, usual_s: float) -> float:
    """Return after how long without progress a rank may be stalled, given its shortest timeout and its usual gap."""
    return max(min(shortest_s / 2, _LONGEST_THRESHOLD_S), min(1.5 * usual_s, limits.stall / 2))


def _trains(rank: RankReport, limits: Limits) -> bool:
    shortest_s = min(limits.shortest_s, (rank.phase and rank.phase.budget_s) or math.inf)
    has_failed = not rank.alive or rank.error or rank.abort or (rank.gpu and rank.gpu.impact)
    is_moving = rank.beats > 0 and rank.quiet_s < stall_threshold_s(limits, shortest_s, rank.step_s)
    return is_moving and not (has_failed or rank.from_earlier_attempt)


def summarise(report: NodeReport, waiting: Waiting | None = None, hashes: Sequence[int] = ()) -> Summary:
    """Return the summary of one node's report."""
    view = View(0, {rank.rank: rank for rank in report.ranks})
    unusual = [rank.rank for rank in report.ranks if not _trains(rank, report.limits)]
    steps = [laggards.step_of(rank) for rank in laggards.comparable(view)]
    alone = Summary(
        len(report.ranks),
        len(unusual),
        sum(unusual),
        (min(steps), max(steps)) if steps else None,
        min((rank.step_s for rank in report.ranks if rank.step_s), default=math.inf),
        marks=tuple(marks_of(view)),
        warning_ids=(report.warning_ids,) if report.ranks else (),
        waiting=waiting,
        hashes=tuple(hashes),
    )
    return merge([alone])


def merge(parts: Sequence[Summary]) -> Summary:
    """Return one summary for those of different nodes."""
    steps = [step for part in parts for step in part.steps or ()]
    marks = [mark for part in parts for mark in part.marks]
    hashes = [one for part in parts for one in part.hashes]
    distinct = sorted(set(hashes))
    return Summary(
        sum(part.ranks for part in parts),
        sum(part.unusual for part in parts),
        sum(part.unusual_sum for part in parts),
        (min(steps), max(steps)) if steps else None,
        min((part.step_s for part in parts), default=math.inf),
        _extreme_marks(marks),
        any(part.has_crossed_marks for part in parts) or crossed_marks(marks) is not None,
        tuple(sorted({ids for part in parts for ids in part.warning_ids}))[:2],
        _merge_waiting([part.waiting for part in parts if part.waiting]),
        tuple(distinct[:_MAX_HASHES]),
        any(part.has_equal_readings for part in parts) or len(distinct) < len(hashes),
    )


def _extreme_marks(marks: Iterable[Mark]) -> tuple[Mark, ...]:
    by_beats = sorted(group_by(marks, lambda mark: mark[0]).items())[-_MARKED_BEATS:]
    extremes = (pick(alike, key=lambda mark: mark[2]) for _, alike in by_beats for pick in (min, max))
    return tuple(dict.fromkeys(extremes))


def _merge_waiting(parts: Sequence[Waiting]) -> Waiting | None:
    if not parts:
        return None
    least, ticks = min(parts, key=lambda part: part.least), min(part.ticks for part in parts)
    ranks, total = sum(part.ranks for part in parts), sum(part.total for part in parts)
    return Waiting(ranks, ticks, total, least.least, least.least_rank)


def sliced_hashes(readings: NodeReadings, world_size: int) -> list[int]:
    """Return the hashes of the readings that should differ and that fall into one slice of all hashes.

    Equal readings have equal hashes, so a survey has either both of a pair or neither, wherever their ranks are.
    """
    slices = math.ceil(world_size / HASHES_PER_SURVEY)
    found = ((series, one) for series in readings.series for one in series.readings if is_telling(series, one))
    hashes = (zlib.crc32(f"{series.check} {one.index} {one.digest}".encode()) for series, one in found)
    return [one for one in hashes if one % slices == 0]


class WaitingCounts:
    """The tick counts of this node's ranks at the last few surveys."""

    def __init__(self) -> None:
        self._counts: deque[dict[int, tuple[int, int]]] = deque(maxlen=_WINDOW_SURVEYS + 1)

    def record(self, ranks: Iterable[RankReport]) -> Waiting | None:
        """Record the counts at one more survey, and return the shares since the first that is kept."""
        stepping = laggards.stepping(View(0, {rank.rank: rank for rank in ranks}))
        self._counts.append({rank.rank: (rank.ticks, rank.waiting_ticks) for rank in stepping})
        first, found = self._counts[0], []
        for rank in stepping:
            ticks, waited = first.get(rank.rank, (rank.ticks, 0))
            if rank.ticks > ticks:
                share = (rank.waiting_ticks - waited) / (rank.ticks - ticks)
                found.append(Waiting(1, rank.ticks - ticks, share, share, rank.rank))
        return _merge_waiting(found)
