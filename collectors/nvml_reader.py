"""The child process that calls NVML. It is separate from the daemon because any call can hang or crash.

Each line on its standard input requests a reading of every GPU. It answers in lines of JSON, and exits when the input
ends. Each GPU has its own thread, so that the others can still be read while one hangs.
"""

import contextlib
import ctypes
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import pynvml as nvml

from watchdog.core.hardware import SLOW_EVERY

_UNSUPPORTED = ("NotSupported", "FunctionNotFound", "ArgumentVersionMismatch", "InvalidArgument", "NoPermission")
_XID_EVENTS = 0x8
_EVENT_WAIT_MS = 1000
_RECOVERY_ACTION = 230  # The id of an NVML field.
# The ids of NVLink 5's counters of bad, dropped and discarded packets, of integrity errors, and of recoveries.
_NVLINK5_ERRORS = (*range(206, 213), 215)
_FIELD_TYPES = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")
_FABRIC_DONE, _FABRIC_UNHEALTHY = 3, (2, 3)
_writing = threading.Lock()

Json = dict[str, Any]
Values = tuple[float, ...]
# Maps the names of some readings to the function that takes a GPU's handle and returns their values.
Calls = dict[tuple[str, ...], Callable[[Any], tuple[float | None, ...]]]


def _send(**message: object) -> None:
    with _writing, contextlib.suppress(BrokenPipeError):
        print(json.dumps(message), flush=True)


def _error_name(error: Exception) -> str:
    return type(error).__name__.removeprefix("NVMLError_")


def _is_unsupported(error: Exception) -> bool:
    """Return whether the GPU or its driver refuses a call, or pynvml is too old to have it (an AttributeError)."""
    return _error_name(error) in _UNSUPPORTED or isinstance(error, AttributeError)


def _first(*calls: Callable[[], Any]) -> Any:
    """Return the result of the first call that the driver and the binding support. List the newest call first."""
    for call in calls[:-1]:
        try:
            return call()
        except (AttributeError, nvml.NVMLError) as error:
            if not _is_unsupported(error):
                raise
    return calls[-1]()


def _optional(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except nvml.NVMLError:
        return None


def _utilization(handle: Any) -> Values:
    rates = nvml.nvmlDeviceGetUtilizationRates(handle)
    return rates.gpu / 100, rates.memory / 100


def _memory(handle: Any) -> Values:
    # Prefer nvmlMemory_v2, in which `used` leaves out what the driver reserves for itself.
    memory = _first(
        lambda: nvml.nvmlDeviceGetMemoryInfo(handle, version=nvml.nvmlMemory_v2),
        lambda: nvml.nvmlDeviceGetMemoryInfo(handle),
    )
    return memory.used, memory.total


def _temperature(handle: Any) -> Values:
    value = _first(lambda: nvml.nvmlDeviceGetTemperatureV(handle, 0), lambda: nvml.nvmlDeviceGetTemperature(handle, 0))
    return (value,)


def _throttle(handle: Any) -> Values:
    reasons = _first(
        lambda: nvml.nvmlDeviceGetCurrentClocksEventReasons(handle),
        lambda: nvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle),
    )
    return (reasons,)


def _remapped_rows(handle: Any) -> Values:
    found: Values = _first(
        lambda: nvml.nvmlDeviceGetRemappedRows(handle),
        lambda: (None, None, nvml.nvmlDeviceGetRetiredPagesPendingStatus(handle), None),
    )
    return found


def _active_links(handle: Any) -> list[int]:
    states = {}
    for link in range(nvml.NVML_NVLINK_MAX_LINKS):
        try:
            states[link] = nvml.nvmlDeviceGetNvLinkState(handle, link)
        except nvml.NVMLError as error:
            if not _is_unsupported(error):
                raise
    if not states:
        raise nvml.NVMLError(nvml.NVML_ERROR_NOT_SUPPORTED)
    return [link for link, active in states.items() if active]


