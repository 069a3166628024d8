"""Turns a Flight Recorder's entries into each group's collectives and transfers (sends and receives).

torch marks an entry as retired when its operation finishes, but with exceptions. NCCL never retires the parts of a
batch or of an uneven gather, nor a send that a CUDA graph captured. torch 2.15 makes the opposite error: it retires
a batch's sends as soon as it issues them.
"""

import math
import re
from collections import defaultdict
from typing import Any, NamedTuple

from watchdog.hook.collectives.groups import GLOO, LEGACY_NCCL, is_on_gpu
from watchdog.hook.introspection.stacks import Location, clean

Entry = dict[str, Any]
_KEPT = 8  # How many of a group's oldest pending collectives, and of its latest ones, go into a snapshot.
_SITE_FRAMES = 16
_PEER = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)")


class GroupStatus(NamedTuple):
    """The sequence numbers of a group's last enqueued, started and completed operations.

    Sends and receives are numbered apart from collectives, but update the same three fields.
    """

    enqueued: int = -1
    started: int = -1
    completed: int = -1

    @property
    def is_pending(self) -> bool:
        return self.enqueued != self.completed


class Operation(NamedTuple):
    """One collective or transfer. A coalesced one has an entry for each part, and one more that closes it."""

    entry: Entry  # The entry that torch retires when the operation ends.
    parts: list[Entry]

    @property
    def is_transfer(self) -> bool:
        return all(part["is_p2p"] for part in self.parts)


def statuses(dump: Entry) -> dict[int, GroupStatus]:
    """Return each group's status from a dump, by the recorder's id for the group."""
    return {
        int(group): GroupStatus(*(int(counters[f"last_{name}_collective"]) for name in GroupStatus._fields))
        for group, counters in dump["pg_status"].items()
    }


class Ring:
    """One recorder's entries, if any were read, and its groups' counters. `failed` is an entry whose call raised."""

    def __init__(
        self, backend: str, entries: list[Entry], status: dict[int, GroupStatus], failed: Entry | None = None
    ) -> None:
        self._on_gpu, self._status, self._failed = is_on_gpu(backend), status, failed
        # torch records when an operation starts on the GPU only if it times its collectives.
        self._timed = any(counters.started >= 0 for counters in status.values())
        self._by_group: dict[str, list[Entry]] = defaultdict(list)
        for entry in _without_truncated_operation(entries):
            self._by_group[entry["process_group"][0]].append(entry)
        self._last_finished_record = None
        if backend not in (GLOO, LEGACY_NCCL):
            finished = (entry for entry in reversed(entries) if entry["retired"] and not entry["is_p2p"])
            self._last_finished_record = next((entry["record_id"] for entry in finished), -1)

    def progress(self, group: str, members: list[int], issued: int | None, stack: list[Location]) -> dict[str, Any]:
        """Return how far this rank has come in a group. `issued` is the group's own count of collectives."""
        counts: dict[str, Any] = {"on_gpu": True, "issued": issued} if self._on_gpu else {}
        own = _since_creation(self._by_group[group], issued)
        found = _operations(own)
        if not found:
            # The status has only ids, not group names. So check whether any group has completed exactly this many.
            settled = any(counters.enqueued == counters.completed == issued for counters in self._status.values())
            return counts | {"finished": issued if settled and self._on_gpu else 0}
        status = self._status.get(own[-1]["pg_id"], GroupStatus())
        transfers = _transfers(found, status, self._timed, members, self._last_finished_record)
        return counts | _collectives(found, status, self._timed, stack, self._failed) | {"transfers": transfers}


def _without_truncated_operation(entries: list[Entry]) -> list[Entry]:
    """Drop a coalesced operation whose first parts the ring has overwritten, because its size would be wrong."""
    if not entries or entries[0]["record_id"] == 0:
        return entries
    end = next((index for index, entry in enumerate(entries) if not _has_same_numbers(entry, entries[0])), len(entries))
    return entries[end:] if _closes(entries[end - 1]) else entries


def _has_same_numbers(entry: Entry, other: Entry) -> bool:
    return all(entry.get(key) == other.get(key) for key in ("pg_id", "collective_seq_id", "p2p_seq_id"))


def _closes(entry: Entry) -> bool:
    """Return whether this is the closing entry of a coalesced operation."""
    return bool(entry["profiling_name"].endswith("coalesced")) and not entry.get("input_sizes")


def _since_creation(own: list[Entry], issued: int | None) -> list[Entry]:
    """Leave out the entries of an earlier group of the same name, which the ring keeps after a re-initialisation."""
    start = len(own) - 1
    while start > 0 and (
        own[start - 1]["pg_id"] == own[start]["pg_id"]
        and own[start - 1]["collective_seq_id"] <= own[start]["collective_seq_id"]
    ):
        start -= 1
    # Numbers above `issued` are an earlier group's. Allow one more, as a collective is recorded before it is counted.
    is_old = issued is not None and any(e["collective_seq_id"] > issued + (not e["retired"]) for e in own[start:][-2:])
    return [] if is_old else own[start:]


