"""Xids, GPU placement, links, NCCL's errors, and what the judge makes of them, as tables."""

import os
import time

import pytest
from harness import ras_server
from hypothesis import given
from hypothesis import strategies as st

from collectors import kernel_log, ras
from watchdog.core import nccl_errors
from watchdog.core.hardware import Fault, FaultSeverity, Gpu, GpuReading, GpuUse, Hardware, IbPort
from watchdog.core.health import placement, xids
from watchdog.core.health.fault_log import MAX_FAULTS, FaultLog
from watchdog.core.health.gpus import GpuHealth
from watchdog.core.health.ib_ports import IbPortHealth
from watchdog.core.judge import judge
from watchdog.core.samples import Collective, Error, Exit, Group, Phase, RankReport, Snapshot
from watchdog.core.view import View

XID, SXID = "NVRM: Xid (PCI:0000:1B:00): ", "nvidia-nvswitch3: SXid (PCI:0000:05:00.0): "


def event(message, priority=4):
    return kernel_log.parse(f"{priority},1,2,-;{message}", 0)


@pytest.mark.parametrize(
    ("message", "code", "pid", "severity"),
    [
        (XID + "79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus.", 79, None, "node"),
        ("NVRM: GPU 0000:1b:00.0: GPU has fallen off the bus.", 79, None, "node"),
        ("NVRM: GPU 1b:00.0: GPU has fallen off the bus.", 79, None, "node"),
        ("NVRM: Xid (PCI:1b:00): 79, GPU has fallen off the bus.", 79, None, "node"),
        (
            r"NVRM: The NVIDIA GPU 0000:1b:00.0\x0aNVRM: (PCI ID: 10de:2330) installed in this system has\x0a"
            "NVRM: fallen off the bus and is not responding to commands.",
            79,
            None,
            "node",
        ),
        *((f"{XID}{code}, an error", code, None, "node") for code in (151, 167, 169)),
        *((f"{XID}{code}, a fatal error", code, None, "doubt") for code in (159, 166, 170)),
        (XID + "162, power smoothing", 162, None, "note"),
        ("NVRM: Xid (0000:1b:00): 48, An uncorrectable double bit error", 48, None, "node"),
        (XID + "94, pid=71, name=python, Contained: SM", 94, 71, "process"),
        (XID + "31, pid=71, name=python, MMU Fault", 31, 71, "warning"),
        (XID + "45, pid=71, name=python, Ch 00000010", 45, 71, "note"),
        (XID + "149, NETIR_LINK_EVT  Fatal   XC0 i0 Link 00", 149, None, "node"),
        (XID + "145, pid=5, name=a, Fatal, RLW_REMAP Nonfatal XC0 i0 Link 00", 145, 5, "warning"),
        (XID + "74, pid=5, name=fatal, NVLink: an error on link 3", 74, 5, "doubt"),
        (XID + "154, GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)", 154, None, "node"),
        (XID + "154, GPU recovery action changed from 0x0 (None) to 0x4 (Drain and Reset)", 154, None, "warning"),
        (XID + "154, GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)", 154, None, "note"),
        (XID + "999, something new", 999, None, "warning"),
        (SXID + "12020, Non-fatal, egress sequence ID error", 12020, None, "fabric"),
        (SXID + "20034, Fatal, Link 30 LTSSM Fault Up", 20034, None, "doubt"),
        (SXID + "12028, Non-fatal, Link 32 egress non-posted PRIV error", 12028, None, "warning"),
        (SXID + "12028, Severity 0 Engine instance 32", 12028, None, "note"),
    ],
)
def test_kernel_log_lines_are_classified(message, code, pid, severity):
    found = event(message)
    assert (found.code, found.pid, xids.classify(found).severity) == (code, pid, severity)
    assert found.pci == ("0000:05:00" if found.switch else "0000:1b:00")


@pytest.mark.parametrize("code", range(143, 173))
def test_the_xids_of_recent_drivers_are_known(code):
    assert "does not know" not in xids.classify(event(f"{XID}{code}, an error")).text


def test_the_drivers_other_messages_about_a_gpu_are_no_xid():
    assert event("NVRM: GPU at PCI:0000:1b:00: GPU-0000aaaa-0000-0000-0000-000000000000") is None
    assert event(r"NVRM: The NVIDIA GPU 0000:1b:00.0\x0aNVRM: installed in this system is not supported") is None


