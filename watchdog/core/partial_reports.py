"""Decides when the judge needs the readings that a preliminary roll call leaves out, because they are slow to take.

Those are the entries of a large Flight Recorder, and a rank's sockets and collectives in the usual gap of a step.
"""

from watchdog.core.samples import RankReport
from watchdog.core.verdicts import Decision
from watchdog.core.view import View
from watchdog.core.wait_graph import build_graph, uses_nccl

_NEAR_S = 10  # Two roll calls before a verdict, so that even a slow dump is ready by then.


def needs_full_reports(view: View, decision: Decision) -> bool:
    """Return whether to repeat the roll call in full: a verdict is near, or nothing explains why ranks wait."""
    if not (partial := [rank for rank in view.live if rank.is_partial]):
        return False
    if decision.left_s < _NEAR_S:
        return True
    overdue = [rank for rank in partial if rank.quiet_s >= min(_usual_s(rank), view.limits.stall / 2)]
    if not any(rank.waiting for rank in overdue):
        return False
    awaited = frozenset().union(*(wait.awaited for wait in build_graph(view).waits))
    has_counts, waited_s = any(map(uses_nccl, overdue)), min(rank.quiet_s for rank in overdue)
    return not any(
        rank.phase or (rank.rank in awaited if has_counts else _works_alone(rank, waited_s))
        for rank in view.live
        if not rank.waiting and (rank.responsive or not (rank.counters and rank.counters.pending))
    )


def _usual_s(rank: RankReport) -> float:
    """Return the longest wait in a usual step. If the host runs ahead of the GPU, only its recurring gaps show that."""
    return 1.5 * max(rank.step_s, rank.recurring_gap_s)


def _works_alone(rank: RankReport, waited_s: float) -> bool:
    """Return whether the rank has been active, and issued no collective, in the later half of the others' wait."""
    is_active = min(rank.beat_age_s, rank.activity_age_s, rank.outside_age_s) < waited_s / 2
    return is_active and not (rank.counters and rank.counters.changed_s < waited_s / 2)
