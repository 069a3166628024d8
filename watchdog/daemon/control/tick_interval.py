"""How often the daemon looks at its jobs. Waking up is most of what a healthy job costs it."""

from collections.abc import Collection

from watchdog.core.mesh.failure_detector import PROBE_INTERVAL_S
from watchdog.daemon.control.job_controller import JobController
from watchdog.daemon.ranks.rank import Rank

TICK_S = 0.1
_CALM_TICK_S = PROBE_INTERVAL_S
_PATIENT_S = 5  # Beside a shorter timeout, a slow tick would count.
_MOVED_WITHIN_S = 1.5 * _CALM_TICK_S


def _is_calm(job: JobController, now: float) -> bool:
    """Every rank here moves, every node answers, and nothing could end the job soon."""
    gossip = job.gossip
    if job.current.verdict or job.state.incomplete or gossip.detector.is_uneasy or job.shortest_s() < _PATIENT_S:
        return False
    return bool(job.ranks) and all(_trains(rank, now) for rank in job.ranks.values())


def _trains(rank: Rank, now: float) -> bool:
    settled = rank.tells_its_exit and rank.timers.step_s > 0 and rank.assignment.origin is None
    return settled and now - rank.timers.moved_at < _MOVED_WITHIN_S


def next_tick_s(jobs: Collection[JobController], now: float) -> float:
    """The jobs are told, so that they do not take a slow tick for a stall of the daemon."""
    rest_s = _CALM_TICK_S if jobs and all(_is_calm(job, now) for job in jobs) else TICK_S
    for job in jobs:
        job.slack_s = rest_s - TICK_S
    return rest_s
