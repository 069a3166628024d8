"""Runs a roll call when it is this node's turn, passes the answers to the judge, and acts on its decision."""

import asyncio
import dataclasses
import math
from collections.abc import Callable
from functools import partial

from watchdog.core.judge import final_ruling, is_outdated, judge
from watchdog.core.mesh.attempts import LocalAttempt
from watchdog.core.mesh.roll_call_plan import RollCallSchedule, Situation
from watchdog.core.mesh.survey_plan import is_surveyed
from watchdog.core.mesh.wire import Purpose, RollCall, Survey
from watchdog.core.partial_reports import needs_full_reports
from watchdog.core.rules.absences import SILENT_S
from watchdog.core.rules.deaths import is_victim
from watchdog.core.verdicts import Decision, Finding, Kind
from watchdog.core.view import View
from watchdog.core.warning_rules import WarningRules
from watchdog.daemon.actions.job_warnings import JobWarnings
from watchdog.daemon.base.tasks import FEW_RANKS, REST_PER_WORK, clock, compute_for, may_fail, spawn, until
from watchdog.daemon.checks.job_checks import JobChecks
from watchdog.daemon.control.surveys import Surveys
from watchdog.daemon.job import roll_call, startup_checks
from watchdog.daemon.job.job import Job
from watchdog.daemon.job.roll_call import RollCallResult

