"""When a job's only rank may be ended, if other processes may depend on it.

A worker's death would break its pool and lose the other trials, so it is only observed for as long as any of them goes
on. So is the child of a rank that trains on, such as an evaluator.
"""

import contextlib
import math
from collections.abc import Collection, Iterable

from collectors.families import ProcessTree
from collectors.processes import read_usage
from watchdog.core.processes.rank_assignment import is_pool_idle
from watchdog.core.progress.meters import WorkMeter
from watchdog.core.samples import Usage
from watchdog.daemon.control.job_controller import JobController
from watchdog.daemon.ranks.rank import Host, Rank

_READINGS_PER_STALL, _LONGEST_INTERVAL_S = 16, 5


class _Pool:
    """A quiet worker's parent, and all else that the parent has started."""

    def __init__(self, worker: Rank, host: Host, now: float) -> None:
        self.worker, self._seated = worker, host.rank_processes
        self._family = ProcessTree(worker.parent or worker.ancestors[0], host.processes, host.rank_processes)
        self._unwatched = WorkMeter()
        self._unwatched.worked_at = self.read_at = now
        self._usage: Usage | None = None

    def is_idle(self, others: Iterable[Rank], now: float) -> bool:
        worker, parent = self.worker, self._family.head
        elapsed_s, self.read_at = now - self.read_at, now
        if worker.hook.identity.in_pool or worker.timers.heartbeat.may_have_a_task:
            related = (rank for rank in others if parent in (rank.process, *rank.ancestors))
            unwatched_idle_s = self._measure_unwatched(elapsed_s, now)
        else:  # Its death would cost its siblings nothing.
            related, unwatched_idle_s = (rank for rank in others if rank.process == parent), math.inf
        return is_pool_idle((rank.report(now) for rank in related), unwatched_idle_s, worker.limits)

    def _measure_unwatched(self, elapsed_s: float, now: float) -> float:
        """Return for how long the processes that are no ranks have been idle."""
        family, before, self._usage = self._family, self._usage, None
        with contextlib.suppress(OSError):
            family.refresh()
            self._usage = read_usage(each for each in (family.head, *family.descendants) if each not in self._seated)
        if before is None or self._usage is None:
            self._unwatched.worked_at = now
        else:
            self._unwatched.add(before, self._usage, elapsed_s, self.worker.limits.stall / 4, now)
        return now - self._unwatched.worked_at


class Pools:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._pools: dict[JobController, _Pool] = {}

    def tick(self, jobs: Collection[JobController], now: float) -> None:
        quiet = {job: worker for job in jobs if (worker := _quiet_worker(job, now)) is not None}
        for job in self._pools.keys() - quiet.keys():
            _note(job, self._pools.pop(job).worker, False, now)
        for job, worker in quiet.items():
            if (pool := self._pools.get(job)) is None:
                self._pools[job] = _Pool(worker, self._host, now)
            elif now - pool.read_at >= min(worker.limits.stall / _READINGS_PER_STALL, _LONGEST_INTERVAL_S):
                sound = (each for each in jobs if each is not job and each.current.verdict is None)
                _note(job, worker, pool.is_idle((r for each in sound for r in each.ranks.values()), now), now)


def _quiet_worker(job: JobController, now: float) -> Rank | None:
    attempt = job.current
    for rank in job.ranks_of(attempt) if job.key.world_size == 1 else ():
        heartbeat, limits = rank.timers.heartbeat, rank.limits
        is_in_a_task = heartbeat.may_have_a_task or (rank.may_be_needed and not heartbeat.between_tasks)
        is_quiet = now - rank.timers.progress_at > min(limits.stall, limits.busy) / 8 or attempt.verdict is not None
        if rank.alive and is_in_a_task and is_quiet and rank.ancestors:
            return rank
    return None


def _note(job: JobController, worker: Rank, is_idle: bool, now: float) -> None:
    if is_idle != (worker.pool_idle_since is not None):
        worker.pool_idle_since = now if is_idle else None
        job.update_settings()
    if is_idle and job.current.observed and not job.state.observe:
        job.judge_again()
