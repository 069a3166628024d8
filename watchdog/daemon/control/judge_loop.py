"""Decides when this node makes a roll call or a survey, and acts on the judge's decision."""

import asyncio
import math
from collections.abc import Callable
from functools import partial

from watchdog.core.judge import final_ruling
from watchdog.core.mesh.attempts import LocalAttempt
from watchdog.core.mesh.own_freezes import OwnFreezes
from watchdog.core.mesh.roll_call_plan import RollCallSchedule, Situation
from watchdog.core.mesh.survey_plan import is_surveyed
from watchdog.core.mesh.wire import RollCall, Survey
from watchdog.core.verdicts import Finding
from watchdog.core.view import View
from watchdog.core.warning_rules import WarningRules
from watchdog.daemon.actions.job_warnings import JobWarnings
from watchdog.daemon.base.tasks import REST_PER_WORK, clock, compute_for, may_fail, spawn, until
from watchdog.daemon.checks.job_checks import JobChecks
from watchdog.daemon.control.judging import Discarded, Judged, Judging
from watchdog.daemon.control.surveys import Surveys
from watchdog.daemon.job.job import Job

_URGENT_TURN_S_PER_NODE = 0.001  # Staggers urgent roll calls: a broken network fails ranks on every node at once.
_LONGEST_URGENT_TURN_S = 0.25  # Through relays, a roll call reaches every node of any job in less.
_USUAL_CALL_S = 0.1  # No roll call begins this shortly before a timeout expires, as it could delay the verdict.
_LONGEST_REST_S = 10.0  # After judging. If the daemon was suspended meanwhile, that seems to have taken any time.
Condemn = Callable[[Finding, LocalAttempt, View | None], None]


