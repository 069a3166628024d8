"""Decides when the judge needs the readings that a preliminary roll call leaves out, because they are slow to take.

Those are the entries of a large Flight Recorder, and a rank's sockets and collectives in the usual gap of a step.
"""

from watchdog.core.rules import deaths
from watchdog.core.rules.suspects import phase_budget
from watchdog.core.samples import RankReport
from watchdog.core.verdicts import Decision
from watchdog.core.view import View
from watchdog.core.wait_graph import build_graph, uses_nccl
from watchdog.core.warning_rules import STALL_FLOOR_S

_NEAR_S = 10  # Two roll calls before a verdict, so that even a slow dump is ready by then.


def needs_full_reports(view: View, decision: Decision) -> bool:
    """Return whether to repeat the roll call in full: a verdict may be near, or nothing explains why ranks wait."""
    if not (partial := [rank for rank in view.live if rank.is_partial]):
        return False
    # In a partial report, a rank that spins in a wait may seem to work. So `decision` may allow far too much time.
    has_failed = deaths.bad_exits(view) or any(map(deaths.is_victim, view.ranks.values()))
    if has_failed or min(decision.left_s, _least_left_s(view)) < _NEAR_S:
        return True
    overdue = [rank for rank in partial if rank.quiet_s >= min(_usual_s(rank), view.limits.stall / 2)]
    if not any(rank.waiting for rank in overdue):
        return False
    graph = build_graph(view)
    awaited = frozenset().union(*(wait.awaited for wait in graph.waits))
    if any(rank.waiting and rank.rank not in graph.waiting for rank in overdue):
        # Counts miss that wait, as in a receive. Its spinning would make a warning about an idle rank name `busy`.
        awaited -= {rank.rank for rank in view.live if rank.idle_s >= STALL_FLOOR_S}
    has_counts, waited_s = any(map(uses_nccl, overdue)), min(rank.quiet_s for rank in overdue)
    return not any(
        rank.phase or (rank.rank in awaited if has_counts else _works_alone(rank, waited_s))
        for rank in view.live
        if not rank.waiting and (rank.responsive or not (rank.counters and rank.counters.pending))
    )


def _least_left_s(view: View) -> float:
    """Return the time until a hang would be due, if the job waited only for its ranks in phases, or its idlest rank."""
    if phases := [budget for rank in view.live if (budget := phase_budget(rank, view.limits.busy, view.gap_s))]:
        return max(budget.left_s for budget in phases)
    idle_s = max((rank.idle_s for rank in view.live if not rank.waiting), default=0)
    return view.limits.stall - min(idle_s, view.gap_s)


def _usual_s(rank: RankReport) -> float:
    """Return the longest wait in a usual step. If the host runs ahead of the GPU, only its recurring gaps show that."""
    return 1.5 * max(rank.usual_gap_s, rank.recurring_gap_s)


def _works_alone(rank: RankReport, waited_s: float) -> bool:
    """Return whether the rank has been active, and issued no collective, in the later half of the others' wait."""
    is_active = min(rank.beat_age_s, rank.activity_age_s, rank.outside_age_s) < waited_s / 2
    return is_active and not (rank.counters and rank.counters.changed_s < waited_s / 2)
