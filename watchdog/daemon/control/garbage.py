"""Keeps Python's full garbage collections short. One visits every object, and a job has about 400.

While there are many jobs, full collections are put off. The jobs that are forgotten meanwhile are emptied, which breaks
their reference cycles, so that they are freed without one.
"""

import gc
import sys
from collections import deque

from watchdog.daemon.control.job_controller import JobController

MANY_JOBS = 48  # A collection of more would take over 20 ms.
# At least a minute, even if the daemon is frozen meanwhile. A request that was under way may use a forgotten job.
EMPTY_AFTER_TICKS = 600
_EMPTIED_PER_TICK = 24  # Freeing these takes a few milliseconds.
# Collections begin again if Python has more memory blocks than this: twice what each job needs, and 60 MB to spare.
_BLOCKS_PER_JOB, _OTHER_BLOCKS = 2000, 1_250_000
_NEVER = 2**30


class Garbage:
    """Decides at each tick whether Python may run a full collection, and frees forgotten jobs."""

    def __init__(self) -> None:
        self.empties_jobs = False  # A sidecar must not: it keeps the job of its latest verdict.
        self._forgotten: deque[tuple[int, JobController]] = deque()  # Each with the tick at which to empty it.
        self._ticks = 0
        self._usual_thresholds, self._is_putting_off = gc.get_threshold(), False

    def add(self, job: JobController) -> None:
        """Take a job that has been forgotten."""
        if self.empties_jobs and self._is_putting_off:
            self._forgotten.append((self._ticks + EMPTY_AFTER_TICKS, job))

    def tick(self, known_jobs: int) -> None:
        self._ticks += 1
        for _ in range(_EMPTIED_PER_TICK):
            if not self._forgotten or self._ticks < self._forgotten[0][0]:
                break
            self._forgotten.popleft()[1].empty()
        jobs = known_jobs + len(self._forgotten)
        # Python counts no blocks under PYTHONMALLOC=malloc, so growth would go unseen.
        puts_off = jobs > MANY_JOBS and 0 < sys.getallocatedblocks() < _OTHER_BLOCKS + jobs * _BLOCKS_PER_JOB
        if puts_off != self._is_putting_off:
            young, middle, full = self._usual_thresholds
            gc.set_threshold(young, middle, _NEVER if puts_off else full)
            self._is_putting_off = puts_off