class JudgeLoop:
    """One job's roll calls from this node. At most one runs at a time."""

    def __init__(
        self,
        job: Job,
        warnings: JobWarnings,
        sample: Callable[[], float],
        condemn: Condemn,
        checks: Callable[[], JobChecks],
    ) -> None:
        self.own_freezes = OwnFreezes()
        self._job, self._warnings, self._sample, self._condemn = job, warnings, sample, condemn
        self._checks = checks  # Returns those of the current attempt.
        self._schedule = RollCallSchedule(job.state.member_id, clock())
        self._task: asyncio.Task[None] | None = None
        self._rest_until = -math.inf
        self.begin_attempt()

    def begin_attempt(self) -> None:
        """Forget what was learnt about the previous attempt."""
        self._warning_rules = WarningRules()
        self.surveys = Surveys(self._job, self._warnings, self._checks)
        self._victims: set[int] = set()
        self._urgent_at = math.inf

    def add_victims(self, victims: set[int], now: float) -> None:
        """Record failed ranks whose cause may be on another node, and schedule an urgent roll call if any is new.

        In a large job, each node waits for its own turn, so that they do not all call at once.
        """
        if victims - self._victims:
            self._victims |= victims
            members = self._job.state.members
            turn_s = min(max(0, members.nodes_with_ranks - 16) * _URGENT_TURN_S_PER_NODE, _LONGEST_URGENT_TURN_S)
            self._urgent_at = min(self._urgent_at, now + turn_s * math.log2(1 + members.position))

    def answered(self, call: RollCall | Survey, now: float) -> None:
        """Record that a peer is running the roll calls, so that this node need not."""
        # If new processes elsewhere have replaced this node's ranks, the peer judges only those, so go on calling.
        if not self._job.gossip.is_replaced:
            self._schedule.record_peer_call(call.sender, now)
        if not self._schedule.is_caller:
            self._warning_rules.record_missed_roll_call()
        if isinstance(call, RollCall) and call.urgent:
            self._urgent_at = math.inf

    @property
    def is_calling(self) -> bool:
        """Whether a roll call is under way, is about to begin, or is being judged."""
        return self._task is not None and not self._task.done()

    def start_if_due(self, now: float, next_tick_s: float) -> None:
        """Start a roll call if one is due. If a timeout expires before the next tick, plan one for that moment."""
        if self.is_calling or (here := self._situation(now)) is None:
            return
        is_due, wait_s = self._schedule.is_due(here, now), self._schedule.until_deadline_s(now)
        urgent = now >= self._urgent_at
        if not urgent and 0 < wait_s < next_tick_s + _USUAL_CALL_S:
            self._task = spawn(self._run_at_deadline(wait_s))
        elif urgent or ((is_due or self.surveys.wants_roll_call) and now >= self._rest_until):
            self._record_call(now)
            self._task = spawn(self._run(urgent))

    def _situation(self, now: float) -> Situation | None:
        """Return what this node's own ranks show, or None if it has none."""
        job = self._job
        if not (ranks := job.ranks_of(job.current)):
            return None
        quiet = [(now - rank.timers.progress_at, rank.alive) for rank in ranks]
        return Situation(
            job.limits,
            quiet_s=max((age_s for age_s, alive in quiet if alive or age_s < 2 * job.limits.deadlock), default=0),
            shortest_s=job.shortest_s(),
            usual_s=min(rank.timers.usual_gap_s for rank in ranks),
            nodes=job.state.members.nodes_with_ranks,
            position=job.state.members.position,
            incomplete=job.state.incomplete,
        )

    def _record_call(self, now: float) -> None:
        self._urgent_at = math.inf
        self._schedule.record_own_call(now)

    async def _run_at_deadline(self, wait_s: float) -> None:
        """Make a roll call after `wait_s`, unless there is no longer a reason to. An urgent one does not wait."""
        job, attempt = self._job, self._job.current
        urgent = await until(lambda: clock() >= self._urgent_at, max(wait_s, self._rest_until - clock()))
        if not job.ranks_of(attempt):
            return
        now = self._sample()
        if attempt is job.current and attempt.verdict is None and (urgent or self._schedule.is_caller):
            self._record_call(now)
            await self._run(urgent)

    async def _run(self, urgent: bool) -> None:
        """Make a roll call, a survey, or both. A survey replaces a large job's routine roll call."""
        is_wanted, self.surveys.wants_roll_call = self.surveys.wants_roll_call, False
        is_routine = self._schedule.is_routine and not (urgent or is_wanted)
        if is_routine and is_surveyed(self._job.state.members.nodes_with_ranks):
            self.surveys.start()
            if (left_s := self.surveys.follow_ups.until_deadline_s(clock())) > _USUAL_CALL_S:
                self._skip_roll_call(left_s)
                return
        with may_fail("run a roll call"):
            await self._call_and_act(urgent)

    def _skip_roll_call(self, left_s: float) -> None:
        """Record that a survey has replaced this roll call, and that a timeout has `left_s` to run."""
        self._schedule.record_survey()
        self._schedule.call_again_within(left_s, clock())
        if not self.surveys.follow_ups.has_signs:
            self._warning_rules.record_missed_roll_call()

    async def _call_and_act(self, urgent: bool) -> None:
        """Make a roll call, plan the next, and issue the verdict that is due or else update the warnings.

        Nothing is awaited between the decision and its verdict, so no beat or pause can come between them.
        """
        job, checks = self._job, self._checks()
        judging = Judging(job, self._sample, self.own_freezes, self._warning_rules)
        try:
            judged = await judging.run(urgent, with_readings=not urgent and checks.wants_sample(clock()))
        except Discarded as discarded:
            if discarded.again_in_s is not None:
                self._schedule.call_again_within(discarded.again_in_s, clock())
            return
        self._plan_next_call(judged)
        ruling = final_ruling(judged.view, judged.decision, job.report(job.current).ranks, judged.diagnosis)
        if ruling is None:
            await self._update_warnings(judged)
        elif ruling.only_leftovers:
            self._end_leftovers(ruling.finding, judged.view)
        else:
            self._condemn(ruling.finding, job.current, None if ruling.needs_new_evidence else judged.view)
        await checks.record_roll_call(judged.result.answers)

    def _plan_next_call(self, judged: Judged) -> None:
        judged_at = clock() - judged.took_s
        self._schedule.call_again_within(judged.decision.left_s, judged_at)
        self.surveys.follow_ups.record_roll_call(judged.decision.left_s, judged_at)
        self._rest_until = clock() + min(judged.took_s * REST_PER_WORK, _LONGEST_REST_S)

    async def _update_warnings(self, judged: Judged) -> None:
        job, attempt = self._job, self._job.current
        longest_gap_s = max((rank.timers.longest_gap_s for rank in job.ranks_of(attempt)), default=0)
        already_open = [warning.finding for warning in self._warnings.active]
        facts = (judged.view, judged.decision, longest_gap_s, clock(), already_open, job.stragglers.get(attempt))
        findings = await compute_for(len(judged.view.ranks), partial(self._warning_rules.warnings, *facts))
        if attempt is job.current and attempt.verdict is None:
            self._warnings.update(findings, judged.result.warning_ids)

    def _end_leftovers(self, finding: Finding, view: View) -> None:
        """Issue the verdict against the earlier attempt whose ranks still run here, or leave that to their node."""
        origins = [assignment.origin for assignment in self._job.current.living() if assignment.origin]
        if origins and origins[0].verdict is None:
            self._condemn(finding, origins[0], view)
        else:
            self._schedule.stand_down(clock())
