"""What the hook's thread finds out about the trainer: a little at every tick, more when asked."""

import contextlib
import threading
from collections import deque
from typing import Any

from watchdog.hook import call_kinds, groups, record, stacks
from watchdog.hook.collectives import Collectives
from watchdog.hook.exits import is_interactive
from watchdog.hook.groups import distributed
from watchdog.hook.training_thread import PythonCpu, TrainingThread

_MARKS = 16
_BEATS_BEFORE_MARKS = 3
_STILL_S = 0.05  # Less than a tick: the training thread has not run since the last one.


class Probe:
    def __init__(self, cells: memoryview) -> None:
        self.exiting = False
        self._cells = cells
        self._thread = TrainingThread()
        self._python_cpu = PythonCpu()
        self._collectives = Collectives(self._thread)
        self._in_torch = threading.RLock()
        self._marks: deque[tuple[int, int, int]] = deque(maxlen=_MARKS)
        self._counts_only_collectives: bool | None = None

    def leave_torch_alone(self) -> None:
        """A thread that is inside torch when the interpreter ends would abort the process."""
        self.exiting = True
        if self._in_torch.acquire(timeout=1):
            self._in_torch.release()

    def tick(self) -> None:
        cells, thread, collectives = self._cells, self._thread, self._collectives
        with self._in_torch:
            has_groups = not self.exiting and distributed() is not None
            frame = thread.look(closely=has_groups)
            cells[record.DEBUGGER] = stacks.is_debugged(frame) or is_interactive()
            is_still, still_ms = thread.still_s > _STILL_S, int(thread.still_s * 1000)
            sleeps = is_still and collectives.pending_gpu_groups > 0 and call_kinds.is_sleeping(frame)
            del frame  # A frame keeps its tensors alive.
            if not self.exiting:
                self._poll()
                self._mark()
        communicating, pending = thread.kind == call_kinds.COMMUNICATION, has_groups and collectives.pending
        cells[record.STILL_MS] = still_ms + 1 if has_groups else 0
        cells[record.WAITING] = communicating or (pending and is_still)
        cells[record.WAITING_TICKS] += communicating or pending
        if sleeps:
            cells[record.PYTHON_CPU_NS] = self._python_cpu.total_ns()
        cells[record.SPINNING_GROUPS] = collectives.pending_gpu_groups if sleeps else 0
        cells[record.TICKS] += 1

    def snapshot(self, collectives: bool, newest_failed: bool = False) -> dict[str, Any]:
        frame = stacks.frame_of(*self._thread.idents)
        stack, kind = stacks.walk(frame), call_kinds.kind_of(frame)
        described, created = None, 0
        with self._in_torch:
            if collectives and not self.exiting:
                self._poll(at_once=True)
                may_capture = call_kinds.may_capture_a_graph(self._thread.look(closely=distributed() is not None))
                described = self._collectives.describe(stack, newest_failed, may_capture)
                with contextlib.suppress(Exception):
                    created = groups.created()
                    described += filter(None, [groups.being_created(frame)])
        del frame
        error = stacks.exception_in_flight(self._thread.idents[0])
        return {
            "stack": stack,
            "communicating": kind == call_kinds.COMMUNICATION,
            "call": kind,
            "groups": described,
            "groups_created": created,
            "in_flight": stacks.describe(error) if error is not None else None,
            "marks": list(self._marks),
        }

    def _poll(self, at_once: bool = False) -> None:
        cells, collectives = self._cells, self._collectives
        cells[record.COLLECTIVE_CHANGES] += collectives.poll(at_once)
        cells[record.COLLECTIVES_ENQUEUED] = collectives.enqueued
        cells[record.COLLECTIVES_COMPLETED] = collectives.completed
        cells[record.COLLECTIVE_PENDING] = collectives.pending
        cells[record.COLLECTIVE_TIMEOUT_MS] = int(collectives.timeout_s * 1000)

    def _mark(self) -> None:
        """Note how many collectives had been issued at this step, for comparison with other ranks."""
        beats, step = self._cells[record.BEATS], self._cells[record.STEP]
        automatic = self._cells[record.AUTOMATIC] == beats + 1
        if beats < _BEATS_BEFORE_MARKS or automatic or self._counts_only_collectives is False:
            return
        if (issued := self._collectives.issued_on_default_group()) is None:
            return
        if self._counts_only_collectives is None:
            self._counts_only_collectives = self._collectives.counts_only_collectives(issued)
        elif beats == self._cells[record.BEATS]:
            self._marks.append((beats, beats if step == record.NO_STEP else step, issued))