def test_what_a_process_put_in_the_kernel_log_is_no_xid():
    assert event(XID + "79, gone", priority=12) is None
    assert event(f"audit: comm={XID}79, gone") is None


def test_an_entry_is_dated_by_when_the_log_was_last_empty_and_half_a_line_waits(tmp_path):
    (path := tmp_path / "kmsg").write_text(f"4,1,2,-;{XID}48, old\n")
    log, began = kernel_log.KernelLog(str(path)), time.monotonic()
    assert log.read() == []
    with open(path, "ab", buffering=0) as file:
        file.write(f"4,2,3,-;{XID}7".encode())
        assert log.read() == []
        written = time.monotonic()
        file.write(b"9, new \xff\n")
    [found] = log.read()
    assert found.code == 79
    assert began < found.after < written


@pytest.mark.slow
@pytest.mark.skipif(not os.access("/dev/kmsg", os.R_OK) or os.geteuid(), reason="needs root and /dev/kmsg")
def test_the_real_kernel_log_is_read_without_blocking_or_replaying():
    assert kernel_log.KernelLog("/dev/kmsg").read() == []


GPUS = [Gpu(n, f"GPU-{'abcd'[n] * 4}", "H100", f"0000:1{n}:00", 3 - n) for n in range(4)]
ALL = (0, 1, 2, 3)


@pytest.mark.parametrize(
    ("minors", "chosen", "indices"),
    [
        (ALL, None, [0, 1, 2, 3]),
        (ALL, "2,0", [2, 0]),
        (ALL, "", []),
        (ALL, "1,-1,2", [1]),
        (ALL, "9", []),
        (ALL, "GPU-cc, GPU-aaaa", [2, 0]),
        (ALL, "MIG-GPU-bbbb/1/0", [1]),
        ((0, 1), "0,1", [2, 3]),
        ((0, 1), "GPU-aaaa", []),
        ((), None, []),
    ],
)
def test_visible_devices_are_counted_within_those_that_the_rank_may_open(minors, chosen, indices):
    seen = placement.visible(GPUS, minors, {} if chosen is None else {"CUDA_VISIBLE_DEVICES": chosen})
    assert ([gpu.index for gpu in seen.gpus], seen.exact) == (indices, True)


def test_an_index_among_unlike_gpus_is_a_guess_unless_they_are_in_bus_order():
    gpus, chosen = [*GPUS[:3], Gpu(3, "GPU-dddd", "T4", "0000:13:00", 0)], {"CUDA_VISIBLE_DEVICES": "1"}
    assert not placement.visible(gpus, ALL, chosen).exact
    assert placement.visible(gpus, ALL, chosen | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}).exact


def test_a_local_rank_surely_has_its_gpu_only_if_the_job_has_a_rank_for_each():
    seen = placement.visible(GPUS, ALL, {})
    assert [placement.presumed(seen, 1, size) for size in (2, 4)] == [(GPUS[1], False), (GPUS[1], True)]
    assert placement.presumed(seen, None, 4) == (None, False)


@pytest.mark.parametrize(
    ("fault", "rank", "expected"),
    [
        ({"fatal": True}, {}, "fatal"),
        ({}, {}, "suspect"),
        ({"gpu": "other"}, {}, ""),
        ({"oldest_s": 101}, {}, ""),
        ({"age_s": 50, "oldest_s": 51}, {}, ""),
        ({"fatal": True}, {"sure": False}, "suspect"),
        ({"severity": FaultSeverity.WARNING}, {}, ""),
        ({"severity": FaultSeverity.DOUBT}, {}, "suspect"),
        ({"severity": FaultSeverity.PROCESS}, {}, "suspect"),
        ({"severity": FaultSeverity.PROCESS, "pids": (7,)}, {}, "suspect"),
        ({"severity": FaultSeverity.PROCESS, "pids": (8,)}, {}, ""),
        ({"severity": FaultSeverity.PROCESS, "pids": (7,)}, {"pid": None}, "suspect"),
        ({"severity": FaultSeverity.FABRIC, "gpu": ""}, {}, ""),
        ({"severity": FaultSeverity.FABRIC, "gpu": ""}, {"uses_fabric": True}, "suspect"),
        ({"severity": FaultSeverity.SILENCE}, {}, "silent"),
        ({"severity": FaultSeverity.SILENCE, "age_s": 90}, {}, ""),
    ],
)
def test_how_a_fault_affects_a_rank(fault, rank, expected):
    fault = {"part": "gpu", "severity": FaultSeverity.NODE, "text": "", "gpu": "mine"} | fault
    rank = {"uuids": ("mine",), "sure": True, "pid": 7, "age_s": 100, "beat_age_s": 1, "uses_fabric": False} | rank
    assert placement.impact(Fault(**fault), placement.GpuUser(**rank)) == expected


