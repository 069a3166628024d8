"""Whether the training thread still runs Python, and how much CPU time Python's threads use."""

import contextlib
import os
import threading
import time
from types import FrameType

from watchdog.hook import call_kinds, stacks

_SEMAPHORE_BYTES = 64


class TrainingThread:
    """The thread that started the hook, or the main thread once that one has ended."""

    def __init__(self) -> None:
        self.idents = (threading.get_ident(), threading.main_thread().ident)
        self.kind = call_kinds.OTHER
        self.ran_at = time.monotonic()  # When it was last seen to run Python.
        self._places: list[tuple[int, int, int]] = []
        self._pending_call: _PendingCall | None = None

    @property
    def still_s(self) -> float:
        return time.monotonic() - self.ran_at

    def look(self, closely: bool) -> FrameType | None:
        """Note what it does now, and return its frame. With `closely`, even a tight loop is seen to move."""
        frames = stacks.current_frames()
        try:
            ident = next((each for each in self.idents if each in frames), None)
            frame = frames.get(ident) if ident is not None else None
            self.kind = call_kinds.kind_of(frame)
            watched = {ident}
            if self.kind == call_kinds.BACKWARD:  # Autograd's threads may run Python on its behalf, as to compile.
                watched |= frames.keys() - {thread.ident for thread in threading.enumerate() if not _is_native(thread)}
            places = [(id(each), id(each.f_code), each.f_lasti) for key, each in frames.items() if key in watched]
        finally:
            frames.clear()  # It holds this very frame: a cycle that would keep the trainer's tensors alive.
        ran, self._places = places != self._places, places
        if closely and ident == self.idents[1]:
            self._pending_call = self._pending_call or _PendingCall()
            ran |= self._pending_call.has_run()
        if ran and not call_kinds.is_polling(frame):
            self.ran_at = time.monotonic()
        return frame


class _PendingCall:
    """Asks the interpreter to post a semaphore as soon as the main thread runs any bytecode.

    Samples of the frame are not enough: a thread gives up the GIL at few places, so a tight loop is always seen at
    the same instruction. The call runs no Python and interrupts no system call.
    """

    def __init__(self) -> None:
        import ctypes

        self._api = ctypes.PyDLL(None)
        self._api.calloc.restype = ctypes.c_void_p
        # Never freed, since the last call may run as the interpreter ends.
        self._semaphore = ctypes.c_void_p(self._api.calloc(1, _SEMAPHORE_BYTES))
        self._api.sem_init(self._semaphore, 0, 0)
        self._is_queued = False

    def has_run(self) -> bool:
        """Return whether the main thread has run since the last question."""
        if self._is_queued and self._api.sem_trywait(self._semaphore) != 0:
            return False
        self._is_queued = self._api.Py_AddPendingCall(self._api.sem_post, self._semaphore) == 0
        return True


class PythonCpu:
    """A running total of the CPU time of Python's threads, other than the caller."""

    def __init__(self) -> None:
        self._total_ns = 0
        self._by_thread: dict[int, int] = {}

    def total_ns(self) -> int:
        readings = {}
        # After a fork, `threading` may still give the parent's id for the main thread, whose id is the pid.
        for thread in {os.getpid(), *(each.native_id for each in threading.enumerate())} - {threading.get_native_id()}:
            with contextlib.suppress(OSError):
                if thread is not None:
                    # Linux's id of a thread's clock. pthread_getcpuclockid may crash on a thread that has ended.
                    readings[thread] = time.clock_gettime_ns(~thread << 3 | 6)
        self._total_ns += sum(max(0, ns - self._by_thread.get(thread, 0)) for thread, ns in readings.items())
        self._by_thread = readings
        return self._total_ns


def _is_native(thread: threading.Thread) -> bool:
    return type(thread).__name__ == "_DummyThread"
