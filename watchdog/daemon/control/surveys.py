"""Surveys, which take the place of a large job's routine roll calls: each relay merges its members' summaries."""

import asyncio
import bisect
from collections.abc import Callable, Hashable, Sequence

from msgspec.structs import replace

from watchdog.core.mesh import summaries, survey_plan, tree
from watchdog.core.mesh.roll_call_plan import routine_interval_s
from watchdog.core.mesh.summaries import Summary, WaitingCounts
from watchdog.core.mesh.survey_plan import ANSWER_S, FollowUps
from watchdog.core.mesh.wire import Member, Purpose, RollCall, Survey, TimeSuspect
from watchdog.core.view import NodeReport
from watchdog.daemon.actions.job_warnings import JobWarnings
from watchdog.daemon.base.tasks import clock, map_concurrently, may_fail, spawn
from watchdog.daemon.checks import local_readings, peers
from watchdog.daemon.checks.job_checks import JobChecks
from watchdog.daemon.job.fan_out import keep_asking
from watchdog.daemon.job.job import Job

_TRY_AGAIN_S = 0.7  # A hook answers in a tenth of a second, so a later answer has probably been lost.
_MAX_ASKED = 128  # At once. So many are asked directly only if no relay is left.


class Surveys:
    """One attempt's surveys on this node: those that it makes, and its answers to those of others."""

    def __init__(self, job: Job, warnings: JobWarnings, checks: Callable[[], JobChecks]) -> None:
        self.follow_ups = FollowUps()
        self.wants_roll_call = False
        self._job, self._attempt, self._warnings, self._checks = job, job.current, warnings, checks
        self._waiting = WaitingCounts()
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        """Start a survey, unless the last is still running. It does not hold up a roll call."""
        if self._task is None or self._task.done():
            self._task = spawn(self._run())

    async def _run(self) -> None:
        with may_fail("survey a job"):
            job, began, me = self._job, clock(), self._job.state.member_id
            members = [member for member in job.state.members.in_order() if member.present]
            summary = await self._gather(Survey("", me, "", left_s=survey_plan.time_for_s(len(members))), members)
            if job.current is self._attempt and self._attempt.verdict is None:
                self._follow_up(summary, clock() - began)

    def _follow_up(self, summary: Summary, took_s: float) -> None:
        job, nodes, suspect = self._job, self._job.state.members.nodes_with_ranks, survey_plan.suspect_in(summary)
        timed = job.stragglers.get(self._attempt)
        known_here: dict[str, Hashable] = {
            "ranks on no known node": max(0, job.key.world_size - job.state.members.rank_count),
            "stragglers": timed and tuple(slowdown.ranks for slowdown in timed.found),
            "a suspect that cannot be timed": suspect is not None and (timed is None or timed.is_partial),
            "readings to compare": self._checks().needs_samples,
        }
        signs = survey_plan.signs_in(summary, job.limits, took_s) | {key: one for key, one in known_here.items() if one}
        if has_every_rank := summary.ranks == job.key.world_size:
            job.missed_last_call = {}
        self.follow_ups.record_survey(signs, has_every_rank)
        self.wants_roll_call = self.follow_ups.is_due(routine_interval_s(job.limits, nodes), nodes, clock())
        if summary.has_equal_readings:
            self._checks().suspect_same_data()
        if suspect is not None:
            self._have_timed(suspect)

    def _have_timed(self, suspect: int) -> None:
        """Pass a suspected straggler to the node of rank 0, which times the job's steps."""
        job = self._job
        if 0 in self._attempt.assignments:
            job.suspects[self._attempt] = suspect
        elif (peer := peers.member_of(job, 0)) is not None and peer.relays:
            request = TimeSuspect(*job.request_header(peer, self._attempt), suspect)
            spawn(job.mesh.call(peer.address, request, bool, peers.CALL_S))

    async def answer(self, survey: Survey) -> Summary:
        """Return the summary of this node, and of the members in its own table that the survey leaves to it."""
        table = self._job.state.members
        member_ids = table.sorted_ids if survey.last else []
        asked = member_ids[bisect.bisect_left(member_ids, survey.first) : bisect.bisect_right(member_ids, survey.last)]
        members = (table.by_id[key] for key in asked if key != survey.sender and key not in survey.above)
        survey = replace(survey, above=(*survey.above, survey.to))
        return await self._gather(survey, [member for member in members if member.present])

    async def _gather(self, survey: Survey, members: Sequence[Member]) -> Summary:
        here, others = await asyncio.gather(self._here(), self._ask(survey, members, clock() + survey.left_s))
        return summaries.merge([here, *others])

    async def _here(self) -> Summary:
        job = self._job
        await local_readings.refresh(job)
        report = replace(job.report(self._attempt, brief=True), warning_ids=self._warnings.ids)
        hashes = summaries.sliced_hashes(self._checks().last_readings(), job.key.world_size)
        return summaries.summarise(report, self._waiting.record(report.ranks), hashes)

    async def _ask(
        self, survey: Survey, members: Sequence[Member], deadline: float, failed: tuple[str, ...] = ()
    ) -> list[Summary]:
        """Return summaries that cover each of these members at most once."""
        job = self._job

        def to(peer: Member) -> Survey:
            return replace(survey, to=peer.id, attempt_random_id=job.gossip.random_id_for(peer.id, self._attempt))

        async def ask_one(peer: Member) -> Summary | None:
            alone, times = replace(to(peer), first="", last="", above=()), (ANSWER_S, _TRY_AGAIN_S)
            until = min(deadline, clock() + ANSWER_S)
            if peer.relays:
                return (await keep_asking(job, peer, replace(alone, left_s=0), Summary, *times, until))[0]
            call = RollCall(peer.id, survey.sender, alone.attempt_random_id, Purpose.JUDGE)
            report, _ = await keep_asking(job, peer, call, NodeReport, *times, until)
            return None if report is None else summaries.summarise(report)

        async def ask_branch(branch: tree.Branch) -> list[Summary]:
            relay, group, left_s = branch.relay, branch.members, deadline - clock()
            if left_s <= 0:
                return []
            wait_s = min(survey_plan.wait_for_relay_s(len(group) - 1), left_s)
            share_s = min(survey_plan.time_for_s(len(group) - 1), wait_s * 0.9)
            request = replace(to(relay), first=group[0].id, last=group[-1].id, left_s=share_s)
            if (found := await job.mesh.call(relay.address, request, Summary, wait_s)) is not None:
                return [found]
            return await self._ask(survey, group, deadline, (*failed, relay.id))

        branches, direct = tree.split(members, survey_plan.fanout(), failed)
        # A suspect member would be counted twice if it were asked here too: it is in the range of some branch's ids.
        ranges = [(branch.members[0].id, branch.members[-1].id) for branch in branches]
        direct = [peer for peer in direct if not any(first <= peer.id <= last for first, last in ranges)]
        relayed = asyncio.gather(*map(ask_branch, branches))
        alone, merged = await asyncio.gather(map_concurrently(ask_one, direct, _MAX_ASKED), relayed)
        return [*filter(None, alone), *(summary for found in merged for summary in found)]
