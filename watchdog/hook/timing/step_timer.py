"""Times this rank's steps: how long each waits for other ranks, for its input and for the garbage collector."""

import math
from collections import defaultdict
from itertools import pairwise
from typing import Any, NamedTuple

from watchdog.common import shm_layout
from watchdog.hook.collectives import groups
from watchdog.hook.isolation.signal_errors import suppress_own_errors
from watchdog.hook.isolation.unpatched import time
from watchdog.hook.timing import beats, gpu, thread_samples
from watchdog.hook.timing.activities import COLLECTIVE, GARBAGE_COLLECTION, INPUT, TRANSFER, WAITS, WORK
from watchdog.hook.timing.beats import Beat, BeatLog
from watchdog.hook.timing.thread_samples import Sample, ThreadSampler

_SAMPLES_PER_STEP = 50
_SHORTEST_INTERVAL_S = 0.002
_CALM_INTERVAL_S = 0.025  # The shortest while the samples find next to nothing but work.
_CALM_SHARE, _RECENT_S = 0.02, 5.0
_ONLY_ITERATES = 0.9  # A loop that spends this much of its time in its iterator does its training there.
_SEND_EVERY_S = 0.3
_MAX_PLACES, _MAX_GROUPS = 8, 8
_DELAYS = (INPUT, GARBAGE_COLLECTION)


class _Step(NamedTuple):
    """A finished step, and its seconds by purpose."""

    start: Beat
    end: Beat
    seconds: dict[str, float]
    gpu_waits: gpu.Waits | None = None


