"""Compares ranks' readings. The same rules serve for a few neighbouring ranks and for a whole job."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from watchdog.common.check_protocol import CheckKind, Source
from watchdog.core.checks.readings import Nonfinite, Reading, Series
from watchdog.core.grouping import group_by

_WEIGHT_KINDS = (CheckKind.WEIGHTS, CheckKind.WEIGHTS_AT_BEAT, CheckKind.FEW_AT_BEAT)
_CHANGES_OF_GUESSED_COPIES = 2  # One may be weight decay alone, before any gradient has reached them.
_BITS_PER_LOSS = 10  # Two ranks' precise losses are taken to be equal by chance once in 2 to this power.
_SAFETY_BITS = 20  # Equal losses are reported only if chance would explain them less than once in 2 to this power.


@dataclass(frozen=True)
class Comparison:
    """The readings of two or more ranks for one check, taken at the same point."""

    series: Series  # Any of the check's.
    by_rank: dict[int, Reading]

    @property
    def index(self) -> int:
        return next(iter(self.by_rank.values())).index

    @property
    def is_complete(self) -> bool:
        return len(self.by_rank) >= self.series.size

    @cached_property
    def alike(self) -> list[list[int]]:
        """The ranks, grouped by digest. The largest group comes first."""
        groups = group_by(sorted(self.by_rank), lambda rank: self.by_rank[rank].digest).values()
        return sorted(groups, key=lambda ranks: -len(ranks))

    @property
    def minority(self) -> list[int]:
        """The ranks that differ from what most ranks have. Empty if there is no such majority."""
        has_majority = 2 * len(self.alike[0]) > len(self.by_rank)
        return sorted(rank for ranks in self.alike[1:] for rank in ranks) if has_majority else []

    @property
    def is_at_one_step(self) -> bool:
        """Whether the ranks have the same count of collectives, or else, as gloo also counts sends, the same label."""
        has_labels = all(reading.step is not None for reading in self.by_rank.values())
        return not self.differ_in("collectives") or (has_labels and not self.differ_in("step"))

    def differ_in(self, field: str) -> bool:
        return len({getattr(reading, field) for reading in self.by_rank.values()}) > 1


@dataclass(frozen=True)
class Divergence:
    """Copies that differ, and have not been seen to be equal since."""

    first: Comparison
    agreed: Comparison | None  # The last before it at which the same ranks were equal.


@dataclass(frozen=True)
class SameData:
    """Groups of ranks whose losses or shards are equal."""

    comparison: Comparison
    groups: list[list[int]]


def by_check(series: Iterable[Series], kinds: Sequence[str]) -> Iterator[list[Comparison]]:
    """Yield the comparisons of each check of these kinds, oldest first."""
    for alike in group_by((one for one in series if one.kind in kinds), lambda one: one.check).values():
        at_beat = alike[0].kind in (CheckKind.WEIGHTS_AT_BEAT, CheckKind.FEW_AT_BEAT)
        points: dict[tuple[object, ...], dict[int, Reading]] = {}
        for one in alike:
            for reading in one.readings:
                # Ranks may beat different numbers of times, so the count alone does not identify a point.
                point = (reading.index, reading.step, reading.collectives) if at_beat else (reading.index,)
                points.setdefault(point, {})[one.rank] = reading
        found = [Comparison(alike[0], by_rank) for by_rank in points.values() if len(by_rank) > 1]
        yield sorted(found, key=lambda comparison: comparison.index)


def divergence_in(comparisons: Sequence[Comparison]) -> Divergence | None:
    """Return the divergence that one check's comparisons show, if its copies still differ."""
    agreed: list[Comparison] = []
    found: Divergence | None = None
    for comparison in comparisons:
        if len(comparison.alike) == 1:
            agreed.append(comparison)
            if found is not None and found.first.by_rank.keys() <= comparison.by_rank.keys():
                found = None
            continue
        earlier = [equal for equal in agreed if comparison.by_rank.keys() <= equal.by_rank.keys()]
        # Some ranks take a reading that others skip. One with more ranks shows the minority better.
        is_better = found is None or len(comparison.by_rank) > len(found.first.by_rank)
        if is_better and _should_be_equal(comparison, earlier):
            # The first readings come before any label, so only later ones may show that the ranks are in step.
            is_alike = comparisons[0].by_rank.keys() == comparison.by_rank.keys()
            first = comparisons[0] if is_alike and not agreed and comparisons[0].index == 0 else comparison
            found = Divergence(first, earlier[-1] if earlier else None)
    return found


