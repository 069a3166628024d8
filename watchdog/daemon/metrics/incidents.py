"""Prometheus metrics of incidents. Each recent one has a series with its id, so that a fleet can count it once."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from watchdog.core import fmt
from watchdog.core.failures import FaultOf
from watchdog.core.incident import Incident
from watchdog.core.states import Action
from watchdog.core.verdicts import CHECK_KINDS, KIND_NAMES, SAVE_WARNING, SETTLE_S, Trait, kinds_with
from watchdog.daemon.control.registry import Registry
from watchdog.daemon.incidents.store import Store
from watchdog.daemon.metrics.jobs import key_of

SHOWN_S = 600  # Many scrape intervals, so that Prometheus sees each incident even if it misses some scrapes.
MAX_SHOWN = 32  # At most this many recent verdicts have a series, and as many warnings.
_MAX_BLAMED = 8
_WARNINGS = (*kinds_with(Trait.JOB_WARNING | Trait.HARDWARE_WARNING), SAVE_WARNING)
_COUNTED = [
    (kind, action.value) for kind in KIND_NAMES for action in Action if (action is Action.WARNED) == (kind in _WARNINGS)
] + [(kind, Action.WARNED.value) for kind in CHECK_KINDS]  # With `end_on` they are verdicts, and otherwise warnings.
_LABELS = ["id", "job_name", "job_key", "kind", "action", "severity", "culprit"]
_BLAMED_LABELS = ["id", "job_key", "kind", "culprit_node"]


@dataclass
class _Recent:
    """An incident that has a series, and when this daemon first recorded it."""

    incident: Incident
    job_key: str
    seen_at: float


class IncidentMetrics(Collector):
    """Exports the counts of incidents, and a series for each recent one."""

    def __init__(self, registry: Registry, store: Store) -> None:
        self._registry, self._store = registry, store
        self._verdicts: dict[str, _Recent] = {}
        self._warnings: dict[str, _Recent] = {}
        store.listeners.append(self._record)

    def _record(self, incident: Incident) -> None:
        recent = self._warnings if incident.is_warning else self._verdicts
        renamed = [recent.pop(alias) for alias in incident.aliases if alias in recent]
        before = recent.get(incident.id) or next(iter(renamed), None)
        if before is not None:
            recent[incident.id] = _Recent(incident, before.job_key, before.seen_at)
        elif incident.closed is None:  # Otherwise it is the end of an old warning, which gets no new series.
            recent[incident.id] = _Recent(incident, self._job_key(incident), time.monotonic())
        if len(recent) > MAX_SHOWN:
            del recent[next(iter(recent))]

    def _job_key(self, incident: Incident) -> str:
        """Return the `job_key` label. Call this as the incident is recorded: the job may be gone by the scrape."""
        wanted = (incident.distinct_job, incident.uid)
        jobs = [job for key, job in self._registry.jobs.items() if (job.address or job.name, key.uid) == wanted]
        own = [job for job in jobs if incident.id in job.warnings.ids or job.state.attempts.find(incident.id)]
        own += [job for job in jobs if incident in job.saves.warnings or incident.id in job.checks.warnings.ids]
        return key_of((own or jobs)[0]) if jobs else ""

    def collect(self) -> Iterator[Metric]:
        counts = CounterMetricFamily("meshdog_incidents", "Incidents on this node.", labels=["kind", "action"])
        for labels in dict.fromkeys([*_COUNTED, *self._store.counts]):
            counts.add_metric(labels, self._store.counts[labels])
        yield counts
        yield GaugeMetricFamily("meshdog_incidents_unsaved", "Incidents not yet saved.", self._store.unsaved)
        yield from self._recent(time.monotonic())

    def _recent(self, now: float) -> Iterator[Metric]:
        times = GaugeMetricFamily("meshdog_incident_timestamp_seconds", "When a recent incident began.", labels=_LABELS)
        blamed_help = "A node that a recent verdict blames."
        blamed = GaugeMetricFamily("meshdog_incident_culprit_info", blamed_help, labels=_BLAMED_LABELS)
        fault_help = "1 if a recent verdict is the fault of this node, and 0 if its culprit only ran there."
        at_fault = GaugeMetricFamily("meshdog_incident_node_at_fault", fault_help, labels=_BLAMED_LABELS)
        # A series cannot be corrected, so a verdict appears only after its id, kind and culprits have settled.
        settled = (recent for recent in self._verdicts.values() if now - recent.seen_at >= SETTLE_S)
        for recent in (recent for recent in (*settled, *self._warnings.values()) if now - recent.seen_at < SHOWN_S):
            incident = recent.incident
            nodes = sorted({fmt.printable(culprit.node, 200) for culprit in incident.culprits if culprit.node})
            labels = (incident.kind, incident.action, incident.severity, _culprit_label(incident, nodes))
            times.add_metric([incident.id, fmt.printable(incident.job), recent.job_key, *labels], incident.time)
            for node in nodes[:_MAX_BLAMED] if not incident.is_warning else ():
                blamed.add_metric(names := [incident.id, recent.job_key, incident.kind, node], 1)
                at_fault.add_metric(names, incident.fault_of == FaultOf.NODE)
        yield from (times, blamed, at_fault)


def _culprit_label(incident: Incident, nodes: list[str]) -> str:
    if not incident.culprits:
        return "none"
    return fmt.ranks(culprit.rank for culprit in incident.culprits) + (f" on {fmt.names(nodes, 3)}" if nodes else "")
