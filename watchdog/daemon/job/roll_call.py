"""Roll calls: asking the job's other nodes for a report on every rank, and making this node's own report."""

import asyncio
import dataclasses
from collections.abc import Callable, Container

from msgspec.structs import replace

from watchdog.core.hardware import GpuUse
from watchdog.core.mesh import roll_call_plan
from watchdog.core.mesh.attempts import LocalAttempt
from watchdog.core.mesh.wire import Member, Purpose, RollCall
from watchdog.core.rules.absences import SILENT_S
from watchdog.core.samples import RankReport
from watchdog.core.view import NodeReport, View
from watchdog.daemon.base.gradual_freeing import freed_gradually
from watchdog.daemon.base.tasks import clock, compute_for, may_fail, until
from watchdog.daemon.job import fan_out, handoff, silent_nodes
from watchdog.daemon.job.job import Job
from watchdog.daemon.ranks.rank import Rank

# How long to wait for the hooks' snapshots. A frozen rank never sends one, and a person is waiting for `status`.
_SNAPSHOT_S = {Purpose.STATUS: 0.1, Purpose.JUDGE: 0.4, Purpose.STACKS: 1.0}
# How long to wait for stacks. Those by signal get less, because the kill waits for them.
_STACKS_S = {Purpose.STACKS: 3.0, Purpose.STACKS_BY_SIGNAL: 0.5}
_NETWORK_S = {Purpose.STATUS: 0.15}  # Added for the round trip. `status` does not wait for a slow node.
_STALLED_S = 2.0  # A rank with no progress for longer gets a full report, even if the job's timeouts are long.
_RETRY_FOR_S = 4.5  # The judge retries a live node for this long, since packet loss can delay TCP by seconds.
_MAX_MISSING = 64
_STALE_S = 0.5  # If a roll call waits longer for a silent node, the ranks that answered may have progressed since.
_RETRIED_S = 1.2  # A roll call that reaches every rank takes longer than this only if it had to wait for a retry.
_DECODE_S_PER_NODE = 0.0005  # Added to that, with room for a slow machine.


@dataclasses.dataclass(frozen=True)
class RollCallResult:
    """The view that a roll call gave, and how far it can be trusted."""

    view: View
    newly_silent: bool  # A node has only just stopped answering, so the judge would not yet count it as gone.
    warning_ids: set[tuple[str, ...]]  # The ids of each other node's open warnings.
    answers: dict[str, NodeReport] = dataclasses.field(default_factory=dict)  # By member id.
    is_stale: bool = False  # The answers are old, because the call waited for a node or a relay.
    failed_here: bool = False  # Ranks are unwatched, perhaps only because this daemon ran out of descriptors or memory.
    # The job's count of beats and the end of its pause, when this node's ranks were read.
    beats: int = 0
    paused_until: float = 0


async def local_report(
    job: Job, attempt: LocalAttempt, purpose: Purpose, urgent: bool = False, is_preliminary: bool = False
) -> NodeReport:
    """Return this node's report for a roll call, with as much detail as the purpose needs."""
    ranks = job.ranks_of(attempt)
    now = clock()
    # A full dump of collectives holds the GIL, so request one only from a rank that has stalled.
    stalled_s = min(job.shortest_s() / 2, _STALLED_S)
    is_quick = is_preliminary or purpose is Purpose.STATUS

    def is_moving(rank: Rank, now: float) -> bool:
        is_in_a_step = is_preliminary and rank.timers.is_in_usual_gap(rank.limits, now)
        return is_in_a_step or now - rank.timers.progress_at < stalled_s

    if purpose in _SNAPSHOT_S:
        for rank in ranks:
            if not is_quick:
                rank.complete_usage(now)
            in_full = urgent or not is_moving(rank, now)
            wants_threads = purpose is Purpose.STACKS or (in_full and purpose is Purpose.JUDGE)
            rank.hook.request_snapshot(collectives=in_full, threads=wants_threads, is_quick=is_quick)
        await until(lambda: not any(rank.alive and rank.hook.has_open_request for rank in ranks), _SNAPSHOT_S[purpose])
    moving = all(rank.alive and is_moving(rank, clock()) for rank in ranks)
    is_routine = purpose is Purpose.JUDGE and moving and not urgent
    report = _report(job, attempt, purpose, brief=is_routine)
    if is_routine:
        return replace(report, ranks=tuple(_minimal(rank) for rank in report.ranks))
    if purpose is Purpose.STATUS or (purpose is Purpose.JUDGE and not urgent):
        shortened = [_brief(r) if r.quiet_s < stalled_s else replace(r, threads=()) for r in report.ranks]
        shortened = [replace(r, command_line="") for r in shortened] if purpose is Purpose.STATUS else shortened
        has_more_stacks = report.has_more_stacks or any(rank.threads for rank in report.ranks)
        return replace(report, ranks=tuple(shortened), has_more_stacks=has_more_stacks)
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
    by_number = {rank.assignment.rank: rank for rank in ranks}
    return replace(report, ranks=tuple(by_number[r.rank].with_stacks(r) for r in report.ranks if r.rank in by_number))


