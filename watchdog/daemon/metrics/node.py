"""Prometheus metrics. A scrape reads what the loop has already collected."""

import importlib.metadata
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from watchdog.core.fmt import printable
from watchdog.daemon.config.reload import Reloader
from watchdog.daemon.control.registry import Registry
from watchdog.daemon.hardware.monitor import HardwareMonitor
from watchdog.daemon.incidents.store import Store
from watchdog.daemon.metrics.hardware import HardwareMetrics
from watchdog.daemon.metrics.incidents import IncidentMetrics
from watchdog.daemon.metrics.jobs import JobMetrics
from watchdog.daemon.metrics.stall_time import StallTime
from watchdog.daemon.net.mesh_transport import MeshTransport

_DROP_REASONS = ("malformed", "key", "version", "oversized", "replay", "stale", "no_job", "busy")


class _NodeMetrics(Collector):
    def __init__(self, registry: Registry, mesh: MeshTransport, losses: StallTime) -> None:
        self._registry, self._mesh, self._losses = registry, mesh, losses
        self._info = [printable(registry.host.node), _version()]  # Now: an upgrade changes the files under a daemon.

    def collect(self) -> Iterator[Metric]:
        info = GaugeMetricFamily(
            "meshdog_node_info", "Its name, and meshdog's version.", labels=["node_name", "version"]
        )
        info.add_metric(self._info, 1)
        yield info
        losses = self._losses
        yield CounterMetricFamily("meshdog_ticks", "Whole passes of the loop that judges.", losses.ticks)
        yield GaugeMetricFamily("meshdog_jobs", "Jobs known to this node.", len(self._registry.jobs))
        registry = self._registry
        yield GaugeMetricFamily(
            "meshdog_jobs_failing", "Jobs whose last tick raised an error.", len(registry.failing_since)
        )
        yield CounterMetricFamily(
            "meshdog_internal_errors", "Errors in the loop that judges.", registry.internal_errors
        )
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
    registry: Registry, mesh: MeshTransport, store: Store, hardware: HardwareMonitor, losses: StallTime | None = None
) -> CollectorRegistry:
    metric_registry, losses = CollectorRegistry(), losses or StallTime()
    metric_registry.register(_NodeMetrics(registry, mesh, losses))
    metric_registry.register(JobMetrics(registry, losses))
    metric_registry.register(IncidentMetrics(registry, store))
    metric_registry.register(HardwareMetrics(hardware, registry))
    ProcessCollector(registry=metric_registry)
    return metric_registry
