"""Prometheus metrics. A scrape reads what the loop has already collected."""

import importlib.metadata
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from watchdog.core.fmt import printable
from watchdog.daemon.config.reload import Reloader
from watchdog.daemon.control.registry import Roster
from watchdog.daemon.hardware.monitor import Monitor
from watchdog.daemon.incidents.store import Store
from watchdog.daemon.metrics.hardware import HardwareMetrics
from watchdog.daemon.metrics.incidents import IncidentMetrics
from watchdog.daemon.metrics.jobs import JobMetrics
from watchdog.daemon.metrics.stall_time import Losses
from watchdog.daemon.net.mesh_transport import Mesh

_DROP_REASONS = ("malformed", "key", "version", "oversized", "replay", "stale", "no_job", "busy")


class _NodeMetrics(Collector):
    def __init__(self, roster: Roster, mesh: Mesh, losses: Losses) -> None:
        self._roster, self._mesh, self._losses = roster, mesh, losses
        self._info = [printable(roster.host.node), _version()]  # Now: an upgrade changes the files under a daemon.

    def collect(self) -> Iterator[Metric]:
        info = GaugeMetricFamily(
            "meshdog_node_info", "Its name, and meshdog's version.", labels=["node_name", "version"]
        )
        info.add_metric(self._info, 1)
        yield info
        losses = self._losses
        yield CounterMetricFamily("meshdog_ticks", "Whole passes of the loop that judges.", losses.ticks)
        yield GaugeMetricFamily("meshdog_jobs", "Jobs known to this node.", len(self._roster.jobs))
        roster = self._roster
        yield GaugeMetricFamily(
            "meshdog_jobs_failing", "Jobs whose last tick raised an error.", len(roster.failing_since)
        )
        yield CounterMetricFamily("meshdog_internal_errors", "Errors in the loop that judges.", roster.internal_errors)
        yield CounterMetricFamily("meshdog_stall_gpu_seconds", "GPU time lost to stalls here.", losses.total.gpu_s)
        yield CounterMetricFamily("meshdog_stall_rank_seconds", "Ranks' time lost to stalls here.", losses.total.rank_s)
        dropped = CounterMetricFamily("meshdog_mesh_dropped", "Mesh messages that were refused.", labels=["reason"])
        for reason in dict.fromkeys([*_DROP_REASONS, *self._mesh.dropped]):
            dropped.add_metric([reason], self._mesh.dropped[reason])
        yield dropped


class ReloadMetrics(Collector):
    def __init__(self, reloader: Reloader) -> None:
        self._reloader = reloader

    def collect(self) -> Iterator[Metric]:
        worked = self._reloader.succeeded
        yield GaugeMetricFamily("meshdog_config_reload_success", "Whether the last reload worked.", worked)


def _version() -> str:
    try:
        return importlib.metadata.version("meshdog")
    except importlib.metadata.PackageNotFoundError:
        return ""


def build_registry(
    roster: Roster, mesh: Mesh, store: Store, hardware: Monitor, losses: Losses | None = None
) -> CollectorRegistry:
    registry, losses = CollectorRegistry(), losses or Losses()
    registry.register(_NodeMetrics(roster, mesh, losses))
    registry.register(JobMetrics(roster, losses))
    registry.register(IncidentMetrics(roster, store))
    registry.register(HardwareMetrics(hardware, roster))
    ProcessCollector(registry=registry)
    return registry