class StepTimer:
    """One measurement. It runs on the hook's thread, apart from `at_beat`."""

    def __init__(self, cells: memoryview, torch_lock: Any) -> None:
        self.until = self.sample_at = -math.inf
        self._cells = cells
        self._log, self._sampler = BeatLog(cells, torch_lock), ThreadSampler()
        self._sampler.loop = self._log.loop
        self._last: Sample | None = None
        self._interval_s, self._step_s = _CALM_INTERVAL_S, 0.0
        self._recent: dict[str, float] = defaultdict(float)  # By purpose, its share of about the last _RECENT_S.
        self._in_iterator_s = 0.0  # The part of that which was in the loop's iterator.
        # By step, the seconds of each purpose, with the count of collectives that had been issued before them.
        self._open: dict[int, dict[tuple[str, int], float]] = defaultdict(lambda: defaultdict(float))
        self._carried: dict[str, float] = defaultdict(float)
        self._finished: list[_Step] = []
        self._places: dict[tuple[str, str], float] = defaultdict(float)
        self._error = [0.0, 0.0]  # The time that was not work, and its sum weighted by the interval of the samples.
        self._sent_at = time.monotonic()

    def extend(self, seconds: float) -> None:
        self.until, self._log.beats_left = time.monotonic() + seconds, beats.MAX_BEATS

    @property
    def wants_beats(self) -> bool:
        return self._log.beats_left > 0 and self._cells[shm_layout.PHASE_BUDGET_MS] == shm_layout.NO_PHASE

    def at_beat(self) -> None:
        with suppress_own_errors():
            beats.call_uncompiled(self._log)

    def sample(self) -> None:
        """Take a sample, and set the time of the next. The caller must hold the lock on torch."""
        cells, last = self._cells, self._last
        if self._log.thread is None or not self.wants_beats:
            self._last, self.sample_at = None, time.monotonic() + _CALM_INTERVAL_S
            return
        self._last = sample = self._sampler.take(*self._log.thread, cells[shm_layout.BEATS])
        if last is not None:
            self._count(last, sample)
        self._finish_steps(sample.beats)
        is_calm = sum(self._recent.values()) - self._recent[WORK] < _CALM_SHARE * sum(self._recent.values())
        step_s = max(self._step_s, sample.at - self._log.beats[0].at if self._log.beats else 0)  # A pause needs few.
        shortest_s = _CALM_INTERVAL_S if is_calm else _SHORTEST_INTERVAL_S
        self._interval_s = min(max(step_s / _SAMPLES_PER_STEP, shortest_s), shm_layout.TICK_S)
        # Jitter the interval, so that samples do not align with the steps.
        self.sample_at = sample.at + self._interval_s * (0.7 + 0.6 * (time.monotonic_ns() % 997) / 997)

    def _count(self, first: Sample, second: Sample) -> None:
        wall_s, on_gpu = second.at - first.at, self._log.stream is not None
        kept = math.exp(-wall_s / _RECENT_S)
        for purpose in self._recent:
            self._recent[purpose] *= kept
        self._in_iterator_s *= kept
        delay: tuple[bool, int] | None = None
        for sample, purpose, seconds in thread_samples.shares(first, second, self._interval_s):
            if purpose in WAITS and self._log.uses_nccl:
                self._recent[WORK] += seconds  # Python runs ahead of the GPU, so its own waits say nothing.
                continue
            if purpose == INPUT and sample.activity.is_in_iterator and not on_gpu:
                self._in_iterator_s += seconds
                if self._in_iterator_s >= _ONLY_ITERATES * (sum(self._recent.values()) + seconds):
                    purpose = WORK
            self._recent[purpose] += seconds
            issued = -1
            if purpose in _DELAYS:
                # The GPU is as it was at the later sample, so only that one can show that it ran out of work.
                if on_gpu and purpose == INPUT:
                    if second.activity.blocked != INPUT and second.activity.running != INPUT:
                        continue
                    seconds *= 1 if INPUT in first.activity[:2] else 2
                is_lost, issued = delay = delay or (not on_gpu or self._gpu_is_idle(purpose, second), beats.issued())
                if not is_lost:
                    continue
            if purpose != WORK:
                self._open[sample.beats][purpose, issued] += seconds
                self._error[0] += seconds
                self._error[1] += seconds * min(wall_s, 2 * self._interval_s + 0.001)
            if purpose in (WORK, INPUT) and sample.activity.place:
                self._places[purpose, sample.activity.place] += seconds

    def _gpu_is_idle(self, purpose: str, sample: Sample) -> bool:
        """Return whether the GPU has run out of work. CUDA is called only if this delay is large enough to matter."""
        matters = self._recent[purpose] >= _CALM_SHARE * max(sum(self._recent.values()), _RECENT_S / 2)
        return matters and not sample.activity.may_capture and gpu.is_idle(self._log.stream)

    def _finish_steps(self, beats_now: int) -> None:
        log = self._log.beats
        while len(log) > 1 and log[1].number <= beats_now:
            start, end = log.popleft(), log[0]
            self._step_s += (end.at - start.at - self._step_s) / 4
            seconds, self._carried = self._carried, defaultdict(float)
            for (purpose, issued), spent_s in self._open.pop(start.number, {}).items():
                # A delay after the step's last collective keeps the other ranks waiting in the next step.
                is_for_next = issued == end.issued != start.issued
                (self._carried if is_for_next else seconds)[purpose] += spent_s
            if (end.number, end.phase_changes) == (start.number + 1, start.phase_changes):
                self._finished.append(_Step(start, end, dict(seconds)))
        del self._finished[: -beats.MAX_BEATS]

    def take_message(self) -> dict[str, Any] | None:
        """Return the steps that have finished since the last call, if it is time to send them."""
        if not self._finished or time.monotonic() < self._sent_at + _SEND_EVERY_S:
            return None
        log = self._log
        if not (steps := self._with_gpu_waits() if log.has_gpu_waits else self._take_finished(len(self._finished))):
            return None
        places = sorted(self._places.items(), key=lambda item: -item[1])[:_MAX_PLACES]
        self._places, self._sent_at = defaultdict(float), time.monotonic()
        return {
            "steps": [_encode(step) for step in steps],
            "places": [(purpose == INPUT, place, seconds) for (purpose, place), seconds in places],
            "sample_s": self._error[1] / self._error[0] if self._error[0] else 0,
            "on_gpu": log.stream is not None,
            "waits_are_exact": log.uses_nccl,
            "why_no_waits": log.why_no_waits,
            "groups": _small_groups() if any(map(_has_transfers, steps)) else [],
        }

    def _take_finished(self, count: int) -> list[_Step]:
        taken, self._finished = self._finished[:count], self._finished[count:]
        return taken

    def _with_gpu_waits(self) -> list[_Step]:
        """Take the finished steps that the GPU has finished too. Those that the recorder has forgotten are dropped."""
        if not self._log.dumps:
            return []
        entries = self._log.dumps.pop()
        edges = sorted({beat.wall_ns for step in self._finished for beat in (step.start, step.end)})
        waits = gpu.waits_by_step(entries, edges)
        by_start = {edges[index]: seconds for index, seconds in waits.items()}
        newest_ns = max(by_start, default=0)
        taken = self._take_finished(sum(step.start.wall_ns <= newest_ns for step in self._finished))
        return [step._replace(gpu_waits=on_gpu) for step in taken if (on_gpu := by_start.get(step.start.wall_ns))]


def _encode(step: _Step) -> list[int]:
    spent = defaultdict(float, step.seconds)
    waits = step.gpu_waits or gpu.Waits(spent[COLLECTIVE], spent[TRANSFER], 0, 0)
    step_s = step.end.at - step.start.at
    seconds = (step_s, waits.collective_s, waits.transfer_s, spent[INPUT], spent[GARBAGE_COLLECTION], waits.send_s)
    has_collective = step.end.issued != step.start.issued
    return [step.start.number, has_collective, *(round(value * 1e6) for value in seconds), waits.transfers]


def _has_transfers(step: _Step) -> bool:
    return bool(step.gpu_waits.transfers if step.gpu_waits else step.seconds.get(TRANSFER))


def _small_groups() -> list[tuple[int, int, int]]:
    """Return the evenly spaced groups that are smaller than the job, as ranges of ranks."""
    found = set()
    for group, _ in groups.backends():
        ranks = sorted(groups.members(group))
        strides = {later - earlier for earlier, later in pairwise(ranks)}
        if len(strides) == 1 and len(ranks) < groups.distributed().get_world_size():
            found.add((ranks[0], ranks[-1] + 1, strides.pop()))
    return sorted(found)[:_MAX_GROUPS]
