"""Prometheus metrics of GPUs, links and the collectors themselves."""

import time
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from watchdog.core.hardware import Gpu, IbPort, is_healthy
from watchdog.core.health.gpus import THROTTLES, throttle_reasons
from watchdog.daemon.control.registry import Registry
from watchdog.daemon.hardware.monitor import HardwareMonitor

_GPU = ["gpu", "uuid"]
_GAUGES = {
    "utilization_ratio": "Share of the time in which a kernel ran.",
    "memory_utilization_ratio": "Share of the time in which its memory was read or written.",
    "memory_used_bytes": "Memory in use.",
    "memory_total_bytes": "All of its memory.",
    "power_watts": "Power draw.",
    "temperature_celsius": "Temperature of the die.",
    "remap_pending": "Whether memory waits for a reset to be remapped.",
    "remap_failed": "Whether remapping has ever failed.",
    "nvlinks_active": "NVLinks that are up.",
    "fabric_state": "Joining the NVLink fabric: 1 not started, 2 under way, 3 done.",
    "fabric_unhealthy": "Whether the NVLink fabric reports ill health.",
    "recovery_action": "NVML's code for the recovery that it needs, 0 for none.",
    "mig_enabled": "Whether it is split into MIG devices.",
}
_COUNTERS = {
    "ecc_corrected": "Memory errors that ECC corrected, since the driver was loaded.",
    "ecc_uncorrected": "Memory errors that ECC could not correct, since the driver was loaded.",
    "remapped_corrected": "Memory rows remapped after corrected errors.",
    "remapped_uncorrected": "Memory rows remapped after uncorrected errors.",
    "nvlink_errors": "Replays, recoveries, and bad or dropped packets on its active NVLinks.",
    "pcie_replays": "PCIe packets that were sent again.",
}


class HardwareMetrics(Collector):
    def __init__(self, monitor: HardwareMonitor, registry: Registry) -> None:
        self._monitor, self._registry = monitor, registry

    def collect(self) -> Iterator[Metric]:
        monitor, now = self._monitor, time.monotonic()
        gpus = monitor.gpus(now)
        families = (*self._collectors(), *self._gpus(gpus, now), *self._uses(gpus), *_links(monitor.links(now)))
        return (family for family in families if family.samples)

    def _collectors(self) -> Iterator[Metric]:
        success = GaugeMetricFamily("meshdog_collector_success", "Whether its last run worked.", labels=["collector"])
        took = GaugeMetricFamily("meshdog_collector_duration_seconds", "Of its last run.", labels=["collector"])
        for each in self._monitor.collectors.states.values():
            if each.state in ("ok", "failed", "hung"):
                success.add_metric([each.name], each.state == "ok")
                took.add_metric([each.name], each.duration_s)
        yield from (success, took)

    def _gpus(self, gpus: list[Gpu], now: float) -> Iterator[Metric]:
        """A reading that is not a value has no series."""
        for kind, names in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, meaning in names.items():
                family = kind(f"meshdog_gpu_{name}", meaning, labels=_GPU)
                for gpu in gpus:
                    if (value := gpu.value(name)) is not None:
                        family.add_metric([str(gpu.index), gpu.uuid], value)
                yield family
        healthy = GaugeMetricFamily("meshdog_gpu_healthy", "Whether no warning or fault is open for it.", labels=_GPU)
        age = GaugeMetricFamily("meshdog_gpu_reading_age_seconds", "Time since NVML last answered.", labels=_GPU)
        throttled = GaugeMetricFamily("meshdog_gpu_throttled", "Whether this slows it.", labels=[*_GPU, "reason"])
        faults = self._monitor.fault_log.faults(now)
        for gpu in gpus:
            labels = [str(gpu.index), gpu.uuid]
            healthy.add_metric(labels, is_healthy(gpu, faults))
            age.add_metric(labels, gpu.age_s)
            for reason in THROTTLES.values() if gpu.value("throttle_reasons") is not None else ():
                throttled.add_metric([*labels, reason.replace(" ", "_")], reason in throttle_reasons(gpu))
        yield from (healthy, age, throttled)

    def _uses(self, gpus: list[Gpu]) -> Iterator[Metric]:
        info = GaugeMetricFamily("meshdog_gpu_info", "Its model and PCI address.", labels=[*_GPU, "model", "pci"])
        watched = GaugeMetricFamily("meshdog_gpu_watched", "Whether a watched rank uses it.", labels=_GPU)
        ranks = (rank for job in self._registry.jobs.values() for rank in job.ranks.values() if rank.alive)
        used = {uuid for rank in ranks for uuid in rank.gpus.uuids}
        for gpu in gpus:
            info.add_metric([str(gpu.index), gpu.uuid, gpu.name, gpu.pci], 1)
            watched.add_metric([str(gpu.index), gpu.uuid], gpu.uuid in used)
        yield from (info, watched)


def _links(links: list[IbPort]) -> Iterator[Metric]:
    up = GaugeMetricFamily("meshdog_link_up", "Whether the InfiniBand or RoCE port is active.", labels=["link"])
    rate = GaugeMetricFamily("meshdog_link_rate_bytes_per_second", "The port's speed.", labels=["link"])
    events = CounterMetricFamily("meshdog_link_events", "Its errors and congestion.", labels=["link", "event"])
    for link in links:
        if link.state:
            up.add_metric([link.name], link.state == "active")
        if link.rate_gbps is not None:
            rate.add_metric([link.name], link.rate_gbps * 1e9 / 8)
        for name, count in link.counters.items():
            events.add_metric([link.name, name], count)
    yield from (up, rate, events)