def _nvlinks(handle: Any) -> tuple[float, float | None]:
    """Return the number of active NVLinks, and the sum of their error counters."""
    if not (links := _active_links(handle)):
        return 0, 0
    # A GPU has either the older error counters or NVLink 5's, so try both.
    older = _optional(lambda: [nvml.nvmlDeviceGetNvLinkErrorCounter(handle, n, k) for n in links for k in range(4)])
    newer = _optional(lambda: _fields(handle, [(field, link) for link in links for field in _NVLINK5_ERRORS]))
    counts = [*(older or ()), *(newer or ())]
    return len(links), sum(counts) if counts else None


def _fields(handle: Any, wanted: list[tuple[int, int]]) -> Values:
    """Return the values of the supported fields, each given by its id and its link. Raise if none is supported."""
    values = []
    for field in nvml.nvmlDeviceGetFieldValues(handle, wanted):
        if not field.nvmlReturn:
            values.append(getattr(field.value, _FIELD_TYPES[field.valueType]))
        elif not _is_unsupported(error := nvml.NVMLError(field.nvmlReturn)):
            raise error
    if not values:
        raise nvml.NVMLError(nvml.NVML_ERROR_NOT_SUPPORTED)
    return tuple(values)


def _fabric(handle: Any) -> Values:
    def ask(info: Any) -> Any:
        nvml.nvmlDeviceGetGpuFabricInfoV(handle, ctypes.byref(info))
        return info

    info = _first(lambda: ask(nvml.c_nvmlGpuFabricInfo_v3_t()), lambda: ask(nvml.c_nvmlGpuFabricInfo_v2_t()))
    if not info.state:
        raise nvml.NVMLError(nvml.NVML_ERROR_NOT_SUPPORTED)
    unhealthy = info.status != 0 or getattr(info, "healthSummary", 0) in _FABRIC_UNHEALTHY
    return info.state, info.state == _FABRIC_DONE and unhealthy


_QUICK: Calls = {
    ("utilization_ratio", "memory_utilization_ratio"): _utilization,
    ("memory_used_bytes", "memory_total_bytes"): _memory,
    ("throttle_reasons",): _throttle,
}
_SLOW: Calls = {
    ("power_watts",): lambda handle: (nvml.nvmlDeviceGetPowerUsage(handle) / 1000,),
    ("temperature_celsius",): _temperature,
    ("ecc_corrected",): lambda handle: (nvml.nvmlDeviceGetTotalEccErrors(handle, 0, 0),),
    ("ecc_uncorrected",): lambda handle: (nvml.nvmlDeviceGetTotalEccErrors(handle, 1, 0),),
    ("remapped_corrected", "remapped_uncorrected", "remap_pending", "remap_failed"): _remapped_rows,
    ("nvlinks_active", "nvlink_errors"): _nvlinks,
    ("pcie_replays",): lambda handle: (nvml.nvmlDeviceGetPcieReplayCounter(handle),),
    ("fabric_state", "fabric_unhealthy"): _fabric,
    ("recovery_action",): lambda handle: _fields(handle, [(_RECOVERY_ACTION, 0)]),
    ("mig_enabled",): lambda handle: (nvml.nvmlDeviceGetMigMode(handle)[0],),
}


def _failure(error: Exception) -> Json:
    return {"state": "unsupported" if _is_unsupported(error) else "failed", "error": _error_name(error)}


def _readings(handle: Any, calls: Calls) -> Json:
    readings: Json = {}
    for names, call in calls.items():
        try:
            values = [{"state": "unsupported"} if v is None else {"state": "value", "value": +v} for v in call(handle)]
        except Exception as error:
            values = [_failure(error)] * len(names)
        readings.update(zip(names, values, strict=True))
    return readings


def _processes(handle: Any) -> list[Json] | None:
    found = _optional(
        lambda: _first(
            lambda: nvml.nvmlDeviceGetComputeRunningProcesses_v3(handle),
            lambda: nvml.nvmlDeviceGetComputeRunningProcesses_v2(handle),
        )
    )
    return None if found is None else [{"pid": info.pid, "memory_bytes": info.usedGpuMemory} for info in found[:256]]


