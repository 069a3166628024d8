"""Works out how much shorter the steps would be without each cause of slowness.

A step lasts as long as its slowest rank works. So each cause is taken out of every rank's work in turn, and what the
slowest rank then still needs is compared with what it needed before. The shares therefore add up.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, median_low

from watchdog.core.slowdowns import texts
from watchdog.core.slowdowns.slowdown import Cause, Slowdown
from watchdog.core.slowdowns.step_times import RankTimes, Table

FEWEST_ROWS = 10
_SMALLEST_SHARE = 0.01
_SMALLEST_EXCESS = 0.03  # Of a step. A rank that is slower than the others by less is not named.
_SIGMAS = 2.5  # How far a slow rank must stand out, beyond what the slowest of that many equal ranks would.
_SAMPLING_ERROR = 0.5  # The standard deviation of a sampled time, in intervals between samples.
# A rank is named for a delay if it has this much of the worst rank's. Collections are few, so they vary more.
_INVOLVED = {Cause.INPUT: 0.5, Cause.GARBAGE_COLLECTION: 0.2}
_PIPELINED = 0.25  # A job is a pipeline if this much of its waiting is in sends and receives.
_AHEAD = 2  # Waits on different streams overlap, but not by so much that they are this many times the step.
_CROWDED = 0.05  # Of the time.
_ONE_MICRO_BATCH = 1.5  # An estimate below this means one.

Work = list[list[float]]  # For each row, each rank's seconds of work.


@dataclass(frozen=True)
class Result:
    """What one table of steps shows."""

    found: tuple[Slowdown, ...]
    steps: int
    step_s: float
    has_waits: bool  # Whether it is known how long each rank waits. If not, only input and collections are seen.
    note: str = ""


def find_causes(table: Table) -> Result | None:
    """Return the causes of slowness, largest first, or None if there are too few steps to tell."""
    rows, total_s = table.rows, table.seconds
    if len(rows) < FEWEST_ROWS or total_s <= 0:
        return None
    if sum(median_low(row.waits) - sum(row.sends) for row in rows) > _AHEAD * total_s:
        return None  # Python has run ahead of the GPU throughout, so the steps' true length is not known yet.
    why_no_waits = next((rank.why_no_waits for rank in table.ranks if rank.why_no_waits), "")
    if why_no_waits:
        work = [[sum(delays) for delays in zip(row.inputs, row.collections, strict=True)] for row in rows]
    else:
        work = [[-wait_s for wait_s in row.waits] for row in rows]  # Only differences between ranks matter.
    sample_s = median_low([rank.sample_s for rank in table.ranks if rank.sample_s] or [0])
    variance = 0 if table.ranks[0].waits_are_exact else (_SAMPLING_ERROR * sample_s) ** 2
    found = []
    collections, inputs = [row.collections for row in rows], [row.inputs for row in rows]
    for cause, delays in ((Cause.GARBAGE_COLLECTION, collections), (Cause.INPUT, inputs)):
        before_s, work = _duration_s(work, variance), _minus(work, delays)
        variance += (_SAMPLING_ERROR * sample_s) ** 2 * fmean(delay > 0 for row in delays for delay in row)
        gain_s = min(before_s - _duration_s(work, variance), sum(map(max, delays)))
        found.append(_delay(table, cause, gain_s / total_s, _means(delays)))
    if not why_no_waits and len(table.ranks) > 1:
        found += _imbalances(table, work, variance)
    kept = sorted((slowdown for slowdown in found if slowdown.share >= _SMALLEST_SHARE), key=lambda one: -one.share)
    return Result(tuple(kept), table.steps, total_s / table.steps, not why_no_waits, texts.no_waits(why_no_waits))


def _means(work: Work) -> list[float]:
    return [fmean(of_rank) for of_rank in zip(*work, strict=True)]


def _minus(work: Work, delays: Iterable[Sequence[float]]) -> Work:
    rows = zip(work, delays, strict=False)
    return [[own_s - less_s for own_s, less_s in zip(row, less, strict=True)] for row, less in rows]


def _duration_s(work: Work, variance: float) -> float:
    """Return the sum of the slowest rank's work in each row."""
    return sum(map(fmean, work)) + _imbalance_s(work, variance)


def _imbalance_s(work: Work, variance: float) -> float:
    """Return by how much the slowest rank's work exceeds the mean, without what errors of this variance add to it."""
    seen_s = sum(max(row) - fmean(row) for row in work)
    error_s = len(work) * highest_of(len(work[0])) * math.sqrt(variance)
    return math.sqrt(max(seen_s**2 - error_s**2, 0))


