"""The judge's rules for ranks on NCCL, as a table. In each case, every rank has been quiet for the given time."""

import pytest

from watchdog.core import fmt
from watchdog.core.judge import judge
from watchdog.core.samples import Call, Collective, Counters, Error, Exit, Group, RankReport, Snapshot, Transfer
from watchdog.core.view import View

SPINS = {"work_age_s": 0, "activity_age_s": 0}
HERE, ELSEWHERE = (("train.py", 1, "main"),), (("train.py", 9, "evaluate"),)
GENERATING = (("/env/transformers/generation/utils.py", 1, "generate"),)
ALIVE = None


def group(*collectives, name="0", issued=None, **fields):
    issued = max((call.seq for call in collectives), default=0) if issued is None else issued
    return Group(name, collectives=collectives, **{"on_gpu": True, "issued": issued} | fields)


def pending(seq=10, operation="all_reduce", **fields):
    return Collective(seq, operation, pending=True, **{"dtype": "Float", "elements": 4, "site": HERE} | fields)


def done(seq=9):
    return Collective(seq, "all_reduce", 4, dtype="Float")


def rank(*groups, call=Call.OTHER, created=1, **fields):
    return {"snapshot": Snapshot(HERE, call == Call.COMMUNICATION, groups, call=call, groups_created=created)} | fields


def syncs(*groups, **fields):
    """A rank that spins in a call such as `.item()`."""
    return rank(*groups, call=Call.SYNCHRONIZE, **SPINS | fields)


def waits(*collectives, **fields):
    return syncs(group(*collectives or [pending()]), **fields)


def absent(**fields):
    return rank(group(done()), **fields)


def creates(name, members):
    making = group(name=name, members=members, creating=True)
    return rank(group(done()), making, call=Call.COMMUNICATION, created=int(name) + 1)


def went_on(name, members, created):
    """A rank that has created this group, and now waits in the default group."""
    return syncs(group(pending(blocking=True)), group(name=name, members=members), created=created)


def receives(peer, confirmed=True):
    return group(done(), transfers=(Transfer("recv", peer, confirmed),))


def counted(issued):
    return group(issued=issued)


def with_gil(enqueued):
    return {"responsive": False, "counters": Counters(enqueued, 9, True, 0, 0)} | SPINS


def aborted(waited_s, status=-6, **fields):
    return {"exit": Exit(status, waited_s=waited_s, **fields), "alive": False}


def raised(message, **fields):
    return rank(error=Error("DistBackendError", f"NCCL error\nLast error:\n{message}", origin="collective"), **fields)


def view(quiet_s, *ranks):
    common = {"node": "n", "beats": 5, "quiet_s": quiet_s, "beat_age_s": quiet_s, "still_s": quiet_s}
    return View(len(ranks), {number: RankReport(number, **common | own) for number, own in enumerate(ranks)})


def crossed(first, second, **fields):
    return rank(group(pending(), name=first), group(done(), name=second), **fields)


def three(odd, usual=None, quiet_s=6):
    """Return a job of three ranks that wait in one collective, where rank 2 issued `odd`."""
    usual = usual or pending(operation=odd.operation)
    return view(quiet_s, waits(usual), waits(usual), waits(odd))


def gather(elements, total=12, operation="all_gather", **fields):
    return pending(operation=operation, elements=elements, output_elements=total, **fields)


