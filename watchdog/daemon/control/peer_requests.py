"""Answers to the requests that a job's other nodes send over TCP."""

from functools import partial

from msgspec.structs import replace

from watchdog.core.mesh import wire
from watchdog.core.mesh.attempts import LocalAttempt
from watchdog.core.mesh.wire import Purpose, Request
from watchdog.core.view import NodeReport
from watchdog.daemon.base.tasks import clock, until
from watchdog.daemon.control.job_controller import JobController
from watchdog.daemon.job import handoff, roll_call, silent_nodes, startup_checks
from watchdog.daemon.saves import local_ranks


async def answer(job: JobController, request: Request) -> object:
    """Return the answer to a request about this job, or None if its attempt is unknown here or it does not apply."""
    if isinstance(request, wire.FetchMembers):
        return job.state.members.differing_from(request.buckets)
    if isinstance(request, (wire.DescribeNode, wire.TryTargets, wire.Echo)):
        return await startup_checks.answer(job, request)
    if isinstance(request, wire.Relay):
        return await job.relays.answer(request, partial(answer, job))
    attempt = job.state.attempts.find(request.attempt_random_id)
    if attempt is None:
        return None
    now = job.update()
    if isinstance(request, wire.AnnounceWarnings) and attempt is job.current and attempt.verdict is None:
        job.warnings.adopt(request.warnings)
        return True
    if isinstance(request, wire.AskForSave) and attempt is job.current:
        return await job.saves.requests.answer(request)
    if isinstance(request, wire.OrderSave) and attempt is job.current:
        return await local_ranks.obey(job, request.order)
    if isinstance(request, wire.CheckRequest) and attempt is job.current:
        return await job.checks.answer(request)
    if isinstance(request, wire.Survey) and attempt is job.current and attempt.verdict is None:
        job.judge_loop.answered(request, now)
        return await job.judge_loop.surveys.answer(request)
    if isinstance(request, wire.TimeSuspect):
        job.suspects[attempt] = request.rank
        return True
    if isinstance(request, wire.Handoff):
        handoff.store(job, attempt, request.ranks)
        return True
    if isinstance(request, wire.FetchEvidence) and (ending := job.endings.get(attempt)):
        return await ending.settled_evidence()
    if isinstance(request, wire.RollCall) and request.timing is not None:
        return job.step_timing.obey(request.timing) if attempt is job.current else None
    if isinstance(request, wire.RollCall):
        if request.purpose is Purpose.JUDGE and attempt is job.current:
            job.judge_loop.answered(request, now)
        return await _answer_roll_call(job, attempt, request)
    return None


async def _answer_roll_call(job: JobController, attempt: LocalAttempt, call: wire.RollCall) -> NodeReport | None:
    ending = job.endings.get(attempt)
    if ending is not None and call.purpose not in (Purpose.STATUS, Purpose.STACKS):
        await until(lambda: ending.before_kill, 1)
        if call.purpose is Purpose.JUDGE and ending.before_kill is not None:
            return replace(ending.before_kill, verdict=attempt.verdict)
        if call.purpose is not Purpose.STACKS_BY_SIGNAL:
            return ending.before_kill  # A later report would show our own kills as crashes.
    report = await roll_call.local_report(job, attempt, call.purpose, call.urgent, call.is_preliminary)
    if call.with_readings and attempt is job.current:
        report = job.checks.add_to(report)
    return replace(
        report,
        ranks=(*handoff.received_reports(job, attempt), *report.ranks),
        last_statuses=job.gossip.peers.last_statuses(call.missing, clock()),
        warning_ids=job.warnings.ids,
        paused_s=max(0, job.state.paused_until - clock()),
        checks=silent_nodes.check(job, call.missing),
    )