def _instances(handle: Any) -> list[str]:
    uuids = []
    for index in range(_optional(lambda: nvml.nvmlDeviceGetMaxMigDeviceCount(handle)) or 0):
        with contextlib.suppress(nvml.NVMLError):
            uuids.append(nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)))
    return uuids


class Device:
    """One GPU. Its thread runs `serve`, which reads the GPU and sends the result whenever `asked` is set."""

    def __init__(self, index: int) -> None:
        self.asked = threading.Event()
        self.in_call = threading.Lock()
        self._handle: Any = None
        self._gpu: Json = {"index": index, "readings": {}}
        self._slow_in = 0  # Collections until the slow readings are taken again.

    def serve(self) -> None:
        while self.asked.wait():
            self.asked.clear()
            began = time.monotonic()
            try:
                with self.in_call:
                    self._handle = self._handle or self._open()
                    self._read()
            except nvml.NVMLError as error:
                self._gpu["readings"] = {name: _failure(error) for names in _QUICK | _SLOW for name in names}
            _send(gpu=self._gpu, at=began)

    def _open(self) -> Any:
        handle = nvml.nvmlDeviceGetHandleByIndex(self._gpu["index"])
        pci = nvml.nvmlDeviceGetPciInfo(handle)
        self._gpu |= {
            "uuid": nvml.nvmlDeviceGetUUID(handle),
            "pci": f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}",
            "name": _optional(lambda: nvml.nvmlDeviceGetName(handle)) or "",
            "minor": _optional(lambda: nvml.nvmlDeviceGetMinorNumber(handle)),
        }
        threading.Thread(target=_watch_events, args=(handle, self._gpu["pci"]), daemon=True).start()
        return handle

    def _read(self) -> None:
        """Take the quick readings. The slow ones need many calls, so take them only once in `SLOW_EVERY` times.

        Also take the slow ones whenever a quick reading starts or stops failing.
        """
        readings, quick = self._gpu["readings"], _readings(self._handle, _QUICK)
        changed = any(new.get("error") != readings.get(name, {}).get("error") for name, new in quick.items())
        slow = changed or self._slow_in == 0
        self._slow_in = SLOW_EVERY - 1 if slow else self._slow_in - 1
        readings |= quick
        if slow:
            readings |= _readings(self._handle, _SLOW)
        self._gpu["processes"] = _processes(self._handle)
        if slow and readings["mig_enabled"]["state"] == "value":
            self._gpu["instances"] = _instances(self._handle) if readings["mig_enabled"]["value"] else []


def _watch_events(handle: Any, pci: str) -> None:
    """Send each of the GPU's Xids to the daemon. Its `after` is the start of the last wait that found no Xid."""
    quiet_at = time.monotonic()
    try:
        if not nvml.nvmlDeviceGetSupportedEventTypes(handle) & _XID_EVENTS:
            return
        events = nvml.nvmlEventSetCreate()
        nvml.nvmlDeviceRegisterEvents(handle, _XID_EVENTS, events)
    except nvml.NVMLError:
        return
    while True:
        began = time.monotonic()
        try:
            event = nvml.nvmlEventSetWait_v2(events, _EVENT_WAIT_MS)
            _send(xid={"code": event.eventData, "pci": pci, "after": quiet_at})
            time.sleep(0.01)  # A flood of Xids must not use a whole CPU core.
        except nvml.NVMLError as error:
            if _error_name(error) == "Timeout":
                quiet_at = began
            else:
                time.sleep(_EVENT_WAIT_MS / 1000)


def _start() -> list[Device]:
    try:
        nvml.nvmlInit()
        found = [Device(index) for index in range(nvml.nvmlDeviceGetCount())]
    except Exception as error:
        _send(error=_error_name(error))
        os._exit(0)
    if not found:
        _send(error="NoGpus")
        os._exit(0)
    _send(count=len(found))
    for device in found:
        threading.Thread(target=device.serve, daemon=True).start()
    return found


def main() -> None:
    devices = _start()
    for _ in sys.stdin:
        for device in devices:
            device.asked.set()
    for device in devices:  # Exiting in the middle of a call would be as risky as being killed in it.
        device.in_call.acquire()
    os._exit(0)
