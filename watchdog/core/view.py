"""The judge's input: the whole job at one moment, built from the nodes' answers to a roll call."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import msgspec

from watchdog.core.checks.readings import NodeReadings
from watchdog.core.hardware import Hardware
from watchdog.core.limits import Limits
from watchdog.core.samples import LastStatus, RankReport, Sample
from watchdog.core.verdicts import Verdict


class NodeCheck(Sample, frozen=True):
    """What other daemons could find out about a node, and about its ranks, while its own daemon does not answer."""

    member: str = ""  # The member id of the silent daemon.
    answered_s: float = math.inf  # Since its kernel last accepted or refused a connection.
    queued: bool = False  # The kernel accepted the last answered connection, but no daemon picked it up.
    unanswered_s: float = math.inf  # Since the latest of a long run of connections to it that got no answer.
    unreachable_s: float = 0  # For how long every connection to it has gone unanswered.
    ranks_run: bool | None = None  # Whether any of its ranks' pids exists. Only a daemon on that machine knows.
    connected: bool = False  # A rank on another node has an open connection to its address.
    closed_s: float = math.inf  # Since the node last closed a connection with a rank on another node.
    refused: bool = False  # The kernel refused the last answered connection, so it was up and the daemon was gone.
    came_back: bool = False  # Before it refused, it did not answer at all, as during a reboot.


class NodeReport(Sample, frozen=True):
    """One node's answer to a roll call."""

    node: str
    limits: Limits
    ranks: tuple[RankReport, ...] = ()
    last_statuses: tuple[LastStatus, ...] = msgspec.field(name="last_words", default=())
    warning_ids: tuple[str, ...] = msgspec.field(name="alarms", default=())  # The ids of its open warnings.
    hardware: Hardware = Hardware()
    paused_s: float = 0  # What is left of a `meshdog pause`, which may not have reached the caller by gossip yet.
    # A rank on this node has child processes or other threads, whose stacks are not in this report.
    has_more_stacks: bool = msgspec.field(name="has_workers", default=False)
    checks: tuple[NodeCheck, ...] = ()  # One for each member that does not answer the caller.
    readings: NodeReadings | None = None  # The last few, if the caller asked for them.
    verdict: Verdict | None = None  # The attempt's verdict, which may not have reached the judge by gossip yet.


@dataclass(frozen=True)
class Absence:
    """A node that has ranks of the job and does not answer, although its daemon has not announced a leave."""

    node: str
    ranks: tuple[int, ...]
    declared_lost: bool = False  # The failure detector has declared the node lost.
    suspected_s: float = 0  # Since the failure detector first suspected it.
    last_status: LastStatus | None = None
    check: NodeCheck = field(default_factory=NodeCheck)
    cancelled: bool = False  # Its sidecar had been signalled to end the job.

    @property
    def silent_s(self) -> float:
        """The time since its last status was received, or else since it was first suspected."""
        return self.last_status.age_s if self.last_status else self.suspected_s


@dataclass(frozen=True)
class View:
    """The whole job at one moment."""

    world_size: int  # How many ranks the job should have.
    ranks: dict[int, RankReport]  # By rank number. Unwatched ranks are missing.
    limits: Limits = field(default_factory=Limits)  # The job's timeouts.
    paused_s: float = 0  # What is left of a `meshdog pause`.
    skewed_s: float = 0  # How long steps have been further apart than `max_step_skew`.
    answered: frozenset[str] = frozenset()  # The nodes whose daemon answered the roll call.
    absences: tuple[Absence, ...] = ()  # The nodes whose daemon did not answer the roll call.
    has_advanced: bool = False  # Gossip says that a rank has beaten. That rank may be unwatched by now.
    hardware: dict[str, Hardware] = field(default_factory=dict)  # GPUs, links and their faults, by node.
    has_more_stacks: bool = False  # Some rank has child processes or other threads.

    @cached_property
    def live(self) -> list[RankReport]:
        """The ranks that have not exited or crashed. An exception after `done()` is not a crash."""
        return [rank for rank in self.ranks.values() if rank.alive and (rank.error is None or rank.done)]

    @cached_property
    def unwatched(self) -> set[int]:
        """The numbers of the ranks that no daemon reported."""
        return set(range(self.world_size)) - self.ranks.keys()

    @cached_property
    def advanced(self) -> bool:
        """Whether any rank has beaten, so that start-up is over."""
        return self.has_advanced or any(rank.beats for rank in self.ranks.values())

    @cached_property
    def gap_s(self) -> float:
        """The time since any rank made progress."""
        return min((rank.quiet_s for rank in self.ranks.values()), default=0)

    @staticmethod
    def last_to_beat(ranks: Iterable[RankReport]) -> RankReport:
        """Return the rank with the most recent beat."""
        return min(ranks, key=lambda rank: rank.beat_age_s if rank.beats else float("inf"))

    def among(self, numbers: Iterable[int]) -> list[RankReport]:
        """Return the reports of these ranks, in rank order. Unwatched ranks are left out."""
        return [self.ranks[number] for number in sorted(numbers) if number in self.ranks]


def by_rank(reports: Iterable[NodeReport]) -> dict[int, RankReport]:
    """Return one report for each rank number.

    If two nodes report the same rank, prefer a live process, then one of the current attempt, then the one that made
    progress last.
    """
    ranks = [rank for report in reports for rank in report.ranks]
    if len(found := {rank.rank: rank for rank in ranks}) == len(ranks):  # The usual case, and several times faster.
        return {number: found[number] for number in sorted(found)}
    ranks.sort(key=lambda rank: (rank.rank, rank.alive, not rank.from_earlier_attempt, -rank.quiet_s))
    return {rank.rank: rank for rank in ranks}
