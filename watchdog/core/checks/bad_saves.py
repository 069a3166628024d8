"""Which saves may hold weights that have diverged or are NaN, and so must not count as the last good one."""

import math

from watchdog.core.checks.warnings import CheckWarning

_MAX_RANGES = 64


class BadSaves:
    """One attempt's bad saves, by their calls of `should_save()`, which are the same on every rank."""

    def __init__(self) -> None:
        self._ranges: dict[tuple[str, int], tuple[int, float]] = {}  # By warning: the last good call, and the last bad.

    def record(self, warning: CheckWarning, save_calls: int) -> None:
        """Record a warning that has been raised or resolved. `save_calls` is how many calls there have been by now."""
        if warning.good_save_calls is not None:
            if earlier := self._ranges.get(key := (warning.kind, warning.serial - 1)):  # Its end may have been missed.
                self._ranges[key] = (earlier[0], min(earlier[1], save_calls))
            last_bad = save_calls if warning.is_resolved else math.inf
            self._ranges[warning.kind, warning.serial] = (warning.good_save_calls, last_bad)
            if len(self._ranges) > _MAX_RANGES:
                del self._ranges[next(key for key, (_, last) in self._ranges.items() if last < math.inf)]

    def has(self, call: int) -> bool:
        """Return whether the save at this call may be bad."""
        return bool(self.kind_at(call))

    def kind_at(self, call: int) -> str:
        """Return the kind of a warning because of which the save at this call may be bad, or "" if there is none."""
        return next((kind for (kind, _), (good, last_bad) in self._ranges.items() if good < call <= last_bad), "")
