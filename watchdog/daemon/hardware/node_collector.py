"""The interface of a node collector. To add one, subclass `NodeCollector` and list it in `monitor.NODE_COLLECTORS`."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

from watchdog.core.hardware import Gpu, Hardware, XidEvent
from watchdog.core.health.fault_log import FaultLog
from watchdog.core.health.gpus import GpuHealth
from watchdog.daemon.config.settings import Settings


class MetricSample(NamedTuple):
    """One value of a Prometheus metric. It is plain data, so that prometheus_client is imported only if HTTP is on."""

    name: str  # A counter's name ends in `_total`. Any other metric is a gauge.
    help: str
    value: float
    labels: dict[str, str] = {}  # noqa: RUF012


class HardwareState:
    """What the node collectors share with each other and with the rest of the daemon."""

    def __init__(self) -> None:
        self.fault_log = FaultLog()
        self.gpu_health = GpuHealth(self.fault_log)
        self.gpus: dict[int, Gpu] = {}  # Each GPU's last answer from NVML, by index, however old.
        self.first_gpus: dict[int, Gpu] = {}  # Each GPU's first answer. For a sidecar, that is from before its job.
        self.gpu_read_at: dict[int, float] = {}

    def record_xid(self, event: XidEvent) -> None:
        self.gpu_health.record_xid(event, list(self.gpus.values()), time.monotonic())


class NodeCollector(ABC):
    """Reads one source of facts about the node at an interval, and keeps the latest sample.

    `CollectorRunner` applies the timeout, retries failures, and records the state that `meshdog status`,
    `meshdog doctor` and the metric `meshdog_collector_success` show.
    """

    name: str

    def __init__(self, settings: Settings, state: HardwareState) -> None:
        """A subclass may change `enabled` and `interval_s` after calling this."""
        self.settings, self.state = settings, state
        self.enabled, self.interval_s = True, settings.collect_interval

    @abstractmethod
    async def collect(self) -> None:
        """Take one sample. Raise `Absent` if the node has no such source.

        This runs on the daemon's event loop, so pass any call that may block to `in_thread`.
        """

    def has_nothing_new(self) -> bool:
        """Return whether the next `collect` can be skipped. This must not block."""
        return False

    def metrics(self, now: float) -> Iterable[MetricSample]:
        """Return the latest sample's metrics. Every scrape calls this, even before the first sample, so do no I/O."""
        return ()

    def add_to_report(self, report: Hardware, now: float) -> Hardware:
        """Return the node's report, which its peers and the judge receive, with the latest sample added."""
        return report
