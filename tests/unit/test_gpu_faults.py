"""Which GPU faults end a job, and when: tables from the kernel log's line to the judge's verdict."""

import pytest
from msgspec.structs import replace

from collectors import kernel_log
from watchdog.core.hardware import Gpu, GpuReading, GpuUse, Hardware
from watchdog.core.health import placement
from watchdog.core.health.fault_log import FaultLog
from watchdog.core.health.gpus import GpuHealth
from watchdog.core.judge import judge
from watchdog.core.limits import Limits
from watchdog.core.rules.hardware import with_hardware
from watchdog.core.samples import Collective, Error, Group, LastSave, Phase, RankReport, Snapshot
from watchdog.core.saves import preemption
from watchdog.core.verdicts import Finding, Kind
from watchdog.core.view import View

NOW, PID = 1000, 71
XID = "NVRM: Xid (PCI:0000:1b:00): "
GSP_TIMEOUT = XID + "119, pid=5, name=nvidia-smi, Timeout waiting for RPC from GSP"
WAITS = {"snapshot": Snapshot(groups=(Group("0", (), (Collective(9, "all_reduce", pending=True),)),))}
IDLE = {"snapshot": Snapshot(groups=(Group("0", (), (Collective(8, "all_reduce"),)),))}
WORKS = {"work_age_s": 1, "activity_age_s": 1}
CUDA_ERROR = {"error": Error("RuntimeError", "CUDA error: unspecified launch failure")}

# A fault is a line of the kernel log, or the name of an error from NVML.
FATAL = [XID + "79, gone", XID + "95, Uncontained", "GpuIsLost"]
SEVERE = [
    *(f"{XID}{code}, an error" for code in (48, 54, 64, 109, 119, 156, 158)),
    XID + "149, NETIR_LINK_EVT Fatal XC0",
    XID + "154, GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)",
    XID + f"94, pid={PID}, name=python, Contained",
    "nvidia-nvswitch3: SXid (PCI:0000:05:00.0): 12020, Fatal, egress sequence ID error",
    "ResetRequired",
]


def faults_after(fault, ages, mig=False):
    health = GpuHealth(fault_log := FaultLog())
    gpu = Gpu(0, "a", pci="0000:1b:00", readings={"mig_enabled": GpuReading("value", mig)})
    health.update(gpu, NOW - max(ages) - 1)
    for at in (NOW - age_s for age_s in ages):
        if event := kernel_log.parse(f"4,1,2,-;{fault}", at - 0.5):
            health.record_xid(event, [gpu], at)
        else:
            health.update(replace(gpu, readings={"mig_enabled": GpuReading("failed", error=fault)}), at)
    return fault_log.faults(NOW)


def verdict(fault=GSP_TIMEOUT, ages=(11,), quiet_s=None, peer=WAITS, affected=WAITS, mig=False, sure=True, **view):
    """Rank 1's GPU had the fault `ages` ago. The job has been quiet since just before the first, or for `quiet_s`."""
    quiet_s = ages[0] + 0.1 if quiet_s is None else quiet_s
    common = {"node": "n", "beats": 50, "step_s": 1, "quiet_s": quiet_s, "beat_age_s": quiet_s}
    ranks = {0: RankReport(0, gpu=GpuUse(("b",)), **common | peer), 1: RankReport(1, **common | affected)}
    user = placement.GpuUser(("a",), sure, PID, 900, ranks[1].beat_age_s, uses_fabric=True)
    ranks[1] = replace(ranks[1], gpu=placement.gpu_use(user, faults_after(fault, ages, mig)))
    found = judge(View(**{"world_size": 2} | view, ranks=ranks)).verdict
    return found and (found.kind.value, *(culprit.rank for culprit in found.culprits))


FAULT = ("gpu_fault", 1)


@pytest.mark.parametrize("fault", FATAL)
def test_a_fatal_fault_ends_the_job_at_once(fault):
    assert verdict(fault, [0.2], quiet_s=0) == FAULT


@pytest.mark.parametrize("fault", SEVERE)
def test_a_severe_fault_ends_only_a_job_that_then_stops_or_fails_in_cuda(fault):
    assert verdict(fault, [0.2], quiet_s=0) is None
    assert verdict(fault, [9]) is None
    assert verdict(fault, [11]) == FAULT
    assert verdict(fault, [0.2], affected=CUDA_ERROR) == FAULT


