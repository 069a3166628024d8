"""One watched process: what the collectors and its hook say of it, gathered into a report."""

import asyncio
import contextlib
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from collectors import heartbeats, memory, stacks
from collectors.families import Family, ProcessTable
from collectors.processes import Process, read_usage, waits_for_io
from collectors.traffic import SocketTable, Traffic
from watchdog.core.attempts import Holder
from watchdog.core.limits import Limits
from watchdog.core.oom import OomKills
from watchdog.core.samples import Abort, Error, Exit, ProcessState, RankReport, Snapshot, Stack
from watchdog.core.timers import RankTimers, SpinMeter
from watchdog.daemon.background import in_thread
from watchdog.daemon.family_stacks import FamilyStacks
from watchdog.daemon.hardware import Monitor
from watchdog.daemon.local import Connection
from watchdog.daemon.messages import Aborted, AnyLine, Crashed, Hello, IdentityChanged, SnapshotTaken
from watchdog.daemon.tenancy import Tenancy

_QUIET_S = 0.2  # From here on a rank's work is measured. A rank that makes progress costs one read.
_CENSUS_INTERVAL_S = 1.0
_STDERR_KEPT_S = 10


@dataclass
class Host:
    """What the ranks of one node share."""

    node: str
    hardware: Monitor
    processes: ProcessTable = field(default_factory=ProcessTable)
    sockets: SocketTable = field(default_factory=SocketTable)
    seated: set[Process] = field(default_factory=set)


