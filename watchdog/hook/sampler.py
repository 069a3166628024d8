"""Samples the trainer's state: into shared memory at every tick, and in full when the daemon asks for a snapshot."""

import contextlib
from collections import deque
from collections.abc import Callable
from typing import Any

from watchdog.common import shm_layout
from watchdog.hook.collectives import groups
from watchdog.hook.collectives.groups import distributed
from watchdog.hook.collectives.tracker import CollectiveTracker, Rest
from watchdog.hook.identity import IdentityResolver
from watchdog.hook.introspection import call_kinds, frames, other_threads, pools, stacks
from watchdog.hook.introspection.frames import Frame
from watchdog.hook.introspection.prompts import prompt_of
from watchdog.hook.introspection.stacks import Location
from watchdog.hook.introspection.training_thread import PythonCpu, TrainingThread
from watchdog.hook.isolation.unpatched import thread, time

_MARKS = 16  # How many of the latest marks are kept. See `_record_mark`.
_BEATS_BEFORE_MARKS = 3
_STILL_S = 0.05  # Under a tick, so a thread that has been still for longer has not run since the last tick.
_LOCK_WAIT_S = 1  # Short, so that a hung Flight Recorder dump does not delay a crash or an exit.
# A large job's counters take a millisecond or more to dump. At slow ticks, that gets a thousandth of the time.
_POLLS, _SLOW_POLLS, _AT_ONCE = Rest(200, longest_s=1.0), Rest(1000, longest_s=1.5), Rest(0, longest_s=0)
_MAX_THREADS, _TICKS_PER_SEARCH = 64, 3  # These limit the cost of searching other threads for an HTTP request.


