"""Measures what a quiet rank and its descendants use, and passes that to the rank's timers."""

import math

from msgspec.structs import replace

from collectors import freezer
from collectors.families import ProcessTree
from collectors.processes import ThreadStates, read_thread_states, read_usage
from collectors.traffic import Traffic
from watchdog.core.limits import Limits
from watchdog.core.progress.meters import RunnableMeter, SpinMeter
from watchdog.core.progress.rank_timers import RankTimers
from watchdog.core.progress.service_waits import awaits_a_reply
from watchdog.core.samples import ProcessState
from watchdog.daemon.ranks.rank_gpus import RankGpus

_MAX_SKIPPED = 3  # The most samples in a row to skip while the hook is busy: its CPU time would count as work.
_THREADS_UNREAD = ThreadStates(waits_for_io=False, runnable=set(), hook_is_runnable=False)


class UsageSampler:
    """Reads one rank's CPU, I/O, socket and GPU use. A read that fails raises OSError."""

    def __init__(self, tree: ProcessTree, timers: RankTimers, gpus: RankGpus, traffic: Traffic) -> None:
        self.state: ProcessState | None = None
        self._tree, self._timers, self._gpus, self._traffic = tree, timers, gpus, traffic
        self._tried_at = self._measured_at = -math.inf  # A try that is skipped or fails measures nothing.
        self._skipped = 0
        self._spin, self._runnable, self._kernel_io_s = SpinMeter(), RunnableMeter(), 0.0

    def is_due(self, limits: Limits, now: float) -> bool:
        """Return whether to measure now.

        Skip the short gap that every step has, but start early enough for two samples before the first roll call,
        because a rate needs two.
        """
        interval_s = min(max(min(limits.stall, limits.deadlock) / 8, 0.09), 0.5)
        usual_s = min(1.5 * self._timers.usual_gap_s, min(limits.shortest_s, 5) / 4 - interval_s - 0.1)
        return now - self._timers.progress_at >= usual_s and now - self._tried_at >= interval_s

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

    def measure(self, limits: Limits, store_port: int | None, now: float) -> None:
        """Pass one sample of the rank's usage to its timers, without the CPU time of the hook or of NCCL's spinning.

        `store_port` is the port of torch's rendezvous store.
        """
        timers, head = self._timers, self._tree.head
        self._tried_at = now
        self.read_state(now)
        heartbeat, quiet_s = timers.heartbeat, now - timers.progress_at
        self._skipped = self._skipped + 1 if heartbeat.hook_busy else 0
        if 0 < self._skipped <= _MAX_SKIPPED:
            return
        self._tree.refresh()
        usage = read_usage(tree := [head, *self._tree.descendants])
        # Reading every thread is slow, so it waits until the rank has long been quiet.
        threads = read_thread_states(tree) if quiet_s > limits.stall / 8 and not timers.stopped else _THREADS_UNREAD
        carried, connections = self._traffic.read(head, tree, store_port)
        self._count_states(threads, now)
        if awaits_a_reply(connections, quiet_s, timers.step_s, limits.stall, heartbeat.asleep_s):
            timers.outside_at = now
        if heartbeat.spinning_groups and timers.hook_is_ticking():
            self._spin.add(read_usage([head]).cpu_s - heartbeat.hook_cpu_s, heartbeat, now)
        else:
            self._spin.add(0, None, now)
        gpu_s, gpu_memory_s = self._gpus.busy_s(heartbeat.waiting, heartbeat.pending, now)
        usage = replace(
            usage,
            cpu_s=usage.cpu_s - heartbeat.hook_cpu_s - self._spin.total_s,
            socket_bytes=carried,
            gpu_s=gpu_s,
            gpu_memory_s=gpu_memory_s,
            kernel_io_s=self._kernel_io_s,
            runnable_s=self._runnable.total_s,
        )
        timers.record_usage(usage, limits, now)

    def _count_states(self, threads: ThreadStates, now: float) -> None:
        """Add the time since the last measurement to the totals of I/O wait and of runnable time."""
        elapsed_s, self._measured_at = now - max(self._measured_at, self._timers.progress_at), now
        self._kernel_io_s += elapsed_s if threads.waits_for_io else 0
        main_is_runnable = self.state is not None and self.state.state == "running"
        runnable = set() if self._timers.heartbeat.spinning_groups else threads.runnable  # NCCL's own threads spin.
        self._runnable.add(elapsed_s, main_is_runnable, runnable, threads.hook_is_runnable)
