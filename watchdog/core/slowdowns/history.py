"""Combines the measurements of an attempt's steps."""

import math
from collections import defaultdict

from msgspec.structs import replace

from watchdog.core.slowdowns import texts
from watchdog.core.slowdowns.causes import Result
from watchdog.core.slowdowns.slowdown import Slowdown, Slowdowns

SMALLEST_SHARE = 0.05  # Smaller shares are within what a healthy job's measurements show.
_UNEXPLAINED = 0.15  # Steps that have become slower by less than this, for no known cause, are not reported.


class History:
    """An attempt's measurements. Each stands for the steps from its own start to the start of the next."""

    def __init__(self) -> None:
        self._latest: Result | None = None
        self._lost_s: dict[str, float] = defaultdict(float)  # By cause, in the steps of the earlier measurements.
        self._worst: dict[str, tuple[float, Slowdown]] = {}  # By cause, the account of the one that lost the most.
        self._training_s, self._steps, self._best_step_s = 0.0, 0, math.inf

    def update(self, result: Result) -> None:
        """Set the result so far of the measurement that is under way."""
        clean_s = _clean_step_s(result)
        if clean_s * (1 - _UNEXPLAINED) >= self._best_step_s:
            unknown = texts.unknown((clean_s - self._best_step_s) / result.step_s, self._best_step_s, clean_s)
            result = Result((*result.found, unknown), result.steps, result.step_s, result.has_waits, result.note)
        self._latest = result

    def close(self, steps: int) -> None:
        """Record that the latest measurement has stood for so many steps, because the next one has begun."""
        if (latest := self._latest) is not None:
            self._lost_s, self._worst, self._training_s = self._with_latest(steps)
            self._steps += latest.steps
            self._best_step_s, self._latest = min(self._best_step_s, _clean_step_s(latest)), None

    def _with_latest(self, steps: int) -> tuple[dict[str, float], dict[str, tuple[float, Slowdown]], float]:
        lost_s, worst = defaultdict(float, self._lost_s), dict(self._worst)
        if (latest := self._latest) is None:
            return lost_s, worst, self._training_s
        seconds = max(steps, latest.steps) * latest.step_s
        for slowdown in latest.found:
            lost_s[slowdown.cause] += slowdown.share * seconds
            if slowdown.share * seconds > worst.get(slowdown.cause, (0,))[0]:
                worst[slowdown.cause] = slowdown.share * seconds, slowdown
        return lost_s, worst, self._training_s + seconds

    def so_far(self, steps: int) -> Slowdowns:
        """Return the attempt's slowdowns, if the latest measurement has stood for so many steps."""
        lost_s, worst, training_s = self._with_latest(steps)
        found = [replace(worst[cause][1], share=round(lost_s[cause] / training_s, 3)) for cause in worst]
        kept = sorted((one for one in found if one.share >= SMALLEST_SHARE), key=lambda one: -one.share)
        latest = self._latest
        return Slowdowns(tuple(kept), self._steps + (latest.steps if latest else 0), latest.note if latest else "")


def _clean_step_s(result: Result) -> float:
    return result.step_s * max(1 - sum(slowdown.share for slowdown in result.found), 0.01)
