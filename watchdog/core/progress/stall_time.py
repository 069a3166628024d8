"""Decides which time counts as lost to stalls, and adds it up. docs/metrics.md defines a stall."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from watchdog.core.limits import Limits
from watchdog.core.progress.step_time import StepTime
from watchdog.core.verdicts import Kind, Trait

_IDLE_BUDGETS = ("stall", "uneven")  # While one of these runs, the rank that the others wait for is idle.
_SHORTEST_STALL_S = 10  # No shorter gap gets a `stall` warning, unless the timeout is under twice this.
_USUAL_GAP_FACTOR = 2  # A stall must last at least this many times as long as the gap in a usual step.


@dataclass
class LostTime:
    """Seconds lost to stalls, summed over ranks and over GPUs."""

    rank_s: float = 0
    gpu_s: float = 0


@dataclass(frozen=True)
class VerdictSeen:
    """A verdict on a rank's attempt, and the time at which this node began to act on it."""

    kind: Kind
    at: float
    observed: bool


@dataclass
class RankAccount:
    """One rank's current gap in progress, and how much of it has been counted."""

    quiet_since: float  # Unlike the rank's own timer, this is not reset by its exit, or by activity once condemned.
    alive_at: float
    counted_until: float = -math.inf
    stalled: bool = False
    gpus: Collection[str] = ()  # Kept here, because a rank releases its GPUs while it exits.
    step_time: StepTime = field(default_factory=StepTime)

    def record(self, progress_at: float, gpus: Collection[str] | None, verdict: VerdictSeen | None, now: float) -> None:
        """Record a reading of the live rank. `gpus` is None if we are not sure which GPUs it uses."""
        self.alive_at = now
        if verdict is None or verdict.observed:
            self.quiet_since, self.gpus = progress_at, self.gpus if gpus is None else gpus

    def update_stalled(self, alive: bool, verdict: VerdictSeen | None, gaps_s: tuple[float, float], now: float) -> None:
        """Decide whether the current gap is a stall. `gaps_s` comes from `stalled_gaps_s`."""
        if verdict is not None and self.quiet_since <= verdict.at:
            self.stalled = self.stalled or verdict.kind.has(Trait.STALL_TIME)
        else:
            self.stalled = alive and gaps_s[0] <= now - self.quiet_since <= gaps_s[1]


class NodeAccount:
    """The time that all jobs on this node have lost."""

    def __init__(self) -> None:
        self.total = LostTime()
        self._gpus_counted_until: dict[str, float] = {}  # By UUID, so that a GPU that ranks share counts once.

    def count(self, rank: RankAccount, job_total: LostTime) -> None:
        """If the rank is stalled, add the uncounted part of its gap to its job's total and to the node's."""
        since, until = max(rank.quiet_since, rank.counted_until), rank.alive_at
        if not rank.stalled or until <= since:
            return
        rank.counted_until, gpu_s = until, 0.0
        for uuid in rank.gpus:
            counted_until = self._gpus_counted_until.get(uuid, -math.inf)
            gpu_s += max(0, until - max(since, counted_until))
            self._gpus_counted_until[uuid] = max(until, counted_until)
        for total in (job_total, self.total):
            total.rank_s += until - since
            total.gpu_s += gpu_s


def stalled_gaps_s(budgets: Iterable[str], limits: Limits, usual_gaps_s: Iterable[float]) -> tuple[float, float]:
    """Return the shortest and the longest time without progress that counts as a stall before any verdict.

    `budgets` are those that the job's open warnings name. `usual_gaps_s` has an entry for each rank that has stepped.
    """
    for budget in budgets:
        if budget in _IDLE_BUDGETS:
            timeout_s, usual_s = getattr(limits, budget), max(usual_gaps_s, default=math.inf)
            # If a gap outlasts its timeout and there is no verdict, some rank has begun to work.
            return max(min(_SHORTEST_STALL_S, timeout_s / 2), _USUAL_GAP_FACTOR * usual_s), timeout_s
    return math.inf, 0
