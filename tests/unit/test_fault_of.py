"""Whose fault each failure is, and which failures count as the same, from the judge's findings."""

import json
from pathlib import Path

import pytest
from harness.views import (
    HERE,
    LOST_PEER,
    OUTSIDE,
    STOPPED,
    WORKS,
    absent,
    dead,
    pending,
    rank,
    runs,
    silent,
    view,
    waits,
)

from watchdog.core.hardware import Fault, FaultSeverity, GpuUse
from watchdog.core.health import affected_jobs, xids
from watchdog.core.judge import judge
from watchdog.core.rules import causes
from watchdog.core.samples import Abort, Error, Exit, ProcessState
from watchdog.core.states import Action
from watchdog.daemon.incidents import incident_files

ON_GPU = {"gpu": GpuUse(("GPU-0",)), "still_s": 121}
IN_QUEUE, IN_TORCH = (("/lib/threading.py", 1, "wait"), *HERE), (("/lib/torch/cuda/memory.py", 1, "empty_cache"),)
CUDA = "CUDA error: an illegal memory access was encountered"


def incident(seen):
    return incident_files.incident_of("0123456789", judge(seen).verdict, Action.KILLED, "n", 0)


def raises(message, type="RuntimeError", stack=HERE, origin="own", **fields):
    return view(0, runs(), rank(error=Error(type, message, stack, origin), **fields))


def lost(count, answering):
    absences = tuple(silent(31.2, number=number + 1) for number in range(count))
    return view(31, waits(), *[None] * count, absences=absences, answered=frozenset(answering))


# The expected `fault_of`, whether the failure may pass, and whether hardware could cause it.
BUG, PASSING_CODE = ("code", False, False), ("code", True, False)
UNKNOWN, HARDWARE, PASSING_HARDWARE = ("unknown", True, False), ("unknown", False, True), ("unknown", True, True)
CASES = {
    "an exception": (raises("bad", "ValueError"), BUG),
    "CUDA out of memory": (raises("CUDA out of memory. Tried to allocate 2 GiB", "OutOfMemoryError"), BUG),
    "tensors on two devices": (raises("found at least two devices, cuda:0 and cpu!"), BUG),
    "a kernel's assertion": (raises("CUDA error: device-side assert triggered"), BUG),
    "a missing file": (raises("[Errno 2] No such file or directory", "FileNotFoundError"), BUG),
    "a path that mentions NCCL": (raises("No such file: '/data/nccl-tuning/ECC/a.pt'", "FileNotFoundError"), BUG),
    "a wrong argument called timeout": (raises("unexpected keyword argument 'timeout'", "TypeError"), BUG),
    "urllib's refused connection": (raises("<urlopen error [Errno 111] Connection refused>", "URLError"), UNKNOWN),
    "a client library's timeout": (raises("", "ReadTimeoutError"), UNKNOWN),
    "an overloaded service": (raises("503 Server Error: for url", "HTTPError"), UNKNOWN),
    "a wrong address": (raises("404 Client Error: Not Found for url", "HTTPError"), BUG),
    "a kernel that times out": (raises("CUDA error: the launch timed out and was terminated"), HARDWARE),
    "a CUDA error": (raises(CUDA), HARDWARE),
    "a cuBLAS error": (raises("CUBLAS_STATUS_EXECUTION_FAILED when calling cublasSgemm"), HARDWARE),
    "an I/O error": (raises("[Errno 5] Input/output error", "OSError"), HARDWARE),
    "a refused connection": (raises("refused", "ConnectionRefusedError", origin="connection"), UNKNOWN),
    "a broken Fabric Manager": (raises("NCCL error: NVLS failed", origin="collective"), ("node", False, True)),
    "a small /dev/shm": (raises("NCCL: failed to extend /dev/shm", origin="collective"), HARDWARE),
    "an InfiniBand error": (raises("NCCL NET/IB : Got completion", origin="collective"), ("network", True, False)),
    "a connection that closed": (view(1, rank(error=LOST_PEER), waits()), UNKNOWN),
    "SIGKILL": (view(0, runs(), dead(-9)), UNKNOWN),
    "SIGSEGV": (view(0, runs(), dead(-11)), HARDWARE),
    "out of host memory": (view(0, runs(), {"exit": Exit(-9, out_of_memory=True), "alive": False}), BUG),
    "exit status 1": (view(6, waits(), dead(1, True)), BUG),
    "leaving early": (view(6, waits(), dead(0, True)), BUG),
    "SIGTERM": (view(6, waits(), dead(-15)), ("scheduler", True, False)),
    "abort()": (view(0, runs(), rank(abort=Abort("why"))), PASSING_CODE),
    "a mismatch": (view(6, waits(), waits(), rank(pending(operation="broadcast"))), BUG),
    "a sleep": (view(121, waits(), absent(sleeps=True)), PASSING_CODE),
    "a sleep on a GPU's rank": (view(121, waits(), absent(sleeps=True, **ON_GPU)), PASSING_CODE),
    "an endless loop": (view(1801, waits(), absent(**WORKS, **ON_GPU | {"still_s": 0})), PASSING_CODE),
    "a queue on a GPU's rank": (view(121, waits(), absent(stack=IN_QUEUE, **ON_GPU)), PASSING_CODE),
    "a native call on a GPU's rank": (view(121, waits(), absent(**ON_GPU)), UNKNOWN),
    "a call of torch on a GPU's rank": (view(121, waits(), absent(stack=IN_TORCH, **ON_GPU)), PASSING_HARDWARE),
    "a read that hangs": (view(601, waits(), absent(process=ProcessState(1, "disk-sleep"))), PASSING_HARDWARE),
    "a worker's read": (view(601, waits(), absent(workers=(ProcessState(2, "disk-sleep"),))), PASSING_HARDWARE),
    "a service that never replies": (view(601, waits(), absent(**OUTSIDE)), UNKNOWN),
    "a stopped rank": (view(121, waits(), absent(**STOPPED)), UNKNOWN),
    "a transfer that is stuck": (view(121, waits(), waits()), ("network", True, False)),
    "one lost node of three": (lost(1, "ab"), ("node", True, False)),
    "two lost nodes of three": (lost(2, "a"), ("network", True, False)),
}


