"""The whole job at one moment, as the judge sees it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import msgspec

from watchdog.core.hardware import Hardware
from watchdog.core.limits import Limits
from watchdog.core.samples import LastStatus, RankReport, Sample


class NodeCheck(Sample, frozen=True):
    """What is known of a node, and of its ranks, without its daemon's help."""

    member: str = ""
    answered_s: float = math.inf  # Since its kernel last accepted or refused a connection.
    queued: bool = False  # It accepted that one, and no daemon took it.
    unanswered_s: float = math.inf  # Since a connection to it last got no answer.
    unreachable_s: float = 0  # For how long none has got one.
    ranks_run: bool | None = None  # Any of them, by its pid. Known only to a daemon on the same machine.
    connected: bool = False  # A rank elsewhere has an open connection to its address.
    closed_s: float = math.inf  # Since it last closed such a connection.


class NodeReport(Sample, frozen=True):
    """One node's answer to a roll call."""

    node: str
    limits: Limits
    ranks: tuple[RankReport, ...] = ()
    last_statuses: tuple[LastStatus, ...] = msgspec.field(name="last_words", default=())
    warning_ids: tuple[str, ...] = msgspec.field(name="alarms", default=())  # Of its open warnings.
    hardware: Hardware = Hardware()
    paused_s: float = 0  # What is left of an operator's pause, of which gossip may not have told the caller yet.
    has_workers: bool = False  # A rank has child processes.
    checks: tuple[NodeCheck, ...] = ()  # Of the members that the caller misses.


@dataclass(frozen=True)
class Absence:
    """A node that has ranks of the job, has not said goodbye, and does not answer."""

    node: str
    ranks: tuple[int, ...]
    declared_lost: bool = False  # By the failure detector.
    doubted_s: float = 0  # Since the failure detector first suspected it.
    last_status: LastStatus | None = None
    check: NodeCheck = field(default_factory=NodeCheck)

    @property
    def silent_s(self) -> float:
        return self.last_status.age_s if self.last_status else self.doubted_s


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
    has_workers: bool = False  # Some rank has child processes.

    @cached_property
    def live(self) -> list[RankReport]:
        return [rank for rank in self.ranks.values() if rank.alive and (rank.error is None or rank.done)]

    @cached_property
    def unwatched(self) -> set[int]:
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


def by_rank(reports: Iterable[NodeReport]) -> dict[int, RankReport]:
    """Where two nodes report one rank, a live process counts, of the later attempt, and lately active."""
    ranks = [rank for report in reports for rank in report.ranks]
    ranks.sort(key=lambda rank: (rank.rank, rank.alive, not rank.carried, -rank.quiet_s))
    return {rank.rank: rank for rank in ranks}
