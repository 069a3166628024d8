"""When a node makes a roll call (asks the others for a report on every rank), and how the answers become a `View`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import force_setattr

from watchdog.core.grouping import group_by
from watchdog.core.limits import Limits, longest_limits
from watchdog.core.mesh import reachability
from watchdog.core.mesh.members import Members
from watchdog.core.mesh.summaries import stall_threshold_s
from watchdog.core.mesh.survey_plan import MOST_ASKED_IN_FULL
from watchdog.core.mesh.wire import MemberState
from watchdog.core.samples import LastStatus
from watchdog.core.view import Absence, NodeCheck, NodeReport, View, by_rank

_SLOWEST_S = 5.0  # The longest interval in a small job, which bounds how late a warning can be.
_FASTEST_S = 0.1  # The shortest interval, so that a timeout that is about to expire causes no burst of calls.
_ROUTINE_FACTOR_PER_NODE = 0.3  # Stretches the routine interval, so that the caller's traffic is flat in the job size.
_QUIET_S_PER_NODE = 0.015  # Stretches the longest interval in a large job that has stalled, where a call costs more.
_BUSY_S_PER_NODE = 0.002  # The shortest interval in a large job, so that judging takes a part of the caller's time.
# Time for a call to reach the next node in the order, before that node calls too. The longest allows for a retry.
_TURN_S_PER_NODE, _LONGEST_TURN_S = 0.001, 2.5
_STAND_DOWN_TURNS = 16


@dataclass(frozen=True)
class Situation:
    """What this node knows about a job without a roll call."""

    limits: Limits
    quiet_s: float = 0  # The longest time for which a rank here has made no progress.
    shortest_s: float = 5  # The shortest timeout that could end the job.
    usual_s: float = 0  # The gap without progress that a normal step has.
    nodes: int = 1
    position: int = 0  # How many nodes come before this one in the order of callers.
    incomplete: bool = False  # Some ranks are on no node that this one is in contact with.


def routine_interval_s(limits: Limits, nodes: int) -> float:
    """Return the time between the roll calls, or in a large job the surveys, of a job that is making progress."""
    base_s = min(max(min(limits.stall, limits.uneven) / 4, 0.5), _SLOWEST_S)
    return base_s * max(1, min(nodes - 1, MOST_ASKED_IN_FULL) * _ROUTINE_FACTOR_PER_NODE)


class RollCallSchedule:
    """Decides when this node makes a roll call. One node calls; if it stops, the others take over in order of id."""

    def __init__(self, member_id: str, now: float) -> None:
        self.is_routine = True  # At the last `is_due`, every rank here was making progress.
        self._member_id = member_id
        self.is_caller = False
        self._has_seen_a_call = self._has_only_surveyed = False
        self._called_at = now
        self._deadline_at = math.inf
        self._turn_s = 0.0  # How long each node in the order waits for the one before it.
        self._incomplete = False
        self._incomplete_at_calls = (False, False)  # `_incomplete` at the last two roll calls.

    def is_due(self, here: Situation, now: float) -> bool:
        self._incomplete = here.incomplete
        slowest_s = max(_SLOWEST_S, here.nodes * _QUIET_S_PER_NODE)
        threshold_s = stall_threshold_s(here.limits, here.shortest_s, here.usual_s)
        self.is_routine = here.quiet_s < threshold_s
        if not self.is_routine:  # A rank here may be stalled.
            interval_s = max(min(max(here.quiet_s, here.shortest_s) / 4, slowest_s), _FASTEST_S)
            interval_s = max(interval_s, here.nodes * _BUSY_S_PER_NODE)
            rest_s = interval_s if self._has_seen_a_call else 0  # A restarted daemon may find an overdue hang.
            rest_s = 0 if self._has_only_surveyed else rest_s
            due_at = max(self._called_at + rest_s, now - here.quiet_s + threshold_s)
        else:
            interval_s = routine_interval_s(here.limits, here.nodes)
            # Ranks have gone missing or come back, so call soon, to open or resolve the warning.
            if self._incomplete_at_calls != (here.incomplete, here.incomplete):
                interval_s = min(interval_s, slowest_s)
            due_at = self._called_at + interval_s
        self._turn_s = max(min(interval_s, _SLOWEST_S) / 2, min(here.nodes * _TURN_S_PER_NODE, _LONGEST_TURN_S))
        if self.is_caller:
            return now >= min(due_at, self._deadline_at)
        # Each turn is shared by twice as many nodes as the last, so few turns pass even if many nodes are lost.
        return now >= due_at + self._turn_s * (1 + math.log2(1 + here.position))

    def until_deadline_s(self, now: float) -> float:
        """Return the time until the roll call that this node must make because a timeout expires, if there is one."""
        return max(0, self._deadline_at - now) if self.is_caller else math.inf

    def record_own_call(self, now: float) -> None:
        """Record that this node has begun a roll call, which makes it the caller."""
        self.is_caller, self._called_at, self._deadline_at = True, now, math.inf
        self._record_call()

    def record_survey(self) -> None:
        """Record that this node's call was only a survey, after which a stall need not wait for its roll call."""
        self._has_only_surveyed = True

    def call_again_within(self, left_s: float, now: float) -> None:
        """Make the next roll call due in `left_s` at the latest, when the first running timeout expires."""
        self._deadline_at = now + max(left_s, _FASTEST_S)

    def record_peer_call(self, caller_id: str, now: float) -> None:
        """Record a peer's roll call. If two nodes are calling, the one with the lower id carries on."""
        if not self.is_caller or caller_id < self._member_id:
            self.is_caller, self._called_at = False, now
            self._record_call()

    def stand_down(self, now: float) -> None:
        """Make no roll call for several turns, because another node has to issue the verdict."""
        self.is_caller, self._called_at = False, now + _STAND_DOWN_TURNS * self._turn_s

    def _record_call(self) -> None:
        self._has_seen_a_call, self._has_only_surveyed = True, False
        self._incomplete_at_calls = (self._incomplete_at_calls[1], self._incomplete)


