"""Starts and ends measurements of this rank's steps, as the daemon orders."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

from watchdog.common import shm_layout
from watchdog.hook.isolation.unpatched import time
from watchdog.hook.sampler import TrainerSampler
from watchdog.hook.timing.step_timer import StepTimer


class Timing:
    """Holds the measurement that is under way, if there is one."""

    def __init__(self, cells: memoryview, sampler: TrainerSampler, force_slow_beat: Callable[[], None]) -> None:
        self._cells, self._sampler, self._force_slow_beat = cells, sampler, force_slow_beat
        self._timer: StepTimer | None = None

    def order(self, seconds: float) -> None:
        """Measure for this much longer. The order runs out by itself, so a lost daemon leaves no cost behind."""
        if seconds <= 0 or self._sampler.exiting:
            self._timer = None
            return
        self._timer = self._timer or StepTimer(self._cells, self._sampler.lock)
        self._timer.extend(seconds)
        self._force_slow_beat()

    def at_beat(self) -> bool:
        """Record a beat of the calling thread. Return whether the next beat is wanted too."""
        if (timer := self._timer) is None or not timer.wants_beats:
            return False
        timer.at_beat()
        return True

    @property
    def due_at(self) -> float:
        return math.inf if self._timer is None else self._timer.sample_at

    def sample(self) -> dict[str, Any] | None:
        """Take the sample that is due, and return any steps to send. An error ends the measurement."""
        with self._sampler.lock, contextlib.suppress(Exception):
            is_over = self._sampler.exiting or self._cells[shm_layout.CONDEMNED]
            if (timer := self._timer) is not None and time.monotonic() < timer.until and not is_over:
                timer.sample()
                return timer.take_message()
        self._timer = None
        return None
