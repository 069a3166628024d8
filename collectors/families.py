"""Tracks the descendants of a rank. They are recorded while the rank lives, because orphans get a new parent."""

import os
from collections import defaultdict
from collections.abc import Callable, Container, Iterable

import psutil

from collectors.processes import Process, Stat, list_folder, read_stat, read_text

_HAS_CHILDREN_FILES = os.path.exists(f"/proc/self/task/{os.getpid()}/children")
_QUICK_SCANS_PER_REFRESH = 10


class ProcessTable:
    """A cache of the host's processes. Each is read only when first seen, so a refresh costs one listing of /proc."""

    def __init__(self) -> None:
        self._stats: dict[int, Stat] = {}
        self._children: dict[int, list[int]] = {}
        self._fresh = False

    def expire(self) -> None:
        """Make the next use list /proc again."""
        self._fresh = False

    def stats(self) -> Iterable[Stat]:
        if not self._fresh:
            known = self._stats
            self._stats = {pid: stat for pid in psutil.pids() if (stat := known.get(pid) or read_stat(pid))}
            self._children = defaultdict(list)
            for stat in self._stats.values():
                self._children[stat.parent].append(stat.pid)
            self._fresh = True
        return self._stats.values()

    def child_pids(self, parent: int, of_all_threads: bool = True) -> list[int]:
        if not _HAS_CHILDREN_FILES:
            self.stats()
            return self._children.get(parent, [])
        threads = list_folder(f"/proc/{parent}/task") if of_all_threads else [str(parent)]
        return [int(pid) for thread in threads for pid in read_text(f"/proc/{parent}/task/{thread}/children").split()]

    def children(self, parent: Process, known: Container[int] = ()) -> list[Process]:
        # Read each child again, because the table may hold an earlier process with that pid.
        stats = (read_stat(pid) for pid in self.child_pids(parent.pid) if pid not in known)
        return [Process(s.pid, s.started) for s in stats if s and s.parent == parent.pid and parent.stat()]


class ProcessTree:
    """One process, the `head`, and its descendants, including those that have been orphaned."""

    def __init__(self, head: Process, table: ProcessTable, other_ranks: Container[Process]) -> None:
        """`other_ranks` and their descendants are left out: under Lightning, rank 0 is the parent of the rest."""
        self.head = head
        self.descendants: set[Process] = set()
        self._table, self._other_ranks = table, other_ranks
        self._last_children: list[int] | None = None
        self._quick_scans = 0

    def quick_scan(self) -> None:
        """Call `refresh` if the main thread's children have changed, and otherwise only on every tenth call."""
        children = self._table.child_pids(self.head.pid, of_all_threads=False)
        self._quick_scans += 1
        if children != self._last_children or self._quick_scans >= _QUICK_SCANS_PER_REFRESH:
            self.refresh()
        self._last_children = children

    def refresh(self) -> None:
        """Scan the whole tree: drop the descendants that have exited, and add new ones."""
        self._quick_scans = 0
        found = {process for process in self.descendants if self._still_belongs(process)}
        queue, known = [self.head, *found], {process.pid for process in found}
        while queue:
            for child in self._table.children(queue.pop(), known):
                if child not in found and child not in self._other_ranks:
                    found.add(child)
                    queue.append(child)
        self.descendants = found

    def _still_belongs(self, process: Process) -> bool:
        """Return False if a known descendant is gone, is another rank, or has a rank between itself and the head."""
        if process in self._other_ranks or (stat := process.stat()) is None:
            return False
        if stat.parent == self.head.pid:
            return True
        ancestors = process.ancestors()
        between = ancestors[: ancestors.index(self.head)] if self.head in ancestors else []
        return not any(ancestor in self._other_ranks for ancestor in between)

    def adopt_orphans(self, is_forked_from_head: Callable[[Process], object]) -> None:
        """Add the descendants that lost their parent before a scan saw them.

        A process counts as one if it is in the session that the head leads, or if `is_forked_from_head` says so.
        """
        current = read_stat(self.head.pid)
        pid_is_ours = current is None or current.started == self.head.started
        for stat in self._table.stats():
            process = Process(stat.pid, stat.started)
            if stat.started < self.head.started or process == self.head or process in self._other_ranks:
                continue
            in_its_session = pid_is_ours and stat.session == self.head.pid
            if (in_its_session or is_forked_from_head(process)) and not any(
                ancestor in self._other_ranks and ancestor != self.head for ancestor in process.ancestors()
            ):
                self.descendants.add(process)
        self.refresh()
