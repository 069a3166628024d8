"""Decides, from the readings of some nodes or of all, which warnings to raise and which to resolve."""

from collections.abc import Container, Iterable, Sequence
from functools import cached_property

from watchdog.common.check_protocol import CheckKind, Source
from watchdog.core.checks import comparisons, findings
from watchdog.core.checks.comparisons import Comparison
from watchdog.core.checks.readings import NodeReadings
from watchdog.core.checks.warnings import CheckWarning
from watchdog.core.verdicts import DIVERGED, NONFINITE, SAME_DATA

_CLEAN_COMPARISONS = 2  # Of every rank, in a row, before a warning is resolved.


class Review:
    """What a set of readings shows. `is_of_whole_job` says that every node was asked for its own."""

    def __init__(self, readings: Iterable[NodeReadings], is_of_whole_job: bool = False) -> None:
        reports, self._is_of_whole_job = list(readings), is_of_whole_job
        self._series = [series for report in reports for series in report.series]
        self._nonfinite = [loss for report in reports for loss in report.nonfinite]
        self._nodes = {one.rank: report.node for report in reports for one in report.series}
        self._nodes |= {loss.rank: report.node for report in reports for loss in report.nonfinite}
        self.first_nonfinite = comparisons.first_nonfinite(self._nonfinite)

    @cached_property
    def divergences(self) -> list[comparisons.Divergence]:
        found = comparisons.divergences(self._series)
        if not self._is_of_whole_job:
            return found
        # If some of a group's ranks have other parameters, it was a wrong guess that the group holds copies.
        return [one for one in found if one.first.is_complete or one.first.series.source not in Source.UNSURE]

    @cached_property
    def same_data(self) -> list[comparisons.SameData]:
        return comparisons.same_data(self._series)

    def new_kinds(self, open_kinds: Container[str]) -> list[str]:
        """Return the kinds of warning that the readings call for, and that are not open.

        While a loss is nonfinite there is no other, since copies may then differ only because of it.
        """
        if self.first_nonfinite or NONFINITE in open_kinds:
            return [] if NONFINITE in open_kinds else [NONFINITE]
        found = {DIVERGED: self.divergences, SAME_DATA: self.same_data}
        return [kind for kind, evidence in found.items() if evidence and kind not in open_kinds]

    def shows_recovery_from(self, kind: str) -> bool:
        """Return whether there is positive evidence that a fault is over. A lack of readings is none."""
        if kind == NONFINITE:
            return bool(self._nonfinite) and not self.first_nonfinite
        if kind == DIVERGED:
            weights = comparisons.by_check(self._series, (CheckKind.WEIGHTS, CheckKind.WEIGHTS_AT_BEAT))
            return not self.divergences and any(_ends_clean(check, equal=True) for check in weights)
        checks = list(comparisons.by_check(self._series, (CheckKind.LOSSES,)))
        return bool(checks) and not self.same_data and all(_ends_clean(check, equal=False) for check in checks)

    def warning(
        self, kind: str, serial: int, incident: str, world_size: int, parameters: Sequence[str]
    ) -> CheckWarning:
        """Return a warning of one of the `new_kinds`, with `incident` as its id.

        `parameters` are those that differ in the first divergence.
        """
        good_save_calls: int | None = None
        if kind == NONFINITE:
            affected = (loss.rank for loss in self._nonfinite if not loss.is_over)
            finding = findings.nonfinite(self.first_nonfinite, affected, world_size, self._nodes)
            good_save_calls = min(loss.save_calls for loss in self.first_nonfinite)
        elif kind == DIVERGED:
            finding = findings.diverged(self.divergences, parameters, self._nodes)
            good_save_calls = _good_save_calls(self.divergences[0].agreed)
        else:
            finding = findings.same_data(self.same_data, world_size, self._nodes)
        return CheckWarning(incident, finding, serial, good_save_calls=good_save_calls)


def _good_save_calls(agreed: Comparison | None) -> int:
    return min(reading.save_calls for reading in agreed.by_rank.values()) if agreed else 0


def _ends_clean(check: Sequence[Comparison], equal: bool) -> bool:
    """Return whether a check's last comparisons of every rank have digests that are all equal, or all different."""
    last = [comparison for comparison in check if comparison.is_complete][-_CLEAN_COMPARISONS:]
    clean = [comparison for comparison in last if len(comparison.alike) == (1 if equal else len(comparison.by_rank))]
    return len(clean) == _CLEAN_COMPARISONS
