"""Detects restart loops, in which a job is ended again and again in the same way, so that alerts can be grouped."""

import math
from collections.abc import Iterable

from watchdog.core.incident import Incident

_SENT_AT_ONCE = 2  # This many verdicts are alerted without delay, because a single retry is not yet a loop.


def loop_of(verdict: Incident, history: Iterable[Incident], window_s: float) -> list[Incident]:
    """Return `verdict` and the job's similar verdicts before it, oldest first, with no gap over `window_s`."""
    alike = (earlier for earlier in _verdicts_before(verdict, history) if _failure(earlier) == _failure(verdict))
    return [*_chain(alike, verdict.time, window_s), verdict]


def delay_s(loop: list[Incident], window_s: float) -> float:
    """Return how long to delay the alert for the loop's latest verdict, so that each window has one alert."""
    if len(loop) <= _SENT_AT_ONCE:
        return 0
    lasted_s = loop[-1].time - loop[0].time
    return math.ceil(lasted_s / window_s) * window_s - lasted_s


def is_stall_in_loop(warning: Incident, history: Iterable[Incident], window_s: float) -> bool:
    """Return whether this is a `stall` warning of a job in a restart loop, where every hang causes one."""
    if warning.kind != "stall":
        return False
    return len(_chain(_verdicts_before(warning, history), warning.time, window_s)) >= _SENT_AT_ONCE


def _job(incident: Incident) -> tuple[object, ...]:
    return incident.uid, incident.distinct_job, incident.scheduler_job


def _failure(incident: Incident) -> tuple[object, ...]:
    """Return what a loop's verdicts share. Each broken node needs its own alert, but a bug may hit any rank."""
    return incident.kind, incident.severity, incident.blamed_nodes if incident.severity == "critical" else ()


def _verdicts_before(incident: Incident, history: Iterable[Incident]) -> list[Incident]:
    """Return the earlier verdicts of the incident's job."""
    others = (other for other in history if other.id not in (incident.id, *incident.aliases) and not other.is_warning)
    return [other for other in others if _job(other) == _job(incident) and other.time < incident.time]


def _chain(incidents: Iterable[Incident], until: float, window_s: float) -> list[Incident]:
    """Return the incidents that lead up to the time `until` with no gap longer than `window_s`, oldest first."""
    chain = []
    for incident in sorted(incidents, key=lambda incident: -incident.time):
        if until - incident.time > window_s:
            break
        chain.append(incident)
        until = incident.time
    return chain[::-1]
