"""Random schedules of collectives and transfers on simulated GPUs, recorded as torch's NCCL backends record them.

All ranks follow one order, so a schedule can always complete. Hosts run ahead until they synchronise or their queue is
full, and an operation finishes once it is first in the queue of every rank that takes part.
"""

import json
import random
from collections import Counter, deque
from dataclasses import dataclass, field

import msgspec

from watchdog.core.samples import Call, RankReport, Snapshot
from watchdog.core.view import View
from watchdog.hook.collectives.recorder_entries import GroupStatus, Ring

# What the one rank that holds up the others is doing, and the fields of its report that show it.
PAUSES = {
    "python": {"still_s": 0, "work_age_s": 0},
    "native": {"work_age_s": 0},
    "own_gpu": {"call": Call.SYNCHRONIZE},
    "asleep": {},
    "polling": {"still_s": 0},
}
STOPS = ("asleep", "polling")
PLAIN = ("all_reduce", "broadcast", "all_to_all", "_all_gather_base", "allreduce_coalesced")


@dataclass(eq=False)
class Operation:
    """One collective or transfer, shared by the ranks that take part."""

    group: str
    kind: str  # One of PLAIN, "uneven", "send" or "batch".
    ranks: tuple  # The ranks that take part. In a transfer, each sends to the next.


@dataclass
class Recorder:
    """One rank's simulated Flight Recorder. The backend is "nccl" up to torch 2.14, and "nccl2" from 2.15."""

    backend: str
    timed: bool
    rank: int
    groups: dict
    entries: list = field(default_factory=list)
    status: dict = field(default_factory=dict)
    collectives: Counter = field(default_factory=Counter)
    transfers: Counter = field(default_factory=Counter)
    calls: Counter = field(default_factory=Counter)

    def _record(self, group, name, is_p2p=False, sizes=((4,),)):
        self.calls[group] += 1
        entry = {"record_id": len(self.entries), "pg_id": int(group), "process_group": (group, "")}
        entry |= {"collective_seq_id": self.collectives[group], "p2p_seq_id": self.transfers[group], "is_p2p": is_p2p}
        entry |= {"profiling_name": f"{self.backend}:{name}", "state": "scheduled", "retired": False}
        entry |= {"input_sizes": sizes, "output_sizes": sizes, "input_dtypes": ["Float"] * len(sizes)}
        self.entries.append(entry)
        return entry

    def _set_status(self, group, **numbers):
        self.status[int(group)] = self.status.get(int(group), GroupStatus())._replace(**numbers)

    def _transfer_names(self, operation):
        members, index = self.groups[operation.group], operation.ranks.index(self.rank)
        own, before, after = members.index(self.rank), operation.ranks[:index][-1:], operation.ranks[index + 1 :][:1]
        names = [f"recv {own}<-{members.index(peer)}" for peer in before]
        return names + [f"send {own}->{members.index(peer)}" for peer in after]

    def issue(self, operation):
        """Record that the host has issued an operation, and return the arguments for `start` and `finish`.

        They are the entry that will be retired, if any, and its number.
        """
        group, is_transfer = operation.group, operation.kind in ("send", "batch")
        counter = self.transfers if is_transfer else self.collectives
        counter[group] += 1
        names = self._transfer_names(operation) if is_transfer else [operation.kind]
        if operation.kind == "uneven":
            names = ["_broadcast_oop"] * len(operation.ranks) if self.backend == "nccl" else ["all_gather"]
        entries = [self._record(group, name, is_transfer) for name in names]
        if self.backend == "nccl" and operation.kind in ("batch", "uneven"):
            entries.append(self._record(group, "coalesced" if is_transfer else "ALLGATHER_coalesced", sizes=()))
        number = counter[group] if self.backend == "nccl" else self.calls[group]
        self._set_status(group, enqueued=number)
        if self.backend == "nccl2" and operation.kind == "batch":
            for entry in entries:
                self.finish(entry, number)
            return None, number
        return entries[-1], number

    def start(self, entry, number):
        if self.timed and entry is not None:
            entry["state"] = "started"
            self._set_status(entry["process_group"][0], started=number)

    def finish(self, entry, number):
        if entry is not None:
            entry |= {"state": "completed", "retired": True}
            self._set_status(entry["process_group"][0], completed=number)


