"""The daemon's side of one rank's hook: the connection, the shared memory and the rank's stderr."""

import contextlib
import os
import time
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from collectors import abilities, heartbeats, stacks
from collectors.processes import Process, can_ask_for_statuses
from collectors.traffic import SocketTable, Traffic, shares_our_network
from watchdog.core.checks.readings import RankReadings
from watchdog.core.progress.rank_timers import RankTimers
from watchdog.core.samples import Abort, Error, Heartbeat, Snapshot, Thread, ThreadError
from watchdog.core.slowdowns.step_times import RankTimes
from watchdog.core.stack_reading import threads_that_matter
from watchdog.daemon.base.tasks import in_thread_when_possible, spawn
from watchdog.daemon.net import unix_messages
from watchdog.daemon.net.unix_messages import AnyMessage, Hello
from watchdog.daemon.net.unix_server import Connection
from watchdog.daemon.ranks import hidden_facts

_MAX_NOTICES = 300
_MAX_OPEN_REQUESTS = 2
_IN_A_DEBUGGER = "this rank is in a debugger or at a prompt, so its job's timers are held"
_UNATTENDED = ", but only until the `busy` timeout, since it has neither a terminal nor a client"


class HookSession:
    """What a rank's hook has reported, and the requests that can be sent to it. It lasts across reconnections."""

    def __init__(
        self,
        process: Process,
        hello: Hello,
        fds: list[int],
        timers: RankTimers,
        traffic: Traffic,
        on_event: Callable[[], None],
    ) -> None:
        """`fds` are the shared memory, the file for stack dumps and, optionally, the rank's stderr.

        `on_event` is called when a message arrives that may affect the job. The registry then acts on it.
        """
        self.hello, self.identity = hello, hello.identity
        self.new_identity: unix_messages.RankIdentity | None = None  # Received, and not yet adopted by the registry.
        self.error: Error | None = None
        self.abort: Abort | None = None
        self.thread_errors: tuple[ThreadError, ...] = ()
        self.readings = RankReadings()
        self.step_times = RankTimes()  # Those that the job's leader has yet to fetch.
        self.has_beaten = False  # The rank has sent a beat since `JobController` last reset this flag.
        self.stderr_fd = fds[2] if len(fds) > 2 else None
        self._memory_fd, self._dump_fd = fds[:2]
        self._memory_file = os.fstat(self._memory_fd)
        self._timers, self._traffic, self._on_event = timers, traffic, on_event
        self._connection: Connection | None = None
        self._failures: list[unix_messages.Crashed | unix_messages.Aborted] = []
        self._notices: set[str] = set()
        self._snapshot: tuple[Snapshot, float] | None = None  # With the time of the rank's last progress before it.
        self._threads: tuple[tuple[Thread, ...], float | None] = ((), None)  # With that time too.
        self._thread_error: tuple[Error, int] | None = None  # With the count of beats when it was reported.
        self._open_requests = 0
        self._first_requests = ["supports_saves", "takes_readings", "takes_thread_errors"]
        if not (can_ask_for_statuses() and abilities.proc_shows_status_of(process)):
            self._first_requests.append("note_exit_status")
        if not shares_our_network(process):
            self._first_requests.append("open_socket_table")

    @property
    def times_steps(self) -> bool:
        return self.hello.times_steps

    @property
    def is_connected(self) -> bool:
        return self._connection is not None and not self._connection.closed

    @property
    def snapshot(self) -> Snapshot | None:
        """Return the last snapshot if it still holds: the rank has crashed, or has made no progress since."""
        if self._snapshot is None or (self.error is None and self._snapshot[1] != self._timers.progress_at):
            return None
        return self._snapshot[0]

    @property
    def lacks_threads(self) -> bool:
        """Return whether the other threads have not been read since the rank's last progress, or its crash."""
        return self.error is None and self._threads[1] != self._timers.progress_at

    @property
    def threads(self) -> tuple[Thread, ...]:
        return () if self.lacks_threads else self._threads[0]

    @property
    def thread_error(self) -> Error | None:
        """Return the exception that ended the training thread, unless the rank has sent a beat since."""
        error, beats = self._thread_error or (None, 0)
        return error if beats == self._timers.heartbeat.beats else None

    @property
    def has_open_request(self) -> bool:
        """Return whether a snapshot has been requested from a hook that still runs, and has not arrived."""
        return bool(self._open_requests) and self._timers.hook_is_ticking()

    def attach(self, connection: Connection) -> None:
        self._connection, self._open_requests, self.new_identity = connection, 0, None
        self._timers.hook_is_slow = False
        connection.on_message = self._receive
        for request in self._first_requests:
            self.send(type=request)
        if not self.identity.local_rank and (text := hidden_facts.notice()):  # Once for each node, where that is known.
            self.warn_once(text)

    def send(self, **message: object) -> None:
        if self._connection is not None:
            self._connection.send(**message)

    def allow_slow_ticks(self, allowed: bool) -> None:
        """Tell the hook whether it may tick slowly, if that has changed. An older hook ignores this."""
        if allowed != self._timers.hook_is_slow:
            self._timers.hook_is_slow = allowed
            self.send(type="tick_slowly", allowed=allowed)

    def warn_once(self, text: str) -> None:
        """Send this text for the hook to print on the rank's stderr, unless it has been sent before."""
        if text not in self._notices and len(self._notices) < _MAX_NOTICES:
            self._notices.add(text)
            self.send(type="notice", text=text)

    def request_snapshot(self, collectives: bool, threads: bool = False, is_quick: bool = False) -> None:
        """Ask for the training thread's stack, and optionally for the collectives and the other threads.

        For a quick snapshot, the hook leaves out the entries of a large Flight Recorder.
        """
        if self._open_requests < _MAX_OPEN_REQUESTS:
            self._open_requests += 1
            self.send(type="snapshot", collectives=collectives, threads=threads, quick=is_quick)

    def _receive(self, message: AnyMessage) -> None:
        now = time.monotonic()
        self.update_timers(now)
        if isinstance(message, unix_messages.SocketTableOpened):
            for fd in self._connection.take_fds() if self._connection is not None else ():
                self._traffic.use_table(SocketTable.from_descriptor(fd))
        elif isinstance(message, unix_messages.ReadingsTaken):
            self.readings.add(message.readings)
        elif isinstance(message, unix_messages.StepsTimed):
            self.step_times = self.step_times.then(message.times)
        elif isinstance(message, unix_messages.SnapshotTaken):
            if message.readings is not None:
                self.readings.add(message.readings)
            if message.thread_error is not None:
                self._thread_error = (message.thread_error, self._timers.heartbeat.beats)
            self._open_requests = max(0, self._open_requests - 1)
            self._timers.ticked_at = now
            if self.error is None:
                self._store(message.snapshot, self._timers.progress_at)
        elif isinstance(message, unix_messages.ThreadsFailed):
            self.thread_errors = message.errors
        elif isinstance(message, (unix_messages.Crashed, unix_messages.Aborted)):
            self._failures.append(message)
            self._on_event()
        # A rank that has failed stays in the job in which it failed.
        elif isinstance(message, unix_messages.IdentityChanged) and not (self._failures or self.error or self.abort):
            self.new_identity = message.identity
            self._on_event()

    def _store(self, snapshot: Snapshot, progress_at: float) -> None:
        """Keep the threads apart, since few reports carry them, and the next snapshot may have none."""
        self._snapshot = (replace(snapshot, threads=None), progress_at)
        if snapshot.threads is not None:
            self._threads = (threads_that_matter(snapshot.threads), progress_at)

    def apply_failures(self, now: float) -> None:
        """Set `error` and `abort` from the messages that have arrived. The caller must then let the job react."""
        while self._failures:
            if isinstance(message := self._failures.pop(0), unix_messages.Crashed):
                self.error = message.error
                self._store(message.snapshot, now)
                self._timers.restart(now)
            else:
                self.abort = Abort(message.reason, message.restart)

    def read_remaining(self) -> None:
        """Read an exited rank's remaining messages, then disconnect. One may be its crash message."""
        if self._connection is not None:
            while self._connection.read():
                pass
            self._connection.close()

    def read_heartbeat(self) -> Heartbeat:
        return heartbeats.read_heartbeat(self._memory_fd)

    def update_timers(self, now: float) -> None:
        """Pass the current heartbeat to the rank's timers."""
        try:
            heartbeat = self.read_heartbeat()
        except OSError:
            self._timers.resume(now)  # The rank may have made progress.
            return
        self.has_beaten |= self._timers.read_heartbeat(heartbeat, now)
        if heartbeat.debugger and not heartbeat.reads_terminal:
            self.warn_once(_IN_A_DEBUGGER + (_UNATTENDED if heartbeat.unattended else ""))

    def owes_reason(self) -> bool:
        """Return whether the hook runs, and has yet to write the verdict to its launcher's error file."""
        with contextlib.suppress(OSError):
            return self._timers.hook_is_ticking() and self.read_heartbeat().reason_unwritten
        return self._timers.hook_is_ticking()

    def mark_condemned(self) -> None:
        heartbeats.mark_condemned(self._memory_fd)

    def write_cells(self, first: int, *values: int) -> None:
        heartbeats.write_cells(self._memory_fd, first, *values)

    def owns(self, memory_fd: int) -> bool:
        """Return whether the descriptor refers to this session's shared memory, and so comes from the same hook."""
        return os.path.samestat(os.fstat(memory_fd), self._memory_file)

    def shares_memory(self, process: Process) -> bool | None:
        """Return whether a process has the hook's memory open, as the rank and its forks do. None if unknown."""
        return process.has_memory_file(self.hello.memory_fd, self._memory_file)

    async def dump_stack(self, process: Process) -> list[Thread]:
        """Signal the rank or one of its forks to write its stacks, and return them, the main thread's first."""
        return await stacks.dump_by_signal(process, self.hello.dump_signal, self._dump_fd)

    def close_stderr(self) -> None:
        if self.stderr_fd is not None:
            # Closing a file on a hung NFS mount blocks.
            spawn(in_thread_when_possible(partial(_close_quietly, self.stderr_fd)))
            self.stderr_fd = None

    def close(self) -> None:
        self.close_stderr()
        if self._connection is not None:
            self._connection.close()
        if self._memory_fd >= 0:
            os.close(self._memory_fd)
            os.close(self._dump_fd)
            self._memory_fd = self._dump_fd = -1


def _close_quietly(fd: int) -> None:
    with contextlib.suppress(OSError):
        os.close(fd)