def highest_of(count: int) -> float:
    """Return the expected highest of so many standard normal values, by Blom's formula."""
    return NormalDist().inv_cdf((count - 0.375) / (count + 0.25))


def _delay(table: Table, cause: str, share: float, means: list[float]) -> Slowdown:
    least_s = _INVOLVED[cause] * max(means)
    involved = [rank for rank, mean_s in zip(table.ranks, means, strict=True) if mean_s >= least_s]
    numbers = [rank.rank for rank in involved]
    if cause == Cause.GARBAGE_COLLECTION:
        return texts.garbage_collection(numbers, len(table.ranks), share)
    lines = [(spent_s, place) for rank in involved for is_input, place, spent_s in rank.places if is_input]
    return texts.slow_input(numbers, len(table.ranks), share, max(lines, default=(0, ""))[1])


def _imbalances(table: Table, work: Work, variance: float) -> list[Slowdown]:
    """Return the ranks that are always slower than the others, and the work that is uneven from step to step."""
    total_s, row_s, found = table.seconds, table.seconds / len(table.rows), []
    means = _means(work)
    if slow := _slow_ranks(work, means, row_s) & _slow_ranks(work, _without_crowding(table, means), row_s):
        if _is_pipeline(table):  # Stages always differ a little. Only the heaviest set the pace.
            halfway_s = (max(means) + median_low(means)) / 2
            slow = {index for index in slow if means[index] >= halfway_s} or slow
        others = [index for index in range(len(means)) if index not in slow]
        usual = [fmean(row[index] for index in others) for row in work]
        worst = max(slow, key=means.__getitem__)
        numbers, excess_s = [table.ranks[index].rank for index in sorted(slow)], means[worst] - fmean(usual)
        peers = [table.ranks[index] for index in others]
        place = _place_of_excess(table.ranks[worst], peers, excess_s / row_s)
        if replicas := _stage_replicas(table, table.ranks[worst], set(numbers)):
            share, is_pipelined = _gain_of_balance(table, means, replicas)
            found.append(texts.pipeline_stage(numbers, share, place, is_pipelined))
        else:
            before_s = _duration_s(work, variance)
            work = [
                [min(own_s, usual_s) if index in slow else own_s for index, own_s in enumerate(row)]
                for row, usual_s in zip(work, usual, strict=True)
            ]
            share = (before_s - _duration_s(work, variance)) / total_s
            queued = _queued_share(table.ranks[worst]) - median_low(map(_queued_share, peers))
            is_gpu = table.ranks[worst].on_gpu and not place
            found.append(texts.slow_rank(numbers, share, place, queued > excess_s / row_s / 2, is_gpu))
    return [*found, texts.uneven_work(_uneven_s(table, work, variance) / total_s)]


def _uneven_s(table: Table, work: Work, variance: float) -> float:
    """Return the time that is lost because the ranks' work varies from step to step."""

    def varying_s(work: Work) -> float:
        return _imbalance_s(_minus(work, [_means(work)] * len(work)), variance)

    uneven_s = varying_s(work)
    # A GPU may have worked or waited during its sends, so the work must be uneven either way.
    if any(any(row.sends) for row in table.rows):
        uneven_s = min(uneven_s, varying_s(_minus(work, ([-send_s for send_s in row.sends] for row in table.rows))))
    # Ranks that wait for a CPU arrive unevenly, although their work is even.
    queued = fmean(map(_queued_share, table.ranks))
    if table.ranks[0].on_gpu:  # The GPU's queue of work bridges a short wait.
        queued = max(queued - _CROWDED, 0)
    uneven_s -= table.seconds * queued * max(1, highest_of(len(table.ranks)))
    return min(uneven_s, sum(fmean(row.waits) - min(row.waits) for row in table.rows))


def _without_crowding(table: Table, means: list[float]) -> list[float]:
    """Take the waits for a CPU out of each rank's work if most ranks have some. Chance then decides who is last."""
    queued, row_s = list(map(_queued_share, table.ranks)), table.seconds / len(table.rows)
    if table.ranks[0].on_gpu or median_low(queued) < _CROWDED:
        return means
    return [mean_s - share * row_s for mean_s, share in zip(means, queued, strict=True)]


