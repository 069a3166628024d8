"""This node's GPUs, kernel log and links: the latest samples, and what is wrong."""

import asyncio
import contextlib
import math
import os
import time
from functools import partial

from msgspec.structs import replace

from collectors import fabric
from collectors.kernel_log import KernelLog
from collectors.nvml import Nvml
from watchdog.core.hardware import Absent, CollectorState, Fault, Gpu, Hardware, IbPort, Severity, XidEvent
from watchdog.core.health.fault_log import FaultLog
from watchdog.core.health.gpus import SILENT_ADVICE, GpuHealth
from watchdog.core.health.ib_ports import IbPortHealth
from watchdog.daemon.base.tasks import in_thread, until
from watchdog.daemon.config.settings import Settings
from watchdog.daemon.hardware.collector_runner import CollectorRunner

_HOST_PID_NAMESPACE = 0xEFFFFFFC
_KERNEL_LOG_S, _ADDRESSES_S = 0.5, 30
_START_PATIENCE = 3  # Without persistence mode, NVML's start wakes every GPU in turn.
_RENEW_S = 600
_RELEASE_S = 5
_MAX_CONCERNS_TOLD = 16


class HardwareMonitor:
    def __init__(self, settings: Settings) -> None:
        self.collectors, self.fault_log = CollectorRunner(), FaultLog()
        self.health = GpuHealth(self.fault_log)
        self.latest: dict[int, Gpu] = {}
        self.read_at: dict[int, float] = {}
        self.sees_host_pids = _sees_host_pids()
        self.timeout_s = settings.collect_timeout
        self.fresh_s = 2 * settings.collect_interval + 1
        self._settings = settings
        self._nvml = Nvml(self._take_gpu, self._take_xid)
        self._well_at = time.monotonic()
        self._released: asyncio.TimerHandle | None = None  # It opens the GPUs again.
        self._link_health = IbPortHealth(self.fault_log)
        self._links: tuple[list[IbPort], float] = ([], 0)
        self._addresses: list[tuple[str, str]] = []

    async def run(self) -> None:
        settings, interval_s = self._settings, self._settings.collect_interval
        kernel_log = KernelLog(settings.kernel_log or "")
        sources = (
            ("nvml", settings.nvml, self._read_nvml, interval_s),
            ("kernel_log", settings.kernel_log, partial(self._read_log, kernel_log), min(interval_s, _KERNEL_LOG_S)),
            ("infiniband", settings.infiniband, self._read_links, interval_s),
            ("addresses", True, self._read_addresses, _ADDRESSES_S),
        )
        for name in (name for name, wanted, _, _ in sources if not wanted):
            self.collectors.note(CollectorState(name, "off"))
        shortcuts = {"kernel_log": kernel_log.is_drained}
        await asyncio.gather(
            *(
                self.collectors.run(name, read, every_s, self.timeout_s, shortcuts.get(name, lambda: False))
                for name, wanted, read, every_s in sources
                if wanted
            )
        )

    async def close(self) -> None:
        await self._nvml.close(1)

    async def release_gpus(self, seconds: float) -> bool:
        """Keep NVML closed for a while, since any client of it blocks a reset. Returns whether it has closed."""
        if self._released is not None:
            self._released.cancel()
        self._released = asyncio.get_running_loop().call_later(seconds, self.open_gpus)
        self.collectors.wake("nvml")
        return await until(lambda: self._nvml.is_released or not self._settings.nvml, _RELEASE_S)

    def open_gpus(self) -> None:
        if self._released is not None:
            self._released.cancel()
            self._released = None
            self.collectors.wake("nvml")

    async def _read_nvml(self) -> None:
        if self._released is not None:
            self._nvml.release()
            raise Absent("the GPUs are released for a while, by `meshdog release-gpus`")
        try:
            await self._nvml.read(min(self.timeout_s, self._settings.collect_interval))
        finally:
            self._note_silence(time.monotonic())
        while not self.latest and 0 < self._nvml.overdue_s(time.monotonic()) < self.timeout_s * _START_PATIENCE:
            await self._nvml.read(self._settings.collect_interval)
        now = time.monotonic()
        overdue_s = self._note_silence(now)
        failing = any(each.state == "failed" for gpu in self.latest.values() for each in gpu.readings.values())
        if not (overdue_s or failing):
            self._well_at = now
        elif now - self._well_at > _RENEW_S:  # Only a new process sees a GPU that has been reset.
            self._well_at = now
            self._nvml.retire()
        if overdue_s >= self.timeout_s:
            raise TimeoutError("a call into NVML has not returned")

    def _note_silence(self, now: float) -> float:
        gpus, overdue_s = self.gpus(now), self._nvml.overdue_s(now)
        for gpu in gpus:
            if gpu.is_stale:
                self.health.read(gpu, now)
        unstarted = not gpus and overdue_s >= self.timeout_s * _START_PATIENCE
        silence = Fault("gpu", Severity.SILENCE, "NVML hangs as it starts", SILENT_ADVICE) if unstarted else None
        self.fault_log.holds("nvml", silence, -math.inf, now)
        return overdue_s

    def _take_gpu(self, gpu: Gpu) -> None:
        now = time.monotonic()
        self.latest[gpu.index], self.read_at[gpu.index] = gpu, now - gpu.age_s
        self.health.read(gpu, now)

    def _take_xid(self, event: XidEvent) -> None:
        self.health.hear(event, list(self.latest.values()), time.monotonic())

    async def _read_log(self, kernel_log: KernelLog) -> None:
        for event in await in_thread(kernel_log.read):
            self._take_xid(event)

    async def _read_links(self) -> None:
        began = time.monotonic()
        links = await in_thread(partial(fabric.read_links, self._settings.infiniband or ""))
        self._links = (links, began)
        self._link_health.read(links, time.monotonic())

    async def _read_addresses(self) -> None:
        self._addresses = await in_thread(fabric.read_addresses)

    def gpus(self, now: float) -> list[Gpu]:
        """Without those that a device cgroup hides from this daemon."""
        found = self._nvml.gpus(now, self.timeout_s)
        return [gpu for gpu in found if gpu.uuid or any(each.state != "unsupported" for each in gpu.readings.values())]

    def links(self, now: float) -> list[IbPort]:
        return [replace(link, age_s=now - self._links[1]) for link in self._links[0]]

    def report(self, now: float, brief: bool = False) -> Hardware:
        faults = tuple(self.fault_log.faults(now)[:_MAX_CONCERNS_TOLD])
        if brief:
            return Hardware(tuple(each for each in faults if each.warns)[:2])
        states = tuple(self.collectors.states.values())
        return Hardware(faults, tuple(self.gpus(now)), tuple(self.links(now)), tuple(self._addresses), states)


def _sees_host_pids() -> bool:
    with contextlib.suppress(OSError):
        return os.stat("/proc/self/ns/pid").st_ino == _HOST_PID_NAMESPACE
    return False