class Rank:
    def __init__(self, process: Process, uid: int, hello: Hello, fds: list[int], host: Host) -> None:
        now = time.monotonic()
        self.process, self.uid, self.identity = process, uid, hello.identity
        self.connection: Connection | None = None
        self.on_change: Callable[[], None] = lambda: None
        self.holder = Holder(0, now - process.least_age_s() if process.stat() else now)
        self.limits, self.observe, self.wants_ras = Limits(), False, False
        self.tenancy = Tenancy(process, self.holder.started_at, host.hardware)
        self.timers = RankTimers(now)
        self.family = Family(process, host.processes, host.seated)
        self.error: Error | None = None
        self.abort: Abort | None = None
        self.exit: Exit | None = None
        self.disturbed = False  # We have signalled it, so what happens to it now is no cause.
        self.is_launcher = self.is_helper = False
        self.ancestors = process.ancestors()
        self._warned: set[str] = set()
        self.has_beaten = False  # Since the job last looked.
        self._hello, self._host = hello, host
        self._memory_fd, self._dump_fd = fds[:2]
        self.stderr_fd: int | None = fds[2]
        self._memory_file = os.fstat(self._memory_fd)
        self._snapshot: tuple[Snapshot, float] | None = None
        self._asked = 0
        self._stacks = FamilyStacks(self.family)
        self._state: ProcessState | None = None
        self._traffic = Traffic(host.sockets)
        self._measured_at = self._census_at = self._exited_at = -math.inf
        self._skipped = 0
        self._spin, self._kernel_io_s, self._runnable_s = SpinMeter(), 0.0, 0.0
        self._oom_path = memory.counter_path(process.pid)
        self._oom_kills = OomKills(memory.oom_kills(self._oom_path))
        self._pidfd = process.open()
        if self._pidfd is not None:
            asyncio.get_running_loop().add_reader(self._pidfd, self._exited)

    @property
    def alive(self) -> bool:
        return self.exit is None

    @property
    def tells_its_exit(self) -> bool:
        """It lives, and nobody has to poll to learn of its end."""
        return self._pidfd is not None

    def attach(self, connection: Connection) -> None:
        self.connection, self._asked = connection, 0
        connection.on_line = self._hear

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
        return process.holds(self._hello.memory_fd, self._memory_file)

    def has_lost_its_hook(self) -> bool:
        """It has become another program, by exec."""
        cut_off = self.alive and self.connection is not None and self.connection.closed
        return cut_off and self.shares_memory(self.process) is False and any(self.process.arguments())

    def _hear(self, line: AnyLine) -> None:
        now = time.monotonic()
        self._read_heartbeat(now)
        if isinstance(line, SnapshotTaken):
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
        self.has_beaten |= self.timers.hear(heartbeats.read_heartbeat(self._memory_fd), now)

    def _exited(self) -> None:
        status = self.process.exit_status(self._pidfd)
        self._close_pidfd()
        while self.connection is not None and self.connection.read():  # Its last words come first.
            pass
        now = self._exited_at = time.monotonic()
        self._read_heartbeat(now)
        heartbeat = self.timers.heartbeat
        self.exit = Exit(
            status=status or (status if heartbeat.exit_status is None else heartbeat.exit_status),
            orderly=heartbeat.shutting_down,
            out_of_memory=status == -9 and self._oom_kills.explains_death(memory.oom_kills(self._oom_path)),
            waited_s=self.timers.waited_s,
            timeout_s=heartbeat.timeout_s or 0,  # An older hook does not say, so any wait may have timed out.
        )
        self.timers.restart(now)
        if self.connection is not None:
            self.connection.close()
        if self.exit.status == 0:
            self._close_stderr()  # Whoever reads it may be waiting for the end of the stream.
        self.on_change()

    def catch_up(self) -> None:
        """Notice an exit now, and not when the loop comes to it."""
        if self.alive and not self.process.is_alive():
            self._exited()

    def sample(self, now: float) -> None:
        if not self.alive:
            if now - self._exited_at > _STDERR_KEPT_S:
                self._close_stderr()
            return
        if self._pidfd is None and not self.process.is_alive():
            self._exited()
            return
        collectors = self._host.hardware.collectors
        if now - self._census_at < _CENSUS_INTERVAL_S:
            self._read_heartbeat(now)
        else:
            with collectors.timed("heartbeats"):
                self._read_heartbeat(now)
            with collectors.timed("processes"):
                self._take_census(now)
        self.tenancy.refresh(self.identity)
        if (quiet_s := now - self.timers.progress_at) < _QUIET_S:
            self._state = None
        elif self._is_due_for_measuring(quiet_s, now):
            with collectors.timed("processes"):
                self._measure(now)

    def _is_due_for_measuring(self, quiet_s: float, now: float) -> bool:
        """A lull that every step brings is let pass, so long as two readings still come before any rule asks."""
        interval_s = min(max(min(self.limits.stall, self.limits.deadlock) / 8, 0.09), 0.5)
        usual_s = min(1.5 * self.timers.lull_s, min(self.limits.shortest_s, 5) / 4 - interval_s - 0.1)
        return quiet_s >= usual_s and now - self._measured_at >= interval_s

    def _take_census(self, now: float) -> None:
        self._census_at = now
        self.family.glance()
        self._oom_kills.note(memory.oom_kills(self._oom_path), self.timers.heartbeat.ticks)

    def _measure(self, now: float) -> None:
        elapsed_s, self._measured_at = now - max(self._measured_at, self.timers.progress_at), now
        self._look(now)
        heartbeat = self.timers.heartbeat
        self._skipped = self._skipped + 1 if heartbeat.hook_busy else 0
        if 0 < self._skipped <= 3:
            return
        self.family.refresh()
        tree = [self.process, *self.family.descendants]
        usage = read_usage(tree)
        # Reading every thread is slow, so it waits until the rank has long been quiet.
        if now - self.timers.progress_at > self.limits.stall / 8 and not self.timers.held and waits_for_io(tree):
            self._kernel_io_s += elapsed_s
        port = int(self.identity.port) if self.identity.port.isdecimal() else None
        carried = self._traffic.total_bytes(self.process, tree, port)
        if self._state is not None and self._state.state == "running":  # On a crowded host it may get little CPU.
            self._runnable_s += elapsed_s
        if heartbeat.spinning_groups and self.timers.ticking():
            self._spin.add(read_usage([self.process]).cpu_s - heartbeat.hook_cpu_s, heartbeat, now)
        else:
            self._spin.add(0, None, now)
        gpu_s, gpu_memory_s = self.tenancy.busy_s(heartbeat.waiting, heartbeat.pending, now)
        usage = replace(
            usage,
            cpu_s=usage.cpu_s - heartbeat.hook_cpu_s - self._spin.total_s,
            socket_bytes=carried,
            gpu_s=gpu_s,
            gpu_memory_s=gpu_memory_s,
            kernel_io_s=self._kernel_io_s,
            runnable_s=self._runnable_s,
        )
        self.timers.use(usage, self.limits, now)

    def _look(self, now: float) -> None:
        self._state = self.process.state()
        self.timers.hold(self._state is not None and self._state.state in ("stopped", "frozen", "traced"), now)

    def ask(self, collectives: bool) -> None:
        """Ask the hook for a snapshot. `has_answered` says when to stop waiting."""
        if self.alive and self._asked < 2:
            self._asked += 1
            self.say(type="snapshot", collectives=collectives)

    def has_answered(self) -> bool:
        return not self._asked or not self.alive or not self.timers.ticking()

    def owes_reason(self) -> bool:
        able = self.alive and self.timers.ticking()
        return able and heartbeats.read_heartbeat(self._memory_fd).owes_reason

    def has_snapshot(self) -> bool:
        return self._snapshot is not None and (self.error is not None or self._snapshot[1] == self.timers.progress_at)

    async def take_stacks(self, by_signal: bool, timeout_s: float) -> None:
        """Of its workers, and of itself if its hook is silent."""

        async def by_its_signal(process: Process) -> Stack:
            if not (by_signal and process.belongs_to(self.uid) and self.shares_memory(process)):
                return ()
            self.disturbed = True
            return await stacks.dump_by_signal(process, self._hello.dump_signal, self._dump_fd)

        await self._stacks.take(self.alive and not self.timers.ticking(), by_its_signal, timeout_s)

    def with_stacks(self, report: RankReport) -> RankReport:
        return self._stacks.added_to(report)

    def report(self, now: float) -> RankReport:
        if self.alive and now - self.timers.progress_at >= _QUIET_S:
            self._look(now)
        heartbeat = self.timers.heartbeat
        state = self._state if self.alive else None
        responsive = self.alive and self.timers.ticking()
        leaving = Exit(heartbeat.exit_status, True) if heartbeat.shutting_down and heartbeat.exit_status else None
        believed = self.has_snapshot() and (responsive or self.error is not None)
        snapshot = self._snapshot[0] if self._snapshot and believed else None
        failing = self.error is not None or (snapshot is not None and snapshot.in_flight is not None)
        return replace(
            self.timers.report(self.holder.slot, now),
            node=self._host.node,
            pid=self.process.pid,
            responsive=responsive,
            debugger=heartbeat.debugger or (state is not None and state.state == "traced"),
            process=state,
            snapshot=snapshot,
            error=self.error,
            abort=self.abort,
            exit=self.exit or leaving,
            alive=self.alive,
            carried=self.holder.origin is not None,
            gpu=self.tenancy.report(now - self.timers.beat_at, now),
            gpu_spins=self.tenancy.spins(now),
            variables=tuple(self.identity.variables.items()) if failing else (),
        )

    def mark_condemned(self) -> None:
        self.disturbed = True
        heartbeats.mark_condemned(self._memory_fd)

    def _close_pidfd(self) -> None:
        if self._pidfd is not None:
            asyncio.get_running_loop().remove_reader(self._pidfd)
            os.close(self._pidfd)
            self._pidfd = None

    def _close_stderr(self) -> None:
        if self.stderr_fd is not None:
            in_thread(partial(_close_quietly, self.stderr_fd))  # Closing a file on a hung NFS mount blocks.
            self.stderr_fd = None

    def close(self) -> None:
        self.on_change = lambda: None
        self._close_pidfd()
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
