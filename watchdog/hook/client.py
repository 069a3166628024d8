"""What the hook's thread does, and what the hook and the daemon say to each other."""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any

from watchdog.common import shm_layout, sockets, termination_message
from watchdog.common.stderr import flush_streams, handle_for_daemon, say_once
from watchdog.hook.connection import Connection
from watchdog.hook.exit_handlers import Exits
from watchdog.hook.exit_status import ExitStatus, kernel_forgets
from watchdog.hook.identity import Identity
from watchdog.hook.introspection import stacks
from watchdog.hook.isolation import background_thread
from watchdog.hook.isolation.unpatched import thread, time
from watchdog.hook.phases import Phases
from watchdog.hook.sampler import Probe
from watchdog.hook.shared_memory import SharedMemory

TICK_S = 0.1
_TICKS_PER_ERRAND = 3  # Reconnecting, and looking for a changed identity.
_VERDICT_WAIT_S = 0.5


def start_link(given: dict[str, Any], daemon: bool, ask_who_beats: Callable[[], None]) -> "Link | None":
    """None where the hook is turned off, or this process is a loader worker."""
    disable = os.environ.get("MESHDOG_DISABLE", "").strip().strip("\"'").lower()
    if disable in ("1", "true", "yes", "on"):
        return None
    if disable not in ("", "0", "false", "no", "off"):
        say_once(f"MESHDOG_DISABLE: {disable!r} is neither 1 nor 0. Using 0.")
    worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    if worker_info is not None and worker_info() is not None:
        return None
    if daemon:
        _ensure_sidecar()
    memory = SharedMemory()
    try:
        return Link(given, memory, ask_who_beats)
    except BaseException:
        memory.close()
        raise


def _ensure_sidecar() -> None:
    from watchdog.hook.start_sidecar import ensure_sidecar

    ensure_sidecar()