def _report(job: Job, attempt: LocalAttempt, purpose: Purpose, brief: bool = False) -> NodeReport:
    """Return this node's report. In a pause no process's state is read, so add those if a person is asking."""
    report = job.report(attempt, brief)
    if purpose not in (Purpose.STATUS, Purpose.STACKS) or clock() >= job.state.paused_until:
        return report
    states = {rank.assignment.rank: rank.process_state() for rank in job.ranks_of(attempt) if rank.alive}
    return replace(report, ranks=tuple(replace(rank, process=states.get(rank.rank)) for rank in report.ranks))


def _brief(rank: RankReport) -> RankReport:
    """Cut a progressing rank's stack to one frame, and drop its evidence. That would be most of the answer."""
    if rank.error is not None or not rank.alive:
        return rank
    snapshot = rank.snapshot and replace(rank.snapshot, stack=rank.snapshot.stack[:1])
    return replace(rank, snapshot=snapshot, threads=(), thread_errors=(), command_line="")


def _minimal(rank: RankReport) -> RankReport:
    """Shrink a report for a routine roll call, which is steady traffic. Of a healthy GPU, keep only its throttling."""
    gpu = rank.gpu if rank.gpu is None or rank.gpu.impact else GpuUse(throttled=rank.gpu.throttled)
    return replace(_brief(rank), counters=None, gpu=gpu, recurring_gap_s=0)


