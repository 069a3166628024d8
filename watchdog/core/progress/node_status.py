"""Summarises a node's own ranks. The status is sent with gossip, so if the node is lost, peers have its last status."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from watchdog.core.limits import Limits
from watchdog.core.progress.rank_timers import RankTimers
from watchdog.core.samples import Activity, NodeStatus
from watchdog.core.states import MOVING_S

_SURELY_IDLE_S = 10  # Peers may give an idle node only the `stall` timeout, so allow time for work to be measured.
_PHASE_NAME_LENGTH = 24  # Keeps gossip messages small.


def summarise_ranks(living: Sequence[RankTimers], limits: Limits, now: float, advanced: bool = False) -> NodeStatus:
    """Return the status of a node, from the timers of its live ranks. `advanced` says that some rank has beaten."""
    phases = [rank.heartbeat.phase for rank in living if rank.heartbeat.phase]
    if phases:
        longest = max(phases, key=lambda phase: phase.timeout_s(limits.busy))
        return NodeStatus(phase=replace(longest, name=longest.name[:_PHASE_NAME_LENGTH]))
    if any(_is_moving(rank, limits, now) for rank in living if rank.has_stepped or (advanced and rank.has_synced)):
        return NodeStatus(Activity.MOVING)
    is_idle = living and all(_is_idle(rank, limits, now) for rank in living)
    return NodeStatus(Activity.IDLE if is_idle else Activity.BUSY)


def _is_moving(timers: RankTimers, limits: Limits, now: float) -> bool:
    """Return whether the rank is still training, and made progress within about its usual gap."""
    heartbeat = timers.heartbeat
    usual_s = max(MOVING_S, min(1.5 * timers.usual_gap_s, limits.node_lost / 2))
    is_over = heartbeat.done or heartbeat.shutting_down or heartbeat.groups_destroyed or heartbeat.between_tasks
    return not is_over and now - timers.moved_at <= usual_s


def _is_idle(timers: RankTimers, limits: Limits, now: float) -> bool:
    """Return whether the rank has made no progress for a while, has not worked since, and has no reason to be idle."""
    waits = timers.heartbeat.waiting and timers.hook_is_ticking()
    # A waiter may spin, so only its traffic counts as work.
    meters = (timers.traffic,) if waits else (timers.work, timers.activity)
    worked_at = max(-math.inf if waits else timers.outside_at, *(meter.worked_at for meter in meters))
    heartbeat = timers.heartbeat
    may_idle = timers.stopped or timers.is_parent or heartbeat.debugger or heartbeat.between_tasks
    long_enough = now - timers.progress_at >= min(_SURELY_IDLE_S, limits.stall / 2)
    return long_enough and worked_at <= timers.progress_at and not (may_idle or heartbeat.groups_destroyed)
