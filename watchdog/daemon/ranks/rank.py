"""One watched process: what the collectors and its hook say of it, gathered into a report."""

import contextlib
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from collectors import heartbeats, memory, stacks
from collectors.families import ProcessTable, ProcessTree
from collectors.processes import Process, can_ask_for_statuses
from collectors.traffic import SocketTable, Traffic, shares_our_network
from watchdog.core.limits import Limits
from watchdog.core.mesh.attempts import Assignment
from watchdog.core.processes.exit_status import coming_exit, exit_of
from watchdog.core.processes.oom import OomKills
from watchdog.core.progress.rank_timers import RankTimers
from watchdog.core.samples import Abort, Error, Exit, Heartbeat, RankReport, Snapshot, Stack
from watchdog.daemon.base.tasks import in_thread_when_possible, spawn
from watchdog.daemon.hardware.monitor import HardwareMonitor
from watchdog.daemon.net.unix_messages import (
    Aborted,
    AnyMessage,
    Crashed,
    Hello,
    IdentityChanged,
    SnapshotTaken,
    SocketTableOpened,
)
from watchdog.daemon.net.unix_server import Connection
from watchdog.daemon.ranks.exit_watch import ExitWatch, OpenPidfd
from watchdog.daemon.ranks.rank_gpus import RankGpus
from watchdog.daemon.ranks.usage_sampler import UsageSampler
from watchdog.daemon.ranks.worker_stacks import WorkerStacks

_QUIET_S = 0.2  # From here on a rank's work is measured. A rank that makes progress costs one read.
_CENSUS_INTERVAL_S = 1.0
_STDERR_KEPT_S = 10
_IN_A_DEBUGGER = "this rank is in a debugger or at a prompt, so its job's timers are held"
_UNATTENDED = ", but only until the `busy` timeout, since it has neither a terminal nor a client"


@dataclass
class Host:
    """What the ranks of one node share."""

    node: str
    hardware: HardwareMonitor
    processes: ProcessTable = field(default_factory=ProcessTable)
    sockets: SocketTable = field(default_factory=SocketTable)
    rank_processes: set[Process] = field(default_factory=set)