def test_a_gpu_that_is_lost_at_its_first_reading_may_have_been_so_for_ever():
    fault_log, lost = FaultLog(), {"utilization_ratio": GpuReading("failed", error="GpuIsLost")}
    health = GpuHealth(fault_log)
    health.update(Gpu(0, "a", readings=lost), 1000)
    health.update(Gpu(1, "b"), 1000)
    health.update(Gpu(1, "b", readings=lost), 1002)
    assert {fault.gpu: fault.oldest_s > 5 for fault in fault_log.faults(1002)} == {"a": True, "b": False}


def test_a_storm_of_xids_is_bounded_and_does_not_push_out_the_severe_one():
    health = GpuHealth(fault_log := FaultLog())
    health.record_xid(event(XID + "79, gone"), [Gpu(0, "a", pci="0000:1b:00")], 0)
    for code in range(1000, 2000):
        health.record_xid(event(f"{XID}{code}, noise"), [], 1)
    assert len(fault_log.entries) == MAX_FAULTS
    assert "Xid 79" in fault_log.faults(2)[0].text


@pytest.mark.parametrize(
    ("later", "words"),
    [
        ([IbPort("a", "active", rate_gbps=400, counters={"symbol_error": 5, "port_xmit_wait": 9})], None),
        ([IbPort("a", "active", rate_gbps=400, counters={"symbol_error": 0})], None),
        ([IbPort("a")], None),
        ([IbPort("a", "active", rate_gbps=100)], "slowed from 400 to 100"),
        ([IbPort("a", "active", counters={"symbol_error": 8})], "symbol_error +3"),
        ([], "vanished"),
    ],
)
def test_only_a_change_for_the_worse_in_a_link_is_a_fault(later, words):
    health, unused = IbPortHealth(fault_log := FaultLog()), IbPort("unused", "down")
    health.update([IbPort("a", "active", rate_gbps=400, counters={"symbol_error": 5, "port_xmit_wait": 0}), unused], 1)
    health.update([*later, unused], 2)
    assert [words in fault.text for fault in fault_log.faults(2)] == ([True] if words else [])


WAITS = {"snapshot": Snapshot(groups=(Group("0", (), (Collective(9, "all_reduce", pending=True),)),))}
SLEEPS = {"snapshot": Snapshot(groups=(Group("0", (), (Collective(8, "all_reduce"),)),))}
CUDA_ERROR = {"error": Error("RuntimeError", "CUDA error: unspecified launch failure")}


def on(impact, *uuids):
    return {"gpu": GpuUse(uuids or ("a",), fault=Fault("gpu", FaultSeverity.NODE, "it broke", gpu="a"), impact=impact)}


def verdict(quiet_s, *ranks, **fields):
    common = {"node": "n", "beats": 5, "quiet_s": quiet_s, "beat_age_s": quiet_s}
    view = View(len(ranks), {n: RankReport(n, **common | rank) for n, rank in enumerate(ranks)}, **fields)
    return judge(view).verdict


