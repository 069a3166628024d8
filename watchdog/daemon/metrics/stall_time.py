"""Time lost to stalls, booked from what this node already knows. docs/metrics.md defines a stall."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field

from watchdog.core.progress.step_time import StepTime
from watchdog.core.verdicts import Trait
from watchdog.daemon.actions.ending import Ending
from watchdog.daemon.control.job_controller import JobController
from watchdog.daemon.ranks.rank import Rank

_IDLE_BUDGETS = ("stall", "uneven")  # Under these, the awaited rank is idle.
_LEAST_GAP_S = 10
_USUAL_LULLS = 2


@dataclass
class LostTime:
    rank_s: float = 0
    gpu_s: float = 0


@dataclass
class RankAccount:
    quiet_since: float  # Unlike the rank's own timer, not set by its death, nor by what it does once it is condemned.
    alive_at: float
    booked_until: float = -math.inf
    stalled: bool = False
    gpus: Collection[str] = ()  # Remembered, since a rank gives them back as it exits.
    pace: StepTime = field(default_factory=StepTime)


@dataclass
class JobAccount:
    loss: LostTime = field(default_factory=LostTime)
    ranks: dict[Rank, RankAccount] = field(default_factory=dict)


class StallTime:
    def __init__(self) -> None:
        self.ticks = 0
        self.total = LostTime()
        self.jobs: dict[JobController, JobAccount] = {}
        self._gpus_booked_until: dict[str, float] = {}  # So that one which ranks share counts once.

    def tend(self, jobs: Collection[JobController], now: float) -> None:
        """Called on every tick."""
        self.jobs = {job: self.jobs.get(job) or JobAccount() for job in jobs}
        for job, account in self.jobs.items():
            self._tend_job(job, account, now)
        self.ticks += 1

    def _tend_job(self, job: JobController, account: JobAccount, now: float) -> None:
        known, ranks = account.ranks, job.ranks.values()
        account.ranks = {rank: known.get(rank) or RankAccount(rank.timers.progress_at, now) for rank in ranks}
        endings = {rank: ending for attempt, ending in job.endings.items() for rank in job.ranks_of(attempt)}
        least_s, most_s = _stalled_gaps(job)
        for rank, its in account.ranks.items():
            ending = endings.get(rank)
            if rank.alive:
                _follow(rank, its, ending, now)
            if ending is not None and its.quiet_since <= ending.began:
                its.stalled = its.stalled or ending.verdict.finding.kind.has(Trait.STALL_TIME)
            else:
                its.stalled = rank.alive and least_s <= now - its.quiet_since <= most_s
            if its.stalled:
                self._book(account.loss, its)

    def _book(self, loss: LostTime, rank: RankAccount) -> None:
        since, until = max(rank.quiet_since, rank.booked_until), rank.alive_at
        if until <= since:
            return
        rank.booked_until, gpu_s = until, 0.0
        for uuid in rank.gpus:
            booked_until = self._gpus_booked_until.get(uuid, -math.inf)
            gpu_s += max(0, until - max(since, booked_until))
            self._gpus_booked_until[uuid] = max(until, booked_until)
        for each in (loss, self.total):
            each.rank_s += until - since
            each.gpu_s += gpu_s


def _follow(rank: Rank, account: RankAccount, ending: Ending | None, now: float) -> None:
    account.alive_at = now
    account.pace.note(rank.timers.heartbeat.beats, rank.timers.beat_at)
    if ending is None or ending.observed:
        account.quiet_since = rank.timers.progress_at
        if rank.gpus.sure:
            account.gpus = rank.gpus.used


def _stalled_gaps(job: JobController) -> tuple[float, float]:
    """The shortest and the longest time without progress that an open warning now shows to be a stall."""
    for alarm in job.warnings.active:
        if alarm.finding.budget in _IDLE_BUDGETS:
            limit_s = getattr(job.limits, alarm.finding.budget)
            lulls = (rank.timers.gap_s for rank in job.ranks.values() if rank.timers.step_s)
            # A gap that outlasts its limit with no verdict shows that somebody has begun to work.
            return max(min(_LEAST_GAP_S, limit_s / 2), _USUAL_LULLS * max(lulls, default=math.inf)), limit_s
    return math.inf, 0
