"""Prometheus metrics of the daemon itself, and the list of all that a scrape reads."""

import importlib.metadata
from collections.abc import Iterator

from prometheus_client import ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from watchdog.core.fmt import printable
from watchdog.daemon.alerts.outbox import Outbox
from watchdog.daemon.config.reload import Reloader
from watchdog.daemon.control.registry import Registry
from watchdog.daemon.incidents.store import Store
from watchdog.daemon.metrics.alerts import AlertMetrics
from watchdog.daemon.metrics.hardware import HardwareMetrics
from watchdog.daemon.metrics.incidents import IncidentMetrics
from watchdog.daemon.metrics.jobs import JobMetrics
from watchdog.daemon.metrics.scrapes import Scrapes
from watchdog.daemon.metrics.stall_time import StallTime
from watchdog.daemon.net.mesh_transport import MeshTransport
from watchdog.daemon.runs.job_reports import JobReports
from watchdog.daemon.runs.run_log import RunLog

_DROP_REASONS = ("malformed", "key", "version", "oversized", "replay", "stale", "no_job", "busy")


class _NodeMetrics(Collector):
    """Exports the daemon's own counters, the node's total stall time, and whether the last reload worked."""

    def __init__(self, registry: Registry, mesh: MeshTransport, stall_time: StallTime, reloader: Reloader) -> None:
        self._registry, self._mesh, self._stall_time, self._reloader = registry, mesh, stall_time, reloader
        # Read the version now, because an upgrade replaces the package's files while the daemon runs.
        self._info = [printable(registry.host.node), _version()]

    def collect(self) -> Iterator[Metric]:
        registry, lost, reloaded = self._registry, self._stall_time.node.total, self._reloader.succeeded
        info = GaugeMetricFamily("meshdog_node_info", "Node name and meshdog version.", labels=["node_name", "version"])
        info.add_metric(self._info, 1)
        yield info
        yield CounterMetricFamily("meshdog_ticks", "Completed passes of the main loop.", self._stall_time.ticks)
        yield GaugeMetricFamily("meshdog_jobs", "Jobs known to this node.", len(registry.jobs))
        yield GaugeMetricFamily("meshdog_jobs_failing", "Jobs whose last tick failed.", len(registry.failing_since))
        yield CounterMetricFamily("meshdog_internal_errors", "Errors in the main loop.", registry.internal_errors)
        yield CounterMetricFamily("meshdog_stall_gpu_seconds", "GPU time lost to stalls on this node.", lost.gpu_s)
        yield CounterMetricFamily("meshdog_stall_rank_seconds", "Rank time lost to stalls on this node.", lost.rank_s)
        yield GaugeMetricFamily("meshdog_config_reload_success", "Whether the last reload worked.", reloaded)
        dropped = CounterMetricFamily("meshdog_mesh_dropped", "Mesh messages that were rejected.", labels=["reason"])
        for reason in dict.fromkeys([*_DROP_REASONS, *self._mesh.dropped]):
            dropped.add_metric([reason], self._mesh.dropped[reason])
        yield dropped


def _version() -> str:
    try:
        return importlib.metadata.version("meshdog")
    except importlib.metadata.PackageNotFoundError:
        return ""


def build_scrapes(
    registry: Registry,
    mesh: MeshTransport,
    store: Store,
    stall_time: StallTime,
    reloader: Reloader,
    runs: RunLog,
    outbox: Outbox,
) -> Scrapes:
    """Return the metrics of the node, its jobs, incidents, hardware, this process and the alerts."""
    node, jobs = _NodeMetrics(registry, mesh, stall_time, reloader), JobMetrics(registry, stall_time, JobReports(runs))
    incidents, hardware = IncidentMetrics(registry, store), HardwareMetrics(registry.host.hardware, registry)
    return Scrapes(node, jobs, [incidents, hardware, ProcessCollector(registry=None), AlertMetrics(outbox)])
