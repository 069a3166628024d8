"""The whole job at one moment, as the judge sees it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from watchdog.core.hardware import Hardware
from watchdog.core.limits import Limits
from watchdog.core.samples import LastWord, RankReport, Sample


class NodeReport(Sample, frozen=True):
    """One node's answer to a roll call."""

    node: str
    limits: Limits
    ranks: tuple[RankReport, ...] = ()
    last_words: tuple[LastWord, ...] = ()
    alarms: tuple[str, ...] = ()  # The ids of the warnings that it holds open.
    hardware: Hardware = Hardware()


@dataclass(frozen=True)
class Absence:
    """A node that has ranks of the job, has not said goodbye, and does not answer."""

    node: str
    ranks: tuple[int, ...]
    declared_lost: bool = False  # By the failure detector.
    doubted_s: float = 0  # Since the failure detector first suspected it.
    word: LastWord | None = None


@dataclass(frozen=True)
class View:
    world_size: int
    ranks: dict[int, RankReport]
    limits: Limits = field(default_factory=Limits)
    paused_s: float = 0  # What is left of an operator's pause.
    skewed_s: float = 0  # How long steps have been further apart than `max_step_skew`.
    heard: frozenset[str] = frozenset()  # Nodes whose daemon answered.
    absences: tuple[Absence, ...] = ()
    has_advanced: bool = False  # As gossip remembers: the ranks that beat may not be among those seen.
    hardware: dict[str, Hardware] = field(default_factory=dict)  # By node.

    @cached_property
    def live(self) -> list[RankReport]:
        return [rank for rank in self.ranks.values() if rank.alive and (rank.error is None or rank.done)]

    @cached_property
    def unseen(self) -> set[int]:
        return set(range(self.world_size)) - self.ranks.keys()

    @cached_property
    def advanced(self) -> bool:
        return self.has_advanced or any(rank.beats for rank in self.ranks.values())

    @cached_property
    def gap_s(self) -> float:
        """Since any rank made progress."""
        return min((rank.quiet_s for rank in self.ranks.values()), default=0)

    @staticmethod
    def front(ranks: Iterable[RankReport]) -> RankReport:
        """The one that has beaten last."""
        return min(ranks, key=lambda rank: rank.beat_age_s if rank.beats else float("inf"))

    def among(self, numbers: Iterable[int]) -> list[RankReport]:
        return [self.ranks[number] for number in sorted(numbers) if number in self.ranks]


def by_slot(reports: Iterable[NodeReport]) -> dict[int, RankReport]:
    """Where two nodes report one rank, a live process counts, of the later attempt, and lately active."""
    ranks = [rank for report in reports for rank in report.ranks]
    ranks.sort(key=lambda rank: (rank.rank, rank.alive, not rank.carried, -rank.quiet_s))
    return {rank.rank: rank for rank in ranks}
