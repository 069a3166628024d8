"""Sums up which readings ranks are taking, because the lack of a warning means little unless they take some."""

from collections.abc import Iterable

from watchdog.common.check_protocol import CheckKind
from watchdog.core import fmt
from watchdog.core.checks.readings import Series
from watchdog.core.grouping import group_by
from watchdog.core.samples import Sample

_SUBJECTS = {
    **dict.fromkeys((CheckKind.WEIGHTS, CheckKind.WEIGHTS_AT_BEAT, CheckKind.FEW_AT_BEAT), "weights"),
    CheckKind.SHARDS: "shards",
    CheckKind.LOSSES: "losses",
}


class Activity(Sample, frozen=True, omit_defaults=False):
    """The ranks that take one sort of reading. docs/json.md explains the keys."""

    reads: str
    source: str
    ranks: str
    step: int | None


def activities(series: Iterable[Series]) -> list[Activity]:
    """Return an entry for each subject and source, with the highest step among its series' last readings."""
    known = (one for one in series if one.readings and one.kind in _SUBJECTS)
    found = []
    for (subject, source), alike in sorted(group_by(known, lambda one: (_SUBJECTS[one.kind], one.source)).items()):
        steps = (step for one in alike if (step := one.readings[-1].scripts_step) is not None)
        found.append(Activity(subject, source, fmt.ranges({one.rank for one in alike}), max(steps, default=None)))
    return found
