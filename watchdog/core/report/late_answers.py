"""Keeps a node in the views while its answer to a roll call is late, by using its last answer.

A status does not wait for a slow node. Without that node's ranks it would name no suspect and show the `busy` timeout,
although the judge, which does wait, is about to end the job. The judge never sees these answers.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from watchdog.core.mesh.roll_call_plan import assemble
from watchdog.core.mesh.wire import Member, MemberState
from watchdog.core.samples import RankReport
from watchdog.core.states import WORKED_S
from watchdog.core.view import NodeReport, View

LATE_S = 5.0  # A node that has not been heard for longer is silent. The judge asks again for about as long.
USABLE_S = 15.0  # How long an answer is used. The views of the largest jobs make a roll call every 10 s.
_FULL_REPORT_S = 2.0  # The report of a rank that has been quiet for less does not say what it waits for.
_AGES = ("quiet_s", "beat_age_s", "synced_age_s", "earlier_beat_age_s")
_ACTIVITY_AGES = ("work_age_s", "activity_age_s", "traffic_age_s", "outside_age_s", "still_s")


@dataclass(frozen=True)
class LateNode:
    """A node that missed a roll call, but is not yet taken to be silent."""

    member_id: str
    node: str
    ranks: tuple[int, ...]
    answer: NodeReport | None = None  # Its last answer, if that is recent.
    age_s: float | None = None  # The age of that answer.

    @property
    def is_worth_waiting_for(self) -> bool:
        """Whether there is no answer to show for it, or soon will be none."""
        return self.age_s is None or self.age_s > USABLE_S - LATE_S


class LastAnswers:
    """The other nodes' last answers to the status roll calls of one attempt."""

    def __init__(self) -> None:
        self._answers: dict[str, tuple[NodeReport, float]] = {}
        self._missing_since: dict[str, float] = {}

    @property
    def reports(self) -> list[NodeReport]:
        return [answer for answer, _ in self._answers.values()]

    def record(self, answers: Mapping[str, NodeReport], now: float) -> None:
        """Record these answers, which are by member id, and drop those that are too old to use."""
        self._answers = {member_id: last for member_id, last in self._answers.items() if now - last[1] <= USABLE_S}
        for member_id, answer in answers.items():
            self._answers[member_id] = answer, now
            self._missing_since.pop(member_id, None)

    def late_nodes(
        self, view: View, members: Iterable[Member], not_alive_since: Mapping[str, float], now: float
    ) -> list[LateNode]:
        """Return the members whose ranks the view lacks, but that are not yet taken to be silent.

        That is one that has only just stopped answering, or that has a recent answer and that gossip shows alive.
        """
        late = []
        for member in members if view.unwatched else ():
            ranks = tuple(n for low, high in member.ranks for n in range(low, high + 1) if n in view.unwatched)
            if not ranks or member.state in (MemberState.LOST, MemberState.LEFT):
                continue
            since = min(self._missing_since.setdefault(member.id, now), not_alive_since.get(member.id, now))
            answer, answered_at = self._answers.get(member.id, (None, now))
            if now - since < min(LATE_S, view.limits.node_lost / 2) or (answer and member.id not in not_alive_since):
                late.append(LateNode(member.id, member.node, ranks, answer, now - answered_at if answer else None))
        return late


def with_last_answers(view: View, late: Sequence[LateNode]) -> View:
    """Return the view with the late nodes' last answers in it."""
    reports = [_brought_up_to_date(node.answer, node.age_s or 0, view.gap_s) for node in late if node.answer]
    if not reports:
        return view
    last = assemble(view.world_size, reports, view.limits)
    return dataclasses.replace(
        view,
        ranks=dict(sorted((last.ranks | view.ranks).items())),
        answered=view.answered | last.answered,
        absences=tuple(absence for absence in view.absences if not last.ranks.keys() >= set(absence.ranks)),
        hardware=last.hardware | view.hardware,
    )


def _brought_up_to_date(answer: NodeReport, age_s: float, gap_s: float) -> NodeReport:
    """Return an answer with its quiet ranks `age_s` older, unless the other ranks have made progress in that time."""
    if gap_s < age_s:
        return answer
    ranks = tuple(_older(rank, age_s) if rank.quiet_s >= _FULL_REPORT_S else rank for rank in answer.ranks)
    return replace(answer, ranks=ranks)


def _older(rank: RankReport, age_s: float) -> RankReport:
    """Return the report that a quiet rank would give after `age_s` more of the same. One that worked still works."""
    ages = {name: getattr(rank, name) for name in _ACTIVITY_AGES}
    ended = [name for name, age in ages.items() if age is not None and age >= min(rank.quiet_s / 2, WORKED_S)]
    return replace(rank, **{name: getattr(rank, name) + age_s for name in (*_AGES, *ended)})
