"""The running hook: its background thread's loop, and its messages to and from the daemon."""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from watchdog.common import shm_layout, sockets, termination_message
from watchdog.common.shm_layout import SLOW_TICK_S, TICK_S
from watchdog.common.stderr import flush_streams, handle_for_daemon, print_notice_once
from watchdog.hook import ray_train
from watchdog.hook.connection import DaemonConnection
from watchdog.hook.exit_handlers import ExitHandlers
from watchdog.hook.exit_status import ExitStatus, kernel_discards_status
from watchdog.hook.identity import IdentityResolver
from watchdog.hook.introspection import stacks
from watchdog.hook.introspection.thread_errors import ThreadErrors
from watchdog.hook.isolation import background_thread
from watchdog.hook.isolation.unpatched import thread, time
from watchdog.hook.phases import Phases
from watchdog.hook.sampler import TrainerSampler
from watchdog.hook.saves import signals
from watchdog.hook.saves.requests import Saves
from watchdog.hook.shared_memory import SharedMemory
from watchdog.hook.switches import is_set
from watchdog.hook.timing.timing import Timing

if TYPE_CHECKING:
    from watchdog.hook.checks.checks import Checks

_TICKS_PER_SYNC = 3  # How often to reconnect, and to check whether the identity has changed.
# Readings are collected at every sync at first. After that many ticks, less often, because each time costs CPU time.
_EARLY_READING_TICKS, _TICKS_PER_READING = 100, 3 * _TICKS_PER_SYNC
_VERDICT_WAIT_S = 0.5  # A failing rank delays its exit this long at most, so the daemon can read the other ranks.
_SAVE_SUPPORT_TICKS = 50  # Ample time for a daemon to say that it can ask for saves.
_NO_SAVE_SUPPORT = "should_save() stays false: this node's daemon is frozen, or too old for it; upgrade and restart it"


