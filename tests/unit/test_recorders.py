"""When torch's Flight Recorder is turned on or reported as unreadable, and how its entries are read."""

import sys
from types import SimpleNamespace

import pytest

from watchdog.hook.collectives import recorder_settings
from watchdog.hook.collectives.recorder_entries import GroupStatus, Ring

NEW, OLD = "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"


@pytest.fixture
def with_torch(monkeypatch):
    def pretend(version, **env):
        monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(__version__=version))
        monkeypatch.setattr(recorder_settings.os, "environ", env)
        return env

    return pretend


@pytest.mark.parametrize(
    ("version", "env", "expected"),
    [
        ("2.6.0+cu124", {}, {OLD: "2000"}),
        ("2.10.0", {}, {NEW: "2000"}),
        ("2.6.0", {NEW: "50"}, {NEW: "50", OLD: "50"}),
        ("2.11.0", {}, {}),
        ("2.6.0", {OLD: "0"}, {OLD: "0"}),
        ("2.9.0", {NEW: "50"}, {NEW: "50"}),
    ],
)
def test_the_recorder_is_turned_on_where_torch_leaves_it_off_and_the_user_has_not_chosen(
    with_torch, version, env, expected
):
    env = with_torch(version, **env)
    recorder_settings.turn_on_here()
    assert env == expected


def test_meshdog_run_sets_a_size_that_the_user_and_the_script_can_override(with_torch):
    recorder_settings.turn_on_for_command(chosen := {OLD: "0"})
    assert chosen == {OLD: "0"}
    recorder_settings.turn_on_for_command(env := with_torch("2.14.1"))
    assert env[NEW] == "2000"
    env[OLD] = "20000"
    recorder_settings.turn_on_here()
    assert NEW not in env


@pytest.mark.parametrize(
    ("version", "backend", "env", "words"),
    [
        ("2.14.1", "nccl", {}, None),
        ("2.15.0", "nccl2", {NEW: "0"}, f"set {NEW}=2000"),
        ("2.14.1", "nccl", {NEW: "10", OLD: "0"}, None),
        ("2.9.0", "gloo", {}, f"set {NEW}=2000"),
        ("2.6.0", "nccl", {NEW: "2000"}, f"set {OLD}=2000"),
        ("2.6.0", "nccl", {OLD: "2000"}, None),
        ("2.6.0", "gloo", {OLD: "2000"}, "torch 2.8"),
        ("2.4.1", "nccl", {OLD: "2000"}, "torch 2.5"),
        ("2.14.1", "nccl", {"NCCL_BLOCKING_WAIT": "1"}, "under NCCL_BLOCKING_WAIT"),
        ("2.14.1", "nccl", {"TORCH_NCCL_BLOCKING_WAIT": "0"}, None),
        ("2.14.1", "gloo", {"TORCH_NCCL_BLOCKING_WAIT": "1"}, None),
    ],
)
def test_the_reason_says_how_to_make_the_recorder_readable(with_torch, version, backend, env, words):
    with_torch(version, **env)
    reason = recorder_settings.why_unreadable(backend)
    assert reason is None if words is None else words in reason


def entry(name, seq, retired=False, p2p=0, group=0):
    sizes = [] if name == "coalesced" else [[4]]
    return {
        "pg_id": group,
        "process_group": ("0", ""),
        "profiling_name": f"nccl:{name}",
        "collective_seq_id": seq,
        "p2p_seq_id": p2p,
        "is_p2p": name.startswith(("send", "recv")),
        "retired": retired,
        "state": "scheduled",
        "input_sizes": sizes,
    }


DONE = entry("all_reduce", 5, retired=True)
BATCH = [entry("send 0->1", 5, p2p=1), entry("recv 0<-2", 5, p2p=1)]
CASES = {
    "a pending collective": ([DONE, entry("all_reduce", 6)], (6, 5), 6, ["all_reduce #6"]),
    "one that the status has seen finish": ([DONE, entry("all_reduce", 6)], (6, 6), 6, []),
    "one before another that has finished": ([entry("all_reduce", 4), DONE], (5, 4), 5, []),
    "blocking wait, which retires nothing": ([entry("all_reduce", 5)], (-1, -1), 5, []),
    "a finished batch": ([DONE, *BATCH, entry("coalesced", 5, True, 1)], (1, 1), 5, []),
    "a pending batch": ([DONE, *BATCH, entry("coalesced", 5, p2p=1)], (1, 5), 5, ["send 11", "recv 12"]),
    "the same, with counters equal by chance": (
        [DONE, *BATCH, entry("coalesced", 5, p2p=1)],
        (5, 5),
        5,
        ["send 11?", "recv 12?"],
    ),
    "a group with only sends": ([entry("send 0->2", 0, p2p=9)], (9, 8), 0, ["send 12"]),
    "a captured send": ([entry("send 0->1", 4, p2p=1), DONE], (5, 5), 5, ["send 11?"]),
    "a finished uneven gather": ([*[entry("_broadcast_oop", 6)] * 2, entry("coalesced", 6, True)], (6, 5), 6, []),
    "an earlier group of the same name": ([DONE, entry("all_reduce", 6)], (6, 5), 0, []),
    "the same, with entries of the new one": ([DONE, entry("broadcast", 1, group=1)], (1, -1), 1, ["broadcast #1"]),
}


@pytest.mark.parametrize(("entries", "counters", "issued", "pending"), CASES.values(), ids=CASES)
def test_what_is_pending(entries, counters, issued, pending):
    entries = [fields | {"record_id": number} for number, fields in enumerate(entries)]
    status = {entries[-1]["pg_id"]: GroupStatus(enqueued=counters[0], completed=counters[1])}
    progress = Ring("nccl", entries, status).progress("0", [10, 11, 12], issued, [])
    found = [f"{op['operation']} #{op['seq']}" for op in progress.get("collectives", ()) if op["pending"]]
    for transfer in progress.get("transfers", ()):
        found.append(f"{transfer['operation']} {transfer['peer']}{'' if transfer['confirmed'] else '?'}")
    assert found == pending
