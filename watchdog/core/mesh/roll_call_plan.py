"""The roll call: whose turn it is, and how the answers become a view."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from watchdog.core.limits import Limits, longest_limits
from watchdog.core.mesh import reachability
from watchdog.core.mesh.members import Members, numbers
from watchdog.core.mesh.wire import MemberState
from watchdog.core.samples import LastStatus
from watchdog.core.view import Absence, NodeCheck, NodeReport, View, by_rank

_SLOWEST_S = 5.0
_FASTEST_S = 0.1
_SURVEY_SHARE_PER_NODE = 0.3  # Keeps the caller's steady traffic level as the job grows.
_QUIET_S_PER_NODE = 0.015
_TURN_S_PER_NODE = 0.001  # For a call to reach the next in line before that one loses patience.
_STAND_DOWN_TURNS = 16


@dataclass(frozen=True)
class Situation:
    """What this node knows without asking."""

    limits: Limits
    quiet_s: float = 0  # The longest that a rank here has been quiet.
    shortest_s: float = 5  # The least quiet after which the job could be ended.
    usual_s: float = 0  # The quiet that every step brings.
    nodes: int = 1
    position: int = 0  # In the line of callers.
    incomplete: bool = False  # Gossip does not account for every slot.


def survey_interval_s(limits: Limits, nodes: int) -> float:
    """Between roll calls of a job that moves."""
    base_s = min(max(min(limits.stall, limits.uneven) / 4, 0.5), _SLOWEST_S)
    return base_s * max(1, (nodes - 1) * _SURVEY_SHARE_PER_NODE)


class RollCallSchedule:
    """One node calls the roll. The others take over in the order of their ids if it falls silent."""

    def __init__(self, me: str, now: float) -> None:
        self._me = me
        self._leading = self._has_seen_a_call = False
        self._called_at = now
        self._deadline_at = math.inf
        self._turn_s = 0.0
        self._incomplete = False
        self._incomplete_at_calls = (False, False)

    def is_due(self, here: Situation, now: float) -> bool:
        self._incomplete = here.incomplete
        slowest_s = max(_SLOWEST_S, here.nodes * _QUIET_S_PER_NODE)
        threshold_s = max(min(here.shortest_s / 2, _SLOWEST_S), min(1.5 * here.usual_s, here.limits.stall / 2))
        if here.quiet_s >= threshold_s:
            interval_s = max(min(max(here.quiet_s, here.shortest_s) / 4, slowest_s), _FASTEST_S)
            interval_s = max(interval_s, 2 * here.nodes * _TURN_S_PER_NODE)
            rest_s = interval_s if self._has_seen_a_call else 0  # A restarted daemon may find a hang that is overdue.
            due_at = max(self._called_at + rest_s, now - here.quiet_s + threshold_s)
        else:
            interval_s = survey_interval_s(here.limits, here.nodes)
            if self._incomplete_at_calls != (here.incomplete, here.incomplete):  # A warning is due, or its end.
                interval_s = min(interval_s, slowest_s)
            due_at = self._called_at + interval_s
        self._turn_s = max(min(interval_s, _SLOWEST_S) / 2, here.nodes * _TURN_S_PER_NODE)
        if self._leading:
            return now >= min(due_at, self._deadline_at)
        # Twice as many nodes share each later turn, so even a large loss costs few turns.
        return now >= due_at + self._turn_s * (1 + math.log2(1 + here.position))

    def began(self, now: float) -> None:
        self._leading, self._called_at, self._deadline_at = True, now, math.inf
        self._note_call()

    def concluded(self, left_s: float, now: float) -> None:
        """The nearest budget has this much left."""
        self._deadline_at = now + max(left_s, _FASTEST_S)

    def answered(self, caller: str, now: float) -> None:
        if not self._leading or caller < self._me:
            self._leading, self._called_at = False, now
            self._note_call()

    def stand_down(self, now: float) -> None:
        """The verdict is for another node to give."""
        self._leading, self._called_at = False, now + _STAND_DOWN_TURNS * self._turn_s

    def _note_call(self) -> None:
        self._has_seen_a_call = True
        self._incomplete_at_calls = (self._incomplete_at_calls[1], self._incomplete)


def assemble(world_size: int, reports: Sequence[NodeReport], fallback: Limits, paused_s: float = 0) -> View:
    return View(
        world_size=world_size,
        ranks={slot: rank for slot, rank in by_rank(reports).items() if 0 <= slot < world_size},
        limits=longest_limits([report.limits for report in reports if report.ranks] or [fallback]),
        paused_s=max([paused_s, *(report.paused_s for report in reports)]),
        heard=frozenset(report.node for report in reports),
        hardware={report.node: report.hardware for report in reports if report.ranks},
        has_workers=any(report.has_workers for report in reports),
    )


def absences(
    view: View,
    members: Members,
    silent: Sequence[str],
    words: Sequence[LastStatus],
    checks: Sequence[NodeCheck],
    now: float,
) -> tuple[Absence, ...]:
    """Those of the `silent` members whose ranks nobody else has reported, each with the latest word from it."""
    latest = {word.member: word for word in sorted(words, key=lambda word: -word.age_s)}
    known = defaultdict(list)
    for check in checks:
        known[check.member].append(check)
    found = []
    for card in (members.by_id[each] for each in silent if each in members.by_id):
        ranks = tuple(number for number in numbers(card.ranks) if number in view.unwatched)
        if ranks and card.state is not MemberState.LEFT:
            doubted_s = now - members.doubted_at.get(card.id, now)
            is_lost, check = card.state is MemberState.LOST, reachability.merged(known[card.id])
            found.append(Absence(card.node, ranks, is_lost, doubted_s, latest.get(card.id), check))
    return tuple(found)