@pytest.mark.parametrize(
    ("quiet_s", "ranks", "expected"),
    [
        (0, [{}, on("fatal")], ("gpu_fault", 1)),
        (0, [{"error": Error("ValueError")}, on("fatal")], ("gpu_fault", 1)),
        (0, [on("fatal", "b", "a"), on("fatal")], ("gpu_fault", 1)),
        (0, [{}, on("fatal") | {"done": True}], None),
        (4, [{"phase": Phase("save")}, on("fatal") | {"exit": Exit(-15), "alive": False}], None),
        (0, [{}, on("suspect") | CUDA_ERROR], ("gpu_fault", 1)),
        (0, [{}, on("suspect") | {"error": Error("KeyError", "x")}], ("crash", 1)),
        (0, [{}, on("suspect") | {"exit": Exit(-9), "alive": False}], ("crash", 1)),
        (119, [WAITS, WAITS | on("suspect")], None),
        (121, [WAITS, WAITS | on("suspect")], ("gpu_fault", 1)),
        (121, [SLEEPS, WAITS | on("suspect")], ("hang", 0)),
        (121, [WAITS, WAITS | on("silent")], ("hang", 1)),
        (121, [WAITS | on("silent"), WAITS | on("silent")], ("hang",)),
    ],
)
def test_what_a_gpus_state_does_to_the_verdict(quiet_s, ranks, expected):
    found = verdict(quiet_s, *ranks)
    assert (found and (found.kind.value, *(culprit.rank for culprit in found.culprits))) == expected


def test_a_paused_job_is_not_ended_even_by_a_gpu_fault():
    assert verdict(0, on("fatal"), paused_s=10) is None


@pytest.mark.parametrize(("age_s", "named"), [(125, True), (900, False)])
def test_a_link_is_named_only_if_its_fault_coincides_with_the_stall(age_s, named):
    hardware = {"n": Hardware((Fault("link", FaultSeverity.WARNING, "link x went down", age_s=age_s),))}
    assert ("link x" in verdict(121, WAITS, WAITS, hardware=hardware).headline) == named
    assert "link x" not in str(verdict(121, WAITS, SLEEPS, hardware=hardware))


@pytest.mark.parametrize(
    ("message", "words", "blames"),
    [
        (
            "socketStartConnect: Connect to 10.0.0.2<45> failed : Connection timed out",
            "45 of 10.0.0.2 (ib0 of",
            "network",
        ),
        ("socketPollConnect: connect returned Connection refused, exceeded error", "Connection refused", "network"),
        ("Bootstrap : no socket interface found", "NCCL_SOCKET_IFNAME is not set", "rank"),
        ("Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000", "two ranks on one GPU", "rank"),
        ("Error while creating shared memory segment /dev/shm/nccl-a (size 9)", "/dev/shm", "rank"),
        ("Cuda failure 2 'out of memory'", "GPU memory", "rank"),
        ("NET/IB: Got completion from peer 10.0.0.2<1> with status=12", "other end is 10.0.0.2 (ib0 of far)", ""),
        ("socketProgress: Connection closed by remote peer far<1>", "lost its connection", ""),
    ],
)
def test_nccls_errors_are_put_in_plain_words(message, words, blames):
    rank = RankReport(1, "near", error=Error("DistBackendError", f"NCCL error\nLast error:\n{message}"))
    found = nccl_errors.explain(rank, {"far": Hardware(addresses=(("ib0", "10.0.0.2"),))})
    assert words in "\n".join(found.notes)
    assert found.blames == blames


def test_an_nccl_error_of_the_ranks_own_making_blames_it_and_not_whom_it_awaited():
    error = Error("DistBackendError", "NCCL error: Cuda failure 2 'out of memory'", origin="collective")
    found = verdict(1, SLEEPS, WAITS | {"error": error})
    assert (found.kind.value, found.culprits[0].rank) == ("crash", 1)


def test_both_of_ras_formats_give_the_problems_and_their_processes():
    missing, behind = (("10.0.0.12", 977),), (("10.0.0.11", 4102),)
    text, json = ras.parse(ras_server.TEXT.encode()), ras.parse(ras_server.JSON.encode())
    assert (text.communicators, json.communicators) == (2, 1)
    for report in (text, json):
        found = {problem.kind: (problem.communicator, problem.processes) for problem in report.problems}
        assert found["incomplete"] == ("005be1c0ffee0042", missing)
        assert found["mismatch"] == ("005be1c0ffee0042", behind)
        assert "timeout" in found
    assert text.problems[0].kind == "dead"
    assert "remote" in json.problems[1].text


@given(st.sampled_from([ras_server.TEXT, ras_server.JSON]), st.integers(0, 1500), st.integers(0, 30), st.binary())
def test_a_damaged_ras_report_gives_a_report_or_a_reason(text, start, cut, noise):
    report = ras.parse(text.encode()[:start] + noise + text.encode()[start + cut :])
    assert report.failure or isinstance(report.version, str)