def test_a_fault_found_after_the_verdict_keeps_the_last_save_and_leaves_a_preemption_as_it_is():
    user = placement.GpuUser(("a",), True, PID, 900, 11, uses_fabric=True)
    view = View(1, {0: RankReport(0, beats=50, gpu=placement.gpu_use(user, faults_after(GSP_TIMEOUT, [1])))})
    crash = Finding(Kind.CRASH, "a connection broke", last_save=LastSave(120, 250, 31))
    found = with_hardware(crash, view)
    assert (found.kind, found.last_save) == (Kind.GPU_FAULT, crash.last_save)
    preempted = preemption.instead_of(crash, was_signalled=True, is_saving=False)
    assert with_hardware(preempted, view) == preempted


def with_memory_busy(ratio):
    return {"n": Hardware(gpus=(Gpu(1, "b", readings={"memory_utilization_ratio": GpuReading("value", ratio)}),))}


NOT_ENDED = {
    "it beat once more, and then paused": {"ages": [61], "quiet_s": 60},
    "it beat twice in quick succession": {"quiet_s": 10.7, "affected": WAITS | {"earlier_beat_age_s": 10.9}},
    "its collectives went on, and then it paused": {
        "ages": [60],
        "quiet_s": 30,
        "affected": WAITS | {"beat_age_s": 61},
    },
    "it trained through the fault, which recurs in a pause": {"ages": [100, 20], "quiet_s": 30},
    "the fault is too recent": {"ages": [5], "quiet_s": 60},
    "a peer still moves": {"peer": WAITS | {"quiet_s": 3}},
    "its steps are long": {"ages": [50], "peer": WAITS | {"step_s": 20}},
    "no step has been timed": {"ages": [50], "peer": WAITS | {"step_s": 0}, "affected": WAITS | {"step_s": 0}},
    "the rank is in a phase": {"affected": IDLE | {"phase": Phase("save")}},
    "a peer is in a phase": {"peer": WAITS | {"phase": Phase("save")}},
    "the rank works": {"affected": IDLE | WORKS},
    "the rank works slowly": {"affected": IDLE | {"activity_age_s": 4}},
    "nobody waits, and a peer works": {"affected": IDLE, "peer": IDLE | WORKS},
    "the rank only waits for a peer": {"peer": IDLE},
    "data is on the move": {"peer": WAITS | {"traffic_age_s": 1}},
    "a GPU computes": {"hardware": with_memory_busy(0.4)},
    "the rank had paused long before": {"quiet_s": 40, "affected": IDLE},
    "the rank has finished": {"affected": IDLE | {"done": True}, "peer": IDLE | {"done": True}},
    "a rank is unwatched": {"world_size": 3, "affected": IDLE},
    "the GPU is only presumed": {"sure": False},
    "the fault is another process's": {"fault": XID + "94, pid=5, name=python, Contained"},
    "the job has a longer deadlock timeout": {"limits": Limits(deadlock=60)},
    "the job is paused": {"paused_s": 5},
}
ENDED = {
    "the rank is idle, and its peer spins": {"affected": IDLE, "peer": WAITS | WORKS},
    "all ranks spin": {"affected": WAITS | WORKS, "peer": WAITS | WORKS, "hardware": with_memory_busy(0)},
    "it issued a collective just after": {"ages": [12], "quiet_s": 11, "affected": WAITS | {"beat_age_s": 13}},
    "its last beat was read just after": {"quiet_s": 10.7, "affected": WAITS | {"earlier_beat_age_s": 11.1}},
    "the Xid keeps recurring": {"ages": [11, 6, 1]},
    "the Xid comes long after all began to wait": {"quiet_s": 56},
    "three long steps have passed": {"ages": [61], "peer": WAITS | {"step_s": 20}},
    "the ordinary wait runs out": {"ages": [125], "quiet_s": 121},
    "a peer loses its connection": {
        "ages": [1],
        "peer": WAITS | {"error": Error("DistBackendError", "Connection reset", origin="collective")},
    },
}


@pytest.mark.parametrize("case", NOT_ENDED)
def test_a_severe_fault_does_not_end_a_job_whose_pause_has_another_explanation(case):
    assert verdict(**NOT_ENDED[case]) is None


@pytest.mark.parametrize("case", ENDED)
def test_a_severe_fault_is_blamed_if_nothing_else_explains_the_stop(case):
    assert verdict(**ENDED[case]) == FAULT


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (XID + "48, an error", None),
        (XID + "95, Uncontained", None),
        ("ResetRequired", None),
        (XID + f"94, pid={PID}, name=python, Contained", FAULT),
        (XID + "79, gone", FAULT),
        ("GpuIsLost", FAULT),
    ],
)
def test_with_mig_only_a_lost_gpu_or_the_ranks_own_pid_shortens_the_wait(fault, expected):
    assert verdict(fault, [60], mig=True) == expected
    assert verdict(fault, [1], mig=True, affected=CUDA_ERROR) == FAULT
