"""Chooses the jobs to tick. A sweep can leave thousands that have ended, and ticking all would delay those that run.

Such jobs take turns, and are dormant in between. A dormant job still handles every message at once.
"""

from collections.abc import Collection, Container
from itertools import islice

from watchdog.daemon.control.job_controller import JobController

TURNS_PER_TICK = 24  # These take a few milliseconds. Unless more jobs than this have ended, none is ever dormant.


class DormantJobs:
    """The order in which the jobs that have ended are ticked."""

    def __init__(self) -> None:
        self._waiting: dict[JobController, None] = {}  # The longest wait first.

    def begin_tick(self, jobs: Collection[JobController], failing: Container[JobController], now: float) -> None:
        """Set each job's `is_dormant` for this tick. A job whose last tick has failed is tried again at once."""
        for job in jobs:
            if not job.is_dormant and job.has_settled(now) and job not in failing:
                job.is_dormant, self._waiting[job] = True, None
        for job in list(islice(self._waiting, TURNS_PER_TICK)):
            job.is_dormant = False
            del self._waiting[job]
        for job in self._waiting:
            if job.is_dormant:
                job.skip_tick(now)

    def remove(self, job: JobController) -> None:
        self._waiting.pop(job, None)
