"""Calling the roll, and answering it."""

import asyncio
import dataclasses
from collections import deque
from collections.abc import Callable, Container
from typing import TypeVar

from msgspec.structs import replace

from watchdog.core.hardware import GpuUse
from watchdog.core.mesh import roll_call_plan
from watchdog.core.mesh.attempts import LocalAttempt
from watchdog.core.mesh.wire import Member, MemberState, Purpose, Request, RollCall
from watchdog.core.rules.absences import SILENT_S
from watchdog.core.samples import RankReport
from watchdog.core.view import NodeReport, View
from watchdog.daemon.base.tasks import clock, may_fail, until
from watchdog.daemon.job import handoff, silent_nodes
from watchdog.daemon.job.job import Job
from watchdog.daemon.ranks.rank import Rank

T = TypeVar("T")
_SNAPSHOT_S = {Purpose.STATUS: 0.1, Purpose.JUDGE: 0.4, Purpose.STACKS: 1.0}
_STACKS_S = {Purpose.STACKS: 3.0, Purpose.STACKS_BY_SIGNAL: 0.5}
_NETWORK_S = {Purpose.STATUS: 0.15}
_STALLED_S = 2.0
_OPEN_CALLS = 512
_EXTRA_S_PER_NODE = 0.0018
_PATIENCE_S = 4.5
_MAX_LOST_CALLED = 64
_MAX_MISSING = 64
_STALE_S = 0.5


@dataclasses.dataclass(frozen=True)
class RollCallResult:
    view: View
    newly_silent: bool  # A node has only just stopped answering, so the judge would not yet count it as gone.
    alarms: set[tuple[str, ...]]  # The sets of warnings that the other nodes hold open.
    answers: dict[str, NodeReport] = dataclasses.field(default_factory=dict)  # By member.
    is_stale: bool = False  # The answers have aged while the call waited for a node that gave none.
    failed_here: bool = False  # Ranks are unseen, and this daemon's own shortage may be why.


async def answer_roll(job: Job, attempt: LocalAttempt, purpose: Purpose, urgent: bool = False) -> NodeReport:
    ranks = job.ranks_of(attempt)
    now = clock()
    # A full dump of collectives holds the GIL, so only a rank that has stood still is asked for one.
    stalled_s = min(job.shortest_s() / 2, _STALLED_S)
    if purpose in _SNAPSHOT_S:
        for rank in ranks:
            rank.hook.request_snapshot(collectives=urgent or now - rank.timers.progress_at >= stalled_s)
        await until(lambda: not any(rank.alive and rank.hook.has_open_request for rank in ranks), _SNAPSHOT_S[purpose])
    moving = all(rank.alive and clock() - rank.timers.progress_at < stalled_s for rank in ranks)
    survey = purpose is Purpose.JUDGE and moving and not urgent
    report = job.report(attempt, brief=survey)
    if survey:
        return replace(report, ranks=tuple(_surveyed(rank) for rank in report.ranks))
    if purpose is Purpose.STATUS or (purpose is Purpose.JUDGE and not urgent):
        return replace(report, ranks=tuple(_brief(r) if r.quiet_s < stalled_s else r for r in report.ranks))
    if purpose not in _STACKS_S or not ranks:
        return report
    timeout_s = _STACKS_S[purpose]
    by_signal = purpose is Purpose.STACKS_BY_SIGNAL and not (job.state.observe or attempt.observed)

    async def take_stacks(rank: Rank) -> None:
        with may_fail("take a rank's stacks"):
            await rank.take_stacks(by_signal, timeout_s)

    tasks = [asyncio.ensure_future(take_stacks(rank)) for rank in ranks]
    for late in (await asyncio.wait(tasks, timeout=timeout_s))[1]:
        late.cancel()
    slots = {rank.assignment.rank: rank for rank in ranks}
    return replace(report, ranks=tuple(slots[r.rank].with_stacks(r) for r in report.ranks if r.rank in slots))


def _brief(rank: RankReport) -> RankReport:
    """The stack of a rank that moves says nothing, and would be most of the answer."""
    if rank.snapshot is None or rank.error is not None:
        return rank
    return replace(rank, snapshot=replace(rank.snapshot, stack=rank.snapshot.stack[:1]))


def _surveyed(rank: RankReport) -> RankReport:
    """Surveys are steady traffic, and of a GPU they need only what slows it."""
    gpu = rank.gpu if rank.gpu is None or rank.gpu.impact else GpuUse(throttled=rank.gpu.throttled)
    return replace(_brief(rank), counters=None, gpu=gpu)


