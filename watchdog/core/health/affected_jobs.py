"""Decides which jobs are warned of a hardware fault, and whether the warning is critical."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from watchdog.core.failures import FaultOf
from watchdog.core.hardware import Fault, FaultSeverity
from watchdog.core.health import xids
from watchdog.core.health.fault_log import FaultEntry
from watchdog.core.verdicts import Kind


class LocalRank(NamedTuple):
    """One rank on this node, with only the facts that decide whether a fault affects its job."""

    pid: int
    started_at: float
    uuids: tuple[str, ...]  # Its GPUs.


def affects_job(entry: FaultEntry, live_ranks: Sequence[LocalRank]) -> bool:
    """Return whether the job should be warned of the fault, which is always so if it was seen after a rank started.

    An older fault counts only if it may be on the job's GPUs, and is a condition that still holds or needs a reset.
    """
    seen_during_job = any(rank.started_at <= entry.seen_at for rank in live_ranks)
    lasts = math.isinf(entry.open_until) or entry.fault.severity is FaultSeverity.NODE
    return seen_during_job or (lasts and _may_be_on_their_gpus(entry.fault, live_ranks))


def is_critical(fault: Fault, ranks: Collection[LocalRank]) -> bool:
    """Return whether the warning for a job with these ranks is critical. A warning for the node has no ranks."""
    if fault.severity is FaultSeverity.PROCESS:
        return any(rank.pid in fault.pids for rank in ranks)
    return fault.severity in (FaultSeverity.NODE, FaultSeverity.FABRIC)


def fault_of(fault: Fault) -> str:
    """Return `fault_of` for a fault's warning. Some Xids are the program's, and a port's fault may be a switch's."""
    if fault.part == "link":
        return FaultOf.NETWORK
    return FaultOf.CODE if fault.advice == xids.DEBUG else FaultOf.NODE


def is_covered_by_verdict(fault: Fault, verdict: Kind | None, ranks: Collection[LocalRank]) -> bool:
    """Return whether the job's verdict already reports this fault, so that a warning would only repeat it."""
    return verdict is Kind.GPU_FAULT and fault.part == "gpu" and _may_be_on_their_gpus(fault, ranks)


def _may_be_on_their_gpus(fault: Fault, ranks: Collection[LocalRank]) -> bool:
    """Return whether the fault is on one of these ranks' GPUs, or names no GPU, like a link's or an NVSwitch's."""
    return any(fault.gpu in ("", *rank.uuids) for rank in ranks)