def _should_be_equal(comparison: Comparison, agreed: Sequence[Comparison]) -> bool:
    """Return whether there is positive evidence that these readings are of copies at the same step."""
    rank = next(iter(comparison.by_rank))
    changes_together = len({equal.by_rank[rank].digest for equal in agreed}) - 1
    if comparison.series.source == Source.GUESSED:
        return changes_together >= _CHANGES_OF_GUESSED_COPIES
    if comparison.series.source == Source.MESH and not agreed:
        return False
    if comparison.series.kind == CheckKind.FEW_AT_BEAT:  # Otherwise the readings before their steps are the judge.
        return comparison.differ_in("updates")
    # Ranks that began to watch the model at different steps count its steps differently. While the learning rate is 0,
    # their readings are equal even so.
    return changes_together > 0 or any(one.is_at_one_step for one in (comparison, *agreed))


def divergences(series: Iterable[Series]) -> list[Divergence]:
    """Return each check's divergence. The earliest comes first, and one of a whole model before one of a few parts."""
    found = filter(None, map(divergence_in, by_check(series, _WEIGHT_KINDS)))

    def order(divergence: Divergence) -> tuple[int, int, str]:
        first = divergence.first
        return _WEIGHT_KINDS.index(first.series.kind), first.index, first.series.check

    return sorted(found, key=order)


def same_data_in(comparisons: Sequence[Comparison]) -> SameData | None:
    """Return the first equal losses or shards in one check's comparisons, if some still are equal."""
    found: SameData | None = None
    for comparison in comparisons:
        groups = [ranks for ranks in comparison.alike if len(ranks) > 1 and _is_beyond_chance(comparison, ranks)]
        if groups and (found is None or sum(map(len, groups)) > sum(map(len, found.groups))):
            found = SameData(comparison, groups)
        elif found is not None and len(comparison.alike) == len(comparison.by_rank):
            found = None if all(comparison.by_rank.keys() >= set(ranks) for ranks in found.groups) else found
    return found


def _is_beyond_chance(comparison: Comparison, ranks: list[int]) -> bool:
    """Return whether these ranks' equal digests are no coincidence. Among thousands of ranks, a pair's may be."""
    return is_telling(comparison.series, comparison.by_rank[ranks[0]], len(ranks))


def is_telling(series: Series, reading: Reading, ranks: int = 2) -> bool:
    """Return whether it would show the same data if so many ranks had this reading."""
    if series.kind != CheckKind.LOSSES:
        return series.kind == CheckKind.SHARDS
    return (ranks - 1) * reading.losses * _BITS_PER_LOSS >= _SAFETY_BITS + ranks * math.log2(max(2, series.size))


def same_data(series: Iterable[Series]) -> list[SameData]:
    """Return what each check shows of equal losses or shards, the earliest first."""
    found = filter(None, map(same_data_in, by_check(series, (CheckKind.LOSSES, CheckKind.SHARDS))))
    return sorted(found, key=lambda same: (same.comparison.index, same.comparison.series.check))


def first_nonfinite(losses: Iterable[Nonfinite]) -> list[Nonfinite]:
    """Return the nonfinite losses of the ranks where they began, leaving out ranks that have recovered."""
    current = sorted((loss for loss in losses if not loss.is_over), key=lambda loss: loss.rank)
    if not current:
        return []
    order = [loss.index for loss in current]
    steps = [loss.step for loss in current if loss.step is not None]
    # Ranks may log different numbers of losses in a step, so steps are preferred, unless they restart or skip.
    if len(steps) == len(current) and max(steps) - min(steps) <= max(order) - min(order) + 1:
        order = steps
    first = min(order)
    return [loss for loss, place in zip(current, order, strict=True) if place == first]
