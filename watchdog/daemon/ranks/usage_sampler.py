"""Measures what a quiet rank and its descendants use, and passes that to the rank's timers."""

import math

from msgspec.structs import replace

from collectors import freezer
from collectors.families import ProcessTree
from collectors.processes import ThreadStates, read_thread_states, read_usage, total_usage, usage_of
from collectors.traffic import Traffic
from collectors.usage_cache import UsageCache
from watchdog.core.limits import Limits
from watchdog.core.progress.meters import RunnableMeter, SpinMeter
from watchdog.core.progress.rank_timers import SHORT_TIMEOUT_S, RankTimers
from watchdog.core.progress.service_waits import awaits_a_reply
from watchdog.core.samples import ProcessState, Usage
from watchdog.daemon.ranks.rank_gpus import RankGpus

_MAX_SKIPPED = 3  # The most samples in a row to skip while the hook is busy: its CPU time would count as work.
_THREADS_UNREAD = ThreadStates(waits_for_io=False, runnable=set(), hook_is_runnable=False)


class UsageSampler:
    """Reads one rank's CPU, I/O, socket and GPU use. A read that fails raises OSError."""

    def __init__(self, tree: ProcessTree, timers: RankTimers, gpus: RankGpus, traffic: Traffic) -> None:
        self.state: ProcessState | None = None
        self._tree, self._timers, self._gpus, self._traffic = tree, timers, gpus, traffic
        self._tried_at = self._measured_at = -math.inf  # A try that is skipped or fails measures nothing.
        self._skipped = self._socket_bytes = 0
        self._cache = UsageCache()
        self._quick_since: float | None = None  # Since when the sockets have gone unread in a gap with quick samples.
        self._spin, self._runnable, self._kernel_io_s = SpinMeter(), RunnableMeter(), 0.0

    def is_due(self, limits: Limits, now: float) -> bool:
        """Return whether to take a sample now.

        Skip the short gap that every step has, but start early enough for two samples before the first roll call,
        because a rate needs two. That leaves one tick to spare, which in a usual gap is a slow one.
        """
        interval_s, tick_s = _interval_s(limits), 0.3 if self._timers.is_in_usual_gap(limits, now) else 0.1
        usual_s = min(1.5 * self._timers.usual_gap_s, min(limits.shortest_s, SHORT_TIMEOUT_S) / 4 - interval_s - tick_s)
        return now - self._timers.progress_at >= usual_s and now - self._tried_at >= interval_s

    def is_incomplete(self, now: float) -> bool:
        """Return whether the latest samples are quick ones, and a rule could ask for what they leave out."""
        is_old_enough = now - self._timers.progress_at >= SHORT_TIMEOUT_S / 4
        is_quick = self._quick_since is not None and self._quick_since > self._timers.progress_at
        return is_quick and is_old_enough

    def current_state(self) -> ProcessState | None:
        """Return the state of the rank's process, or None if it has gone."""
        head = self._tree.head
        if (state := head.state()) is None:
            if head.is_hidden():
                raise PermissionError(f"/proc hides pid {head.pid}")
        elif not self._timers.hook_is_ticking() and state.state != "zombie" and freezer.is_frozen(head.pid):
            state = replace(state, state="frozen")
        return state

    def read_state(self, now: float) -> None:
        """Read the rank's process state into `state`, and hold the rank's timers while it is stopped."""
        state = self.state = self.current_state()
        self._timers.set_stopped(state is not None and state.state in ("stopped", "frozen", "traced"), now)

    def measure_quickly(self, limits: Limits, now: float) -> None:
        """Take a sample in a step's usual gap: of the CPU, files and GPU, and of the processes that are known.

        The slow reads, of sockets and of new processes, wait for the next `measure`. Their counters are totals, so it
        sees what has happened meanwhile.
        """
        timers, head = self._timers, self._tree.head
        self._tried_at = now
        if self._is_hook_busy():
            return
        if self._quick_since is None or self._quick_since < timers.progress_at:
            self._quick_since = self._measured_at if self._measured_at > timers.progress_at else now
        usage = total_usage([usage_of(stat := head.stat()), *self._cache.read(self._tree.descendants)])
        self._count_states(stat is not None and stat.state == "R", _THREADS_UNREAD, now)
        self._record(usage, limits, now)

    def measure(self, limits: Limits, store_port: int | None, now: float) -> None:
        """Take a full sample. `store_port` is the port of torch's rendezvous store."""
        timers, head = self._timers, self._tree.head
        self._tried_at = now
        self.read_state(now)
        if self._is_hook_busy():
            return
        self._tree.refresh()
        usage, quiet_s = read_usage(tree := [head, *self._tree.descendants]), now - timers.progress_at
        # Reading every thread is slow, so it waits until the rank has long been quiet.
        threads = read_thread_states(tree) if quiet_s > limits.stall / 8 and not timers.stopped else _THREADS_UNREAD
        # After quick samples the sockets' last counts may be many steps old, so leave out those unused since.
        within_s = math.inf if self._quick_since is None else now - self._quick_since
        self._socket_bytes, connections = self._traffic.read(head, tree, store_port, within_s)
        self._quick_since = None
        self._count_states(self.state is not None and self.state.state == "running", threads, now)
        if awaits_a_reply(connections, quiet_s, timers.step_s, limits.stall, timers.heartbeat.asleep_s):
            timers.outside_at = now
        self._record(usage, limits, now)

    def _is_hook_busy(self) -> bool:
        self._skipped = self._skipped + 1 if self._timers.heartbeat.hook_busy else 0
        return 0 < self._skipped <= _MAX_SKIPPED

    def _record(self, usage: Usage, limits: Limits, now: float) -> None:
        """Pass the rank's usage to its timers, without the CPU time of the hook or of NCCL's spinning."""
        timers, heartbeat = self._timers, self._timers.heartbeat
        if heartbeat.spinning_groups and timers.hook_is_ticking():
            self._spin.add(read_usage([self._tree.head]).cpu_s - heartbeat.hook_cpu_s, heartbeat, now)
        else:
            self._spin.add(0, None, now)
        gpu_s, gpu_memory_s = self._gpus.busy_s(heartbeat.waiting, heartbeat.pending, now)
        usage = replace(
            usage,
            cpu_s=usage.cpu_s - heartbeat.hook_cpu_s - self._spin.total_s,
            socket_bytes=self._socket_bytes,
            gpu_s=gpu_s,
            gpu_memory_s=gpu_memory_s,
            kernel_io_s=self._kernel_io_s,
            runnable_s=self._runnable.total_s,
        )
        timers.record_usage(usage, limits, now)

    def _count_states(self, main_is_runnable: bool, threads: ThreadStates, now: float) -> None:
        """Add the time since the last measurement to the totals of I/O wait and of runnable time."""
        elapsed_s, self._measured_at = now - max(self._measured_at, self._timers.progress_at), now
        self._kernel_io_s += elapsed_s if threads.waits_for_io else 0
        runnable = set() if self._timers.heartbeat.spinning_groups else threads.runnable  # NCCL's own threads spin.
        self._runnable.add(elapsed_s, main_is_runnable, runnable, threads.hook_is_runnable)


def _interval_s(limits: Limits) -> float:
    return min(max(min(limits.stall, limits.deadlock) / 8, 0.09), 0.5)