IN_BACKWARD = pending(in_backward=True, site=())
A_B = crossed("a", "b", call=Call.SYNCHRONIZE, **SPINS)
SEEN = {"counters": Counters(10, 9, True, 0, 0)}
BEHIND = {"counters": Counters(9, 9, False, 0, 0)}
NVLS = "Failed to bind NVLink SHARP (NVLS) Multicast memory of size 2097152 : CUDA error 1"
NO_ID = "[1] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via c10d key-value store by key '0'"
# Each case is the view, the kind of verdict, the culprits, and text that the message must contain.
CASES = {
    # Pending is not waiting.
    "an awaited rank runs Python": (view(1799, A_B, crossed("b", "a", still_s=0, **SPINS)), ALIVE),
    "it is in one long native call": (view(1799, A_B, crossed("b", "a", **SPINS)), ALIVE),
    "it ran Python a while ago": (view(200, A_B, crossed("b", "a", call=Call.SYNCHRONIZE, still_s=119)), ALIVE),
    "it waits as well": (view(121, A_B, crossed("b", "a", call=Call.SYNCHRONIZE, **SPINS)), "hang", [], "same order"),
    "it sleeps": (view(121, A_B, crossed("b", "a")), "hang", [1], "is idle"),
    "a rank that works awaits one that is idle": (view(1799, waits(still_s=0), absent()), ALIVE),
    "all have issued it, and one runs Python": (view(1799, waits(), waits(still_s=0)), ALIVE),
    "an entry before one that finished": (view(1799, waits(), waits(pending(8), done())), ALIVE),
    "an older hook's batch": (
        view(1799, waits(), waits(Collective(10, "coalesced", pending=True), still_s=None)),
        ALIVE,
    ),
    "on gloo, a rank that burns a core is no waiter": (
        view(1799, rank(group(pending(), on_gpu=False), **SPINS), absent()),
        ALIVE,
    ),
    # Spinning is not working.
    "counts alone": (view(121, syncs(counted(10)), rank(counted(9))), "hang", [1], "collective #10"),
    "counts alone, and the absent rank works": (view(1799, syncs(counted(10)), rank(counted(9), **SPINS)), ALIVE),
    "equal counts": (view(1799, syncs(counted(9)), rank(counted(9))), ALIVE),
    "the same, after busy": (view(1801, syncs(counted(9)), rank(counted(9))), "hang", [1], "less sure"),
    "equal counts, and a GPU that spins": (view(121, syncs(counted(9), gpu_spins=True), rank(counted(9))), "hang", [1]),
    "every GPU spins": (view(1799, *[syncs(counted(9), gpu_spins=True)] * 2), ALIVE),
    "an awaited rank sleeps on its own GPU": (view(1799, waits(), absent(call=Call.SYNCHRONIZE)), ALIVE),
    "a waiter with the GIL": (view(121, waits(**SEEN), with_gil(10), absent(**BEHIND)), "hang", [2]),
    "a worker with the GIL": (view(1799, waits(**SEEN), with_gil(9), absent(**BEHIND)), ALIVE),
    "a worker with the GIL, after busy": (view(1801, waits(**SEEN), with_gil(9), absent(**BEHIND)), "hang", [2]),
    # Sends and receives.
    "a chain of receives": (view(121, syncs(receives(1)), syncs(receives(2)), absent()), "hang", [2], "from rank 2"),
    "the same, to a rank that works": (view(1799, syncs(receives(1)), syncs(receives(2)), absent(**SPINS)), ALIVE),
    "the same, to an idle rank, while another works": (
        view(1799, syncs(receives(1)), absent(), absent(**SPINS)),
        ALIVE,
    ),
    "a receive from a rank that left": (
        view(6, syncs(receives(1)), {"exit": Exit(0), "alive": False}),
        "left_early",
        [1],
    ),
    "one that was only posted": (view(99, rank(receives(1), **SPINS), {"exit": Exit(0), "alive": False}), ALIVE),
    "a stage further on spins in a wait that nothing shows": (
        view(6, syncs(counted(9)), syncs(receives(2)), {"exit": Exit(0), "alive": False}),
        "left_early",
        [2],
    ),
    "the same, with the GIL held": (
        view(6, with_gil(10), syncs(receives(2)), {"exit": Exit(0), "alive": False}),
        "left_early",
        [2],
    ),
    "receives from each other": (view(121, syncs(receives(1)), syncs(receives(0))), "hang", [], "has its receive"),
    "the same, unconfirmed": (view(1799, syncs(receives(1, False)), syncs(receives(0, False))), ALIVE),
    # A rank with everything queued.
    "a GPU that has not started": (three(pending(started=False), pending(started=True), 121), "hang", [2], "GPU of"),
    "the same, with its memory in use": (
        view(1799, waits(pending(started=True)), waits(pending(started=False), traffic_age_s=0)),
        ALIVE,
    ),
    "a GPU that has not finished": (
        view(121, waits(pending(9)), waits(done(), pending()), waits(done(), pending())),
        "hang",
        [0],
    ),
    "no GPU has started": (three(pending(started=False), pending(started=False), 1799), ALIVE),
    "every GPU has started": (three(pending(started=True), pending(started=True), 121), "hang", [], "the network"),
    "nothing is timed": (three(pending(), quiet_s=121), "hang", [], "TORCH_NCCL_ENABLE_TIMING"),
    "all connect for a first collective": (view(1799, waits(pending(1)), waits(pending(1))), ALIVE),
    "a server": (view(9999, *[absent(beats_are_collectives=True)] * 2), ALIVE),
    "one that never starts": (view(1801, *[rank(beats=0, beats_are_collectives=True)] * 2), "startup", []),
    "a server in which a rank waits": (
        view(121, waits(beats_are_collectives=True), absent(beats_are_collectives=True)),
        "hang",
        [1],
    ),
    # Desyncs.
    "a gather of another size": (three(gather(3, 9), gather(4)), "desync", [2], "pad them"),
    "an uneven gather": (three(gather(2), gather(5)), ALIVE),
    "two ways to gather": (three(gather(4, operation="_all_gather_base"), gather(4)), ALIVE),
    "a scatter's root": (three(gather(12, 4, "scatter"), gather(0, 4, "scatter")), ALIVE),
    "a reduction of another type": (three(pending(dtype="Int")), "desync", [2], "Cast"),
    "a broadcast of the same bytes": (three(pending(operation="broadcast", dtype="Byte", elements=16)), ALIVE),
    "all_to_all of other sizes": (three(pending(operation="all_to_all", elements=9)), ALIVE),
    "another place, before stall": (three(pending(site=ELSEWHERE), quiet_s=119), ALIVE),
    "another place": (three(pending(site=ELSEWHERE), quiet_s=121), "desync", [2], "in evaluate"),
    "another place and size": (three(pending(site=ELSEWHERE, elements=1)), "desync", [2], "same order"),
    "gradients left out": (three(pending(elements=1), IN_BACKWARD), "desync", [2], "find_unused_parameters"),
    "a rank out of batches": (three(pending(operation="barrier"), IN_BACKWARD), "desync", [2], "join()"),
    "a stray barrier": (three(pending(operation="barrier"), IN_BACKWARD), "desync", [2], "calls a barrier that"),
    "generation": (three(pending(operation="barrier"), pending(site=GENERATING)), "desync", [2], "synced_gpus"),
    "a group with other members": (
        view(
            6,
            *[syncs(group(name="1", members=(0, 1)), group(pending(1), name="2"), created=3)] * 2,
            syncs(group(pending(1), name="1"), created=2),
        ),
        "desync",
        [2],
        "new_group()",
    ),
    "a skipped group, with a member of it held up in its creation": (
        view(6, went_on("1", (0, 1), 3), creates("1", (0, 1)), creates("2", (2, 3)), went_on("1", (2, 3), 2)),
        "desync",
        [3],
    ),
    "a skipped group, with all its members held up in its creation": (
        view(6, *[creates("1", (0, 1))] * 2, creates("2", (2, 3)), went_on("1", (2, 3), 2)),
        "desync",
        [3],
    ),
    "a skipped group, with the culprit held up in the next": (
        view(6, *[went_on("1", (0, 1), 3)] * 2, creates("2", (2, 3)), creates("1", (2, 3)), waits(created=3)),
        "desync",
        [3],
    ),
    "a group that a rank has yet to create": (view(99, syncs(group(pending(1), name="1"), created=2), waits()), ALIVE),
    "a group that a rank has used and destroyed": (
        view(
            99,
            syncs(group(pending(1, "gather"), name="1"), created=2),
            syncs(group(pending(1, "gather"), name="2"), created=3),
            rank(group(name="1"), created=2, **SPINS),
        ),
        ALIVE,
    ),
    "groups that only share a name": (
        view(99, *[syncs(group(pending(), name="1", members=pair)) for pair in ((0, 1), (0, 1), (2, 3), (2, 3))]),
        ALIVE,
    ),
    # Failures.
    "an abort long before the timeout": (view(9, aborted(9), waits(), absent()), "crash", [0], "SIGABRT"),
    "an abort at the timeout": (view(9, aborted(660), waits(), absent()), "hang", [2]),
    "the same, with its status lost": (view(9, aborted(660, None), waits(), absent()), "hang", [2], "it vanished"),
    "a lost status long before the timeout": (view(9, aborted(9, None), waits(), absent()), "crash", [0], "vanished"),
    "a lost status and no known timeout": (view(9, aborted(660, None, timeout_s=0), waits(), absent()), "crash", [0]),
    "an abort after a peer left": (view(9, aborted(70), {"exit": Exit(0), "alive": False}), "left_early", [1]),
    "a CUDA failure inside NCCL": (view(1, raised("Cuda failure 'an illegal memory access'"), absent()), "crash", [0]),
    "a broken fabric": (
        view(1, waits(), raised(NVLS, node="m"), waits(node="m")),
        "crash",
        [1, 2],
        "nvidia-fabricmanager",
    ),
    "a small /dev/shm": (view(1, waits(), raised("failed to extend /dev/shm/a", node="m")), "crash", [1], "on m "),
    "no ncclUniqueId from a busy rank": (
        view(1, absent(**SPINS), raised(NO_ID, call=Call.COMMUNICATION)),
        "hang",
        [0],
        "first rank",
    ),
    "a collective mismatch error": (
        view(1, waits(), raised("NET/IB : req 0/1 tag 0 peer 10.0.0.2<4> collective mismatch error, local size 4")),
        "desync",
        [],
        "one size and type",
    ),
}
CRITICAL_CASES = ("every GPU has started", "a broken fabric")


@pytest.mark.parametrize("name", CASES)
def test_verdict(name):
    seen, kind, culprits, expected = (*CASES[name], *([], "")[len(CASES[name]) - 2 :])
    found = judge(seen).verdict
    assert (found and found.kind, [culprit.rank for culprit in found.culprits] if found else []) == (kind, culprits)
    if found:
        report = "\n".join((found.summary, *found.notes, found.advice))
        assert expected in report
        assert (found.severity(is_warning=False) == "critical") == (name in CRITICAL_CASES)
        assert ("network" in report) == (name == "every GPU has started")


@pytest.mark.parametrize("label", ["Last error:\n", "NCCL Last Error: "])
def test_a_long_nccl_error_keeps_its_last_error(label):
    message = f"NCCL error in: {'/long/path' * 40}\nncclSystemError: System call failed.\n{label}{NVLS}\nframe #0"
    assert fmt.exception(Error("DistBackendError", message)).endswith(f"Last error: {NVLS}")
