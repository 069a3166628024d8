"""The descendants of a rank. They are recorded while it lives, since orphans get a new parent."""

import os
from collections import defaultdict
from collections.abc import Callable, Container, Iterable

import psutil

from collectors.processes import Process, Stat, list_folder, read_stat, read_text

_HAS_CHILDREN_FILES = os.path.exists(f"/proc/self/task/{os.getpid()}/children")
_GLANCES_PER_REFRESH = 10


class ProcessTable:
    """The host's processes. Each is read once, when first seen, so a refresh costs one listing of /proc."""

    def __init__(self) -> None:
        self._stats: dict[int, Stat] = {}
        self._children: dict[int, list[int]] = {}
        self._fresh = False

    def expire(self) -> None:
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
        # Read afresh: the table may hold an earlier process with that pid.
        stats = (read_stat(pid) for pid in self.child_pids(parent.pid) if pid not in known)
        return [Process(s.pid, s.started) for s in stats if s and s.parent == parent.pid and parent.stat()]


class ProcessTree:
    def __init__(self, head: Process, table: ProcessTable, strangers: Container[Process]) -> None:
        """`strangers` are ranks in their own right: under Lightning, rank 0 is the parent of the rest."""
        self.head = head
        self.descendants: set[Process] = set()
        self._table, self._strangers = table, strangers
        self._glimpsed: list[int] | None = None
        self._glances = 0

    def glance(self) -> None:
        """A cheap `refresh`: the main thread's children are seen at once, and others within ten glances."""
        glimpsed = self._table.child_pids(self.head.pid, of_all_threads=False)
        self._glances += 1
        if glimpsed != self._glimpsed or self._glances >= _GLANCES_PER_REFRESH:
            self.refresh()
        self._glimpsed = glimpsed

    def refresh(self) -> None:
        self._glances = 0
        found = {each for each in self.descendants if self._still_belongs(each)}
        queue, known = [self.head, *found], {each.pid for each in found}
        while queue:
            for child in self._table.children(queue.pop(), known):
                if child not in found and child not in self._strangers:
                    found.add(child)
                    queue.append(child)
        self.descendants = found

    def _still_belongs(self, process: Process) -> bool:
        if process in self._strangers or (stat := process.stat()) is None:
            return False
        if stat.parent == self.head.pid:
            return True
        line = process.ancestors()
        return not any(each in self._strangers for each in line[: line.index(self.head) if self.head in line else 0])

    def adopt_orphans(self, is_forked_from_head: Callable[[Process], object]) -> None:
        """Find children that lost their parent before a refresh saw them."""
        successor = read_stat(self.head.pid)
        pid_is_ours = successor is None or successor.started == self.head.started
        for stat in self._table.stats():
            process = Process(stat.pid, stat.started)
            if stat.started < self.head.started or process == self.head or process in self._strangers:
                continue
            in_its_session = pid_is_ours and stat.session == self.head.pid
            if (in_its_session or is_forked_from_head(process)) and not any(
                each in self._strangers and each != self.head for each in process.ancestors()
            ):
                self.descendants.add(process)
        self.refresh()
