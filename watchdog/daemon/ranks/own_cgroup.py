"""Reads the memory of the daemon's own cgroup, for the other nodes to have if the kernel kills all that is in it."""

import math
import os
from weakref import WeakKeyDictionary

from collectors import memory
from watchdog.core.processes.memory_trend import MemoryTrend
from watchdog.core.samples import Memory
from watchdog.daemon.ranks.rank import Rank

_READ_INTERVAL_S = 0.25  # Gossip sends the node's status about this often, so more readings would not be sent.
_LIMIT_KEPT_S = 5  # A limit changes only if a pod is resized, which takes longer than this.


class OwnCgroup:
    """The daemon's memory cgroup. A sidecar shares it with its ranks, and a node's service does not."""

    def __init__(self) -> None:
        self._trend = MemoryTrend()
        self._read_at = -math.inf
        self._limit: tuple[memory.Limit, float] | None = None  # With the time at which it was read.
        self._latest: Memory | None = None
        self._counter_paths: WeakKeyDictionary[Rank, str | None] = WeakKeyDictionary()

    def read(self, ranks: list[Rank], now: float) -> Memory | None:
        """Return the memory to put in the node's status, if any of these ranks is in the daemon's cgroup."""
        try:
            path = next(filter(None, map(self._shared_counter_path, ranks)), None)
            if path is None:
                return None
            if now - self._read_at >= _READ_INTERVAL_S:
                self._read_at, self._latest = now, self._trend.record(memory.read_use(self._limit_of(path, now)), now)
        except OSError:  # A read is likeliest to fail when memory is short, so keep the last one.
            pass
        return self._latest

    def _limit_of(self, path: str, now: float) -> memory.Limit:
        if self._limit is None or now - self._limit[1] >= _LIMIT_KEPT_S:
            self._limit = memory.find_limit(path), now
        return self._limit[0]

    def _shared_counter_path(self, rank: Rank) -> str | None:
        if rank not in self._counter_paths:
            path = memory.counter_path(rank.process.pid)
            self._counter_paths[rank] = path if path == memory.counter_path(os.getpid()) else None
        return self._counter_paths[rank]
