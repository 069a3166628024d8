"""Samples the training thread from the hook's thread, and says what the time between two samples went on.

Garbage collections are timed by how long they keep the hook's thread from running. A `gc` callback would be exact, but
the program could see it, and an exception that a signal handler raised inside it would be lost.
"""

import gc
import sys
from collections.abc import Iterator
from typing import NamedTuple

from watchdog.hook.introspection import frames
from watchdog.hook.isolation.unpatched import time
from watchdog.hook.timing.activities import GARBAGE_COLLECTION, WORK, Activity, activity_of, training_code

_MAX_STACKS = 4096
_collections, _switch_interval_s = gc.get_stats, sys.getswitchinterval


class Sample(NamedTuple):
    """The training thread at one moment."""

    at: float
    cpu_s: float
    beats: int
    activity: Activity
    middle_collections: int  # How often the collector has run for its middle generation.
    full_collections: int


class ThreadSampler:
    """Takes the samples. It classifies each stack once, since a training loop repeats the same few."""

    def __init__(self) -> None:
        self.loop: dict[int, object] = {}  # The code that was running at a beat or has trained, by its id.
        self._known: dict[tuple[tuple[int, int], ...], tuple[Activity, object]] = {}

    def take(self, ident: int, native_id: int, beats: int) -> Sample:
        """Raises OSError if the thread has ended."""
        positions = frames.positions_of(ident)
        # Compute Linux's clock id for the thread: pthread_getcpuclockid may crash if the thread has ended.
        at, cpu_s, stats = time.monotonic(), time.clock_gettime(~native_id << 3 | 6), _collections()
        key = tuple([(id(code), offset) for code, offset in positions])
        if (known := self._known.get(key)) is None:
            frame = frames.linked(positions)
            new = {id(code): code for code in training_code(frame) if id(code) not in self.loop}
            if new or len(self._known) >= _MAX_STACKS:
                self.loop.update(new)
                self._known.clear()
            # The code objects are kept too, so that no other can get their ids.
            known = self._known[key] = activity_of(frame, self.loop), positions
        return Sample(at, cpu_s, beats, known[0], stats[1]["collections"], stats[2]["collections"])


def shares(first: Sample, second: Sample, interval_s: float) -> Iterator[tuple[Sample, str, float]]:
    """Yield the parts of the time between two samples: the sample that stands for each, its purpose, and its seconds.

    A sample needs the GIL, so it often comes just as the thread blocks. That is why time on a CPU never counts for a
    call that blocks.
    """
    wall_s = second.at - first.at
    cpu_s = min(max(second.cpu_s - first.cpu_s, 0), wall_s)
    # Young collections are frequent and short, so one counts only if the thread kept the GIL for longer than it may.
    kept_the_gil = cpu_s > interval_s + 3 * _switch_interval_s()
    is_young_collection = kept_the_gil and second.middle_collections != first.middle_collections
    if second.full_collections != first.full_collections or is_young_collection:
        collecting_s = max(wall_s - interval_s / 2, wall_s / 2)
        yield second, GARBAGE_COLLECTION, collecting_s
        wall_s, cpu_s = wall_s - collecting_s, max(cpu_s - collecting_s, 0)
    running = [(sample, sample.activity.running) for sample in (first, second) if sample.activity.running]
    blocked = [(sample, sample.activity.blocked) for sample in (first, second) if sample.activity.blocked]
    for samples, seconds in ((running, cpu_s), (blocked or running, wall_s - cpu_s)):
        for sample, purpose in samples:
            yield sample, purpose or WORK, seconds / len(samples)