class Rank:
    def __init__(
        self, process: Process, uid: int, hello: Hello, fds: list[int], host: Host, open_pidfd: OpenPidfd | None = None
    ) -> None:
        """Take over `fds`, unless this raises OSError because the process cannot be read just now."""
        now = time.monotonic()
        self.process, self.uid, self.identity = process, uid, hello.identity
        self.connection: Connection | None = None
        self.on_change: Callable[[], None] = lambda: None
        self.assignment = Assignment(0, now - process.least_age_s() if process.stat() else now)
        self.limits, self.observe, self.wants_ras = Limits(), False, False
        self.parent: Process | None = None  # The nearest ancestor that has beaten, if this is a job of one rank.
        self.pool_idle_since: float | None = None
        self.gpus = RankGpus(process, self.assignment.started_at, host.hardware)
        self.timers = RankTimers(now)
        self.tree = ProcessTree(process, host.processes, host.rank_processes)
        self.error: Error | None = None
        self.abort: Abort | None = None
        self.exit: Exit | None = None
        self._thread_error: tuple[Error, int] | None = None  # With the count of beats by then.
        self.disturbed = False  # We have signalled it, so what happens to it now is no cause.
        self.ancestors = process.ancestors()
        self._warned: set[str] = set()
        self.has_beaten = False  # Since the job last looked.
        self.hello, self._host = hello, host
        self._memory_fd, self._dump_fd = fds[:2]
        self.stderr_fd = fds[2] if len(fds) > 2 else None
        self._memory_file = os.fstat(self._memory_fd)
        self._snapshot: tuple[Snapshot, float] | None = None
        self._asked = 0
        self._stacks = WorkerStacks(self.tree)
        self._traffic = Traffic(host.sockets)
        self._usage = UsageSampler(self.tree, self.timers, self.gpus, self._traffic)
        self._census_at = self._exited_at = -math.inf
        self._oom_path = memory.counter_path(process.pid)
        self._oom_kills = OomKills(memory.oom_kills(self._oom_path))
        self._requests = ["note_exit_status"] * (not can_ask_for_statuses())
        self._requests += ["open_socket_table"] * (not shares_our_network(process))
        self._exit_watch = ExitWatch(process, self.catch_up, open_pidfd)

    @property
    def alive(self) -> bool:
        return self.exit is None

    @property
    def may_be_needed(self) -> bool:
        """Return whether its death could break a pool, or a parent that trains."""
        return self.identity.in_pool or self.parent is not None

    @property
    def is_only_observed(self) -> bool:
        return self.observe or (self.may_be_needed and self.pool_idle_since is None)

    @property
    def tells_its_exit(self) -> bool:
        """It lives, and nobody has to poll to learn of its end."""
        return self._exit_watch.will_tell

    def attach(self, connection: Connection) -> None:
        self.connection, self._asked = connection, 0
        connection.on_line = self._hear
        for request in self._requests:
            self.say(type=request)

    def say(self, **message: object) -> None:
        if self.connection is not None:
            self.connection.send(**message)

    def warn_once(self, text: str) -> None:
        if text not in self._warned and len(self._warned) < 300:
            self._warned.add(text)
            self.say(type="notice", text=text)

    def owns(self, memory_fd: int) -> bool:
        return os.path.samestat(os.fstat(memory_fd), self._memory_file)

    def shares_memory(self, process: Process) -> bool | None:
        return process.holds(self.hello.memory_fd, self._memory_file)

    def has_lost_its_hook(self) -> bool:
        """It has become another program, by exec."""
        cut_off = self.alive and (self.connection is None or self.connection.closed)
        return cut_off and self.shares_memory(self.process) is False and any(self.process.arguments())

    def _hear(self, line: AnyMessage) -> None:
        now = time.monotonic()
        self._read_heartbeat(now)
        if isinstance(line, SocketTableOpened):
            for fd in self.connection.take_fds() if self.connection is not None else ():
                self._traffic.use(SocketTable.through(fd))
            return
        if isinstance(line, SnapshotTaken):
            if line.thread_error is not None:
                self._thread_error = (line.thread_error, self.timers.heartbeat.beats)
            self._asked = max(0, self._asked - 1)
            self.timers.ticked_at = now
            if self.error is None:
                self._snapshot = (line.snapshot, self.timers.progress_at)
            return
        if isinstance(line, IdentityChanged):
            self.identity = line.identity
        elif isinstance(line, Crashed):
            self.error, self._snapshot = line.error, (line.snapshot, now)
            self.timers.restart(now)
        elif isinstance(line, Aborted):
            self.abort = Abort(line.reason, line.restart)
        self.on_change()

    def _read_heartbeat(self, now: float) -> None:
        try:
            heartbeat = heartbeats.read_heartbeat(self._memory_fd)
        except OSError:
            self.timers.resume(now)  # It may have made progress.
        else:
            self.has_beaten |= self.timers.read_heartbeat(heartbeat, now)
            self._mention_debugger(heartbeat)

    def _mention_debugger(self, heartbeat: Heartbeat) -> None:
        if heartbeat.debugger and not heartbeat.asking:
            self.warn_once(_IN_A_DEBUGGER + (_UNATTENDED if heartbeat.unattended else ""))

    def catch_up(self) -> None:
        """Notice an exit now, and not when the loop comes to it."""
        try:
            if not self.alive or not self._exit_watch.has_gone():
                return
            status, last = self._exit_watch.status(), heartbeats.read_heartbeat(self._memory_fd)
        except OSError:  # The next sample asks again.
            self.timers.note_unknown(time.monotonic())
            return
        self._exited(status, last)

    def _exited(self, status: int | None, last: Heartbeat) -> None:
        now = self._exited_at = time.monotonic()
        self.has_beaten |= self.timers.read_heartbeat(last, now)
        oom_kill = False
        with contextlib.suppress(OSError):
            oom_kill = bool(status) and self._oom_kills.explains_death(memory.oom_kills(self._oom_path))
        self.exit = exit_of(status, last, self.timers.waited_s, oom_kill)
        self._exit_watch.close()
        self._traffic.use(None)
        # Its last words must be known before anybody acts on its exit.
        on_change, self.on_change = self.on_change, lambda: None
        while self.connection is not None and self.connection.read():
            pass
        self.on_change = on_change
        self.timers.restart(now)
        if self.connection is not None:
            self.connection.close()
        if self.exit.status == 0:
            self._close_stderr()  # Whoever reads it may be waiting for the end of the stream.
        self.on_change()

    def sample(self, now: float) -> None:
        if not self.alive:
            if now - self._exited_at > _STDERR_KEPT_S:
                self._close_stderr()
            return
        if not self._exit_watch.will_tell:
            self.catch_up()
        try:
            if self.alive:
                self._read(now)
        except OSError:
            self.timers.note_unknown(now)

    def _read(self, now: float) -> None:
        collectors = self._host.hardware.collectors
        if now - self._census_at < _CENSUS_INTERVAL_S:
            self._read_heartbeat(now)
        else:
            with collectors.timed("heartbeats"):
                self._read_heartbeat(now)
            with collectors.timed("processes"):
                self._take_census(now)
        self.gpus.refresh(self.identity)
        if now - self.timers.progress_at < _QUIET_S:
            self._usage.state = None
        elif self._usage.is_due(self.limits, now):
            port = self.identity.port
            with collectors.timed("processes"):
                self._usage.measure(self.limits, int(port) if port.isdecimal() else None, now)

    def _take_census(self, now: float) -> None:
        self._census_at = now
        self.tree.glance()
        self._oom_kills.note(memory.oom_kills(self._oom_path), self.timers.heartbeat.ticks)

    def ask(self, collectives: bool) -> None:
        """Ask the hook for a snapshot. `has_answered` says when to stop waiting."""
        if self.alive and self._asked < 2:
            self._asked += 1
            self.say(type="snapshot", collectives=collectives)

    def has_answered(self) -> bool:
        return not self._asked or not self.alive or not self.timers.ticking()

    def owes_reason(self) -> bool:
        able = self.alive and self.timers.ticking()
        with contextlib.suppress(OSError):
            return able and heartbeats.read_heartbeat(self._memory_fd).owes_reason
        return able

    def has_snapshot(self) -> bool:
        return self._snapshot is not None and (self.error is not None or self._snapshot[1] == self.timers.progress_at)

    async def take_stacks(self, by_signal: bool, timeout_s: float) -> None:
        """Of its workers, and of itself if its hook is silent."""

        async def by_its_signal(process: Process) -> Stack:
            if not (by_signal and process.belongs_to(self.uid) and self.shares_memory(process)):
                return ()
            self.disturbed = True
            return await stacks.dump_by_signal(process, self.hello.dump_signal, self._dump_fd)

        with contextlib.suppress(OSError):
            await self._stacks.take(self.alive and not self.timers.ticking(), by_its_signal, timeout_s)

    def with_stacks(self, report: RankReport) -> RankReport:
        with contextlib.suppress(OSError):
            return self._stacks.added_to(report)
        return report

    def report(self, now: float) -> RankReport:
        if self.alive and now - self.timers.progress_at >= _QUIET_S:
            try:
                self._usage.read_state(now)
            except OSError:
                self.timers.note_unknown(now)
        heartbeat = self.timers.heartbeat
        state = self._usage.state if self.alive else None
        responsive = self.alive and self.timers.ticking()
        thread_error, beats_by_then = self._thread_error or (None, 0)
        believed = self.has_snapshot() and (responsive or self.error is not None)
        snapshot = self._snapshot[0] if self._snapshot and believed else None
        failing = self.error is not None or (snapshot is not None and snapshot.in_flight is not None)
        return replace(
            self.timers.report(self.assignment.rank, now),
            node=self._host.node,
            pid=self.process.pid,
            responsive=responsive,
            debugger=heartbeat.debugger or (state is not None and state.state == "traced"),
            process=state,
            snapshot=snapshot,
            error=self.error,
            abort=self.abort,
            exit=self.exit or coming_exit(heartbeat, self.error is not None),
            thread_error=thread_error if beats_by_then == heartbeat.beats else None,
            pool_idle_s=now - (self.pool_idle_since or now) if heartbeat.may_have_a_task else 0,
            alive=self.alive,
            carried=self.assignment.origin is not None,
            gpu=self.gpus.report(now - self.timers.beat_at, now),
            gpu_spins=self.gpus.spins(now),
            variables=tuple(self.identity.variables.items()) if failing else (),
        )

    def mark_condemned(self) -> None:
        self.disturbed = True
        heartbeats.mark_condemned(self._memory_fd)

    def _close_stderr(self) -> None:
        if self.stderr_fd is not None:
            # Closing a file on a hung NFS mount blocks.
            spawn(in_thread_when_possible(partial(_close_quietly, self.stderr_fd)))
            self.stderr_fd = None

    def close(self) -> None:
        self.on_change = lambda: None
        self._exit_watch.close()
        self._traffic.use(None)
        self._close_stderr()
        if self.connection is not None:
            self.connection.close()
        if self._memory_fd >= 0:
            os.close(self._memory_fd)
            os.close(self._dump_fd)
            self._memory_fd = self._dump_fd = -1


def _close_quietly(fd: int) -> None:
    with contextlib.suppress(OSError):
        os.close(fd)
