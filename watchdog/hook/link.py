"""The hook's background thread, and its connection to the daemon."""

import contextlib
import faulthandler
import json
import mmap
import os
import random
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from watchdog.hook import memory_files, reasons, record, sockets, stacks
from watchdog.hook.exits import Exits
from watchdog.hook.identity import Identity
from watchdog.hook.phases import Phases
from watchdog.hook.probe import Probe
from watchdog.hook.stderr import flush_streams, open_handle, say_once

TICK_S = 0.1
_TICKS_PER_ERRAND = 3  # Reconnecting, and looking for a changed identity.
_SEND_TIMEOUT_S = 0.5
_VERDICT_WAIT_S = 0.5


def start_link(given: dict[str, Any], daemon: bool = False) -> "Link | None":
    """None where the hook is turned off, or this process is a loader worker."""
    disable = os.environ.get("MESHDOG_DISABLE", "").strip().lower()
    if disable in ("1", "true", "yes", "on"):
        return None
    if disable not in ("", "0", "false", "no", "off"):
        say_once(f"MESHDOG_DISABLE: {disable!r} is neither 1 nor 0. Using 0.")
    worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    if worker_info is not None and worker_info() is not None:
        return None
    if daemon:
        _ensure_sidecar()
    return Link(given)


def _ensure_sidecar() -> None:
    from watchdog.hook.starter import ensure_sidecar

    ensure_sidecar()


