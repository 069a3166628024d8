"""Which GPUs a rank may use, by what it is allowed to see, and how a concern bears on the rank."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import get_args

from watchdog.core.hardware import Fault, Gpu, GpuUse, Impact, Severity

_BEARINGS: tuple[Impact, ...] = get_args(Impact)
_SLACK_S = 10  # CUDA is asynchronous, so a rank beats on for a little after its GPU has failed.
_BEAT_READ_LATE_S = 0.5  # Beats are polled, so the last one before a fault may be dated just after it.


@dataclass(frozen=True)
class VisibleGpus:
    gpus: tuple[Gpu, ...]  # In CUDA's order.
    exact: bool  # False where CUDA's order had to be guessed.


def visible(gpus: Sequence[Gpu], minors: Collection[int], variables: Mapping[str, str]) -> VisibleGpus:
    """CUDA numbers only the devices that a process may open, so indices are relative to its cgroup or container."""
    chosen = variables.get("CUDA_VISIBLE_DEVICES")
    if not minors and chosen is None:
        return VisibleGpus((), True)
    allowed = sorted((gpu for gpu in gpus if gpu.uuid and (not minors or gpu.minor in minors)), key=lambda g: g.pci)
    alike = len({gpu.name for gpu in allowed}) <= 1 or variables.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    ordered = alike and len(allowed) == len(minors)
    if chosen is None:
        return VisibleGpus(tuple(allowed), ordered)
    found, exact = [], True
    for word in (each.strip() for each in chosen.split(",")):
        if word.isascii() and word.isdigit():
            matches, exact = allowed[int(word) : int(word) + 1], exact and ordered
        else:
            matches = [gpu for gpu in allowed if len(word) > 4 and _is_called(gpu, word)]
        if len(matches) != 1:  # CUDA ignores everything from the first entry that names no device.
            break
        found += matches
    return VisibleGpus(tuple(found), exact)


def _is_called(gpu: Gpu, word: str) -> bool:
    parent = word.removeprefix("MIG-").partition("/")[0]  # Older drivers spell an instance MIG-GPU-UUID/1/0.
    return gpu.uuid.startswith(parent) or any(instance.startswith(word) for instance in gpu.instances)


def presumed(sight: VisibleGpus, local_rank: int | None, local_size: int) -> tuple[Gpu | None, bool]:
    """The GPU that convention gives a rank, and whether its job would have to leave one idle not to use it."""
    if len(sight.gpus) == 1:
        return sight.gpus[0], sight.exact
    if local_rank is None or not 0 <= local_rank < len(sight.gpus):
        return None, False
    return sight.gpus[local_rank], sight.exact and local_size >= len(sight.gpus)


@dataclass(frozen=True)
class GpuUser:
    """A rank, as far as its GPUs' concerns go."""

    uuids: tuple[str, ...]
    sure: bool
    pid: int | None  # On the host. None where the daemon has a pid namespace of its own.
    age_s: float
    beat_age_s: float
    uses_fabric: bool  # Its job has several of this node's GPUs.
    stray: tuple[str, ...] = ()  # Those of its GPUs on which it has little more than a context.


def impact(fault: Fault, rank: GpuUser) -> Impact:
    severity = fault.severity
    if fault.part != "gpu" or not rank.uuids or fault.gpu not in ("", *rank.uuids):
        return ""
    if severity is Severity.SILENCE:
        return "silent" if fault.open and fault.age_s <= rank.beat_age_s + _SLACK_S else ""
    if severity in (Severity.NOTE, Severity.WARNING) or fault.oldest_s > rank.age_s:
        return ""
    if not fault.gpu and not rank.uses_fabric:
        return ""
    if severity is Severity.PROCESS and fault.pids and rank.pid is not None and rank.pid not in fault.pids:
        return ""
    if fault.age_s > rank.beat_age_s + _SLACK_S:
        return ""  # The rank has trained on since.
    return "fatal" if fault.fatal and _surely_struck(fault, rank) else "suspect"


def _surely_struck(fault: Fault, rank: GpuUser) -> bool:
    """Return whether the concern is a grave one, and is about this rank beyond doubt."""
    if fault.severity is Severity.PROCESS:
        return rank.pid in fault.pids
    is_its_gpu = rank.sure and fault.gpu not in rank.stray and not fault.mig
    return is_its_gpu and fault.severity in (Severity.NODE, Severity.FABRIC)


def gpu_use(rank: GpuUser, faults: Iterable[Fault], throttled: tuple[str, ...] = ()) -> GpuUse:
    """Return the rank's GPUs, with the concern that bears on it most."""
    uses = []
    for fault in faults:
        if found := impact(fault, rank):
            has_beaten_since = rank.beat_age_s < fault.first_age_s - _BEAT_READ_LATE_S
            severe = found == "suspect" and _surely_struck(fault, rank) and not has_beaten_since
            uses.append(GpuUse(rank.uuids, rank.sure, throttled, fault, found, severe))
    return max(uses, key=_weight, default=GpuUse(rank.uuids, rank.sure, throttled))


def _weight(use: GpuUse) -> tuple[int, bool, bool]:
    # Of two accounts of one fault, the one with the Xid says more.
    return _BEARINGS.index(use.impact), use.severe, use.fault is not None and "Xid" in use.fault.text