class SharedParts:
    """Makes the reports of one roll call share their equal stacks and groups.

    Otherwise a large job's reports are millions of objects, and collecting or freeing those holds the event loop.
    """

    def __init__(self) -> None:
        self._seen: dict[Any, Any] = {}

    def share(self, report: NodeReport) -> NodeReport:
        """Return an equal report. The one that is given must be new, since it is changed in place."""
        one = self._seen.setdefault
        for snapshot in (rank.snapshot for rank in report.ranks if rank.snapshot):
            force_setattr(snapshot, "stack", one(snapshot.stack, snapshot.stack))
            force_setattr(snapshot, "marks", one(snapshot.marks, snapshot.marks))
            if snapshot.groups:
                force_setattr(snapshot, "groups", tuple(one(group, group) for group in snapshot.groups))
        return report


def assemble(world_size: int, reports: Sequence[NodeReport], fallback: Limits, paused_s: float = 0) -> View:
    """Combine the nodes' reports into one view. `fallback` gives the timeouts if no report has ranks."""
    return View(
        world_size=world_size,
        ranks={number: rank for number, rank in by_rank(reports).items() if 0 <= number < world_size},
        limits=longest_limits([report.limits for report in reports if report.ranks] or [fallback]),
        paused_s=max([paused_s, *(report.paused_s for report in reports)]),
        answered=frozenset(report.node for report in reports),
        hardware={report.node: report.hardware for report in reports if report.ranks},
        has_more_stacks=any(report.has_more_stacks for report in reports),
    )


def absences(
    view: View,
    members: Members,
    silent_ids: Sequence[str],
    statuses: Sequence[LastStatus],
    checks: Sequence[NodeCheck],
    now: float,
) -> tuple[Absence, ...]:
    """Return an `Absence` for each silent member that has not left, and whose ranks no other node has reported."""
    latest = {status.member: status for status in sorted(statuses, key=lambda status: -status.age_s)}
    checks_by_id = group_by(checks, lambda check: check.member)
    found = []
    for member in (members.by_id[member_id] for member_id in silent_ids if member_id in members.by_id):
        ranks = tuple(rank for low, high in member.ranks for rank in range(low, high + 1) if rank in view.unwatched)
        if ranks and member.state is not MemberState.LEFT:
            doubted_s = now - members.not_alive_since.get(member.id, now)
            is_lost, check = member.state is MemberState.LOST, reachability.merged(checks_by_id.get(member.id, []))
            found.append(
                Absence(member.node, ranks, is_lost, doubted_s, latest.get(member.id), check, member.cancelled)
            )
    return tuple(found)