async def ask_all(
    job: Job,
    request: Callable[[Member], Request],
    kind: type[T],
    timeout_s: float,
    patience_s: float = 0,
    only: Container[str] | None = None,
) -> dict[str, T]:
    """The answers by member. The next in line to call the roll are asked first, and the lost last.

    For up to `patience_s`, one that times out is asked again for as long as gossip says that it lives.
    """
    members = job.state.members
    lost = [card for card in members.by_id.values() if card.state is MemberState.LOST and card.ranks]
    cards = sorted(members.present(), key=lambda card: (card.state, card.id)) + lost[:_MAX_LOST_CALLED]
    waiting = deque(card for card in cards if only is None or card.id in only)
    deadline = clock() + max(timeout_s + len(waiting) * _EXTRA_S_PER_NODE, patience_s)
    answers: dict[str, T] = {}

    async def work() -> None:
        while waiting and (left_s := deadline - clock()) > timeout_s / 4:
            card, began = waiting.popleft(), clock()
            if (answer := await job.mesh.call(card.address, request(card), kind, min(timeout_s, left_s))) is not None:
                answers[card.id] = answer
            elif clock() - began >= timeout_s / 2 and card.id not in members.doubted_at:
                waiting.append(card)

    await asyncio.gather(*(work() for _ in range(min(len(waiting), _OPEN_CALLS))))
    return answers


async def call_others(
    job: Job, attempt: LocalAttempt, purpose: Purpose, urgent: bool = False, only: Container[str] | None = None
) -> dict[str, NodeReport]:
    gossip = job.gossip
    timeout_s = _SNAPSHOT_S.get(purpose, 0) + _STACKS_S.get(purpose, 0) + _NETWORK_S.get(purpose, 0.6)
    # The latest to fall silent first.
    doubted = [each for each in reversed(job.state.members.doubted_at) if job.state.members.by_id[each].ranks]
    fresh = [each for each in job.unanswering if each not in job.state.members.doubted_at]
    missing = tuple(dict.fromkeys(doubted[: _MAX_MISSING // 2] + fresh + doubted))[:_MAX_MISSING]

    def request(card: Member) -> RollCall:
        return RollCall(card.id, job.state.member_id, gossip.name_for(card.id, attempt), purpose, urgent, missing)

    patience_s = _PATIENCE_S if purpose is Purpose.JUDGE and only is None else 0
    return await ask_all(job, request, NodeReport, timeout_s, patience_s, only)


async def call_roll(
    job: Job,
    purpose: Purpose,
    urgent: bool = False,
    sample: Callable[[], object] = lambda: None,
    earlier: RollCallResult | None = None,
) -> RollCallResult:
    """Ask every node about its ranks. `sample` reads the ranks here once the others have answered.

    With `earlier`, only the nodes that answered that call are asked, to bring it up to date.
    """
    attempt, gossip, began = job.current, job.gossip, clock()
    here, others, _ = await asyncio.gather(
        answer_roll(job, attempt, purpose, urgent),
        call_others(job, attempt, purpose, urgent, earlier.answers if earlier else None),
        silent_nodes.ask_kernels(job) if purpose is Purpose.JUDGE and earlier is None else asyncio.sleep(0),
    )
    others = earlier.answers | others if earlier else others
    if purpose in (Purpose.STATUS, Purpose.JUDGE):
        sample()
        here = job.report(attempt)  # Afresh: a rank here may have moved while a slow node answered.
    now, members = clock(), job.state.members
    here = replace(here, ranks=(*handoff.inherited(job, attempt), *here.ranks))
    view = view_of(job, [here, *others.values()])
    unanswering = [card.id for card in members.by_id.values() if card.ranks and card.id not in others]
    # One missed call proves little, and nobody has been asked for that node's last word.
    silent = tuple(each for each in unanswering if each in job.unanswering or each in members.doubted_at)
    if purpose is Purpose.JUDGE and earlier is None:
        job.unanswering = dict.fromkeys(unanswering)
        for member in unanswering:
            gossip.detector.probe(member, now)
    words = [
        *gossip.peers.last_statuses(silent, now),
        *(word for each in others.values() for word in each.last_statuses),
    ]
    checks = [*silent_nodes.check(job, silent), *(check for each in others.values() for check in each.checks)]
    failed_here = bool(view.unwatched) and job.mesh.contacts.failed_here_at >= began
    absences = () if failed_here else roll_call_plan.absences(view, members, silent, words, checks, now)
    view = dataclasses.replace(view, absences=absences, has_advanced=attempt.advanced)
    newly_silent = len(silent) < len(unanswering) or any(
        each.last_status and each.last_status.age_s <= SILENT_S for each in absences
    )
    alarms = {report.warning_ids for report in others.values() if report.ranks}
    is_stale = bool(others and view.unwatched) and now - began > _STALE_S
    return RollCallResult(view, newly_silent, alarms, others, is_stale, failed_here)


def view_of(job: Job, reports: list[NodeReport]) -> View:
    return roll_call_plan.assemble(job.key.world_size, reports, job.limits, max(0, job.state.paused_until - clock()))