def _slow_ranks(work: Work, means: list[float], row_s: float) -> set[int]:
    """Return the indexes of the ranks whose work exceeds the usual rank's by more than chance would explain."""
    usual_s, row_means, slow = median_low(means), list(map(fmean, work)), set()
    for index, mean_s in enumerate(means):
        if mean_s - usual_s >= _SMALLEST_EXCESS * row_s:
            above = [row[index] - row_mean for row, row_mean in zip(work, row_means, strict=True)]
            centre = fmean(above)
            error_s = math.sqrt(fmean((value - centre) ** 2 for value in above) / (len(above) - 1))
            error_s *= len(means) / (len(means) - 1)  # The mean of a row includes the rank itself.
            if mean_s - usual_s >= (highest_of(len(means)) + _SIGMAS) * error_s:
                slow.add(index)
    return slow


def _measured_s(rank: RankTimes) -> float:
    return max(sum(step.step_us for step in rank.steps), 1) / 1e6


def _queued_share(rank: RankTimes) -> float:
    return min(rank.queued_s / _measured_s(rank), 1)


def _place_of_excess(slow: RankTimes, others: list[RankTimes], excess: float) -> str:
    """Return the line on which the slow rank spends the most time beyond the others, if that is much of its excess."""

    def shares(rank: RankTimes) -> dict[str, float]:
        measured_s = _measured_s(rank)
        return {place: spent_s / measured_s for is_input, place, spent_s in rank.places if not is_input}

    theirs = [shares(rank) for rank in others if rank.places] or [{}]
    beyond = {place: share - median_low(one.get(place, 0) for one in theirs) for place, share in shares(slow).items()}
    place = max(beyond, key=beyond.__getitem__, default="")
    return place if place and beyond[place] >= excess / 3 else ""


def _is_pipeline(table: Table) -> bool:
    return sum(sum(row.transfers) for row in table.rows) > _PIPELINED * sum(sum(row.waits) for row in table.rows)


def _stage_replicas(table: Table, worst: RankTimes, slow: set[int]) -> int:
    """Return how many ranks run the slow rank's pipeline stage, or 0 if it is not the stage that is slow."""
    if not _is_pipeline(table):
        return 0
    groups = [range(start, stop, stride) for start, stop, stride in worst.groups if stride]
    # Of a large job only some ranks are timed. A group of which the slow rank is the only one shows nothing.
    timed = [([rank.rank for rank in table.ranks if rank.rank in group], len(group)) for group in groups]
    all_slow = [len(ranks) for ranks, size in timed if len(ranks) >= min(size, 2) and slow.issuperset(ranks)]
    if not all_slow and len(groups) > 1:
        return 0  # Other ranks run the same stage, and they are not slow.
    return min(math.prod(all_slow), len(slow))


def _gain_of_balance(table: Table, means: list[float], replicas: int) -> tuple[float, bool]:
    """Return the share that equal stages would win, and whether the job has several micro-batches in flight.

    With M micro-batches, a step takes the heaviest stage's work plus 1/M of the other stages'. That gives M.
    """
    row_s = table.seconds / len(table.rows)
    busy = [max(row_s + mean_s, 0) for mean_s in means]
    heaviest_s, others_s = max(busy), sum(busy) / replicas - max(busy)
    if counts := [count for rank in table.ranks if (count := median_low(step.transfers for step in rank.steps))]:
        # On a GPU, a light stage may work during its sends. M is known there, so the same rule says for how long.
        most_s = _most_work_s(busy, _means([row.sends for row in table.rows]), replicas)
        others_s = min(max(min(counts) * (row_s - heaviest_s), others_s), most_s)
    per_batch = min(max((row_s - heaviest_s) / others_s, 0), 1) if others_s > 0 else 0
    is_pipelined = per_batch * _ONE_MICRO_BATCH < 1
    mean_s = (heaviest_s + others_s) * replicas / len(busy)
    return (heaviest_s - mean_s) * (1 - per_batch if is_pipelined else 1) / row_s, is_pipelined


def _most_work_s(busy: list[float], sends: list[float], replicas: int) -> float:
    """Return the most work that the light stages can have together, if they work during their sends.

    The sends to a heavy stage wait for it, so they add no more work than the usual light stage has.
    """
    light = sorted(zip(busy, sends, strict=True))[:-replicas]
    usual_s = median_low([own_s + send_s for own_s, send_s in light] or [0])
    return sum(max(own_s, min(own_s + send_s, usual_s)) for own_s, send_s in light) / replicas
