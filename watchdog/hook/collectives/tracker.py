"""Tracks this rank's collectives: their counters at every tick, and their entries when the daemon asks."""

import contextlib
import math
from collections.abc import Set
from typing import Any, NamedTuple

from watchdog.common.stderr import print_notice_once
from watchdog.hook.collectives import flight_recorder, groups
from watchdog.hook.collectives.groups import GLOO, LEGACY_NCCL, distributed, is_on_gpu
from watchdog.hook.collectives.recorder_entries import Entry, GroupStatus, Ring
from watchdog.hook.collectives.recorder_settings import why_unreadable
from watchdog.hook.introspection import call_kinds
from watchdog.hook.introspection.stacks import Location
from watchdog.hook.introspection.training_thread import TrainingThread
from watchdog.hook.isolation.unpatched import time

_REREAD_S = 2.0  # How often to reread the groups' timeouts, which seldom change.
_STILL_BEFORE_A_DUMP_S = 0.25  # Long enough that a thread that is running does not look blocked.
_QUICK_ENTRIES = 300  # A dump holds the GIL for 20 microseconds an entry, and with stacks for longer.
_ISSUED_BEFORE_A_NOTICE = 3  # Unrecorded collectives per group, before we conclude that the recorder is off.
_DEFAULT_TIMEOUT_S = 600.0  # torch's default for NCCL, used until a group's own timeout has been read.


class Rest(NamedTuple):
    """The least time between two polls: `factor` times the CPU time of the last, but no more than `longest_s`."""

    factor: float
    longest_s: float


