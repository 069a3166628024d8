"""Passes each tick's readings to the accounting of stall time in core/progress/stall_time.py."""

from collections.abc import Collection
from dataclasses import dataclass, field

from watchdog.core.progress.stall_time import LostTime, NodeAccount, RankAccount, VerdictSeen, stalled_gaps_s
from watchdog.daemon.control.job_controller import JobController
from watchdog.daemon.ranks.rank import Rank


@dataclass
class JobAccount:
    """The time that one job has lost on this node, and the accounts of its ranks."""

    total: LostTime = field(default_factory=LostTime)
    ranks: dict[Rank, RankAccount] = field(default_factory=dict)


class StallTime:
    """Keeps the accounts of this node and its jobs. It also counts the daemon's ticks."""

    def __init__(self) -> None:
        self.ticks = 0
        self.node = NodeAccount()
        self.jobs: dict[JobController, JobAccount] = {}

    def update(self, jobs: Collection[JobController], now: float) -> None:
        """Update all accounts, and drop those of jobs that are gone. Call this on every tick."""
        for job in jobs:
            if not job.is_dormant:
                self._update_job(job, self.jobs.setdefault(job, JobAccount()), now)
        if len(self.jobs) > len(jobs):
            self.jobs = {job: self.jobs[job] for job in jobs if job in self.jobs}
        self.ticks += 1

    def _update_job(self, job: JobController, job_account: JobAccount, now: float) -> None:
        known, ranks = job_account.ranks, job.ranks.values()
        job_account.ranks = {rank: known.get(rank) or RankAccount(rank.timers.progress_at, now) for rank in ranks}
        endings = {rank: ending for attempt, ending in job.endings.items() for rank in job.ranks_of(attempt)}
        budgets = (warning.finding.budget for warning in job.warnings.active)
        gaps_s = stalled_gaps_s(budgets, job.limits, (rank.timers.usual_gap_s for rank in ranks if rank.timers.step_s))
        for rank, account in job_account.ranks.items():
            ending = endings.get(rank)
            verdict = VerdictSeen(ending.verdict.finding.kind, ending.began, ending.observed) if ending else None
            if rank.alive:
                account.step_time.record(rank.timers.heartbeat.beats, rank.timers.beat_at)
                account.record(rank.timers.progress_at, rank.gpus.used if rank.gpus.sure else None, verdict, now)
            account.update_stalled(rank.alive, verdict, gaps_s, now)
            self.node.count(account, job_account.total)
