"""Measures a rank's step time. `RankTimers` knows only the time between readings, which may span many steps."""

_WINDOW_S = 2.0  # Many ticks long, because the time of a beat is known only to within a tick.


class StepTime:
    """A rank's mean step time over the last window, or the time of its last step if that is longer."""

    def __init__(self) -> None:
        self.step_s: float | None = None
        self._beats = 0
        self._beat_at: float | None = None

    def record(self, beats: int, beat_at: float) -> None:
        """Record the rank's number of beats and the time of the last one."""
        if beats <= self._beats:
            return
        if self._beat_at is not None:
            if beat_at - self._beat_at < _WINDOW_S:
                return
            self.step_s = (beat_at - self._beat_at) / (beats - self._beats)
        # The first reading starts no window, because its beat may have happened long before.
        self._beats, self._beat_at = beats, beat_at if self._beats else None
