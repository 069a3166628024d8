"""One watched process: sampling it, noticing its exit, and the report on it that the judge reads."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from weakref import WeakValueDictionary

from msgspec.structs import replace

from collectors import memory
from collectors.families import ProcessTable, ProcessTree
from collectors.processes import Process
from collectors.traffic import SocketTable, Traffic
from watchdog.common.reaped_statuses import ReapedStatuses
from watchdog.core.limits import Limits
from watchdog.core.mesh.attempts import Assignment, LocalAttempt
from watchdog.core.processes.exit_status import exit_of, imminent_exit
from watchdog.core.processes.oom import ExplainedKills, OomKills
from watchdog.core.processes.shown_commands import command_line
from watchdog.core.progress.rank_timers import SHORT_TIMEOUT_S, RankTimers
from watchdog.core.retries.history import RestartHistory
from watchdog.core.samples import Exit, Heartbeat, Memory, ProcessState, RankReport, Snapshot, Thread
from watchdog.daemon.hardware.monitor import HardwareMonitor
from watchdog.daemon.net.unix_messages import Hello
from watchdog.daemon.ranks.events import RankEvents
from watchdog.daemon.ranks.exit_watch import ExitWatch, OpenPidfd
from watchdog.daemon.ranks.hook_session import HookSession
from watchdog.daemon.ranks.rank_gpus import RankGpus
from watchdog.daemon.ranks.usage_sampler import UsageSampler
from watchdog.daemon.ranks.worker_stacks import WorkerStacks

_QUIET_S = 0.2  # Usage is read only after this long without progress, so a rank that steps costs one read a tick.
_SCAN_INTERVAL_S = 1.0  # Between scans for child processes, which must be known before their parent dies.
_STDERR_KEPT_S = 10  # A failed rank's stderr stays open this long, so that the verdict can still be written to it.
_MAX_ENDED_LAUNCHERS = 64  # Each one exits within seconds, so only the latest matter.


@dataclass
class Host:
    """What the ranks of one node share."""

    node: str
    hardware: HardwareMonitor
    events: RankEvents
    processes: ProcessTable = field(default_factory=ProcessTable)
    sockets: SocketTable = field(default_factory=SocketTable)
    rank_processes: set[Process] = field(default_factory=set)  # These never count as another rank's workers.
    # The launchers to which the daemon has sent SIGTERM.
    ended_launchers: deque[Process] = field(default_factory=lambda: deque(maxlen=_MAX_ENDED_LAUNCHERS))
    reaped: ReapedStatuses | None = None  # Under `meshdog run`: the exit statuses of its command and of orphans.
    explained_kills: WeakValueDictionary[str | None, ExplainedKills] = field(default_factory=WeakValueDictionary)
    time_limit_at: float = math.inf  # From `meshdog run --time-limit`.
    holds_signals: bool = False  # The daemon is a sidecar of `meshdog run`, which saves before it passes SIGTERM on.
    restarts: RestartHistory = field(default_factory=RestartHistory)  # A sidecar's, under `meshdog run --restarts`.
    # When a standby of `meshdog run --preload` became the command. That counts as its start, or it would pass for old.
    released_at: dict[Process, float] = field(default_factory=dict)
    keeps_ended_jobs: bool = False  # Set while the nodes vote on a restart, since a node that leaves its job is out.
    awaits_restart: LocalAttempt | None = None  # The attempt that they vote on. `meshdog kill` can still end its job.
    on_can_save: Callable[[], None] = lambda: None  # Called as soon as a job is first seen to call `should_save()`.
    read_memory: Callable[[list["Rank"], float], Memory | None] = lambda ranks, now: None  # See `OwnCgroup`.


class Rank:
    """A process whose hook has registered, as the kernel shows it. `hook` has what the process itself reports."""

    def __init__(
        self, process: Process, uid: int, hello: Hello, fds: list[int], host: Host, open_pidfd: OpenPidfd | None = None
    ) -> None:
        """Take over `fds`, unless this raises OSError because the process cannot be read just now."""
        now, on_event = time.monotonic(), partial(host.events.put, process)
        self.process, self.uid, self._host = process, uid, host
        started_at = host.released_at.get(process) or (now - process.least_age_s() if process.stat() else now)
        self.assignment = Assignment(0, started_at)
        self.limits, self.observe, self.wants_ras = Limits(), False, False
        self.end_on: tuple[str, ...] = ()  # The kinds of warning that end its job.
        self.parent: Process | None = None  # The nearest ancestor that has beaten, if this is a job of one rank.
        self.pool_idle_since: float | None = None  # Set by `Pools` while the rest of this worker's pool is idle.
        self.gpus = RankGpus(process, self.assignment.started_at, host.hardware)
        self.timers = RankTimers(now)
        self.tree = ProcessTree(process, host.processes, host.rank_processes)
        self.exit: Exit | None = None
        self.was_signalled = False  # The daemon has signalled it, so a failure from now on causes no verdict.
        self.ancestors = process.ancestors()
        arguments = process.arguments()
        self.command_line = command_line(arguments[:-1] if arguments[-1] == "" else arguments)
        self._traffic = Traffic(host.sockets)
        self.hook = HookSession(process, hello, fds, self.timers, self._traffic, on_event)
        self._stacks = WorkerStacks(self.tree, arguments)
        self._usage = UsageSampler(self.tree, self.timers, self.gpus, self._traffic)
        self._scanned_in = self._exited_at = -math.inf
        # The exit status and the last heartbeat. They are kept, since the kernel may drop the status at any time.
        self._last_reading: tuple[int | None, Heartbeat] | None = None
        self._oom_path = memory.counter_path(process.pid)
        explained = host.explained_kills.setdefault(self._oom_path, ExplainedKills())
        self._oom_kills = OomKills(memory.oom_kills(self._oom_path), explained)
        self._exit_watch = ExitWatch(process, on_event, open_pidfd, host.reaped)

    @property
    def alive(self) -> bool:
        return self.exit is None

    @property
    def has_failed(self) -> bool:
        """Return whether the rank's hook has reported an uncaught exception or an `abort()`."""
        return self.hook.error is not None or self.hook.abort is not None

    @property
    def may_be_needed(self) -> bool:
        """Return whether killing this rank could break a process pool, or a parent that trains."""
        return self.hook.identity.in_pool or self.parent is not None

    @property
    def is_only_observed(self) -> bool:
        return self.observe or (self.may_be_needed and self.pool_idle_since is None)

    @property
    def has_pidfd(self) -> bool:
        """Return whether the rank is alive and has a pidfd, so that its exit needs no polling."""
        return self._exit_watch.is_listening

    def has_lost_its_hook(self) -> bool:
        """Return whether the process has become another program, by exec."""
        cut_off = self.alive and not self.hook.is_connected
        return cut_off and self.hook.shares_memory(self.process) is False and any(self.process.arguments())

    def catch_up(self) -> None:
        """Record a crash, an abort or an exit, if there has been one. The caller must then let the job react.

        While a new identity waits for the registry, record nothing: the failure may belong to another job.
        """
        # A launcher may restart its ranks just before the daemon's SIGTERM reaches it, and then passes that on.
        self.was_signalled |= any(launcher in self.ancestors for launcher in self._host.ended_launchers)
        try:
            if self._last_reading is None and self._exit_watch.has_gone():
                self._last_reading = self._exit_watch.status(), self.hook.read_heartbeat()
                self.hook.read_remaining()
        except OSError:  # The next sample checks again.
            self.timers.record_unknown_usage(time.monotonic())
        if self.hook.new_identity is None:
            self.hook.apply_failures(time.monotonic())
            if self.alive and self._last_reading is not None:
                self._record_exit(*self._last_reading)

    def _record_exit(self, status: int | None, last: Heartbeat) -> None:
        now = self._exited_at = time.monotonic()
        self.hook.has_beaten |= self.timers.read_heartbeat(last, now)
        self.exit = exit_of(status, last, self.timers.waited_s, self._may_be_out_of_memory(status))
        if self.exit.out_of_memory:
            self._oom_kills.record_death()
        self._exit_watch.close()
        self._traffic.use_table(None)
        self.timers.restart(now)
        if self.exit.status == 0:
            self.hook.close_stderr()  # Its reader may be waiting for the end of the stream.

    def _may_be_out_of_memory(self, status: int | None) -> bool:
        with contextlib.suppress(OSError):
            kills = memory.oom_kills(self._oom_path)
            if status is None:
                return not self.was_signalled and self._oom_kills.has_unexplained_kill(kills)
            return self._oom_kills.explains_death(kills)
        return False

    def sample(self, now: float) -> None:
        """Update the timers from the heartbeat, and for a quiet rank from its usage. This may find an exit."""
        if not self.alive:
            if now - self._exited_at > _STDERR_KEPT_S:
                self.hook.close_stderr()
            return
        if not self._exit_watch.is_listening:
            self.catch_up()
        try:
            if self.alive:
                self._read(now)
        except OSError:
            self.timers.record_unknown_usage(now)

    def _read(self, now: float) -> None:
        collectors, identity = self._host.hardware.collectors, self.hook.identity
        if (period := now // _SCAN_INTERVAL_S) == self._scanned_in:  # So all ranks are scanned in one tick.
            self.hook.update_timers(now)
        else:
            with collectors.timed("heartbeats"):
                self.hook.update_timers(now)
            with collectors.timed("processes"):
                self._scanned_in = period
                self.tree.quick_scan()
                self._oom_kills.record(_oom_kills_at(self._oom_path, now), self.timers.heartbeat.ticks)
        is_exiting = self.was_signalled or self.has_failed
        self.hook.allow_slow_ticks(not is_exiting and self.timers.allows_slow_ticks(self.limits))
        if not (is_exiting and self.gpus.sure):  # It frees its GPUs, but their fault may be reported later.
            self.gpus.refresh(identity)
        if now - self.timers.progress_at < _QUIET_S:
            self._usage.state = None
        elif self._usage.is_due(self.limits, now):
            if self.timers.is_in_usual_gap(self.limits, now):
                self._usage.measure_quickly(self.limits, now)
            else:
                self._measure(now)

    def complete_usage(self, now: float) -> None:
        """Read what the quick samples of a usual gap leave out, for a report on which a verdict may rest."""
        if not (self.alive and self._usage.is_incomplete(now)):
            return
        with contextlib.suppress(OSError):
            self.hook.update_timers(now)
            self._measure(now)
        if self._usage.is_incomplete(now):  # The read failed, or the hook was busy.
            self.timers.record_unknown_usage(now)

    def _is_partial(self, snapshot: Snapshot | None, now: float) -> bool:
        """Return whether a report may lack readings that a rule could ask for."""
        timers = self.timers
        is_in_a_step = now - timers.progress_at >= SHORT_TIMEOUT_S / 4 and timers.is_in_usual_gap(self.limits, now)
        return is_in_a_step or self._usage.is_incomplete(now) or (snapshot is not None and snapshot.lacks_entries)

    def _measure(self, now: float) -> None:
        port = self.hook.identity.port
        with self._host.hardware.collectors.timed("processes"):
            self._usage.measure(self.limits, int(port) if port.isdecimal() else None, now)

    async def take_stacks(self, by_signal: bool, timeout_s: float) -> None:
        """Take the workers' stacks, and the rank's own if its hook is frozen. `with_stacks` adds them to a report."""

        async def by_its_signal(process: Process) -> list[Thread]:
            if not (by_signal and process.belongs_to(self.uid) and self.hook.shares_memory(process)):
                return []
            self.was_signalled = True
            return await self.hook.dump_stack(process)

        with contextlib.suppress(OSError):
            await self._stacks.take(self.alive and not self.timers.hook_is_ticking(), by_its_signal, timeout_s)

    def with_stacks(self, report: RankReport) -> RankReport:
        with contextlib.suppress(OSError):
            return self._stacks.added_to(report)
        return report

    def process_state(self) -> ProcessState | None:
        """Return the state of the process, if it can be read. This changes no timer."""
        with contextlib.suppress(OSError):
            return self._usage.current_state()
        return None

    def report(self, now: float) -> RankReport:
        """Return all that is known of the rank. For a quiet rank this reads its state from /proc."""
        if self.alive and now - self.timers.progress_at >= _QUIET_S:
            try:
                self._usage.read_state(now)
            except OSError:
                self.timers.record_unknown_usage(now)
        hook, heartbeat = self.hook, self.timers.heartbeat
        state = self._usage.state if self.alive else None
        responsive = self.alive and self.timers.hook_is_ticking()
        snapshot = hook.snapshot if responsive or hook.error is not None else None
        failing = hook.error is not None or (snapshot is not None and snapshot.in_flight is not None)
        is_partial = self.alive and self._is_partial(snapshot, now)
        return replace(
            self.timers.report(self.assignment.rank, now),
            node=self._host.node,
            pid=self.process.pid,
            responsive=responsive,
            debugger=heartbeat.debugger or (state is not None and state.state == "traced"),
            process=state,
            snapshot=snapshot,
            error=hook.error,
            abort=hook.abort,
            exit=self.exit or imminent_exit(heartbeat, hook.error is not None),
            thread_error=hook.thread_error,
            thread_errors=hook.thread_errors,
            threads=hook.threads if snapshot is not None else (),
            command_line=self.command_line,
            pool_idle_s=now - (self.pool_idle_since or now) if heartbeat.may_have_a_task else 0,
            alive=self.alive,
            from_earlier_attempt=self.assignment.origin is not None,
            gpu=self.gpus.report(now - self.timers.beat_at, now),
            gpu_spins=self.gpus.spins(now),
            variables=tuple(hook.identity.variables.items()) if failing else (),
            is_partial=is_partial,
            usual_gap_s=self.timers.usual_gap_s if is_partial else 0,
        )

    def mark_condemned(self) -> None:
        """Record, here and in the shared memory, that the daemon is about to kill the rank."""
        self.was_signalled = True
        self.hook.mark_condemned()

    def close(self) -> None:
        self._exit_watch.close()
        self._traffic.use_table(None)
        self.hook.close()


@lru_cache(maxsize=1)
def _oom_kills_at(path: str | None, now: float) -> int:
    """Return a cgroup's count of kills. The ranks that are sampled together share one read."""
    return memory.oom_kills(path)