_URGENT_TURN_S_PER_NODE = 0.001  # Staggers urgent roll calls: a broken network fails ranks on every node at once.
_LONGEST_URGENT_TURN_S = 0.25  # Through relays, a roll call reaches every node of any job in less.
_SHORTAGE_S = 1.0  # Between roll calls while the daemon lacks descriptors or memory, so that it does not spin.
_USUAL_CALL_S = (
    0.1  # A roll call that began this shortly before a timeout expires could delay the one that ends the job.
)
_NO_DIAGNOSIS = Finding(Kind.STARTUP, "")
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
        self._checks = checks  # Returns those of the current attempt.
        self.own_freezes = 0  # How many times this daemon has been frozen.
        self._job, self._warnings, self._sample, self._condemn = job, warnings, sample, condemn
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
        if isinstance(call, RollCall) and call.urgent:
            self._urgent_at = math.inf

    @property
    def is_calling(self) -> bool:
        """Whether a roll call is under way, is about to begin, or is being judged."""
        return self._task is not None and not self._task.done()

    def start_if_due(self, now: float, next_tick_s: float) -> None:
        """Start a roll call if one is due. If a timeout expires before the next tick, plan one for that moment."""
        job = self._job
        ranks = job.ranks_of(job.current)
        if not ranks or self.is_calling:
            return
        quiet = [(now - rank.timers.progress_at, rank.alive) for rank in ranks]
        here = Situation(
            job.limits,
            quiet_s=max((age_s for age_s, alive in quiet if alive or age_s < 2 * job.limits.deadlock), default=0),
            shortest_s=job.shortest_s(),
            usual_s=min(rank.timers.usual_gap_s for rank in ranks),
            nodes=job.state.members.nodes_with_ranks,
            position=job.state.members.position,
            incomplete=job.state.incomplete,
        )
        is_due, wait_s = self._schedule.is_due(here, now), self._schedule.until_deadline_s(now)
        urgent = now >= self._urgent_at
        if not urgent and 0 < wait_s < next_tick_s + _USUAL_CALL_S:
            self._task = spawn(self._run_at_deadline(wait_s))
        elif urgent or ((is_due or self.surveys.wants_roll_call) and now >= self._rest_until):
            self._record_call(now)
            self._task = spawn(self._run(urgent))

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
        is_caller = self._schedule.until_deadline_s(now) < math.inf
        if attempt is job.current and attempt.verdict is None and (urgent or is_caller):
            self._record_call(now)
            await self._run(urgent)

    async def _run(self, urgent: bool) -> None:
        """Make a roll call. While a large job makes progress, a survey comes first and shows whether one is needed."""
        surveys, now = self.surveys, clock()
        is_wanted, surveys.wants_roll_call = surveys.wants_roll_call, False
        is_routine = self._schedule.is_routine and not (urgent or is_wanted)
        if is_routine and is_surveyed(self._job.state.members.nodes_with_ranks):
            surveys.start()
            if (left_s := surveys.follow_ups.until_deadline_s(now)) > _USUAL_CALL_S:
                self._schedule.record_survey()
                self._schedule.call_again_within(left_s, now)
                return
        with may_fail("run a roll call"):
            await self._call_and_judge(urgent)

    async def _call_and_judge(self, urgent: bool) -> None:
        """Run a roll call, repeat it if its answers are in doubt, and act on the decision.

        Nothing is awaited between the last `_judge` and the verdict, so no beat or pause can come between them.
        """
        job = self._job
        attempt, freezes = job.current, self.own_freezes
        with_readings = not urgent and self._checks().wants_sample(clock())
        result = await roll_call.call_roll(
            job, Purpose.JUDGE, urgent, self._sample, with_readings=with_readings, is_preliminary=not urgent
        )
        if result.newly_silent and any(is_victim(rank) for rank in result.view.ranks.values()):
            await asyncio.sleep(SILENT_S + 0.1)  # The broken connection may be to a node that has gone.
            result = await roll_call.call_roll(job, Purpose.JUDGE, True, self._sample)
        judged = await self._judge(result, attempt, freezes)
        if judged is not None and await self._needs_full_reports(*judged):
            result = await roll_call.call_roll(job, Purpose.JUDGE, urgent, self._sample, result, with_readings)
            judged = await self._judge(result, attempt, freezes)
        if judged is None:
            return
        finding, diagnosis = judged[1].verdict, _NO_DIAGNOSIS
        if finding is not None and finding.kind is Kind.STARTUP:
            with may_fail("look for why a job does not start"):
                diagnosis = await startup_checks.explained(job, _NO_DIAGNOSIS)
            freezes = self.own_freezes
            result = await roll_call.call_roll(job, Purpose.JUDGE, urgent, self._sample)
            judged = await self._judge(result, attempt, freezes)
        if judged is not None and judged[1].verdict and judged[1].budget and result.is_stale:
            result = await roll_call.call_roll(job, Purpose.JUDGE, urgent, self._sample, earlier=result)
            judged = await self._judge(result, attempt, freezes)
        if judged is not None:
            checks = self._checks()
            await self._act(*judged, result.warning_ids, diagnosis)
            await checks.record_roll_call(result.answers)

    @staticmethod
    async def _needs_full_reports(view: View, decision: Decision) -> bool:
        """Return whether to ask again in full. If a verdict is due, this does not wait, as a beat could come then."""
        ranks = 0 if decision.verdict else len(view.ranks)
        return await compute_for(ranks, partial(needs_full_reports, view, decision))

    def _still_holds(self, attempt: LocalAttempt, freezes: int) -> bool:
        """Return whether a roll call's attempt is still to be judged, and the daemon has not been frozen since."""
        if attempt is not self._job.current or attempt.verdict is not None:
            return False
        if freezes != self.own_freezes:
            self._schedule.call_again_within(0, clock())
        return freezes == self.own_freezes

    async def _judge(self, result: RollCallResult, attempt: LocalAttempt, freezes: int) -> tuple[View, Decision] | None:
        """Return the view and the judge's decision, or None if the roll call can no longer be trusted.

        That is so if the attempt has changed or has a verdict, the daemon froze, or it lacked the resources to ask
        every node. A large job is judged in a thread, and a beat or a pause in that time outdates the decision too.
        `freezes` is `own_freezes` from before the roll call.
        """
        now, state, rules = clock(), self._job.state, self._warning_rules
        if not self._still_holds(attempt, freezes):
            return None

        def judge_view() -> tuple[View, Decision]:
            view = dataclasses.replace(result.view, skewed_s=rules.record_roll_call(result.view, now))
            return view, judge(view)

        beats, paused_until = state.beats, state.paused_until
        view, decision = await compute_for(len(result.view.ranks), judge_view)
        if len(view.ranks) > FEW_RANKS and decision.verdict:
            self._sample()
        if not self._still_holds(attempt, freezes):
            return None
        if is_outdated(view, decision, state.beats != beats, state.paused_until != paused_until):
            self._schedule.call_again_within(0, clock())
            return None
        if result.failed_here and not (decision.verdict and decision.budget is None):
            self._schedule.call_again_within(_SHORTAGE_S, now)  # Time out no rank that this node failed to ask.
            return None
        self._schedule.call_again_within(decision.left_s, now)
        self.surveys.follow_ups.record_roll_call(decision.left_s, now)
        self._rest_until = clock() + (clock() - now) * REST_PER_WORK
        return view, decision

    async def _act(
        self, view: View, decision: Decision, peer_warning_ids: set[tuple[str, ...]], diagnosis: Finding
    ) -> None:
        """Issue the verdict that is due, or else bring the job's warnings up to date."""
        job, attempt = self._job, self._job.current
        ruling = final_ruling(view, decision, job.report(job.current).ranks, diagnosis)
        if ruling is None:
            longest_gap_s = max((rank.timers.longest_gap_s for rank in job.ranks_of(job.current)), default=0)
            already_open = [warning.finding for warning in self._warnings.active]
            stragglers = job.stragglers.get(job.current)
            find = partial(
                self._warning_rules.warnings, view, decision, longest_gap_s, clock(), already_open, stragglers
            )
            findings = await compute_for(len(view.ranks), find)
            if attempt is job.current and attempt.verdict is None:
                self._warnings.update(findings, peer_warning_ids)
        elif ruling.only_leftovers:
            self._end_leftovers(ruling.finding, view)
        else:
            self._condemn(ruling.finding, job.current, None if ruling.needs_new_evidence else view)

    def _end_leftovers(self, finding: Finding, view: View) -> None:
        """Issue the verdict against the earlier attempt whose ranks still run here, or leave that to their node."""
        origins = [assignment.origin for assignment in self._job.current.living() if assignment.origin]
        if origins and origins[0].verdict is None:
            self._condemn(finding, origins[0], view)
        else:
            self._schedule.stand_down(clock())
