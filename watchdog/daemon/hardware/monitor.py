"""The list of node collectors, and the object through which the daemon runs them and reads their samples."""

import asyncio
import contextlib
import os

from watchdog.core.hardware import Hardware
from watchdog.daemon.base.tasks import until
from watchdog.daemon.config.settings import Settings
from watchdog.daemon.hardware.collector_runner import CollectorRunner
from watchdog.daemon.hardware.gpu_collectors import KernelLogCollector, NvmlCollector
from watchdog.daemon.hardware.network_collectors import AddressCollector, InfinibandCollector
from watchdog.daemon.hardware.node_collector import HardwareState, NodeCollector

NODE_COLLECTORS: list[type[NodeCollector]] = [
    NvmlCollector,
    KernelLogCollector,
    InfinibandCollector,
    AddressCollector,
]

_HOST_PID_NAMESPACE = 0xEFFFFFFC  # The kernel gives its first pid namespace this fixed inode.
_RELEASE_TIMEOUT_S = 5  # The NVML process exits as soon as its calls return, so a longer wait means a hung call.
_MAX_REPORTED_FAULTS = 16


class HardwareMonitor:
    """Runs this node's collectors, and reports their latest samples and faults."""

    def __init__(self, settings: Settings) -> None:
        self.state, self.collectors = HardwareState(), CollectorRunner(settings.collect_timeout)
        self.fault_log = self.state.fault_log
        self.node_collectors = [collector_class(settings, self.state) for collector_class in NODE_COLLECTORS]
        self.sees_host_pids = _sees_host_pids()
        self.fresh_s = 2 * settings.collect_interval + 1  # A GPU's reading stays usable if one collection is missed.
        self._nvml = next(collector for collector in self.node_collectors if isinstance(collector, NvmlCollector))
        self._reopen_timer: asyncio.TimerHandle | None = None

    async def run(self) -> None:
        await asyncio.gather(*map(self.collectors.run, self.node_collectors))

    async def close(self) -> None:
        await self._nvml.process.close(timeout_s=1)

    async def release_gpus(self, seconds: float) -> bool:
        """Keep NVML closed for `seconds`, because any client of NVML blocks a GPU reset. Return whether it closed."""
        if self._reopen_timer is not None:
            self._reopen_timer.cancel()
        self._reopen_timer = asyncio.get_running_loop().call_later(seconds, self.open_gpus)
        self._nvml.keep_closed = True
        self.collectors.wake(self._nvml.name)
        return await until(lambda: self._nvml.process.is_released or not self._nvml.enabled, _RELEASE_TIMEOUT_S)

    def open_gpus(self) -> None:
        """End a release that `release_gpus` began, if there is one."""
        if self._reopen_timer is not None:
            self._reopen_timer.cancel()
            self._reopen_timer, self._nvml.keep_closed = None, False
            self.collectors.wake(self._nvml.name)

    def report(self, now: float, brief: bool = False) -> Hardware:
        """Return the node's faults, samples and collector states. If `brief`, return only its two worst open faults."""
        faults = tuple(self.fault_log.faults(now)[:_MAX_REPORTED_FAULTS])
        if brief:
            return Hardware(tuple(fault for fault in faults if fault.warns)[:2])
        report = Hardware(faults, collectors=tuple(self.collectors.states.values()))
        for collector in self.node_collectors:
            report = collector.add_to_report(report, now)
        return report


def _sees_host_pids() -> bool:
    """Return whether the daemon is in the host's pid namespace, so that the driver's pids match its own."""
    with contextlib.suppress(OSError):
        return os.stat("/proc/self/ns/pid").st_ino == _HOST_PID_NAMESPACE
    return False