class HookClient:
    """This process's hook. It owns the shared memory, the connection to the daemon and the background thread."""

    def __init__(self, given: dict[str, Any], memory: SharedMemory, force_slow_beat: Callable[[], None]) -> None:
        """Start the hook. If this raises, the process has not registered with any daemon."""
        self.cells = memory.cells
        self.cells[shm_layout.STEP] = shm_layout.NO_STEP
        self.cells[shm_layout.REASON_UNWRITTEN] = 1
        self.called_init = False
        self.on_tick: Callable[[], None] = lambda: None
        self.existing_checks: Checks | None = None
        self._times_steps = not is_set("MESHDOG_DISABLE_STEP_TIMING")
        self.identity = IdentityResolver(given)
        self.phases = Phases(memory.bytes, self.cells)
        self.sampler = TrainerSampler(self.cells, self.identity, self._report_thread_error)
        self.timing = Timing(self.cells, self.sampler, force_slow_beat)
        self._memory, self._force_slow_beat = memory, force_slow_beat
        self._exit_handlers = ExitHandlers(self.cells, self._report_crash, self._at_exit)
        self._status = ExitStatus(self.cells, memory.address)
        self._connection = DaemonConnection()
        self._thread_errors = ThreadErrors(self.cells, self._send)
        self._saves: Saves | None = None
        self._save_support_due: int | None = None  # The tick by which a new connection's daemon should have said so.
        self._are_checks_off: bool | None = None
        self._early_readings_end = 0  # A count of ticks.
        self._daemon_takes_readings = False  # An older daemon would drop the connection if it were sent any.
        self._may_tick_slowly = False  # The daemon has said so. An older one would take a slow hook for a frozen one.
        self._sending = thread.RLock()
        self._sent_identity: dict[str, Any] = {}
        self._end_message: dict[str, Any] | None = None  # The first crash or abort, sent once on every connection.
        self._must_send_end = True
        self._saw_crash = self._is_started = self._skip_absence_warning = False
        self._no_verdict = thread.allocate_lock()  # Used as an event: it is released when a verdict arrives.
        self._no_verdict.acquire()
        self._ray = ray_train.find_worker(self.cells, self._report_crash, lambda: self._connection.is_open)
        self.identity.reason_wait_s = self._ray.reason_wait_s if self._ray else 0
        with self._sending:
            background_thread.start(self._run)
            memory.register_dump_signal()
            termination_message.clear_earlier()
            self._exit_handlers.install()
            self._thread_errors.install()
            signals.hold_in_relatives()
            if kernel_discards_status():
                self._status.wrap_os_exit()
            self._is_started = True
            # Connect now, not on the thread, so that a rank that dies right after its first beat is registered.
            with contextlib.suppress(Exception):
                self._skip_absence_warning = self._connect()

    hide_from_fork = staticmethod(background_thread.hide_from_fork)

    def abandon(self) -> None:
        """Close the parent's connection in a forked child.

        The shared memory stays open, because the daemon uses it to find the rank that an orphaned child belongs to.
        """
        self._connection.close()
        background_thread.restore_warnings(at_once=True)

    def start_sidecar_if_unwatched(self) -> None:
        """Start this node's sidecar, unless a daemon already watches this rank."""
        if not self._connection.is_open:
            from watchdog.hook.start_sidecar import ensure_sidecar

            ensure_sidecar()

    def saves(self) -> Saves:
        """Return what serves `should_save()`. It sets signal handlers, so it is created only for a rank that asks."""
        self._saves = self._saves or Saves(self.cells, self.phases, lambda: self.identity.world_size)
        return self._saves

    def checks(self) -> "Checks | None":
        """Return what serves `watch()` and `log_loss()`, or None if the user has turned that off."""
        if self._are_checks_off is None:
            self._are_checks_off = is_set("MESHDOG_DISABLE_CHECKS")
            if not self._are_checks_off:
                from watchdog.hook.checks.checks import Checks

                self._early_readings_end = self.cells[shm_layout.TICKS] + _EARLY_READING_TICKS
                self.existing_checks = Checks(self.cells)
        return self.existing_checks

    def _take_readings(self) -> dict[str, Any] | None:
        """Return the readings that the daemon has yet to be sent, if it takes any."""
        if self.existing_checks is not None:
            with self._sending, contextlib.suppress(Exception):
                self.existing_checks.finish_readings()
                if self._daemon_takes_readings and self._connection.is_open:
                    return self.existing_checks.outbox.take()
        return None

    def _send_readings(self) -> None:
        with self._sending:
            if (readings := self._take_readings()) is not None:
                self._send({"type": "readings", "readings": readings})

    def report_abort(self, reason: str, restart: bool) -> None:
        self._report_end({"type": "abort", "reason": stacks.clean(reason, 4000), "restart": restart})
        if self._ray is not None:
            self._ray.wait_for_kill()

    def _report_crash(self, error: BaseException) -> None:
        with contextlib.suppress(Exception):
            flush_streams()
            termination_message.restore()
            self._report_end(self._crash_message(error))

    def _crash_message(self, error: BaseException) -> dict[str, Any]:
        described = stacks.describe(error)
        # If a collective raised, the snapshot includes the collectives, with the newest marked as failed.
        victim = described["origin"] == "collective" and not stacks.failed_point_to_point(error)
        return {"type": "crash", "error": described, "snapshot": self.sampler.snapshot(victim, victim, threads=True)}

    def _report_thread_error(self, error: BaseException) -> None:
        """Send the exception that ended the training thread.

        It is a field of a snapshot message, because an older daemon would reject a new type of message.
        """
        snapshot = self.sampler.snapshot(collectives=False)
        self._send({"type": "snapshot", "snapshot": snapshot, "thread_error": stacks.describe(error)})

    def _report_end(self, message: dict[str, Any]) -> None:
        """Send a crash or abort message, and wait briefly for the verdict."""
        self._thread_errors.send_new()
        self._send_end_message(message)
        # Once this rank exits, the launcher kills the others. Give the daemon time to read their state first.
        if self._connection.is_open:
            self._no_verdict.acquire(timeout=_VERDICT_WAIT_S)

    def _send_end_message(self, message: dict[str, Any]) -> None:
        with self._sending:
            if self._end_message is None:
                self._end_message = message
                self._sync_with_daemon()

    def _at_exit(self) -> None:
        self.sampler.stop()
        self._thread_errors.send_new()
        if self.existing_checks is not None:
            self._send_readings()
        self._warn_if_no_daemon()
        self._status.at_exit(self._exit_handlers.has_failed)

    def _warn_if_no_daemon(self) -> None:
        if not self._skip_absence_warning:
            self._skip_absence_warning = True
            print_notice_once(sockets.absence_notice())

    def _connect(self) -> bool:
        """Connect to a daemon and register this rank. Return whether that worked."""
        memory = self._memory
        if not memory.is_open():
            with self.phases.lock:
                memory.reopen()
        if not self._connection.open():
            return False
        try:
            self._sent_identity, self._must_send_end = self.identity.resolve(), True
            self._daemon_takes_readings = self._thread_errors.is_wanted = self._may_tick_slowly = False
            self.timing.order(0)  # This daemon may be too old for step times.
            self._save_support_due = self.cells[shm_layout.TICKS] + _SAVE_SUPPORT_TICKS
            hello = {
                "type": "hello",
                "protocol": shm_layout.PROTOCOL,
                "identity": self._sent_identity,
                "memory_fd": memory.cells_file.number,
                "dump_fd": memory.dump_file.number,
                "dump_signal": memory.dump_signal,
                "times_steps": self._times_steps,
            }
            with handle_for_daemon() as stderr:
                self._connection.send_with_files(hello, (memory.cells_file.number, memory.dump_file.number, stderr))
        except BaseException:
            self._connection.close()
            raise
        return self._connection.is_open

    def _sync_with_daemon(self) -> None:
        """Reconnect if needed. Then send a changed identity, and a crash or abort message that is still unsent."""
        with self._sending:
            if self._connection.is_open and not self._memory.is_open():
                self._connection.close()
            if not self._connection.is_open and not self._connect():
                return
            if not self.sampler.exiting and (identity := self.identity.resolve()) != self._sent_identity:
                self._sent_identity = identity
                self._send({"type": "identity", "identity": identity})
            if self._end_message is not None and self._must_send_end:
                self._must_send_end = False
                self._send(self._end_message)

    def _send(self, message: dict[str, Any]) -> None:
        with self._sending:
            self._connection.send(message)

    def _run(self) -> None:
        """Run the background thread's loop. It first waits for `__init__` to end, and returns if that failed."""
        with self._sending:
            if not self._is_started:
                return
        while True:
            try:
                self._tick()
                self._receive_until_next_tick()
            except Exception:
                with self._sending, contextlib.suppress(OSError):
                    self._connection.close()
                time.sleep(TICK_S)

    @property
    def _ticks_slowly(self) -> bool:
        """Whether to tick less often. A worker of Ray or of a pool may be killed as soon as its task has returned."""
        is_steady = not (self._saw_crash or self.sampler.may_be_leaving or self._ray or self.identity.is_in_pool)
        return self._may_tick_slowly and self._connection.is_open and is_steady

    def _tick(self) -> None:
        is_slow = self._ticks_slowly
        self._warn_if_no_daemon()
        self._force_slow_beat()
        background_thread.restore_warnings()
        with self.sampler.lock:
            crash = None if self.sampler.exiting else self._find_unreported_crash()
            self.sampler.tick(has_crashed=self._saw_crash or self._exit_handlers.has_failed, is_slow=is_slow)
            self.on_tick()
        self._thread_errors.tick()
        if self._ray is not None:
            self._ray.tick()
        if crash is not None:
            self._send_end_message(crash)
        if self.cells[shm_layout.CONDEMNED]:
            self._status.forbid_success()
        if (ticks := self.cells[shm_layout.TICKS]) % _TICKS_PER_SYNC == 0:
            self._sync_with_daemon()
            if is_slow or ticks < self._early_readings_end or ticks % _TICKS_PER_READING == 0:
                self._send_readings()
            if self._saves is not None:
                self._check_save_support()

    def _check_save_support(self) -> None:
        """Stop holding signals back if the daemon has gone, and print a notice if it cannot ask for saves."""
        if not self._connection.is_open:
            signals.release()
        elif self._save_support_due is not None and self.cells[shm_layout.TICKS] >= self._save_support_due:
            print_notice_once(_NO_SAVE_SUPPORT)

    def _find_unreported_crash(self) -> dict[str, Any] | None:
        """Return a crash message if two ticks in a row have seen an uncaught exception that is not yet reported.

        Our shutdown callback normally reports it, but another library's callback may block before ours runs.
        """
        error = None if self.cells[shm_layout.DEBUGGER] else self._exit_handlers.uncaught()
        if self._ray is not None and error is None:
            error = self._ray.exception()
        saw_crash_before, self._saw_crash = self._saw_crash, error is not None
        if saw_crash_before and isinstance(error, Exception) and self._end_message is None:
            return self._crash_message(error)
        return None

    def _receive_until_next_tick(self) -> None:
        # Jitter the interval: ticks sample how much the trainer waits, so they must not align with its steps.
        began, jitter = time.monotonic(), 0.7 + 0.6 * (time.monotonic_ns() % 997) / 997
        while (left_s := began + jitter * (SLOW_TICK_S if self._ticks_slowly else TICK_S) - time.monotonic()) > 0:
            self.cells[shm_layout.HOOK_CPU_NS] = time.thread_time_ns()
            self.cells[shm_layout.HOOK_BUSY] = 0
            has_messages = self._connection.wait(max(min(left_s, self.timing.due_at - time.monotonic()), 0))
            # Sample first. Any I/O gives the GIL back, and the trainer moves on from what made this thread late.
            if time.monotonic() >= self.timing.due_at and (times := self.timing.sample()) is not None:
                self._send({"type": "step_times", "times": times})
            if has_messages:
                with self._sending:
                    messages = self._connection.receive()
                for message in messages:
                    self._handle_message(message)

    def _handle_message(self, message: dict[str, Any]) -> None:
        if message["type"] == "snapshot":
            self.cells[shm_layout.HOOK_BUSY] = 1
            threads, is_quick = message.get("threads", False), message.get("quick", False)
            snapshot = self.sampler.snapshot(message["collectives"], threads=threads, is_quick=is_quick)
            self._send({"type": "snapshot", "snapshot": snapshot, "readings": self._take_readings()})
        elif message["type"] == "notice":
            print_notice_once(message["text"])
        elif message["type"] == "note_exit_status":
            self._status.wrap_os_exit()
        elif message["type"] == "open_socket_table":
            with self._sending:
                self._connection.send_socket_table()
        elif message["type"] == "supports_saves":
            self._save_support_due = None
        elif message["type"] == "takes_readings":
            with self._sending:
                self._daemon_takes_readings = True
                if self.existing_checks is not None:
                    self.existing_checks.outbox.send_again()
        elif message["type"] == "takes_thread_errors":
            self._thread_errors.send_all()
        elif message["type"] == "tick_slowly":
            self._may_tick_slowly = message["allowed"]
        elif message["type"] == "time_steps":
            self.timing.order(message["seconds"])
        elif message["type"] == "release_signals":
            signals.release()
        elif message["type"] == "verdict":
            self._handle_verdict(message.get("text", ""), message.get("recoverable", False))

    def _handle_verdict(self, text: str, recoverable: bool) -> None:
        """Prepare for the kill, and write the reason for the launcher. In observe mode, `text` is empty."""
        if self.cells[shm_layout.CONDEMNED]:
            self._may_tick_slowly = False
            self._status.forbid_success()
            signals.release()
            if self.sampler.exiting:
                # Our exit handler has already run, before this rank was condemned.
                self._status.at_exit(self._exit_handlers.has_failed)
        if self.cells[shm_layout.REASON_UNWRITTEN] and text:
            termination_message.write(text, recoverable)
            if self._ray is not None:
                self._ray.reason = text
            else:
                self.cells[shm_layout.REASON_UNWRITTEN] = 0
        if self._no_verdict.locked():
            self._no_verdict.release()