class Schedule:
    """A random job, run until every rank is blocked because one has stopped issuing operations."""

    def __init__(self, seed, pause, recorded=True, backend=None):
        rng = self._rng = random.Random(seed)
        self.size, self.pause, self.recorded = rng.randint(2, 6), pause, recorded
        self.backend = backend or rng.choice(("nccl", "nccl2"))
        self.paused, self._ring_size = rng.randrange(self.size), rng.choice((40, 2000))
        everybody = list(range(self.size))
        self._groups = {"0": everybody}
        for number in range(1, rng.randint(1, 4)):
            self._groups[str(number)] = sorted(rng.sample(everybody, rng.randint(2, self.size)))
        timed = self.backend == "nccl" and rng.random() < 0.5
        self._recorders = [Recorder(self.backend, timed, rank, self._groups) for rank in everybody]
        self._queues = [deque() for _ in everybody]
        self._queue_limit, synchronising = rng.choice((8, 1024)), rng.choice((0, 0.2, 1))
        # Each group is used once or more first, and a last collective needs every rank.
        opening = [Operation(name, "all_reduce", tuple(ranks)) for name, ranks in self._groups.items()] * 2
        opening = [Operation(op.group, op.kind, op.ranks) for op in opening]
        before, after = ([self._operation() for _ in range(rng.randint(0, 40))] for _ in range(2))
        self._programs = [deque() for _ in everybody]
        for operation in [*opening, *before, "pause", *after, Operation("0", "all_reduce", tuple(everybody))]:
            for rank in [self.paused] if operation == "pause" else operation.ranks:
                self._programs[rank] += [operation, *["synchronize"] * (rng.random() < synchronising)]
        for program in self._programs:
            program.append("synchronize")
        while any([self._run_host(rank) or self._run_gpu(rank) for rank in everybody]):  # noqa: C419 - All run.
            pass
        self._receives_early = rng.random() < 0.3  # The paused rank has posted a receive well ahead of its use.
        if self._receives_early:
            peer = rng.choice([rank for rank in everybody if rank != self.paused])
            recorder = self._recorders[self.paused]
            recorder.start(*recorder.issue(Operation("0", "send", (peer, self.paused))))

    def _operation(self):
        group, members = self._rng.choice(list(self._groups.items()))
        kind = self._rng.choice((*PLAIN, "uneven", "send", "send", "batch", "batch"))
        count = {"send": 2, "batch": self._rng.randint(2, len(members))}.get(kind)
        return Operation(group, kind, tuple(self._rng.sample(members, count) if count else members))

    def _run_host(self, rank):
        program, queue = self._programs[rank], self._queues[rank]
        if (
            not program
            or program[0] == "pause"
            or len(queue) >= (1 if program[0] == "synchronize" else self._queue_limit)
        ):
            return False
        if (operation := program.popleft()) != "synchronize":
            queue.append((operation, self._recorders[rank].issue(operation)))
        return True

    def _run_gpu(self, rank):
        if not self._queues[rank]:
            return False
        operation, handle = self._queues[rank][0]
        self._recorders[rank].start(*handle)
        if not all(self._queues[peer] and self._queues[peer][0][0] is operation for peer in operation.ranks):
            return False
        for peer in operation.ranks:
            self._recorders[peer].finish(*self._queues[peer].popleft()[1])
        return True

    @property
    def fills_a_queue(self):
        """Whether a rank is blocked in a kernel launch because its queue is full. Its stack shows no wait then."""
        return any(program[0] not in ("pause", "synchronize") for program in self._programs)

    def view(self, quiet_s):
        return View(self.size, {rank: self._report(rank, quiet_s) for rank in range(self.size)})

    def _report(self, rank, quiet_s):
        recorder, program = self._recorders[rank], self._programs[rank]
        spinning = {"work_age_s": 0, "call": Call.SYNCHRONIZE if program[0] == "synchronize" else Call.OTHER}
        state = {"still_s": quiet_s, "call": Call.OTHER} | (PAUSES[self.pause] if rank == self.paused else spinning)
        if rank == self.paused and self.pause == "own_gpu" and self._receives_early:
            state["traffic_age_s"] = 0  # Only NVML can distinguish the rank's own kernel from that receive.
        entries = recorder.entries[-self._ring_size :] if self.recorded and state["still_s"] else []
        ring = Ring(self.backend, entries, recorder.status if self.recorded else {})
        groups = [
            {"name": name, "members": members} | ring.progress(name, members, recorder.collectives[name], [])
            for name, members in self._groups.items()
            if rank in members
        ]
        snapshot = msgspec.json.decode(json.dumps({"groups": groups, "call": state.pop("call")}), type=Snapshot)
        return RankReport(rank, "node", beats=5, quiet_s=quiet_s, beat_age_s=quiet_s, snapshot=snapshot, **state)