async def call_others(
    job: Job,
    attempt: LocalAttempt,
    purpose: Purpose,
    urgent: bool = False,
    only: Container[str] | None = None,
    with_readings: bool = False,
    is_preliminary: bool = False,
    retry_for_s: float = 0,
) -> dict[str, NodeReport]:
    """Return the other nodes' reports on an attempt, by member id."""
    members = job.state.members
    timeout_s = _SNAPSHOT_S.get(purpose, 0) + _STACKS_S.get(purpose, 0) + _NETWORK_S.get(purpose, 0.6)
    # Ask about the members that fell silent most recently, and keep room for those that only missed a roll call.
    not_alive = [member_id for member_id in reversed(members.not_alive_since) if members.by_id[member_id].ranks]
    only_missed = [member_id for member_id in job.missed_last_call if member_id not in members.not_alive_since]
    missing = tuple(dict.fromkeys(not_alive[: _MAX_MISSING // 2] + only_missed + not_alive))[:_MAX_MISSING]

    def request(peer: Member) -> RollCall:
        return RollCall(
            *job.request_header(peer, attempt), purpose, urgent, missing, with_readings, is_preliminary=is_preliminary
        )

    share = roll_call_plan.SharedParts().share
    return freed_gradually(await fan_out.ask_all(job, request, NodeReport, timeout_s, retry_for_s, only, share))


async def call_roll(
    job: Job,
    purpose: Purpose,
    urgent: bool = False,
    sample: Callable[[], object] = lambda: None,
    earlier: RollCallResult | None = None,
    with_readings: bool = False,
    is_preliminary: bool = False,
) -> RollCallResult:
    """Ask every node about its ranks. `sample` is called to read this node's ranks after the peers have answered.

    With `earlier`, ask only the nodes that answered that roll call, to bring its answers up to date.
    """
    attempt, gossip, began = job.current, job.gossip, clock()
    only = earlier.answers if earlier else None
    # An earlier answer stands if its node does not answer again. But no verdict may rest on a partial one.
    whole = {key: old for key, old in (only or {}).items() if not any(rank.is_partial for rank in old.ranks)}
    retry_for_s = _RETRY_FOR_S if purpose is Purpose.JUDGE and (only is None or len(whole) < len(only)) else 0
    here, others, _ = await asyncio.gather(
        local_report(job, attempt, purpose, urgent, is_preliminary),
        call_others(job, attempt, purpose, urgent, only, with_readings, is_preliminary, retry_for_s),
        silent_nodes.probe_kernels(job) if purpose is Purpose.JUDGE and earlier is None else asyncio.sleep(0),
    )
    if whole:
        others = freed_gradually(whole | others)
    if purpose in (Purpose.STATUS, Purpose.JUDGE):
        sample()
        here = _report(job, attempt, purpose)  # Again: a rank here may have made progress while a slow node answered.
    beats, paused_until = job.state.beats, job.state.paused_until
    here = replace(here, ranks=(*handoff.received_reports(job, attempt), *here.ranks))
    view = await assemble(job, [here, *others.values()])
    now, members = clock(), job.state.members
    missed_ids = [member.id for member in members.by_id.values() if member.ranks and member.id not in others]
    # A node that has missed only this call is not yet silent, because the peers were not asked for its last status.
    silent = [missed for missed in missed_ids if missed in job.missed_last_call or missed in members.not_alive_since]
    if purpose is Purpose.JUDGE:
        job.missed_last_call = dict.fromkeys(missed_ids)
    if purpose is Purpose.JUDGE and earlier is None:
        for member_id in missed_ids:
            gossip.detector.probe(member_id, now)
    statuses, checks = [*gossip.peers.last_statuses(tuple(silent), now)], [*silent_nodes.check(job, silent)]
    for report in others.values():
        statuses += report.last_statuses
        checks += report.checks
    failed_here = bool(view.unwatched) and job.mesh.reachability.failed_here_at >= began
    absences = () if failed_here else roll_call_plan.absences(view, members, silent, statuses, checks, now)
    view = dataclasses.replace(view, absences=absences, has_advanced=attempt.advanced)
    has_recent_status = any(absence.last_status and absence.last_status.age_s <= SILENT_S for absence in absences)
    newly_silent = len(silent) < len(missed_ids) or has_recent_status
    open_ids = {report.warning_ids for report in others.values() if report.ranks}
    stale_s = _STALE_S if view.unwatched else _RETRIED_S + len(others) * _DECODE_S_PER_NODE
    is_stale = bool(others) and now - began > stale_s
    return RollCallResult(view, newly_silent, open_ids, others, is_stale, failed_here, beats, paused_until)


def view_of(job: Job, reports: list[NodeReport]) -> View:
    """Combine the nodes' reports into a view of the job."""
    paused_s = max(0, job.state.paused_until - clock())
    return with_gradual_freeing(roll_call_plan.assemble(job.key.world_size, reports, job.limits, paused_s))


def with_gradual_freeing(view: View) -> View:
    """Return an equal view, whose reports are freed a few at a time once it is dropped."""
    return dataclasses.replace(view, ranks=freed_gradually(view.ranks), hardware=freed_gradually(view.hardware))


async def assemble(job: Job, reports: list[NodeReport]) -> View:
    """Like `view_of`, but a large job's reports are combined in a thread."""
    size, limits = job.key.world_size, job.limits
    view = with_gradual_freeing(await compute_for(size, lambda: roll_call_plan.assemble(size, reports, limits)))
    return dataclasses.replace(view, paused_s=max(view.paused_s, job.state.paused_until - clock()))
