"""Decides when an attempt's steps are timed, and for how long. Timing costs a little, so it is off most of the time."""

import math
from collections import deque
from statistics import fmean, median_low

from watchdog.core.slowdowns.step_times import MAX_STEPS

_WARM_UP_BEATS, _WARM_UP_S = 3, 1.0
_FIRST_S, _LATER_S = 30, 10  # How long a measurement lasts, if that gives it the fewest steps.
_FEWEST_STEPS = 24
_PLENTY_OF_STEPS = 1000  # With these, the first measurement lasts no longer than others. More would only cost memory.
_SPARE_STEPS = 8  # Ranks start and answer at different moments, so not every step is timed on all of them.
_MAX_STEP_TIMES = 32_000  # Of all ranks together, unless the fewest steps need more.
_LONGEST_S = 1800  # A measurement that has too few steps by then is given up.
_ROUTINE_REST_S, _REST_WITH_STRAGGLER_S = 600, 60
_REST_AFTER_A_CHANGE_S = (2, 120)  # It doubles each time, since some jobs' step time never settles.
_CHANGE = 0.07  # A change of the step time by this much starts a measurement.
_WINDOW_S, _WINDOW_BEATS = 1.5, 4  # The least from which to take a mean step time.
_BYTES_PER_CALL, _BYTES_PER_STEP_TIME = 600, 20
_FREE_BYTES, _BYTES_PER_S = 2e6, 1000  # What the gathering node may receive, at once and in the long run.
MOST_RANKS, MOST_RANKS_FOR_SUSPECT = 4096, 512  # Of a larger job, one measurement times the nodes of so many.
_REST_FOR_SUSPECT_S = (
    120,
    1800,
)  # It doubles while no straggler is found, since a heavy pipeline stage looks like one.
_NODES_PER_S = 4  # How many nodes it asks, on average.


def most_steps(world_size: int) -> int:
    """Return how many steps of each rank one measurement keeps."""
    return min(max(_MAX_STEP_TIMES // world_size, _FEWEST_STEPS + _SPARE_STEPS), MAX_STEPS)


class Schedule:
    """One attempt's schedule, on the node of rank 0."""

    def __init__(self, world_size: int, now: float) -> None:
        self._world_size, self._created_at = world_size, now
        self._beats, self._beat_at = 0, now
        self._trains_since: float | None = None
        self._window = (0, now)
        self._step_times: deque[float] = deque(maxlen=3)  # The means of the last windows. Their median ignores a pause.
        self._started_at, self._first_beat = now, (0, now)  # Of the latest measurement, with the time of that beat.
        self._measured_mean_s = 0.0
        self._ended_at: float | None = None
        self._measured_step_s, self._rest_s, self._bytes = 0.0, _REST_AFTER_A_CHANGE_S[0], 0.0
        self._suspect_rest_s: float = _REST_FOR_SUSPECT_S[0]

    def record_beats(self, beats: int, beat_at: float) -> None:
        if beats == self._beats:
            return
        if self._trains_since is None:
            self._trains_since, self._window = beat_at, (beats, beat_at)
        self._beats, self._beat_at = beats, beat_at
        steps, seconds = beats - self._window[0], beat_at - self._window[1]
        if steps >= _WINDOW_BEATS and seconds >= _WINDOW_S:
            self._step_times.append(seconds / steps)
            self._window = beats, beat_at

    @property
    def step_s(self) -> float:
        """The usual time of the latest steps, or 0 if there have been none."""
        if self._step_times:
            return median_low(self._step_times)
        return (self._beat_at - self._window[1]) / max(self._beats - self._window[0], 1)

    def is_stepping(self, now: float) -> bool:
        return now - self._beat_at < max(3 * self.step_s, _WINDOW_S)

    def is_due(self, now: float, has_straggler: bool) -> bool:
        """Return whether to start a measurement."""
        if (
            self._trains_since is None
            or self._beats < _WARM_UP_BEATS
            or self._beat_at - self._trains_since < _WARM_UP_S
        ):
            return False
        if not self.is_stepping(now) or self._bytes > _FREE_BYTES + _BYTES_PER_S * (now - self._created_at):
            return False
        if self._ended_at is None:
            return True
        rest_s = _REST_WITH_STRAGGLER_S if has_straggler else _ROUTINE_REST_S
        # A beat may be seen a tick late, which spoils a single window. In a mean over several, those errors cancel.
        mean_s = fmean(self._step_times or [self.step_s])
        if _differs(self.step_s, self._measured_step_s) and _differs(mean_s, self._measured_mean_s):
            rest_s = min(rest_s, self._rest_s)
        return now - self._ended_at >= rest_s

    def is_due_for_suspect(self, now: float) -> bool:
        """Return whether to time a few nodes and a suspect, which costs less than the measurement of `is_due`."""
        return self._ended_at is not None and self.is_stepping(now) and now - self._ended_at >= self._suspect_rest_s

    def record_suspect(self, is_straggler: bool) -> None:
        shortest_s, longest_s = _REST_FOR_SUSPECT_S
        self._suspect_rest_s = shortest_s if is_straggler else min(2 * self._suspect_rest_s, longest_s)

    def start(self, now: float) -> None:
        if self._ended_at is not None:
            shortest_s, longest_s = _REST_AFTER_A_CHANGE_S
            self._rest_s = shortest_s if now - self._ended_at > 2 * longest_s else min(2 * self._rest_s, longest_s)
        self._started_at, self._first_beat = now, (self._beats, self._beat_at)

    def interval_s(self, nodes: int) -> float:
        """Return the time between two requests for the ranks' steps. A large job is asked about once."""
        whole_s = max(_LATER_S, (_FEWEST_STEPS + _SPARE_STEPS) * self.step_s)
        return min(max(1, self.step_s, min(nodes / _NODES_PER_S, whole_s)), _LONGEST_S)

    def record_calls(self, calls: int, step_times: int) -> None:
        self._bytes += calls * _BYTES_PER_CALL + step_times * _BYTES_PER_STEP_TIME

    def is_complete(self, steps: int, now: float) -> bool:
        """Return whether the measurement, which has so many steps, has lasted long enough."""
        age_s = now - self._started_at
        wants_more = self._ended_at is None and steps < _PLENTY_OF_STEPS
        is_long_enough = age_s >= (_FIRST_S if wants_more else _LATER_S) and steps >= _FEWEST_STEPS
        return is_long_enough or steps >= most_steps(self._world_size) - _SPARE_STEPS or age_s >= _LONGEST_S

    def end(self, now: float) -> None:
        self._ended_at, self._measured_step_s = now, self.step_s
        self._measured_mean_s = (self._beat_at - self._first_beat[1]) / max(self._beats - self._first_beat[0], 1)


def _differs(step_s: float, earlier_s: float) -> bool:
    return abs(math.log(max(step_s, 1e-9) / max(earlier_s, 1e-9))) >= _CHANGE
