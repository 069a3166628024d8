"""Chooses the time between ticks. Waking up is most of the CPU that a healthy job costs the daemon."""

from collections.abc import Collection

from watchdog.common import shm_layout
from watchdog.core.mesh.failure_detector import PROBE_INTERVAL_S
from watchdog.core.progress.rank_timers import SHORT_TIMEOUT_S
from watchdog.daemon.control.job_controller import JobController
from watchdog.daemon.ranks.rank import Rank

TICK_S = shm_layout.TICK_S  # A faster tick than the hook's would learn nothing more.
_CALM_TICK_S = PROBE_INTERVAL_S  # The slowest tick that still sends the failure detector's probes on time.
_MOVED_WITHIN_S = 1.5 * _CALM_TICK_S  # A rank that makes progress has done so since the last slow tick.


def _is_calm(job: JobController, now: float) -> bool:
    """Return whether every rank here steps as usual, every node answers, and no timeout is short."""
    misses_a_node = job.state.incomplete or job.gossip.detector.is_retrying
    if job.current.verdict or misses_a_node or job.shortest_s() < SHORT_TIMEOUT_S:
        return False
    return bool(job.ranks) and all(_trains(rank, now) for rank in job.ranks.values())


def _trains(rank: Rank, now: float) -> bool:
    """Return whether the rank steps steadily, was not carried over from an earlier attempt, and needs no polling."""
    timers = rank.timers
    settled = rank.has_pidfd and timers.step_s > 0 and rank.assignment.origin is None
    return settled and (now - timers.moved_at < _MOVED_WITHIN_S or timers.is_in_usual_gap(rank.limits, now))


def next_tick_s(jobs: Collection[JobController], now: float) -> float:
    """Return the time until the next tick. Set each job's `slack_s`, so that a slow tick is not taken for a freeze."""
    rest_s = _CALM_TICK_S if jobs and all(_is_calm(job, now) for job in jobs) else TICK_S
    for job in jobs:
        job.slack_s = rest_s - TICK_S
    return rest_s
