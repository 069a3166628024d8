"""Which saves may hold weights that have diverged or are NaN, and so must not count as the last good one."""

import math

from watchdog.core.checks.warnings import CheckWarning

_MAX_RANGES = 64


class BadSaves:
    """One attempt's bad saves, by their calls of `should_save()`, which are the same on every rank."""

    def __init__(self) -> None:
        # By the kind and id of a warning: the last good call, and the last bad one.
        self._ranges: dict[tuple[str, str], tuple[int, float]] = {}

    def record(self, warning: CheckWarning, save_calls: int) -> None:
        """Record the latest warning of its kind. `save_calls` is how many calls there have been by now."""
        if warning.good_save_calls is None:
            return
        for (kind, earlier_id), (good, last_bad) in self._ranges.items():
            if kind == warning.kind:  # This node may have missed the end of an earlier one.
                self._ranges[kind, earlier_id] = (good, min(last_bad, save_calls))
        last_bad = math.inf if warning.last_bad_save_call is None else warning.last_bad_save_call
        self._ranges[warning.kind, warning.id] = (warning.good_save_calls, last_bad)
        if len(self._ranges) > _MAX_RANGES:
            del self._ranges[next(key for key, (_, last) in self._ranges.items() if last < math.inf)]

    def kind_at(self, call: int) -> str:
        """Return the kind of a warning because of which the save at this call may be bad, or "" if there is none."""
        return next((kind for (kind, _), (good, last_bad) in self._ranges.items() if good < call <= last_bad), "")
