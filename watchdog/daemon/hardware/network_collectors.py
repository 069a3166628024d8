"""The node collectors of InfiniBand and RoCE ports, and of the node's IP addresses."""

import time
from collections.abc import Iterator

from msgspec.structs import replace

from collectors import fabric
from watchdog.core.hardware import Hardware, IbPort
from watchdog.core.health.ib_ports import IbPortHealth
from watchdog.daemon.base.tasks import in_thread
from watchdog.daemon.config.settings import Settings
from watchdog.daemon.hardware.node_collector import HardwareState, MetricSample, NodeCollector

_ADDRESSES_INTERVAL_S = 30  # Addresses seldom change, and are used only to explain a failed connection.


class InfinibandCollector(NodeCollector):
    """Reads the ports' states and counters from sysfs, and records their faults."""

    name = "infiniband"

    def __init__(self, settings: Settings, state: HardwareState) -> None:
        super().__init__(settings, state)
        self.enabled = bool(settings.infiniband)
        self._health = IbPortHealth(state.fault_log)
        self._ports: list[IbPort] = []
        self._read_at = 0.0

    async def collect(self) -> None:
        began = time.monotonic()
        self._ports = await in_thread(lambda: fabric.read_ports(self.settings.infiniband or ""))
        self._read_at = began
        self._health.update(self._ports, time.monotonic())

    def metrics(self, now: float) -> Iterator[MetricSample]:
        for port in self._ports:
            labels = {"link": port.name}
            if port.state:
                is_up = port.state == "active"
                yield MetricSample("meshdog_link_up", "Whether the InfiniBand or RoCE port is active.", is_up, labels)
            if port.rate_gbps is not None:
                rate = port.rate_gbps * 1e9 / 8
                yield MetricSample("meshdog_link_rate_bytes_per_second", "The port's speed.", rate, labels)
            for event, count in port.counters.items():
                with_event = labels | {"event": event}
                yield MetricSample("meshdog_link_events_total", "The port's errors and congestion.", count, with_event)

    def add_to_report(self, report: Hardware, now: float) -> Hardware:
        return replace(report, links=tuple(replace(port, age_s=now - self._read_at) for port in self._ports))


class AddressCollector(NodeCollector):
    """Reads the node's IP addresses, so that a report can name both ends of a failed connection."""

    name = "addresses"

    def __init__(self, settings: Settings, state: HardwareState) -> None:
        super().__init__(settings, state)
        self.interval_s = _ADDRESSES_INTERVAL_S
        self._addresses: list[tuple[str, str]] = []

    async def collect(self) -> None:
        self._addresses = await in_thread(fabric.read_addresses)

    def add_to_report(self, report: Hardware, now: float) -> Hardware:
        return replace(report, addresses=tuple(self._addresses))