def _operations(entries: list[Entry]) -> list[Operation]:
    """Join the parts of each coalesced operation to the entry that closes it, which has no tensors of its own."""
    found: list[Operation] = []
    for entry in entries:
        if not _closes(entry):
            found.append(Operation(entry, [entry]))
            continue
        parts: list[Entry] = []
        while found and _is_part_of(found[-1], entry):
            parts.insert(0, found.pop().entry)
        if parts:  # Skip a closing entry whose parts have left the ring: its number may be an earlier collective's.
            found.append(Operation(entry, parts))
    return found


def _is_part_of(operation: Operation, closing: Entry) -> bool:
    entry = operation.entry
    return operation.parts[0] is entry and not entry["retired"] and _has_same_numbers(entry, closing)


def _collectives(
    found: list[Operation], status: GroupStatus, timed: bool, stack: list[Location], failed: Entry | None
) -> dict[str, Any]:
    """Return the oldest pending collectives, the latest ones, and the highest number that has finished."""
    own = [operation for operation in found if not operation.is_transfer]
    numbers = [operation.entry["collective_seq_id"] for operation in own]
    finished = max((seq for seq, op in zip(numbers, own, strict=True) if _has_finished(op, failed)), default=0)
    # If the group also sends and receives, its counters may be equal by chance while a collective is pending.
    may_be_pending = status.is_pending or (status.enqueued >= 0 and len(own) < len(found))
    pending = [
        index for index, op in enumerate(own) if op.entry is failed or (may_be_pending and numbers[index] > finished)
    ]
    if own and not finished and len(own) == len(found) and status.enqueued == numbers[-1]:
        finished = max(0, min(status.completed, numbers[0] - 1))  # Every finished entry has left the ring.
    chosen = sorted({*pending[:_KEPT], *range(len(own))[-_KEPT:]})
    described = [_collective(own[index], index in pending, timed, stack) for index in chosen]
    return {"collectives": described, "finished": finished}


def _transfers(
    found: list[Operation], status: GroupStatus, timed: bool, members: list[int], retired_at_issue_since: int | None
) -> list[dict[str, Any]]:
    """Return, for each peer, the oldest send and the oldest receive that may not have finished.

    If the recorder retires batches as it issues them, any record after `retired_at_issue_since` may be unfinished.
    """
    newest_finished = max((index for index, op in enumerate(found) if op.entry["retired"]), default=-1)
    unfinished: dict[tuple[str, int], dict[str, Any]] = {}
    for index, operation in enumerate(found):
        entry = operation.entry
        for part in operation.parts if operation.is_transfer else ():
            if (named := _PEER.search(part["profiling_name"])) is None or int(named[2]) >= len(members):
                continue
            key = named[1], members[int(named[2])]
            transfer = {"operation": key[0], "peer": key[1]}
            if not entry["retired"]:
                confirmed = status.is_pending and index > newest_finished
                if not unfinished.get(key, {}).get("confirmed"):
                    unfinished[key] = transfer | {"confirmed": confirmed, "started": _has_started(entry, timed)}
            elif retired_at_issue_since is not None and entry["record_id"] > retired_at_issue_since:
                unfinished.setdefault(key, transfer)
            else:
                unfinished.pop(key, None)
    return list(unfinished.values())[-2 * _KEPT :]


def _has_finished(operation: Operation, failed: Entry | None) -> bool:
    return bool(operation.entry["retired"]) and operation.entry is not failed


def _has_started(entry: Entry, timed: bool) -> bool | None:
    return entry["state"] != "scheduled" if timed else None


def _collective(operation: Operation, pending: bool, timed: bool, stack: list[Location]) -> dict[str, Any]:
    """Return one collective's description for a snapshot. `stack` is the training thread's current stack."""
    entry, first = operation.entry, operation.parts[0]
    backend, _, name = first["profiling_name"].partition(":")
    site = [(clean(f["filename"], 300), f["line"], f["name"]) for f in entry.get("frames", ())[:_SITE_FRAMES]]
    # Is the thread still in that call? It issues on one line and waits on another, so ignore the innermost line.
    inside = bool(site and stack) and site[0][::2] == stack[0][::2] and site[1:] == stack[1 : len(site)]
    # On a GPU the backward pass runs in autograd's own thread, which has no Python stack.
    in_backward = any("torch/autograd/" in file for file, _, _ in site) or (pending and entry.get("frames") == [])
    return {
        "seq": entry["collective_seq_id"],
        "operation": name or backend,
        "elements": _elements(operation, "input_sizes"),
        "output_elements": _elements(operation, "output_sizes"),
        "dtype": _dtype(first),
        "pending": pending,
        "started": _has_started(entry, timed) if pending else None,
        # An NCCL call returns before the GPU has run it, so it never proves that the rank is stuck.
        "blocking": pending and inside and backend == "gloo" and "torch" in site[0][0],
        "in_backward": in_backward,
        "site": site,
    }


def _dtype(entry: Entry) -> str:
    """Return the dtype of the first non-empty tensor. A non-root rank may list an empty tensor with no dtype."""
    for side in ("input", "output"):
        for size, dtype in zip(entry.get(f"{side}_sizes", ()), entry.get(f"{side}_dtypes", ()), strict=False):
            if math.prod(size):
                return str(dtype)
    return ""


def _elements(operation: Operation, key: str) -> int:
    return sum(math.prod(size) for part in operation.parts for size in part.get(key, ()))
