"""The facts about GPUs, links and NCCL that collectors deliver, and that nodes exchange."""

from collections.abc import Iterable
from enum import Enum
from typing import Literal, NamedTuple

from msgspec import Struct, field

SLOW_EVERY = 5  # Most of a GPU's readings are taken only this many collections apart.
PORT_ERRORS = (
    "link_downed",
    "link_error_recovery",
    "symbol_error",
    "port_rcv_errors",
    "port_rcv_remote_physical_errors",
    "port_xmit_discards",
    "local_link_integrity_errors",
    "excessive_buffer_overrun_errors",
)
Impact = Literal["", "silent", "suspect", "fatal"]  # Of a concern on a rank, the lightest first.


class Fact(Struct, frozen=True, omit_defaults=True):
    pass


class Reading(Fact, frozen=True):
    state: Literal["value", "unsupported", "failed", "stale"]
    value: float | None = None  # A stale reading keeps the last one.
    error: str = ""


class GpuProcess(Fact, frozen=True):
    pid: int  # As the driver gives it: in the host's pid namespace, or perhaps in the asker's.
    memory_bytes: int | None = None


class Gpu(Fact, frozen=True):
    index: int  # NVML's, which need not be CUDA's.
    uuid: str = ""  # Empty for a GPU that could not be opened.
    name: str = ""
    pci: str = ""  # Domain, bus and device, as the kernel log spells them.
    minor: int | None = None
    instances: tuple[str, ...] = ()  # The UUIDs of its MIG devices.
    readings: dict[str, Reading] = {}
    processes: tuple[GpuProcess, ...] | None = None  # None where they could not be listed.
    age_s: float = 0

    @property
    def title(self) -> str:
        return f"GPU {self.index} ({self.uuid})" if self.uuid else f"GPU {self.index}"

    @property
    def is_stale(self) -> bool:
        return any(reading.state == "stale" for reading in self.readings.values())

    @property
    def is_hidden(self) -> bool:
        """Whether a device cgroup hides the GPU from this daemon, so that NVML counts it but can read nothing."""
        return not self.uuid and all(reading.state == "unsupported" for reading in self.readings.values())

    def value(self, name: str) -> float | None:
        reading = self.readings.get(name)
        return reading.value if reading is not None and reading.state == "value" else None


class XidEvent(Fact, frozen=True):
    code: int
    pci: str
    after: float  # On this node's monotonic clock: when its source was last seen to be without it.
    text: str = ""
    pid: int | None = None
    switch: bool = False  # An SXid.


class IbPort(Fact, frozen=True):
    name: str  # The device and the port, as NCCL_IB_HCA spells them.
    state: str = ""
    physical_state: str = ""
    layer: str = ""
    rate_gbps: float | None = None
    counters: dict[str, int] = {}
    age_s: float = 0


class InterfaceAddress(NamedTuple):
    interface: str
    address: str
    prefix: int | None = None  # The length of its subnet's, where that is known.
    up: bool = True  # The interface has a carrier.


class Severity(str, Enum):
    NOTE = "note"  # Kept as evidence only.
    WARNING = "warning"
    SILENCE = "silence"  # NVML does not answer.
    DOUBT = "doubt"  # It may or may not have harmed running work.
    PROCESS = "process"  # It struck one process.
    FABRIC = "fabric"  # It struck the NVSwitches, through which the node's GPUs reach each other.
    NODE = "node"  # The GPU must be reset or repaired. Running work may or may not survive.


class Fault(Fact, frozen=True):
    """Something that is, or lately was, wrong with a node's hardware."""

    part: Literal["gpu", "link"]
    severity: Severity
    text: str
    advice: str = ""
    gpu: str = ""  # The UUID, where it is about one known GPU.
    pids: tuple[int, ...] = ()
    open: bool = True
    age_s: float = 0  # Since it last began or recurred.
    oldest_s: float = 0  # The longest ago that it can have done so.
    first_age_s: float = 0  # Since it began, however often it has recurred.
    fatal: bool = False  # All work on the GPU is surely lost.
    mig: bool = False  # The GPU is split by MIG, so it may have struck only one instance.

    @property
    def warns(self) -> bool:
        return self.open and self.severity is not Severity.NOTE


def is_healthy(gpu: Gpu, faults: Iterable[Fault]) -> bool:
    return bool(gpu.uuid) and not any(each.warns and each.gpu == gpu.uuid for each in faults)


class GpuUse(Fact, frozen=True):
    """A rank's GPUs, the main one first, and what ails them."""

    uuids: tuple[str, ...] = ()
    sure: bool = True
    throttled: tuple[str, ...] = ()
    fault: Fault | None = field(name="concern", default=None)
    impact: Impact = field(name="bearing", default="")
    # The concern is a grave one that surely struck this rank, which has not beaten since. The bearing is "suspect".
    severe: bool = field(name="grave", default=False)


class CollectorState(Fact, frozen=True):
    name: str
    state: Literal["starting", "ok", "absent", "off", "failed", "hung"]
    duration_s: float = 0
    detail: str = ""

    @property
    def is_failing(self) -> bool:
        return self.state in ("failed", "hung")


class Hardware(Fact, frozen=True):
    faults: tuple[Fault, ...] = field(name="concerns", default=())
    gpus: tuple[Gpu, ...] = ()
    links: tuple[IbPort, ...] = ()
    addresses: tuple[tuple[str, str], ...] = ()  # An interface, and its address.
    collectors: tuple[CollectorState, ...] = ()


class RasProblem(Fact, frozen=True):
    kind: Literal["incomplete", "dead", "error", "mismatch", "timeout"]
    text: str
    communicator: str = ""
    processes: tuple[tuple[str, int], ...] = ()  # Host and pid, as NCCL sees them.


class RasReport(Fact, frozen=True):
    version: str = ""
    communicators: int = 0
    problems: tuple[RasProblem, ...] = ()
    failure: str = ""  # Why there is no report.


class Absent(Exception):
    """This node has no such source, or we may not read it. That is no fault."""
