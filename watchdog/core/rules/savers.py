"""Decides how long the other ranks may keep running after one has exited.

After a scheduler's SIGTERM, ranks often save a checkpoint and exit one by one. A *saver* is a rank that may be saving.
"""

from watchdog.core.rules.suspects import busy_or_longer_phase
from watchdog.core.samples import Call, RankReport
from watchdog.core.verdicts import Budget
from watchdog.core.view import View
from watchdog.core.wait_graph import Graph


def after_a_failure(view: View, graph: Graph) -> list[RankReport]:
    """Return the ranks that may be saving after a bad exit or a broken connection. A preemption causes both.

    A rank in a phase counts even while it waits, because a distributed checkpoint has collectives of its own.
    """
    return [rank for rank in view.live if rank.phase is not None or _may_be_saving(view, graph, rank)]


def after_a_clean_exit(view: View, graph: Graph, waited_s: float) -> list[RankReport]:
    """Return the ranks that may be saving while others have waited `waited_s` for a rank that exited with 0.

    Such an exit more often comes from uneven batches than from a preemption. So a rank does not count if it has beaten
    since then, or is in a call that waits.
    """
    saving = (rank for rank in view.live if _may_be_saving(view, graph, rank))
    return [rank for rank in saving if rank.beat_age_s >= waited_s and not _in_waiting_call(view, graph, rank)]


def is_too_soon_to_tell(view: View, rank: RankReport) -> bool:
    """Return whether the rank's last progress is so recent that a save would still look like an ordinary step."""
    return rank.quiet_s < view.limits.deadlock / 4


def budget(view: View, savers: list[RankReport], waited_s: float) -> Budget:
    """Return how long the remaining ranks may run, `waited_s` after a rank has exited.

    If any may be saving a checkpoint, use the `busy` timeout, or a phase's if that is longer. Otherwise use the
    `deadlock` timeout. If training has begun but no rank has beaten within that timeout, any progress restarts it,
    until the `busy` timeout has passed in all.
    """
    limits = view.limits
    if savers:
        return busy_or_longer_phase(savers, limits.busy, waited_s)
    if not view.advanced or any(rank.beats and rank.beat_age_s < limits.deadlock for rank in view.live):
        return Budget("deadlock", limits.deadlock, waited_s)
    busy = Budget("busy", limits.busy, waited_s)
    # A saver does not look like one for a moment after it leaves a phase or begins to shut down.
    return min(Budget("deadlock", limits.deadlock, view.gap_s), busy, key=lambda budget: budget.left_s)


def _may_be_saving(view: View, graph: Graph, rank: RankReport) -> bool:
    """Return whether the rank is in a phase or works without beating, and is not known to wait for another rank."""
    active_age_s = min(rank.activity_age_s, rank.outside_age_s)
    if rank.rank in graph.waiting:
        if rank.rank not in graph.probable or rank.call != Call.OTHER:
            return False
        # A collective that has failed still shows as pending. Waiters spin, so only a wait for I/O or a reply counts.
        active_age_s = rank.outside_age_s
    is_active = active_age_s < min(view.limits.stall, rank.beat_age_s) and not is_too_soon_to_tell(view, rank)
    return rank.phase is not None or is_active


def _in_waiting_call(view: View, graph: Graph, rank: RankReport) -> bool:
    """Return whether the rank is blocked in a call that waits, even if the graph cannot say for whom."""
    if not rank.responsive:  # Some calls wait for the GPU with the GIL held.
        return bool(rank.counters and rank.counters.pending) and any(wait.group.on_gpu for wait in graph.waits)
    return rank.call in Call.WAITING and (rank.still_s or 0) >= view.limits.deadlock / 2