class Link:
    def __init__(self, given: dict[str, Any]) -> None:
        self._memory_fd = memory_files.create("meshdog")
        memory_files.fix_size(self._memory_fd, record.SIZE)
        memory = mmap.mmap(self._memory_fd, record.SIZE)
        self.cells = memoryview(memory).cast("q")
        self.cells[record.STEP] = record.NO_STEP
        self.cells[record.REASON_OWED] = reasons.is_wanted()
        reasons.withdraw_earlier()
        self.announced = False  # The script has called init(), so it knows of us.
        self.on_tick: Callable[[], None] = lambda: None
        self.identity = Identity(given)
        self.phases = Phases(memory, self.cells)
        self._dump_fd = memory_files.create("meshdog-stacks")
        self._dump_signal = _register_stack_dump(self._dump_fd)
        self._probe = Probe(self.cells)
        self._exits = Exits(self.cells, self._report_crash, self._at_exit)
        self._socket: socket.socket | None = None
        self._inbox = b""
        self._owes_last_words = True
        self._sending = threading.RLock()
        self._sent_identity: dict[str, Any] = {}
        self._last_words: dict[str, Any] | None = None
        self._verdict_told = threading.Event()
        self._exits.install()
        # Here, not in the thread: a rank that dies straight after its first beat must be known.
        self._found_daemon = self._connect()
        threading.Thread(target=self._run, name="meshdog", daemon=True).start()

    def abandon(self) -> None:
        """In a forked child. The shared memory stays open: by it the daemon knows an orphan's rank."""
        if self._socket is not None:
            self._socket.close()
            self._socket = None

    def move_to_sidecar(self) -> None:
        """Unless a daemon already watches this rank."""
        if self._socket is None:
            _ensure_sidecar()

    def report_abort(self, reason: str, restart: bool) -> None:
        self._report_end({"type": "abort", "reason": stacks.clean(reason, 4000), "restart": restart})

    def _report_crash(self, error: BaseException) -> None:
        with contextlib.suppress(Exception):
            flush_streams()
            reasons.restore()
            self._report_end(self._crash_message(error))

    def _crash_message(self, error: BaseException) -> dict[str, Any]:
        described = stacks.describe(error)
        victim = described["origin"] == "collective" and not stacks.failed_point_to_point(error)
        return {"type": "crash", "error": described, "snapshot": self._probe.snapshot(victim, victim)}

    def _report_end(self, message: dict[str, Any]) -> None:
        self._say_last_words(message)
        # Stay a moment, or the launcher ends the other ranks before the daemon has looked at them.
        if self._socket is not None:
            self._verdict_told.wait(_VERDICT_WAIT_S)

    def _say_last_words(self, message: dict[str, Any]) -> None:
        with self._sending:
            if self._last_words is None:
                self._last_words = message
                self._keep_in_touch()

    def _at_exit(self) -> None:
        self._probe.leave_torch_alone()
        self._mention_absence()

    def _mention_absence(self) -> None:
        if not self._found_daemon:
            say_once(sockets.absence_notice())

    def _connect(self) -> bool:
        connection = sockets.find_daemon()
        if connection is None:
            return False
        stderr = open_handle()
        try:
            self._sent_identity = self.identity.resolve()
            hello = {
                "type": "hello",
                "protocol": record.PROTOCOL,
                "identity": self._sent_identity,
                "memory_fd": self._memory_fd,
                "dump_signal": self._dump_signal,
            }
            line = _encode(hello)
            sent = connection.sendmsg(
                [line],
                [(socket.SOL_SOCKET, socket.SCM_RIGHTS, _pack(self._memory_fd, self._dump_fd, stderr))],
                socket.MSG_NOSIGNAL,
            )
            if sent < len(line):
                raise BlockingIOError
        except OSError:
            connection.close()
            return False
        finally:
            os.close(stderr)
        connection.settimeout(_SEND_TIMEOUT_S)
        self._socket, self._inbox, self._owes_last_words = connection, b"", True
        return True

    def _keep_in_touch(self) -> None:
        with self._sending:
            if self._socket is None and not self._connect():
                return
            if not self._probe.exiting and (identity := self.identity.resolve()) != self._sent_identity:
                self._sent_identity = identity
                self._send({"type": "identity", "identity": identity})
            if self._last_words is not None and self._owes_last_words:
                self._owes_last_words = False
                self._send(self._last_words)

    def _send(self, message: dict[str, Any]) -> None:
        with self._sending:
            try:
                if self._socket is not None:
                    self._socket.sendall(_encode(message), socket.MSG_NOSIGNAL)
            except OSError:
                self._disconnect()

    def _disconnect(self) -> None:
        with self._sending:
            self.abandon()

    def _run(self) -> None:
        # Signals must reach the trainer's own threads, or they would not interrupt its system calls.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        self._mention_absence()
        jitter = random.Random()  # Ticks must not fall into step with the trainer: they sample its waiting.
        crashed_before = False
        while True:
            try:
                self._probe.tick()
                self.on_tick()
                # The shutdown callback reports a crash, unless another library's blocks ahead of it.
                error = None if self.cells[record.DEBUGGER] else self._exits.uncaught()
                if crashed_before and isinstance(error, Exception) and self._last_words is None:
                    self._say_last_words(self._crash_message(error))
                crashed_before = error is not None
                if self.cells[record.TICKS] % _TICKS_PER_ERRAND == 0:
                    self._keep_in_touch()
                self._listen(time.monotonic() + TICK_S * jitter.uniform(0.7, 1.3))
            except Exception:
                self._disconnect()
                time.sleep(TICK_S)

    def _listen(self, until: float) -> None:
        while (left_s := until - time.monotonic()) > 0:
            self.cells[record.HOOK_CPU_NS] = time.thread_time_ns()
            self.cells[record.HOOK_BUSY] = 0
            connection = self._socket
            poller = select.poll()
            if connection is not None:
                poller.register(connection, select.POLLIN)
            if poller.poll(left_s * 1000) and connection is not None:
                data = connection.recv(65536)
                if not data:
                    self._disconnect()
                *lines, self._inbox = (self._inbox + data).split(b"\n")
                for line in lines:
                    self._obey(json.loads(line))

    def _obey(self, message: dict[str, Any]) -> None:
        if message["type"] == "snapshot":
            self.cells[record.HOOK_BUSY] = 1
            self._send({"type": "snapshot", "snapshot": self._probe.snapshot(message["collectives"])})
        elif message["type"] == "notice":
            say_once(message["text"])
        elif message["type"] == "verdict":
            if self.cells[record.REASON_OWED] and message.get("text"):
                reasons.leave(message["text"], message["recoverable"])
                self.cells[record.REASON_OWED] = 0
            self._verdict_told.set()
            if self.cells[record.CONDEMNED] and self._probe.exiting:
                self._exits.forbid_success()  # The exit handler that would do it has already run.


def _register_stack_dump(fd: int) -> int:
    """A spare signal that writes all stacks to `fd`, even with the GIL held. Forked workers inherit it."""
    for number in range(signal.SIGRTMAX - 3, signal.SIGRTMAX - 8, -1):
        if signal.getsignal(number) == signal.SIG_DFL:
            faulthandler.register(number, fd, all_threads=True)
            return number
    return 0


def _pack(*fds: int) -> bytes:
    return b"".join(fd.to_bytes(4, sys.byteorder) for fd in fds)


def _encode(message: dict[str, Any]) -> bytes:
    return json.dumps(message).encode() + b"\n"
