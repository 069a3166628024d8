"""What the training thread records at each beat while its steps are being timed."""

import sys
from collections import deque
from typing import Any, NamedTuple

from watchdog.common import shm_layout
from watchdog.hook.collectives import groups
from watchdog.hook.collectives.recorder_entries import Entry
from watchdog.hook.introspection import frames
from watchdog.hook.isolation.unpatched import thread, time
from watchdog.hook.timing import gpu

MAX_BEATS = 4000  # For one order of the daemon. Steps so short that they reach it would notice the cost.
_REST_PER_DUMP = 100  # Wait 100 times as long as a dump of the recorder takes.
_SHORTEST_REST_S = 0.5


class Beat(NamedTuple):
    """The end of one step, and the start of the next."""

    number: int
    at: float
    wall_ns: int  # On the clock of the Flight Recorder.
    issued: int  # Collectives so far.
    phase_changes: int


def issued() -> int:
    """Return how many collectives this rank has issued, over all of its groups."""
    return sum(groups.issued(backend) or 0 for _, backends in groups.backends() for backend in backends.values())


class BeatLog:
    """The beats of one measurement. Only the training thread can tell that a dump would break no graph capture."""

    def __init__(self, cells: memoryview, torch_lock: Any) -> None:
        self.beats: deque[Beat] = deque(maxlen=MAX_BEATS)
        self.dumps: deque[list[Entry]] = deque(maxlen=1)
        self.beats_left = MAX_BEATS
        self.thread: tuple[int, int] | None = None  # Python's id and the kernel's, once there has been a beat.
        self.loop: dict[int, object] = {}
        self.stream: Any = None
        self.uses_nccl = False
        self.why_no_waits = ""
        self._cells, self._torch_lock = cells, torch_lock
        self._dumped_beat, self._dump_at = 0, 0.0  # The beat of the last dump, and the earliest time for the next.
        self._dump_s = 0.0  # The CPU time of the last dump.

    @property
    def has_gpu_waits(self) -> bool:
        return self.uses_nccl and not self.why_no_waits

    def record(self) -> None:
        cells = self._cells
        number, self.beats_left = cells[shm_layout.BEATS], self.beats_left - 1
        if self.thread is None:
            self.stream = gpu.current_stream()
            self.uses_nccl = self.stream is not None and bool(gpu.nccl_backends())
            self.why_no_waits = gpu.turn_timing_on() if self.uses_nccl else ""
            self.loop.update((id(code), code) for code, _ in frames.positions_of(thread.get_ident()))
            self._dumped_beat, self._dump_at = number, time.monotonic() + _SHORTEST_REST_S
            self.thread = thread.get_ident(), thread.get_native_id()
        self.beats.append(Beat(number, time.monotonic(), time.time_ns(), issued(), cells[shm_layout.PHASE_CHANGES]))
        # At round numbers, ranks tend to dump at the same beat, so that the job waits for their dumps only once.
        is_round = number % (1 << max((number - self._dumped_beat).bit_length() - 2, 0)) == 0
        if self.has_gpu_waits and is_round and time.monotonic() >= self._dump_at:
            self._dump(number)

    def _dump(self, number: int) -> None:
        if gpu.is_capturing() or not self._torch_lock.acquire(blocking=False):
            return
        try:
            began_s = time.thread_time()
            self.why_no_waits = "the Flight Recorder could not be read"  # This stays if the read raises.
            self.dumps.append(gpu.read_entries())
            self.why_no_waits = gpu.turn_timing_on()  # Again, for any new group.
        finally:
            self._torch_lock.release()
        # Go by the cheaper of two dumps, since one may include an import or a garbage collection.
        earlier_s, self._dump_s = self._dump_s, time.thread_time() - began_s
        rest_s = max(min(earlier_s, self._dump_s) * _REST_PER_DUMP, _SHORTEST_REST_S)
        self._dumped_beat, self._dump_at = number, time.monotonic() + rest_s


def call_uncompiled(log: BeatLog) -> None:
    """Record a beat, unless it is being compiled, and keep `torch.compile` from compiling the recording."""
    if "torch._dynamo" not in sys.modules:
        log.record()
        return
    from watchdog.hook.checks.compiler import Compiler

    if not (compiler := Compiler(sys.modules["torch"])).is_compiling():
        compiler.call_uncompiled(log.record)