@pytest.mark.parametrize(("seen", "expected"), CASES.values(), ids=CASES)
def test_whose_fault_it_is(seen, expected):
    found = incident(seen)
    assert (found.fault_of, found.failure.may_pass, found.failure.may_be_hardware) == expected


@pytest.mark.parametrize(
    ("other", "is_same"),
    [
        (raises("at 0x7f02", stack=(("/scratch/b/train.py", 1, "main"),), node="b", step=9), True),
        (raises("at 0x7f01", stack=(("train.py", 2, "main"),)), False),
        (raises("at 0x7f01", "ValueError"), False),
    ],
)
def test_a_signature_has_the_type_and_the_place_but_not_the_message_or_the_node(other, is_same):
    assert (incident(other).failure.signature == incident(raises("at 0x7f01")).failure.signature) == is_same


def test_exits_with_one_status_are_alike_only_at_one_step():
    first, same, other = (incident(view(6, waits(), dead(1, True, step=step))).failure for step in (5, 5, 4))
    assert first.signature == same.signature != other.signature


@pytest.mark.parametrize(("fields", "step"), [({}, 5), ({"step": None, "beats": 8}, 8), ({"beats": 0}, None)])
def test_a_failure_has_its_culprits_step_or_else_its_beats(fields, step):
    assert incident(raises("bad", **fields)).failure.step == step


@pytest.mark.parametrize(("nodes", "expected"), [("aa", ("unknown", True)), ("ab", ("code", False))])
def test_one_cuda_error_on_several_nodes_at_once_is_not_the_hardware(nodes, expected):
    seen = view(0, *(rank(error=Error("RuntimeError", CUDA, HERE), node=node) for node in nodes))
    finding = causes.with_other_ranks(judge(seen).verdict, seen.ranks.values())
    assert (finding.fault_of, finding.failure.may_be_hardware) == expected


@pytest.mark.parametrize(
    ("part", "advice", "expected"), [("gpu", xids.RESET, "node"), ("gpu", xids.DEBUG, "code"), ("link", "", "network")]
)
def test_whose_fault_a_hardware_warning_is(part, advice, expected):
    assert affected_jobs.fault_of(Fault(part, FaultSeverity.WARNING, "", advice)) == expected


def test_an_incident_of_the_first_format_gets_fault_of_from_its_kind(tmp_path):
    stored = json.loads((Path(__file__).parents[1] / "data/format-1/incidents/3e66aa145c.json").read_text())
    for number, kind in enumerate(("hang", "desync", "gpu_fault", "from_a_later_release")):
        (tmp_path / f"{number:06}.json").write_text(json.dumps(stored | {"kind": kind, "time": number}))
    assert [found.fault_of for found in incident_files.read_all(tmp_path)] == ["unknown", "code", "node", "unknown"]