class Link:
    def __init__(self, given: dict[str, Any], memory: SharedMemory, ask_who_beats: Callable[[], None]) -> None:
        """Either the hook starts whole, or this raises and no daemon has heard of the process."""
        self.cells = memory.cells
        self.cells[shm_layout.STEP] = shm_layout.NO_STEP
        self.cells[shm_layout.VERDICT_UNHEARD] = 1
        self.announced = False  # The script has called init(), so it knows of us.
        self.on_tick: Callable[[], None] = lambda: None
        self.identity = Identity(given)
        self.phases = Phases(memory.bytes, self.cells)
        self.probe = Probe(self.cells, self.identity, self._report_thread_error)
        self._memory, self._ask_who_beats = memory, ask_who_beats
        self._exits = Exits(self.cells, self._report_crash, self._at_exit)
        self._status = ExitStatus(self.cells, memory.address)
        self._connection = Connection()
        self._sending = thread.RLock()
        self._sent_identity: dict[str, Any] = {}
        self._last_words: dict[str, Any] | None = None
        self._owes_last_words = True
        self._crashed_before = self._is_started = self._found_daemon = False
        self._no_verdict = thread.allocate_lock()
        self._no_verdict.acquire()
        with self._sending:
            background_thread.start(self._run)
            memory.take_a_signal()
            termination_message.withdraw_earlier()
            self._exits.install()
            if kernel_forgets():
                self._status.wrap_hard_exit()
            self._is_started = True
            # Here, not in the thread: a rank that dies straight after its first beat must be known.
            with contextlib.suppress(Exception):
                self._found_daemon = self._connect()

    hide_from_fork = staticmethod(background_thread.hide_from_fork)

    def abandon(self) -> None:
        """In a forked child. The shared memory stays open: by it the daemon knows an orphan's rank."""
        self._connection.close()
        background_thread.restore_warnings(at_once=True)

    def move_to_sidecar(self) -> None:
        """Unless a daemon already watches this rank."""
        if not self._connection.is_open:
            _ensure_sidecar()

    def report_abort(self, reason: str, restart: bool) -> None:
        self._report_end({"type": "abort", "reason": stacks.clean(reason, 4000), "restart": restart})

    def _report_crash(self, error: BaseException) -> None:
        with contextlib.suppress(Exception):
            flush_streams()
            termination_message.restore()
            self._report_end(self._crash_message(error))

    def _crash_message(self, error: BaseException) -> dict[str, Any]:
        described = stacks.describe(error)
        victim = described["origin"] == "collective" and not stacks.failed_point_to_point(error)
        return {"type": "crash", "error": described, "snapshot": self.probe.snapshot(victim, victim)}

    def _report_thread_error(self, error: BaseException) -> None:
        """It travels with a snapshot, since an older daemon would refuse a new type of message."""
        self._send({"type": "snapshot", "snapshot": self.probe.snapshot(False), "thread_error": stacks.describe(error)})

    def _report_end(self, message: dict[str, Any]) -> None:
        self._say_last_words(message)
        # Stay a moment, or the launcher ends the other ranks before the daemon has looked at them.
        if self._connection.is_open:
            self._no_verdict.acquire(timeout=_VERDICT_WAIT_S)

    def _say_last_words(self, message: dict[str, Any]) -> None:
        with self._sending:
            if self._last_words is None:
                self._last_words = message
                self._keep_in_touch()

    def _at_exit(self) -> None:
        self.probe.leave_the_program_alone()
        self._mention_absence()
        self._status.at_exit(self._exits.has_failed)

    def _mention_absence(self) -> None:
        if not self._found_daemon:
            self._found_daemon = True
            say_once(sockets.absence_notice())

    def _connect(self) -> bool:
        memory = self._memory
        if not memory.is_open():
            with self.phases.lock:
                memory.reopen()
        if not self._connection.open():
            return False
        try:
            self._sent_identity, self._owes_last_words = self.identity.resolve(), True
            hello = {
                "type": "hello",
                "protocol": shm_layout.PROTOCOL,
                "identity": self._sent_identity,
                "memory_fd": memory.cells_file.number,
                "dump_fd": memory.dump_file.number,
                "dump_signal": memory.dump_signal,
            }
            with handle_for_daemon() as stderr:
                self._connection.send_with_files(hello, (memory.cells_file.number, memory.dump_file.number, stderr))
        except BaseException:
            self._connection.close()
            raise
        return self._connection.is_open

    def _keep_in_touch(self) -> None:
        with self._sending:
            if self._connection.is_open and not self._memory.is_open():
                self._connection.close()
            if not self._connection.is_open and not self._connect():
                return
            if not self.probe.exiting and (identity := self.identity.resolve()) != self._sent_identity:
                self._sent_identity = identity
                self._send({"type": "identity", "identity": identity})
            if self._last_words is not None and self._owes_last_words:
                self._owes_last_words = False
                self._send(self._last_words)

    def _send(self, message: dict[str, Any]) -> None:
        with self._sending:
            self._connection.send(message)

    def _run(self) -> None:
        with self._sending:
            if not self._is_started:
                return
        while True:
            try:
                self._tick()
                # Ticks must not fall into step with the trainer, since they sample its waiting.
                self._listen(time.monotonic() + TICK_S * (0.7 + 0.6 * (time.monotonic_ns() % 997) / 997))
            except Exception:
                with self._sending, contextlib.suppress(OSError):
                    self._connection.close()
                time.sleep(TICK_S)

    def _tick(self) -> None:
        self._mention_absence()
        self._ask_who_beats()
        background_thread.restore_warnings()
        with self.probe.looking:
            crash = None if self.probe.exiting else self._look_for_a_crash()
            self.probe.tick(has_crashed=self._crashed_before or self._exits.has_failed)
            self.on_tick()
        if crash is not None:
            self._say_last_words(crash)
        if self.cells[shm_layout.CONDEMNED]:
            self._status.forbid_success()
        if self.cells[shm_layout.TICKS] % _TICKS_PER_ERRAND == 0:
            self._keep_in_touch()

    def _look_for_a_crash(self) -> dict[str, Any] | None:
        """The shutdown callback reports a crash, unless another library's blocks ahead of it."""
        error = None if self.cells[shm_layout.DEBUGGER] else self._exits.uncaught()
        crashed_before, self._crashed_before = self._crashed_before, error is not None
        if crashed_before and isinstance(error, Exception) and self._last_words is None:
            return self._crash_message(error)
        return None

    def _listen(self, until: float) -> None:
        while (left_s := until - time.monotonic()) > 0:
            self.cells[shm_layout.HOOK_CPU_NS] = time.thread_time_ns()
            self.cells[shm_layout.HOOK_BUSY] = 0
            if self._connection.wait(left_s):
                with self._sending:
                    messages = self._connection.receive()
                for message in messages:
                    self._obey(message)

    def _obey(self, message: dict[str, Any]) -> None:
        if message["type"] == "snapshot":
            self.cells[shm_layout.HOOK_BUSY] = 1
            self._send({"type": "snapshot", "snapshot": self.probe.snapshot(message["collectives"])})
        elif message["type"] == "notice":
            say_once(message["text"])
        elif message["type"] == "note_exit_status":
            self._status.wrap_hard_exit()
        elif message["type"] == "open_socket_table":
            with self._sending:
                self._connection.send_socket_table()
        elif message["type"] == "verdict":
            self._hear_verdict(message.get("text", ""), message.get("recoverable", False))

    def _hear_verdict(self, text: str, recoverable: bool) -> None:
        """An observed verdict has no text."""
        if self.cells[shm_layout.CONDEMNED]:
            self._status.forbid_success()
            if self.probe.exiting:
                self._status.at_exit(self._exits.has_failed)  # The exit handler that would do it has already run.
        if self.cells[shm_layout.VERDICT_UNHEARD] and text:
            termination_message.leave(text, recoverable)
            self.cells[shm_layout.VERDICT_UNHEARD] = 0
        if self._no_verdict.locked():
            self._no_verdict.release()
