"""Calling the roll in this node's turn, and acting on what the judge makes of it."""

import asyncio
import dataclasses
import math
from collections.abc import Callable

from watchdog.core.judge import final_ruling, judge
from watchdog.core.mesh.attempts import LocalAttempt
from watchdog.core.mesh.roll_call_plan import RollCallSchedule, Situation
from watchdog.core.mesh.wire import Purpose, RollCall
from watchdog.core.rules.absences import SILENT_S
from watchdog.core.rules.deaths import is_victim
from watchdog.core.verdicts import Decision, Finding, Kind
from watchdog.core.view import View
from watchdog.core.warning_rules import WarningRules
from watchdog.daemon.actions.job_warnings import JobWarnings
from watchdog.daemon.base.tasks import REST_PER_WORK, clock, may_fail, spawn
from watchdog.daemon.job import roll_call, startup_checks
from watchdog.daemon.job.job import Job

_URGENT_TURN_S_PER_NODE = 0.001  # A broken network fails ranks on every node at once, and one call will do.
_SHORTAGE_S = 1.0  # Between roll calls while this daemon cannot make them properly.
_NO_DIAGNOSIS = Finding(Kind.STARTUP, "")


class JudgeLoop:
    def __init__(
        self,
        job: Job,
        warnings: JobWarnings,
        sample: Callable[[], float],
        condemn: Callable[[Finding, LocalAttempt, View | None], None],
    ) -> None:
        self.own_stalls = 0
        self._job, self._alarms, self._sample, self._condemn = job, warnings, sample, condemn
        self._turn = RollCallSchedule(job.state.member_id, clock())
        self._task: asyncio.Task[None] | None = None
        self._rest_until = -math.inf
        self.begin_attempt()

    def begin_attempt(self) -> None:
        self._trends = WarningRules()
        self._victims: set[int] = set()
        self._urgent_at = math.inf

    def note_victims(self, victims: set[int], now: float) -> None:
        if victims - self._victims:
            self._victims |= victims
            members = self._job.state.members
            turn_s = max(0, members.nodes_with_ranks - 16) * _URGENT_TURN_S_PER_NODE
            self._urgent_at = min(self._urgent_at, now + turn_s * math.log2(1 + members.position))

    def answered(self, call: RollCall, now: float) -> None:
        if not self._job.gossip.is_replaced:  # The caller sees only their successors.
            self._turn.answered(call.sender, now)
        if call.urgent:
            self._urgent_at = math.inf

    def consider(self, now: float) -> None:
        job = self._job
        ranks = job.ranks_of(job.current)
        if not ranks or (self._task is not None and not self._task.done()):
            return
        quiet = [(now - rank.timers.progress_at, rank.alive) for rank in ranks]
        here = Situation(
            job.limits,
            quiet_s=max((each for each, alive in quiet if alive or each < 2 * job.limits.deadlock), default=0),
            shortest_s=job.shortest_s(),
            usual_s=min(rank.timers.gap_s for rank in ranks),
            nodes=job.state.members.nodes_with_ranks,
            position=job.state.members.position,
            incomplete=job.state.incomplete,
        )
        urgent = now >= self._urgent_at
        if urgent or (self._turn.is_due(here, now) and now >= self._rest_until):
            self._urgent_at = math.inf
            self._turn.began(now)
            self._task = spawn(self._inquire(urgent))

    async def _inquire(self, urgent: bool) -> None:
        with may_fail("call the roll"):
            await self._call_and_judge(urgent)

    async def _call_and_judge(self, urgent: bool) -> None:
        """Nothing is awaited between the last judging and the verdict, so whatever comes before it is honoured."""
        job = self._job
        attempt, stalls = job.current, self.own_stalls
        result = await roll_call.call_roll(job, Purpose.JUDGE, urgent, self._sample)
        if result.newly_silent and any(is_victim(rank) for rank in result.view.ranks.values()):
            await asyncio.sleep(SILENT_S + 0.1)  # The broken connection may be to a node that has gone.
            result = await roll_call.call_roll(job, Purpose.JUDGE, True, self._sample)
        if (judged := self._judge(result, attempt, stalls)) is None:
            return
        finding, diagnosis = judged[1].verdict, _NO_DIAGNOSIS
        if finding is not None and finding.kind is Kind.STARTUP:
            with may_fail("look for why a job does not start"):
                diagnosis = await startup_checks.explained(job, _NO_DIAGNOSIS)
            stalls = self.own_stalls
            result = await roll_call.call_roll(job, Purpose.JUDGE, urgent, self._sample)
            judged = self._judge(result, attempt, stalls)
        if judged is not None and judged[1].verdict and judged[1].budget and result.is_stale:
            result = await roll_call.call_roll(job, Purpose.JUDGE, urgent, self._sample, earlier=result)
            judged = self._judge(result, attempt, stalls)
        if judged is not None:
            self._act(*judged, result.alarms, diagnosis)

    def _judge(
        self, result: roll_call.RollCallResult, attempt: LocalAttempt, stalls: int
    ) -> tuple[View, Decision] | None:
        """Return None if the roll call no longer holds. `stalls` is `own_stalls` from before it."""
        now = clock()
        if attempt is not self._job.current or attempt.verdict is not None:
            return None
        if stalls != self.own_stalls:
            self._turn.concluded(0, now)
            return None
        view = dataclasses.replace(result.view, skewed_s=self._trends.note(result.view, now))
        decision = judge(view)
        if result.failed_here and not (decision.verdict and decision.budget is None):
            self._turn.concluded(_SHORTAGE_S, now)  # Only a failure holds whatever the unseen ranks do.
            return None
        self._turn.concluded(decision.left_s, now)
        self._rest_until = clock() + (clock() - now) * REST_PER_WORK
        return view, decision

    def _act(self, view: View, decision: Decision, alarms: set[tuple[str, ...]], diagnosis: Finding) -> None:
        """Issue the verdict that is due, or else bring the job's warnings up to date."""
        job = self._job
        ruling = final_ruling(view, decision, job.report(job.current).ranks, diagnosis)
        if ruling is None:
            longest_gap_s = max((rank.timers.longest_gap_s for rank in job.ranks_of(job.current)), default=0)
            standing = [alarm.finding for alarm in self._alarms.active]
            self._alarms.conclude(self._trends.warnings(view, decision, longest_gap_s, clock(), standing), alarms)
        elif ruling.only_leftovers:
            self._end_leftovers(ruling.finding, view)
        else:
            self._condemn(ruling.finding, job.current, None if ruling.needs_new_evidence else view)

    def _end_leftovers(self, finding: Finding, view: View) -> None:
        origins = [assignment.origin for assignment in self._job.current.living() if assignment.origin]
        if origins and origins[0].verdict is None:
            self._condemn(finding, origins[0], view)
        else:
            self._turn.stand_down(clock())