class TrainerSampler:
    """Reads the training thread's stack and the rank's collectives. It runs mostly on the hook's thread."""

    def __init__(
        self, cells: memoryview, identity: IdentityResolver, on_thread_error: Callable[[BaseException], None]
    ) -> None:
        self.exiting = False
        self.lock = thread.RLock()  # Held while the hook is inside torch, or refers to one of the program's objects.
        self.thread = TrainingThread(on_thread_error)
        self._cells, self._identity = cells, identity
        self._python_cpu = PythonCpu()
        self._collectives = CollectiveTracker(self.thread)
        self._marks: deque[tuple[int, int, int]] = deque(maxlen=_MARKS)
        self._counts_only_collectives: bool | None = None
        self._had_groups = distributed() is not None
        self._beats_at_destruction: int | None = None
        self._ticks_without_error = 0
        self._tasks = pools.TaskTracker(main := frames.frame_of(self.thread.main))
        identity.is_in_pool = pools.is_pool_worker(main)

    def stop(self) -> None:
        """Stop touching torch and the program's objects, because the interpreter is about to end the hook's thread.

        If the thread ended inside torch, the process would abort. An object that it held would never be finalised.
        """
        self.exiting = True
        if self.lock.acquire(timeout=_LOCK_WAIT_S):
            self.lock.release()

    @property
    def may_be_leaving(self) -> bool:
        """Whether the process is exiting or has destroyed its default group, which the daemon must learn in time."""
        return self.exiting or self._beats_at_destruction is not None

    def tick(self, has_crashed: bool, is_slow: bool) -> None:
        """Sample the trainer, and write the results to shared memory. The caller must hold `lock`."""
        cells, training, collectives = self._cells, self.thread, self._collectives
        has_groups = not self.exiting and distributed() is not None
        frame = training.sample(closely=has_groups)
        self._update_debugger(frame)
        self._update_between_tasks(frame)
        is_still, still_ms = training.still_s > _STILL_S, int(training.still_s * 1000)
        sleeps = is_still and collectives.pending_gpu_groups > 0 and call_kinds.is_sleeping(frame)
        if not self.exiting:
            self._poll_collectives(_SLOW_POLLS if is_slow else _POLLS)
            self._record_mark()
            self._update_groups_destroyed(has_groups, not has_groups and groups.is_initialising(frame), has_crashed)
        communicating, pending = training.kind == call_kinds.COMMUNICATION, has_groups and collectives.pending
        cells[shm_layout.SOCKET_TICKS] += self._waits_on_a_socket(frame)
        cells[shm_layout.ASLEEP_MS] = still_ms if call_kinds.is_in_timed_sleep(frame) else 0
        cells[shm_layout.STILL_MS] = still_ms + 1 if has_groups else 0
        cells[shm_layout.WAITING] = communicating or (pending and is_still)
        cells[shm_layout.WAITING_TICKS] += communicating or pending
        if sleeps:
            cells[shm_layout.PYTHON_CPU_NS] = self._python_cpu.total_ns()
        cells[shm_layout.SPINNING_GROUPS] = collectives.pending_gpu_groups if sleeps else 0
        if (progress := shm_layout.count_progress(cells)) != cells[shm_layout.SEEN_PROGRESS]:
            cells[shm_layout.SEEN_PROGRESS_AT_NS] = time.monotonic_ns()
            cells[shm_layout.SEEN_PROGRESS] = progress
        cells[shm_layout.TICKS] += 1

    def _waits_on_a_socket(self, frame: Frame | None) -> bool:
        """Return whether the training thread waits on a socket, or may wait for another thread's HTTP request."""
        if call_kinds.waits_on_a_socket(frame):
            return True
        waits_for_a_thread = frame is not None and frame.file.endswith("/threading.py")
        if not waits_for_a_thread or self._cells[shm_layout.TICKS] % _TICKS_PER_SEARCH:
            return False
        idents = frames.threads()[:_MAX_THREADS]
        return any(call_kinds.waits_for_an_http_reply(frames.frame_of(ident)) for ident in idents)

    def _update_debugger(self, frame: Frame | None) -> None:
        """Record whether the training thread, or else the main thread, is in a debugger or at a prompt."""
        ident, main = self.thread.ident, self.thread.main
        found = prompt_of(ident, frame)
        if not found and ident != main:
            found = prompt_of(main, frames.frame_of(main))
        self._cells[shm_layout.DEBUGGER] = found

    def _update_between_tasks(self, frame: Frame | None) -> None:
        cells, beats = self._cells, self._cells[shm_layout.BEATS]
        is_done = cells[shm_layout.DONE_AT] == beats + 1
        cells[shm_layout.BETWEEN_TASKS] = self._tasks.sample(frame, beats, is_done, self._identity.is_alone)

    def _update_groups_destroyed(self, has_groups: bool, is_initialising: bool, has_crashed: bool) -> None:
        """Record that the script has destroyed its default process group, which suggests that training is over.

        A failing script destroys it too, in a `finally` block. So first wait for two ticks that see no exception.
        """
        cells = self._cells
        if has_groups or is_initialising:
            self._beats_at_destruction, self._ticks_without_error, cells[shm_layout.GROUPS_DESTROYED_AT] = None, 0, 0
        elif self._had_groups:
            self._beats_at_destruction = cells[shm_layout.BEATS]
        self._had_groups = has_groups
        if self._beats_at_destruction is not None and not cells[shm_layout.GROUPS_DESTROYED_AT]:
            is_failing = has_crashed or frames.exception_in_flight(self.thread.ident) is not None
            self._ticks_without_error = 0 if is_failing else self._ticks_without_error + 1
            if self._ticks_without_error >= 2:
                cells[shm_layout.GROUPS_DESTROYED_AT] = self._beats_at_destruction + 1

    def snapshot(
        self, collectives: bool, newest_failed: bool = False, threads: bool = False, is_quick: bool = False
    ) -> dict[str, Any]:
        """Return the training thread's stack and state, and with `collectives` each group's progress.

        `newest_failed` says that the newest collective has raised an exception. `threads` adds the other threads.
        `is_quick` leaves out the entries of a large Flight Recorder.
        """
        frame = self.thread.frame()
        kind = call_kinds.kind_of(frame)
        snapshot = {
            "stack": (stack := stacks.walk(frame)),
            "communicating": kind == call_kinds.COMMUNICATION,
            "call": kind,
            "marks": list(self._marks),
            "in_jax": self._identity.uses_jax and self.thread.still_s > _STILL_S and call_kinds.may_be_in_jax(frame),
        }
        # A crashing trainer calls this too, and must not wait for ever if the hook's thread has hung in a dump.
        if self.lock.acquire(timeout=_LOCK_WAIT_S):
            try:
                if not self.exiting:
                    error = frames.exception_in_flight(self.thread.ident)
                    snapshot["in_flight"] = stacks.describe(error) if error is not None else None
                    del error
                    with contextlib.suppress(Exception):
                        snapshot |= {"threads": other_threads.describe(self.thread.ident)} if threads else {}
                    snapshot |= self._describe_groups(frame, stack, newest_failed, is_quick) if collectives else {}
            finally:
                self.lock.release()
        return snapshot

    def _describe_groups(
        self, frame: Frame | None, stack: list[Location], newest_failed: bool, is_quick: bool
    ) -> dict[str, Any]:
        self._poll_collectives(_AT_ONCE)
        may_capture = call_kinds.may_capture_a_graph(self.thread.sample(closely=distributed() is not None))
        if self._cells[shm_layout.STILL_MS]:  # The daemon takes it to be as new as the snapshot.
            self._cells[shm_layout.STILL_MS] = int(self.thread.still_s * 1000) + 1
        skipped = self._collectives.slow_to_dump(may_capture) if is_quick else set()
        if not all(map(groups.is_on_gpu, skipped)):  # gloo's counts include sends and receives, and so show nothing.
            return {"lacks_entries": True}
        described, created = self._collectives.describe(stack, newest_failed, may_capture, skipped), 0
        with contextlib.suppress(Exception):
            created = groups.created()
            described += filter(None, [groups.being_created(self.thread.ident, frame)])
        return {"groups": described, "groups_created": created, "lacks_entries": bool(skipped)}

    def _poll_collectives(self, rest: Rest) -> None:
        cells, collectives = self._cells, self._collectives
        cells[shm_layout.COLLECTIVE_CHANGES] += collectives.poll(rest)
        cells[shm_layout.COLLECTIVES_ENQUEUED] = collectives.enqueued
        cells[shm_layout.COLLECTIVES_COMPLETED] = collectives.completed
        cells[shm_layout.COLLECTIVE_PENDING] = collectives.pending
        cells[shm_layout.COLLECTIVE_TIMEOUT_MS] = int(collectives.timeout_s * 1000)

    def _record_mark(self) -> None:
        """Record a mark: how many collectives had been issued by this step. The judge compares marks across ranks."""
        beats, step = self._cells[shm_layout.BEATS], self._cells[shm_layout.STEP]
        automatic = self._cells[shm_layout.AUTOMATIC] == beats + 1
        if beats < _BEATS_BEFORE_MARKS or automatic or self._counts_only_collectives is False:
            return
        if (issued := self._collectives.issued_on_default_group()) is None:
            return
        if self._counts_only_collectives is None:
            self._counts_only_collectives = self._collectives.counts_only_collectives(issued)
        elif beats == self._cells[shm_layout.BEATS]:
            self._marks.append((beats, beats if step == shm_layout.NO_STEP else step, issued))
