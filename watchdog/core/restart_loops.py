"""Restart loops: a job that is ended again and again in the same way."""

import math
from collections.abc import Iterable

from watchdog.daemon.alerts.alert import nodes_blamed
from watchdog.daemon.incidents.incident_files import Incident

TOLD_SINGLY = 2  # One retry is no loop.


def _run(incident: Incident) -> tuple[object, ...]:
    return incident.uid, incident.job, incident.scheduler_job


def _failure(incident: Incident) -> tuple[object, ...]:
    # Each broken node is news of its own. A bug may strike any rank.
    return incident.kind, incident.severity, nodes_blamed(incident) if incident.severity == "critical" else ()


def _chain(earlier: Iterable[Incident], until: float, window_s: float) -> list[Incident]:
    chain = []
    for each in sorted(earlier, key=lambda each: -each.time):
        if until - each.time > window_s:
            break
        chain.append(each)
        until = each.time
    return chain[::-1]


def _verdicts_before(incident: Incident, history: Iterable[Incident]) -> list[Incident]:
    others = (each for each in history if each.id not in (incident.id, *incident.aliases) and not each.is_warning)
    return [each for each in others if _run(each) == _run(incident) and each.time < incident.time]


def loop_of(verdict: Incident, history: Iterable[Incident], window_s: float) -> list[Incident]:
    """Oldest first, up to this one: the like verdicts that each came within the window of the one before."""
    alike = (each for each in _verdicts_before(verdict, history) if _failure(each) == _failure(verdict))
    return [*_chain(alike, verdict.time, window_s), verdict]


def held_s(loop: list[Incident], window_s: float) -> float:
    """How long its latest waits, so that there is one alert for each window of the loop."""
    if len(loop) <= TOLD_SINGLY:
        return 0
    lasted_s = loop[-1].time - loop[0].time
    return math.ceil(lasted_s / window_s) * window_s - lasted_s


def foretells_a_repeat(warning: Incident, history: Iterable[Incident], window_s: float) -> bool:
    """Each round of a loop of hangs begins with a `stall`."""
    if warning.kind != "stall":
        return False
    return len(_chain(_verdicts_before(warning, history), warning.time, window_s)) >= TOLD_SINGLY
