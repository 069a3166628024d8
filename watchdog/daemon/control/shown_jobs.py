"""Chooses the jobs that metrics and the overview show. A sweep can leave a thousand ended jobs, too many to list."""

from collections.abc import Iterable

from watchdog.core.grouping import group_by
from watchdog.daemon.base.low_priority import give_way
from watchdog.daemon.control.job_controller import JobController

MAX_ENDED_PER_USER = 32


def has_ended(job: JobController) -> bool:
    """Return whether the job has no live rank here, and either has a verdict or has no live rank anywhere."""
    current = job.current
    return not current.living() and (current in job.endings or not job.state.others_alive)


async def shown_jobs(jobs: Iterable[JobController]) -> list[JobController]:
    """Return, in their order, all running jobs and each user's MAX_ENDED_PER_USER most recently ended ones."""
    jobs, ended_at = list(jobs), {}
    for job in jobs:
        await give_way()
        if has_ended(job):
            ended_at[job] = _ended_at(job)
    ended = group_by(sorted(ended_at, key=ended_at.__getitem__), lambda job: job.key.uid)
    left_out = {job for own in ended.values() for job in own[:-MAX_ENDED_PER_USER]}
    return [job for job in jobs if job not in left_out]


def _ended_at(job: JobController) -> float:
    if (ending := job.endings.get(job.current)) is not None:
        return ending.began
    return max((rank.timers.progress_at for rank in job.ranks.values()), default=0)
