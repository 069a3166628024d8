"""Finds faults of a node's GPUs in NVML's readings and in Xids."""

import math
from collections import deque
from collections.abc import Iterator, Sequence

from watchdog.core.hardware import SLOW_EVERY, Fault, FaultSeverity, Gpu, XidEvent
from watchdog.core.health import xids
from watchdog.core.health.fault_log import FaultLog

POWER_CAP = "power cap"  # Normal under load, so it raises no warning.
THROTTLES = {
    0x4: POWER_CAP,
    0x8: "hardware slowdown",
    0x20: "software thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}
_THROTTLED_S = 60  # A GPU counts as throttled for this long, because throttling comes and goes between readings.
_EVENT_OPEN_S = 600  # An event has no end of its own. Repeats within this time make one warning.
_SAME_EVENT_S = 5  # NVML and the kernel log are read separately, so one Xid arrives twice, a little apart.
_FABRIC_ADVICE = "Check nvidia-fabricmanager and its log on that node."
_IMEX_ADVICE = "Check the nvidia-imex service on its NVLink domain."
# The fault to record if an error counter rises between two readings.
_RISES = {
    "ecc_uncorrected": (FaultSeverity.DOUBT, "has new memory errors that ECC could not correct", xids.RESET),
    "nvlink_errors": (FaultSeverity.WARNING, "has new NVLink errors", xids.WATCH),
    "pcie_replays": (FaultSeverity.WARNING, "has had to repeat many PCIe packets", xids.WATCH),
}
_LEAST_RISE = {"pcie_replays": 100, "nvlink_errors": 10}  # Smaller rises are normal on a healthy link.
# The fault to record for each of NVML's recovery actions.
_RECOVERIES = {
    1: (FaultSeverity.DOUBT, "needs a reset", xids.RESET),
    2: (FaultSeverity.DOUBT, "needs its node rebooted", xids.REBOOT),
    3: (FaultSeverity.WARNING, "needs its peer-to-peer traffic drained", xids.RESET_WHEN_FREE),
    4: (FaultSeverity.WARNING, "needs draining and a reset", xids.RESET_WHEN_FREE),
    5: (FaultSeverity.WARNING, "needs its IMEX domain recovered", _IMEX_ADVICE),
    6: (FaultSeverity.DOUBT, "needs a bus reset", xids.REBOOT),
    7: (FaultSeverity.DOUBT, "needs its system rebooted", xids.REBOOT),
}
SILENT_ADVICE = "Look for Xids in that node's kernel log. If nvidia-smi hangs too, reboot the node."

_Condition = tuple[FaultSeverity, str, str] | None  # A fault's severity, text and advice, or None for no fault.


def throttle_reasons(gpu: Gpu) -> tuple[str, ...]:
    bits = int(gpu.value("throttle_reasons") or 0)
    return tuple(name for bit, name in THROTTLES.items() if bits & bit)


class GpuHealth:
    """Compares each GPU's readings with its earlier ones, and records faults in the fault log."""

    def __init__(self, fault_log: FaultLog) -> None:
        self._fault_log = fault_log
        self._previous: dict[int, tuple[Gpu, float]] = {}
        self._read_at: dict[int, deque[float]] = {}
        self._mig: dict[str, bool] = {}  # Remembered, because a GPU that has failed may no longer report its mode.
        self._most_nvlinks: dict[str, float] = {}
        self._throttled_at: dict[tuple[str, str], float] = {}

    def throttled(self, uuid: str, now: float) -> tuple[str, ...]:
        """Return the reasons for which the GPU has recently been throttled."""
        since = now - _THROTTLED_S
        return tuple(name for name in THROTTLES.values() if self._throttled_at.get((uuid, name), -math.inf) > since)

    def update(self, gpu: Gpu, now: float) -> None:
        """Record the faults that a GPU's new readings show, and close those that have ended."""
        # A fault in a GPU's first reading may be of any age. Its `after` is -inf, so that it cannot end a job.
        before, after = self._previous.get(gpu.index, (None, -math.inf))
        silence = (FaultSeverity.SILENCE, "does not answer NVML", SILENT_ADVICE) if gpu.is_stale else None
        self._record_condition(gpu, "silent", silence, after, now)
        if gpu.is_stale:
            return
        if (mig := gpu.value("mig_enabled")) is not None:
            self._mig[gpu.uuid] = bool(mig)
        times = self._read_at.setdefault(gpu.index, deque(maxlen=SLOW_EVERY))
        slow_after = times[0] if times else after  # Slow readings were last taken up to `SLOW_EVERY` collections ago.
        times.append(now - gpu.age_s)
        self._previous[gpu.index] = (gpu, times[-1])
        self._throttled_at.update({(gpu.uuid, name): now for name in throttle_reasons(gpu)})
        for name, condition in self._conditions(gpu, now):
            self._record_condition(gpu, name, condition, after if name == "lost" else slow_after, now)
        for name, (severity, text, advice) in _RISES.items():
            old, new = before.value(name) if before else None, gpu.value(name)
            if old is not None and new is not None and new - old >= _LEAST_RISE.get(name, 1):
                fault = Fault("gpu", severity, f"{gpu.title} {text}", advice, gpu.uuid)
                self._fault_log.record_event((gpu.index, name), fault, slow_after, now, _EVENT_OPEN_S)

    def _record_condition(self, gpu: Gpu, name: str, condition: _Condition, after: float, now: float) -> None:
        fault = None
        if condition is not None:
            severity, text, advice = condition
            severity = severity if gpu.uuid else FaultSeverity.WARNING  # With no UUID, no rank is known to use it.
            lost = name == "lost"
            mig = self._mig.get(gpu.uuid, False) and not lost
            fault = Fault("gpu", severity, f"{gpu.title} {text}", advice, gpu.uuid, fatal=lost, mig=mig)
        self._fault_log.record_condition((gpu.index, name), fault, after, now)

    def _conditions(self, gpu: Gpu, now: float) -> Iterator[tuple[str, _Condition]]:
        """Yield the name of each lasting fault that a GPU can have, with its description if this GPU has it now."""
        errors = {reading.error for reading in gpu.readings.values()}
        lost = (FaultSeverity.NODE, "is lost: it has fallen off the bus", xids.REBOOT)
        yield "lost", lost if "GpuIsLost" in errors else None
        unusable = (FaultSeverity.NODE, "cannot work until it is reset", xids.RESET)
        yield "reset", unusable if "ResetRequired" in errors else None
        broken = (FaultSeverity.WARNING, "gives NVML an unknown error", SILENT_ADVICE)
        yield "unknown", broken if "Unknown" in errors and gpu.value("memory_used_bytes") is None else None
        yield "recovery", _RECOVERIES.get(int(gpu.value("recovery_action") or 0))
        pending = (FaultSeverity.WARNING, "has memory that waits to be remapped", xids.RESET_WHEN_FREE)
        yield "remap", pending if gpu.value("remap_pending") else None
        failed = (FaultSeverity.WARNING, "has failed to remap a memory row", "Have the GPU replaced.")
        yield "remap_failed", failed if gpu.value("remap_failed") else None
        unhealthy = (FaultSeverity.WARNING, "has not joined its NVLink fabric in good health", _FABRIC_ADVICE)
        yield "fabric", unhealthy if gpu.value("fabric_unhealthy") else None
        slowed = [name for name in self.throttled(gpu.uuid, now) if name != POWER_CAP]
        cooling = "Check its cooling and its power supply."
        yield "throttle", (FaultSeverity.WARNING, f"is throttled: {', '.join(slowed)}", cooling) if slowed else None
        if (active := gpu.value("nvlinks_active")) is not None:
            most = self._most_nvlinks[gpu.uuid] = max(active, self._most_nvlinks.get(gpu.uuid, 0))
            down = (FaultSeverity.DOUBT, f"has only {active:.0f} of its {most:.0f} NVLinks up", xids.LINKS)
            yield "nvlinks", down if active < most else None

    def record_xid(self, event: XidEvent, gpus: Sequence[Gpu], now: float) -> None:
        """Record an Xid. NVML and the kernel log may both report it, and only the log has its text and its pid."""
        meaning = xids.classify(event)
        key = (event.pci, event.switch, event.code)
        earlier = self._fault_log.entries.get(key)
        same = earlier.fault if earlier is not None and now - earlier.seen_at < _SAME_EVENT_S else None
        gpu = next((gpu for gpu in gpus if gpu.pci == event.pci and not event.switch), None)
        subject = gpu.title if gpu else f"the {'NVSwitch' if event.switch else 'GPU'} at PCI {event.pci}"
        text = f"{subject} reported {'SXid' if event.switch else 'Xid'} {event.code}: {meaning.text}"
        pids = (*(same.pids if same else ()), *filter(None, [event.pid]))[-16:]
        severity = meaning.severity
        is_unknown_gpu = gpu is None and not event.switch
        if is_unknown_gpu and severity in (FaultSeverity.DOUBT, FaultSeverity.PROCESS, FaultSeverity.NODE):
            severity = FaultSeverity.WARNING  # With no UUID, no rank is known to use the GPU.
        uuid = gpu.uuid if gpu else ""
        mig = self._mig.get(uuid, False) and event.code != xids.OFF_THE_BUS
        fatal = gpu is not None and event.code in xids.FATAL and not mig
        fault = Fault("gpu", severity, text, meaning.advice, uuid, tuple(dict.fromkeys(pids)), fatal=fatal, mig=mig)
        if same and (not event.text or severity is FaultSeverity.NOTE or same.severity is FaultSeverity.NODE):
            fault = same  # The earlier report has more detail, or is more serious.
        self._fault_log.record_event(key, fault, event.after, now, _EVENT_OPEN_S)
