"""Nodes that have fallen silent: whether the job went with them, and what their last word excuses."""

import math

from watchdog.core import fmt
from watchdog.core.limits import variable
from watchdog.core.samples import Activity
from watchdog.core.states import JobStatus
from watchdog.core.verdicts import Budget, Cause, Culprit, Decision, Finding, Kind
from watchdog.core.view import Absence, View
from watchdog.core.wait_graph import Graph

SILENT_S = 0.7  # A node that is being probed is heard more often than this.
_SLACK_S = 0.75  # A last word precedes the silence, and ranks finish what they were at after it.
_UNCONFIRMED_S = 0.2
_EXIT_S = 5.0  # A killed rank frees its memory before its connections close.


def lost_s(absence: Absence) -> float | None:
    """Return for how long, at most, the node or its ranks have been lost. None if only the daemon may be.

    A silent daemon shows nothing of either. Its kernel must be silent too, or its ranks be seen to be gone.
    """
    check, silent_s = absence.check, absence.silent_s
    if check.ranks_run is not None:
        return None if check.ranks_run else math.inf
    if not check.connected and -2 * _SLACK_S <= silent_s - check.closed_s <= _EXIT_S:
        return math.inf
    if check.unanswered_s >= min(check.answered_s, silent_s):
        return None
    if check.queued and check.answered_s < silent_s:
        return None  # A kernel stops answering for a frozen daemon once the queue of connections is full.
    has_answered = check.answered_s < silent_s - 2 * _SLACK_S  # Since its daemon fell silent.
    return check.unreachable_s if has_answered else math.inf


def _is_up(absence: Absence) -> bool:
    return bool(absence.check.ranks_run) or absence.check.answered_s < absence.silent_s - SILENT_S


def fallen(view: View) -> list[Absence]:
    """The silent nodes, if the job moved until they fell silent and has not moved since."""
    if not view.absences or not view.advanced:
        return []
    step_s = max(rank.step_s for rank in view.ranks.values())
    stride_s = min(rank.synced_age_s for rank in view.ranks.values())
    since_s = stride_s + _SLACK_S + min(2 * step_s, view.limits.node_lost / 2)
    # However slow the steps, a second beat shows that the job went on without them.
    since_s = min(since_s, *(rank.earlier_beat_age_s + _SLACK_S for rank in view.ranks.values()))
    silent = [each for each in _silent(view) if each.doubted_s <= since_s]
    pulses = [each.last_status.status for each in silent if each.last_status and each.last_status.age_s <= since_s]
    moving = [status.activity is Activity.MOVING for status in pulses]
    # A few nodes hear seldom from any one of many, so for them a word may not be the last.
    was_moving = any(moving) and (all(moving) or len(view.heard) > len(silent))
    return silent if was_moving and not any(status.phase for status in pulses) else []


def _silent(view: View) -> list[Absence]:
    return [each for each in view.absences if each.last_status is None or each.last_status.age_s > SILENT_S]


def vanished(view: View, failed_s: float) -> list[Absence]:
    """The nodes that would explain a connection that broke so long ago."""
    return fallen(view) or [
        each for each in _silent(view) if each.last_status and each.last_status.age_s <= failed_s + 2 * _SLACK_S
    ]


def judge_node_lost(view: View, graph: Graph) -> Decision | None:
    silent = fallen(view)
    proofs_s = [seconds for each in silent if (seconds := lost_s(each)) is not None]
    if not proofs_s or any(rank.phase for rank in view.live) or all(rank.finished for rank in view.live):
        return None
    # Of many that fall silent together only some are asked, and the rest are named with them.
    lost = [each for each in silent if lost_s(each) is not None or not _is_up(each)]
    moving_s = [
        each.last_status.age_s
        for each in lost
        if each.last_status and each.last_status.status.activity is Activity.MOVING
    ]
    if not moving_s:
        return None
    # A rank here that works, or waits for a service, may be why the job stands still.
    occupied = [rank for rank in view.live if rank.rank not in graph.waiting]
    worked_s = [rank.work_age_s for rank in occupied]
    worked_s += [rank.outside_age_s for rank in occupied if rank.quiet_s < view.limits.external_s]
    used_s = min(view.gap_s, max(proofs_s), *moving_s, *worked_s)
    if not any(each.declared_lost for each in lost):
        used_s = min(used_s, view.limits.node_lost - _UNCONFIRMED_S)
    notes = (graph.describe(view),) if graph.waiting else ()
    finding = node_lost(view, lost, notes, Cause.TIMEOUT)
    return Decision(JobStatus.SILENT, finding.headline, finding, Budget("node_lost", view.limits.node_lost, used_s))


def node_lost(view: View, lost: list[Absence], notes: tuple[str, ...], cause: Cause) -> Finding:
    names = sorted({each.node for each in lost})
    nodes = f"node{'s' * (len(names) > 1)} {fmt.some(names, 3)}"
    culprits = {number: Culprit(number, each.node) for each in lost for number in each.ranks}
    front = view.front(view.ranks.values())
    advice = "Check power, kernel log and network there. After a network split, each side names the other."
    return Finding(
        Kind.NODE_LOST,
        f"{nodes} ({fmt.ranks(culprits)}) fell silent {fmt.at_step(front)}, and the job has not moved since",
        tuple(culprits[number] for number in sorted(culprits)),
        notes=notes,
        advice=advice + f" To wait longer, raise {variable('node_lost')}." * (cause is Cause.TIMEOUT),
        cause=cause,
    )


def standing_excuses(view: View, graph: Graph, idle: Budget, busy: Budget) -> list[Budget]:
    """For awaited ranks that nobody sees. The budget that was running at their node's last word goes on.

    Where only the daemon may be lost, its ranks may have gone on to anything, and get `busy` as well.
    """
    unaccounted = set(graph.roots & view.unwatched)
    active_s = (rank.traffic_age_s if rank.rank in graph.waiting else rank.work_age_s for rank in view.live)
    changed_s = min([view.gap_s, *active_s])
    excuses = []
    for absence in view.absences:
        if absence.last_status is None:
            continue
        status, age_s = absence.last_status.status, absence.last_status.age_s
        still_true = age_s < changed_s and (age_s <= SILENT_S or lost_s(absence) is not None)
        if status.phase is not None:
            excuses.append(Budget(f"phase {status.phase.name}", status.phase.budget_s or busy.limit_s, view.gap_s))
        elif status.activity is Activity.IDLE and unaccounted.intersection(absence.ranks):
            excuses.append(idle)
        if still_true and (status.phase is not None or status.activity is Activity.IDLE):
            unaccounted.difference_update(absence.ranks)
    return excuses + [busy] * bool(unaccounted)
