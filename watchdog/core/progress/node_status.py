"""A node's summary of its own ranks. It rides on every message, so it is also the node's last word."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from watchdog.core.limits import Limits
from watchdog.core.progress.rank_timers import RankTimers
from watchdog.core.samples import Activity, NodeStatus

_MOVING_S = 0.5
_SURELY_IDLE_S = 10
_PHASE_NAME_LENGTH = 24


def summarise_ranks(living: Sequence[RankTimers], limits: Limits, now: float, advanced: bool = False) -> NodeStatus:
    phases = [each.heartbeat.phase for each in living if each.heartbeat.phase]
    if phases:
        longest = max(phases, key=lambda phase: phase.budget_s or limits.busy)
        return NodeStatus(phase=replace(longest, name=longest.name[:_PHASE_NAME_LENGTH]))
    if any(_is_moving(each, limits, now) for each in living if each.has_stepped or (advanced and each.has_synced)):
        return NodeStatus(Activity.MOVING)
    return NodeStatus(
        Activity.IDLE if living and all(_is_idle(each, limits, now) for each in living) else Activity.BUSY
    )


def _is_moving(timers: RankTimers, limits: Limits, now: float) -> bool:
    heartbeat = timers.heartbeat
    usual_s = max(_MOVING_S, min(1.5 * timers.gap_s, limits.node_lost / 2))
    is_over = heartbeat.done or heartbeat.shutting_down or heartbeat.groups_destroyed or heartbeat.between_tasks
    return not is_over and now - timers.moved_at <= usual_s


def _is_idle(timers: RankTimers, limits: Limits, now: float) -> bool:
    waits = timers.heartbeat.waiting and timers.ticking()
    meters = (timers.traffic,) if waits else (timers.work, timers.activity)
    worked_at = max(-math.inf if waits else timers.outside_at, *(meter.worked_at for meter in meters))
    heartbeat = timers.heartbeat
    is_excused = timers.held or timers.is_parent or heartbeat.debugger or heartbeat.between_tasks
    long_enough = now - timers.progress_at >= min(_SURELY_IDLE_S, limits.stall / 2)
    return long_enough and worked_at <= timers.progress_at and not (is_excused or heartbeat.groups_destroyed)
