"""Decides which GPUs a rank can see, which one it presumably uses, and how a hardware fault affects it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, get_args

from watchdog.core.hardware import Fault, FaultSeverity, Gpu, GpuUse, Impact

_IMPACTS: tuple[Impact, ...] = get_args(Impact)
_SLACK_S = 10  # CUDA is asynchronous, so a rank keeps beating for a short time after its GPU has failed.
_BEAT_READ_LATE_S = 0.5  # Beats are polled, so the last one before a fault may be dated just after it.


class VisibleGpus(NamedTuple):
    """The GPUs that CUDA shows to one rank."""

    gpus: tuple[Gpu, ...]  # In CUDA's order.
    exact: bool  # False if CUDA's order had to be guessed.


def visible(gpus: Sequence[Gpu], minors: Collection[int], variables: Mapping[str, str]) -> VisibleGpus:
    """Return the GPUs that CUDA shows to a rank that may open the device files `minors` and has these variables.

    CUDA numbers only the devices that a process may open, so indices are relative to its cgroup or container.
    """
    chosen = variables.get("CUDA_VISIBLE_DEVICES")
    if not minors and chosen is None:
        return VisibleGpus((), True)
    allowed = sorted((gpu for gpu in gpus if gpu.uuid and (not minors or gpu.minor in minors)), key=lambda g: g.pci)
    same_order = len({gpu.name for gpu in allowed}) <= 1 or variables.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    ordered = same_order and len(allowed) == len(minors)
    if chosen is None:
        return VisibleGpus(tuple(allowed), ordered)
    found, exact = [], True
    for entry in map(str.strip, chosen.split(",")):
        if entry.isascii() and entry.isdigit():
            matches, exact = allowed[int(entry) : int(entry) + 1], exact and ordered
        else:
            matches = [gpu for gpu in allowed if len(entry) > 4 and _has_name(gpu, entry)]
        if len(matches) != 1:  # CUDA ignores everything from the first entry that names no device.
            break
        found += matches
    return VisibleGpus(tuple(found), exact)


def _has_name(gpu: Gpu, entry: str) -> bool:
    """Return whether an entry of CUDA_VISIBLE_DEVICES is a prefix of the GPU's UUID, or of a MIG device's on it."""
    parent = entry.removeprefix("MIG-").partition("/")[0]  # Older drivers spell an instance MIG-GPU-UUID/1/0.
    return gpu.uuid.startswith(parent) or any(instance.startswith(entry) for instance in gpu.instances)


def presumed(seen: VisibleGpus, local_rank: int | None, local_size: int) -> tuple[Gpu | None, bool]:
    """Return the rank's only visible GPU, or else the one numbered `local_rank`, and whether it must use that one.

    It must if CUDA's order is known and the node's ranks have no visible GPU to spare.
    """
    if len(seen.gpus) == 1:
        return seen.gpus[0], seen.exact
    if local_rank is None or not 0 <= local_rank < len(seen.gpus):
        return None, False
    return seen.gpus[local_rank], seen.exact and local_size >= len(seen.gpus)


class GpuUser(NamedTuple):
    """What `impact` needs to know of a rank."""

    uuids: tuple[str, ...]
    sure: bool  # False if the rank is only presumed to use those GPUs.
    pid: int | None  # In the host's pid namespace. None if the daemon runs in another.
    age_s: float
    beat_age_s: float
    uses_fabric: bool  # Its job has several of this node's GPUs.
    stray: tuple[str, ...] = ()  # Those of its GPUs on which it has little more than a context.


def impact(fault: Fault, rank: GpuUser) -> Impact:
    """Return how a fault affects a rank. One that may be older than the rank's process is never suspect or fatal."""
    severity = fault.severity
    if fault.part != "gpu" or not rank.uuids or fault.gpu not in ("", *rank.uuids):
        return ""
    if severity is FaultSeverity.SILENCE:
        return "silent" if fault.open and fault.age_s <= rank.beat_age_s + _SLACK_S else ""
    if severity in (FaultSeverity.NOTE, FaultSeverity.WARNING) or fault.oldest_s > rank.age_s:
        return ""
    if not fault.gpu and not rank.uses_fabric:
        return ""
    if severity is FaultSeverity.PROCESS and fault.pids and rank.pid is not None and rank.pid not in fault.pids:
        return ""
    if fault.age_s > rank.beat_age_s + _SLACK_S:
        return ""  # The rank has kept training since the fault.
    return "fatal" if fault.fatal and _surely_hit(fault, rank) else "suspect"


def _surely_hit(fault: Fault, rank: GpuUser) -> bool:
    """Return whether the fault is a severe one that certainly hit this rank."""
    if fault.severity is FaultSeverity.PROCESS:
        return rank.pid in fault.pids
    is_its_gpu = rank.sure and fault.gpu not in rank.stray and not fault.mig
    return is_its_gpu and fault.severity in (FaultSeverity.NODE, FaultSeverity.FABRIC)


def gpu_use(rank: GpuUser, faults: Iterable[Fault], throttled: tuple[str, ...] = ()) -> GpuUse:
    """Return the rank's GPUs, with the fault that affects the rank most."""
    uses = []
    for fault in faults:
        if found := impact(fault, rank):
            has_beaten_since = rank.beat_age_s < fault.first_age_s - _BEAT_READ_LATE_S
            severe = found == "suspect" and _surely_hit(fault, rank) and not has_beaten_since
            uses.append(GpuUse(rank.uuids, rank.sure, throttled, fault, found, severe))
    return max(uses, key=_importance, default=GpuUse(rank.uuids, rank.sure, throttled))


def _importance(use: GpuUse) -> tuple[int, bool, bool]:
    # If NVML and an Xid both report one fault, prefer the Xid, which has more detail.
    return _IMPACTS.index(use.impact), use.severe, use.fault is not None and "Xid" in use.fault.text
