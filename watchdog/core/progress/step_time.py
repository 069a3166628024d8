"""How long a rank's steps take. Its timers know only the time between readings, which may span many steps."""

_WINDOW_S = 2.0


class StepTime:
    def __init__(self) -> None:
        self.step_s: float | None = None
        self._beats = 0
        self._beat_at: float | None = None

    def note(self, beats: int, beat_at: float) -> None:
        """The mean over the last window, which is one step if steps are slow."""
        if beats <= self._beats:
            return
        if self._beat_at is not None:
            if beat_at - self._beat_at < _WINDOW_S:
                return
            self.step_s = (beat_at - self._beat_at) / (beats - self._beats)
        # The first reading may show a beat of long ago.
        self._beats, self._beat_at = beats, beat_at if self._beats else None
