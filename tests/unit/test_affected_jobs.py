"""Which jobs are warned of a hardware fault, and whether the warning is critical, as tables."""

import math

import pytest

from watchdog.core.hardware import Fault, FaultSeverity
from watchdog.core.health.affected_jobs import LocalRank, affects_job, is_covered_by_verdict, is_critical
from watchdog.core.health.fault_log import FaultLog
from watchdog.core.verdicts import Kind

RANKS = [LocalRank(pid=7, started_at=100, uuids=("a",)), LocalRank(pid=8, started_at=120, uuids=("b",))]
BEFORE, DURING = 90, 110
EVENT, CONDITION = 600, math.inf  # How long the fault stays open.


@pytest.mark.parametrize(
    ("seen_at", "open_s", "severity", "gpu", "ranks", "expected"),
    [
        (DURING, EVENT, "warning", "a", RANKS, True),
        (DURING, EVENT, "warning", "another job's", RANKS, True),
        (DURING, CONDITION, "node", "", [], False),
        (BEFORE, EVENT, "doubt", "a", RANKS, False),
        (BEFORE, EVENT, "node", "b", RANKS, True),
        (BEFORE, EVENT, "node", "another job's", RANKS, False),
        (BEFORE, CONDITION, "warning", "b", RANKS, True),
        (BEFORE, CONDITION, "warning", "", RANKS, True),
        (BEFORE, CONDITION, "warning", "another job's", RANKS, False),
    ],
)
def test_which_jobs_a_fault_affects(seen_at, open_s, severity, gpu, ranks, expected):
    log = FaultLog()
    log.record_event("key", Fault("gpu", FaultSeverity(severity), "", gpu=gpu), seen_at - 1, seen_at, open_s)
    assert affects_job(log.entries["key"], ranks) == expected


@pytest.mark.parametrize(
    ("severity", "pids", "ranks", "expected"),
    [
        ("node", (), RANKS, True),
        ("node", (), [], True),
        ("fabric", (), RANKS, True),
        ("process", (8,), RANKS, True),
        ("process", (9,), RANKS, False),
        ("process", (), RANKS, False),
        ("process", (8,), [], False),
        *((severity, (8,), RANKS, False) for severity in ("warning", "silence", "doubt")),
    ],
)
def test_when_a_warning_is_critical(severity, pids, ranks, expected):
    assert is_critical(Fault("gpu", FaultSeverity(severity), "", pids=pids), ranks) == expected


@pytest.mark.parametrize(
    ("verdict", "part", "gpu", "expected"),
    [
        (Kind.GPU_FAULT, "gpu", "b", True),
        (Kind.GPU_FAULT, "gpu", "", True),
        (Kind.GPU_FAULT, "gpu", "another job's", False),
        (Kind.GPU_FAULT, "link", "", False),
        (Kind.CRASH, "gpu", "b", False),
        (None, "gpu", "b", False),
    ],
)
def test_when_a_verdict_replaces_the_warning(verdict, part, gpu, expected):
    assert is_covered_by_verdict(Fault(part, FaultSeverity.NODE, "", gpu=gpu), verdict, RANKS) == expected