class CollectiveTracker:
    """The state of this rank's collectives, over all of its process groups and backends."""

    def __init__(self, thread: TrainingThread) -> None:
        self.enqueued = self.completed = 0  # Summed over the groups.
        self.pending_on_cpu = False
        self.pending_gpu_groups = 0
        self.timeout_s = _DEFAULT_TIMEOUT_S  # The shortest timeout of any group.
        self._thread = thread
        self._generation: tuple[int, ...] = ()
        self._backends: dict[str, bool] = {}  # For each backend's name, whether its recorder can be read.
        self._status: dict[str, dict[int, GroupStatus]] = {}
        self._issued_unrecorded = 0
        self._polled_at = self._found_at = -math.inf
        self._poll_s = 0.0  # The CPU time of the last poll.
        # A dump is slow, so each is kept until the status changes or the training thread runs.
        self._dumps: dict[str, tuple[float, list[Entry]]] = {}

    @property
    def pending(self) -> bool:
        return self.pending_on_cpu or self.pending_gpu_groups > 0

    def poll(self, rest: Rest) -> bool:
        """Return whether a collective was issued or has completed since the last poll. This makes no CUDA call."""
        if time.monotonic() < self._polled_at + min(self._poll_s * rest.factor, rest.longest_s):
            return False
        try:
            self._find_backends()
            began_s = time.thread_time()
            status = {name: flight_recorder.read_status(name) for name, readable in self._backends.items() if readable}
            status = {name: counters for name, counters in status.items() if counters}
            unrecorded = self._count_unrecorded(status)
        except Exception:
            self.pending_on_cpu, self.pending_gpu_groups = False, 0
            return False
        self._polled_at, self._poll_s = time.monotonic(), time.thread_time() - began_s
        if (status, unrecorded) == (self._status, self._issued_unrecorded):
            return False
        self._status, self._issued_unrecorded, self._dumps = status, unrecorded, {}
        counters = [(name, group) for name, by_group in status.items() for group in by_group.values()]
        self.enqueued = unrecorded + sum(max(0, group.enqueued) for _, group in counters)
        self.completed = unrecorded + sum(max(0, group.completed) for _, group in counters)
        self.pending_on_cpu = any(group.is_pending for name, group in counters if not is_on_gpu(name))
        self.pending_gpu_groups = sum(group.is_pending for name, group in counters if is_on_gpu(name))
        return True

    def _find_backends(self) -> None:
        """Update the backends in use and the shortest timeout, and warn if the collectives cannot be read."""
        # A group's timeout may be changed at any time, so read again now and then even if no group is new.
        if (generation := groups.generation()) == self._generation and time.monotonic() < self._found_at + _REREAD_S:
            return
        found = [pair for _, backends in groups.backends() for pair in backends.items()]
        reasons = {name: why_unreadable(name) for name, _ in found if name == GLOO or is_on_gpu(name)}
        self._backends = {name: reasons.get(name) is None for name, _ in found}
        self.timeout_s = min(filter(None, (groups.timeout_s(backend) for _, backend in found)), default=self.timeout_s)
        self._generation, self._found_at = generation, time.monotonic()
        # In an NCCL job a gloo group is only a side channel, so do not warn about it.
        main = [name for name in reasons if is_on_gpu(name)] or list(reasons)
        if reason := next(filter(None, map(reasons.get, main)), None):
            _warn_unreadable(reason)

    def _count_unrecorded(self, status: dict[str, dict[int, GroupStatus]]) -> int:
        """Return how many collectives the NCCL groups have issued that no recorder shows."""
        hidden = {name for name in self._backends if is_on_gpu(name) and name not in status}
        if not hidden:
            return 0
        counts = [
            groups.issued(backends[name]) or 0 for _, backends in groups.backends() for name in hidden & {*backends}
        ]
        if self._issued_unrecorded >= _ISSUED_BEFORE_A_NOTICE * len(counts) and all(map(self._backends.get, hidden)):
            _warn_unreadable("this torch records nothing of them; set TORCH_FR_BUFFER_SIZE=2000 before the job starts")
        return sum(counts)

    def issued_on_default_group(self) -> int | None:
        dist = distributed()
        return groups.issued(dist.group.WORLD) if dist else None

    def counts_only_collectives(self, issued: int) -> bool:
        """Return whether the default group's count is free of sends and receives, which gloo counts and NCCL does not.

        Call this once and early: it dumps gloo's ring, and gives up if that is long already.
        """
        try:
            world, backends = next(groups.backends())
            if any(map(is_on_gpu, backends)):
                return True
            if self._is_large(GLOO):
                return False
            ring = flight_recorder.read_entries(GLOO, with_sites=False)
            own = [entry for entry in ring if entry["process_group"][0] == world.group_name]
            return bool(own) and issued <= own[-1]["collective_seq_id"]
        except Exception:
            return False

    def _is_large(self, name: str) -> bool:
        return sum(group.enqueued for group in self._status.get(name, {}).values()) > _QUICK_ENTRIES

    def slow_to_dump(self, may_capture: bool) -> set[str]:
        """Return the backends whose entries `describe` would have to dump anew, and that have many."""
        wanted = (name for name in self._status if self._may_dump(name, may_capture) and not self._has_dump(name))
        return set(filter(self._is_large, wanted))

    def describe(
        self, stack: list[Location], newest_failed: bool, may_capture: bool, skipped: Set[str]
    ) -> list[dict[str, Any]]:
        """Return each of this rank's groups, with its pending and latest collectives and its transfers.

        A group on a `skipped` backend has only its counts.
        """
        try:
            dumps = {
                name: self._entries(name, newest_failed, may_capture) for name in self._status if name not in skipped
            }
            newest = [dump[-1] for dump in dumps.values() if dump and newest_failed]
            failed = max(newest, key=lambda entry: entry["time_created_ns"], default=None)
            rings = {
                name: Ring(name, dumps.get(name, []), self._status.get(name, {}), failed) for name in self._backends
            }
            described = []
            for group, backends in groups.backends():
                name, members = str(group.group_name), groups.members(group)
                for backend in sorted(backends.keys() & rings.keys(), reverse=True):
                    # If a group has two backends, the CPU one gets a suffix so that their names differ.
                    suffix = f":{backend}" if len(backends) > 1 and not is_on_gpu(backend) else ""
                    progress = rings[backend].progress(name, members, groups.issued(backends[backend]), stack)
                    description = getattr(group, "group_desc", None)
                    timeout = {"timeout_s": groups.chosen_timeout_of(backend, backends[backend])}
                    described.append(groups.describe(name + suffix, members, description) | progress | timeout)
        except Exception:
            return []
        return described

    def _entries(self, name: str, has_failed: bool, may_capture: bool) -> list[Entry]:
        """Return a recorder's entries, or an empty list if reading them might disturb the trainer."""
        if not (has_failed or self._may_dump(name, may_capture)):
            return []
        if has_failed or not self._has_dump(name):
            with_sites = has_failed or any(group.is_pending for group in self._status[name].values())
            self._dumps[name] = time.monotonic(), flight_recorder.read_entries(name, with_sites)
        return self._dumps[name][1]

    def _may_dump(self, name: str, may_capture: bool) -> bool:
        thread, status = self._thread, self._status[name].values()
        if is_on_gpu(name) and thread.still_s < _STILL_BEFORE_A_DUMP_S:
            return False  # The rank is running, not waiting, so its groups' counts are enough.
        # The legacy dump calls CUDA, which breaks a graph capture. A thread that synchronises is not capturing.
        is_awaited = thread.kind == call_kinds.SYNCHRONIZE or (any(g.is_pending for g in status) and not may_capture)
        return name != LEGACY_NCCL or (is_awaited and any(group.enqueued >= 0 for group in status))

    def _has_dump(self, name: str) -> bool:
        return name in self._dumps and not (is_on_gpu(name) and self._dumps[name][0] < self._thread.ran_at)


def _warn_unreadable(reason: str) -> None:
    """Warn that the collectives cannot be read. Only rank 0 prints, so that the job's log has it once."""
    with contextlib.suppress(Exception):
        if distributed().get_rank() == 0:
            print_notice_once(f"this job's collectives cannot be read, so a hang is explained less well: {reason}.")
