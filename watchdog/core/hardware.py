"""The facts about GPUs, links (InfiniBand and RoCE ports) and NCCL that collectors read and nodes exchange."""

from collections.abc import Iterable
from enum import Enum
from typing import Literal, NamedTuple

from msgspec import Struct, field

SLOW_EVERY = 5  # Most of a GPU's readings are taken only once in this many collections.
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
# How a fault affects a rank, the mildest first: not at all; its GPU does not answer NVML; the fault may have harmed
# the rank; the rank's work is surely lost.
Impact = Literal["", "silent", "suspect", "fatal"]


class Fact(Struct, frozen=True, omit_defaults=True, gc=False):
    """The base of this module's structs. Like a `Sample`, each is frozen, omits defaults, and forms no cycles."""


class GpuReading(Fact, frozen=True):
    """One measurement of a GPU, such as its temperature, or the reason why there is none."""

    state: Literal["value", "unsupported", "failed", "stale"]
    value: float | None = None  # A stale reading keeps its last value.
    error: str = ""


class GpuProcess(Fact, frozen=True):
    """A process that NVML lists on a GPU."""

    pid: int  # As the driver gives it: in the host's pid namespace, or perhaps in the daemon's.
    memory_bytes: int | None = None


class Gpu(Fact, frozen=True):
    """One GPU, with its latest readings by name."""

    index: int  # NVML's index, which may differ from CUDA's.
    uuid: str = ""  # Empty for a GPU that could not be opened.
    name: str = ""
    pci: str = ""  # Domain, bus and device, as the kernel log spells them.
    minor: int | None = None  # The N of /dev/nvidiaN.
    instances: tuple[str, ...] = ()  # The UUIDs of its MIG devices.
    readings: dict[str, GpuReading] = {}
    processes: tuple[GpuProcess, ...] | None = None  # None if they could not be listed.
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
    """One Xid, which is an error report from the NVIDIA driver."""

    code: int
    pci: str
    after: float  # The Xid came after this time: the last read of its source that lacked it, on the monotonic clock.
    text: str = ""
    pid: int | None = None
    switch: bool = False  # Whether it is an SXid, which comes from an NVSwitch.


class IbPort(Fact, frozen=True):
    """One InfiniBand or RoCE port, as sysfs shows it. JSON and messages call it a link."""

    name: str  # The device and the port, as NCCL_IB_HCA spells them.
    state: str = ""
    physical_state: str = ""
    layer: str = ""
    rate_gbps: float | None = None
    counters: dict[str, int] = {}
    age_s: float = 0


class InterfaceAddress(NamedTuple):
    """One IP address of a network interface."""

    interface: str
    address: str
    prefix: int | None = None  # The length of the subnet's prefix, if known.
    up: bool = True  # The interface has a carrier.


class FaultSeverity(str, Enum):
    """How serious a hardware fault is, the mildest first. An alert's severity is a different scale.

    PROCESS, FABRIC and NODE faults are called severe.
    """

    NOTE = "note"  # Kept as evidence only.
    WARNING = "warning"
    SILENCE = "silence"  # NVML does not answer.
    DOUBT = "doubt"  # The fault may or may not have harmed running work.
    PROCESS = "process"  # The fault affects one process.
    FABRIC = "fabric"  # The fault affects the NVSwitches, through which the node's GPUs reach each other.
    NODE = "node"  # The GPU must be reset or repaired. Running work may or may not survive.


class Fault(Fact, frozen=True):
    """Something that is wrong with a node's hardware, or that was wrong recently if it is not `open`."""

    part: Literal["gpu", "link"]
    severity: FaultSeverity
    text: str
    advice: str = ""
    gpu: str = ""  # The GPU's UUID, if the fault is on one known GPU.
    pids: tuple[int, ...] = ()
    open: bool = True
    age_s: float = 0  # Since it was seen to begin, or last seen to recur.
    oldest_s: float = 0  # An upper bound on `age_s`, because the fault may have happened well before it was seen.
    first_age_s: float = 0  # Since it was first seen, or last got worse. A recurrence does not reset this.
    fatal: bool = False  # All work on the GPU is surely lost.
    mig: bool = False  # The GPU is split by MIG, so the fault may affect only one instance.

    @property
    def warns(self) -> bool:
        """Whether the fault is open, and serious enough for a warning."""
        return self.open and self.severity is not FaultSeverity.NOTE


def is_healthy(gpu: Gpu, faults: Iterable[Fault]) -> bool:
    """Return whether the GPU could be opened and has no fault that `warns`."""
    return bool(gpu.uuid) and not any(fault.warns and fault.gpu == gpu.uuid for fault in faults)


class GpuUse(Fact, frozen=True):
    """A rank's GPUs, the main one first, and the fault that affects the rank most."""

    uuids: tuple[str, ...] = ()
    sure: bool = True  # False if the rank is only presumed to use these GPUs.
    throttled: tuple[str, ...] = ()  # Why the main GPU has recently been slowed.
    fault: Fault | None = field(name="concern", default=None)
    impact: Impact = field(name="bearing", default="")
    # A severe fault surely hit this rank, and the rank has not beaten since. If so, `impact` is "suspect".
    severe: bool = field(name="grave", default=False)


class CollectorState(Fact, frozen=True):
    """How a collector's last run went. docs/collectors.md defines the states."""

    name: str
    state: Literal["starting", "ok", "absent", "off", "failed", "hung"]
    duration_s: float = 0
    detail: str = ""

    @property
    def is_failing(self) -> bool:
        return self.state in ("failed", "hung")


class Hardware(Fact, frozen=True):
    """One node's hardware report: its faults, its latest samples, and its collectors' states."""

    faults: tuple[Fault, ...] = field(name="concerns", default=())
    gpus: tuple[Gpu, ...] = ()
    links: tuple[IbPort, ...] = ()
    addresses: tuple[tuple[str, str], ...] = ()  # An interface, and its address.
    collectors: tuple[CollectorState, ...] = ()


class RasProblem(Fact, frozen=True):
    """One problem in a report from RAS, NCCL's own diagnostic service."""

    kind: Literal["incomplete", "dead", "error", "mismatch", "timeout"]
    text: str
    communicator: str = ""
    processes: tuple[tuple[str, int], ...] = ()  # Host and pid, as NCCL sees them.


class RasReport(Fact, frozen=True):
    """A report from NCCL's RAS, reduced to its problems."""

    version: str = ""
    communicators: int = 0
    problems: tuple[RasProblem, ...] = ()
    failure: str = ""  # Why there is no report.


class Absent(Exception):
    """Raised by a collector if the node has no such source, or the daemon may not read it. That is not a failure."""
