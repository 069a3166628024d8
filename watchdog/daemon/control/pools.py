"""Decides when a job of one rank may be ended, if other processes may depend on it.

Killing a pool's worker breaks the pool and loses its other tasks, so a worker is only observed until the rest of its
pool is idle too. The same goes for a training rank's child, such as an evaluator.
"""

import contextlib
import math
from collections.abc import Collection, Iterable

from collectors.families import ProcessTree
from collectors.processes import read_thread_states, read_usage
from watchdog.core.processes.rank_assignment import is_pool_idle
from watchdog.core.progress.meters import WorkMeter
from watchdog.core.samples import Usage
from watchdog.daemon.control.job_controller import JobController
from watchdog.daemon.ranks.rank import Host, Rank

_READINGS_PER_STALL = 16
_LONGEST_INTERVAL_S = 5  # Between readings of a pool, to see short tasks even with a long `stall` timeout.


class _Pool:
    """A quiet worker's parent, and every other process that the parent has started."""

    def __init__(self, worker: Rank, host: Host, now: float) -> None:
        self.worker, self._rank_processes = worker, host.rank_processes
        self._tree = ProcessTree(worker.parent or worker.ancestors[0], host.processes, host.rank_processes)
        self._non_ranks = WorkMeter()
        self._non_ranks.worked_at = self.read_at = now
        self._usage: Usage | None = None
        self._runnable: set[int] = set()  # Thread ids, at the last reading.

    def is_idle(self, others: Iterable[Rank], now: float) -> bool:
        """Return whether every process that the worker's death could harm is idle. `others` are other jobs' ranks."""
        worker, parent = self.worker, self._tree.head
        elapsed_s, self.read_at = now - self.read_at, now
        if worker.hook.identity.in_pool or worker.timers.heartbeat.may_have_a_task:
            related = (rank for rank in others if parent in (rank.process, *rank.ancestors))
            non_ranks_idle_s = self._measure_non_ranks(elapsed_s, now)
        else:  # It is no pool's worker, so only its parent could be harmed.
            related, non_ranks_idle_s = (rank for rank in others if rank.process == parent), math.inf
        return is_pool_idle((rank.report(now) for rank in related), non_ranks_idle_s, worker.limits)

    def _measure_non_ranks(self, elapsed_s: float, now: float) -> float:
        """Read the usage of the parent and its descendants, except ranks. Return how long all have been idle."""
        tree, before, self._usage = self._tree, self._usage, None
        were_runnable = self._runnable
        with contextlib.suppress(OSError):
            tree.refresh()
            processes = {tree.head, *tree.descendants} - self._rank_processes
            self._runnable = read_thread_states(processes).runnable
            self._usage = read_usage(processes)
        # A thread that is runnable at two readings in a row works, even if a crowded host gives it little CPU time.
        if before is None or self._usage is None or were_runnable & self._runnable:
            self._non_ranks.worked_at = now
        else:
            self._non_ranks.add(before, self._usage, elapsed_s, self.worker.limits.stall / 4, now)
        return now - self._non_ranks.worked_at


class Pools:
    """Watches the pool of every worker that has gone quiet in the middle of a task."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._pools: dict[JobController, _Pool] = {}

    def tick(self, jobs: Collection[JobController], now: float) -> None:
        quiet = {job: worker for job in jobs if not job.is_dormant and (worker := _quiet_worker(job, now))}
        for job in self._pools.keys() - quiet.keys():
            _set_pool_idle(job, self._pools.pop(job).worker, False, now)
        for job, worker in quiet.items():
            if (pool := self._pools.get(job)) is None:
                self._pools[job] = _Pool(worker, self._host, now)
            elif now - pool.read_at >= min(worker.limits.stall / _READINGS_PER_STALL, _LONGEST_INTERVAL_S):
                others = (other for other in jobs if other is not job and other.current.verdict is None)
                ranks = (rank for other in others for rank in other.ranks.values())
                _set_pool_idle(job, worker, pool.is_idle(ranks, now), now)


def _quiet_worker(job: JobController, now: float) -> Rank | None:
    """Return the job's only rank, if it is a worker that has gone quiet in what may be a task."""
    attempt = job.current
    for rank in job.ranks_of(attempt) if job.key.world_size == 1 else ():
        heartbeat, limits = rank.timers.heartbeat, rank.limits
        is_in_a_task = heartbeat.may_have_a_task or (rank.may_be_needed and not heartbeat.between_tasks)
        is_quiet = now - rank.timers.progress_at > min(limits.stall, limits.busy) / 8 or attempt.verdict is not None
        if rank.alive and is_in_a_task and is_quiet and rank.ancestors:
            return rank
    return None


def _set_pool_idle(job: JobController, worker: Rank, is_idle: bool, now: float) -> None:
    """Record whether the worker's pool is idle. If it is, judge again a job whose verdict was only observed."""
    if is_idle != (worker.pool_idle_since is not None):
        worker.pool_idle_since = now if is_idle else None
        job.update_settings()
    if is_idle and job.current.observed and not job.state.observe:
        job.judge_again()
