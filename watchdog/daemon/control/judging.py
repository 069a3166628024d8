"""Makes one roll call for the judge, repeats it while its answers are in doubt, and returns the decision."""

import asyncio
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from watchdog.core.judge import is_outdated, judge
from watchdog.core.mesh.own_freezes import OwnFreezes
from watchdog.core.mesh.wire import Purpose
from watchdog.core.partial_reports import needs_full_reports
from watchdog.core.rules.absences import SILENT_S
from watchdog.core.rules.deaths import is_victim
from watchdog.core.verdicts import Decision, Finding, Kind
from watchdog.core.view import View
from watchdog.core.warning_rules import WarningRules
from watchdog.daemon.base.tasks import FEW_RANKS, clock, compute_for, may_fail
from watchdog.daemon.job import roll_call, startup_checks
from watchdog.daemon.job.job import Job
from watchdog.daemon.job.roll_call import RollCallResult

_SHORTAGE_S = 1.0  # Between roll calls while the daemon lacks descriptors or memory, so that it does not spin.
_NO_DIAGNOSIS = Finding(Kind.STARTUP, "")


class Discarded(Exception):
    """The roll call cannot be trusted. The next is due in `again_in_s`, or as usual if that is None."""

    def __init__(self, again_in_s: float | None = 0) -> None:
        self.again_in_s = again_in_s


class Judged(NamedTuple):
    """A roll call, and what the judge made of it."""

    result: RollCallResult
    view: View
    decision: Decision
    needs_full_reports: bool
    took_s: float  # To judge it.
    diagnosis: Finding = _NO_DIAGNOSIS  # The notes and advice to add to a `startup` verdict.


class Judging:
    """One roll call on the job's current attempt. `sample` reads this node's ranks, and acts on any verdict."""

    def __init__(self, job: Job, sample: Callable[[], float], freezes: OwnFreezes, rules: WarningRules) -> None:
        self._job, self._attempt, self._sample, self._freezes, self._rules = job, job.current, sample, freezes, rules

    async def run(self, urgent: bool, with_readings: bool) -> Judged:
        """Return a decision that holds at this moment, or raise `Discarded`."""
        call = partial(roll_call.call_roll, self._job, Purpose.JUDGE, urgent=urgent, sample=self._sample)
        self._freezes.begin_roll_call()
        result = await call(with_readings=with_readings, is_preliminary=not urgent)
        if result.newly_silent and any(is_victim(rank) for rank in result.view.ranks.values()):
            await asyncio.sleep(SILENT_S + 0.1)  # The broken connection may be to a node that has gone.
            result = await call(urgent=True)
        judged, diagnosis = await self._judge(result), _NO_DIAGNOSIS
        if judged.needs_full_reports:
            judged = await self._judge(await call(earlier=judged.result, with_readings=with_readings))
        if judged.decision.verdict and judged.decision.verdict.kind is Kind.STARTUP:
            with may_fail("look for why a job does not start"):
                diagnosis = await startup_checks.explained(self._job, _NO_DIAGNOSIS)
            self._freezes.longest_s = 0  # No answer from before this is used.
            judged = await self._judge(await call())
        # A node that has only just fallen silent may be in a phase. Asking again brings its last status.
        is_in_doubt = judged.result.is_stale or judged.result.newly_silent
        if is_in_doubt and judged.decision.verdict and judged.decision.budget:
            judged = await self._judge(await call(earlier=judged.result))
        return judged._replace(diagnosis=diagnosis)

    async def _judge(self, result: RollCallResult) -> Judged:
        """Judge the answers. For a large job that happens in a thread, so check afterwards what has changed."""
        began, state = clock(), self._job.state
        # A node that has a verdict reports ranks that are ending because of it, which must not lead to another.
        if verdict := next((answer.verdict for answer in result.answers.values() if answer.verdict), None):
            self._job.gossip.adopt(verdict, began)
            self._sample()
        self._check()
        decide = partial(self._decide, result.view, began)
        view, decision, needs_more = await compute_for(len(result.view.ranks), decide)
        if self._job.key.world_size > FEW_RANKS:
            self._sample()
        self._check()
        if is_outdated(view, decision, state.beats != result.beats, state.paused_until != result.paused_until):
            raise Discarded
        if result.failed_here and not (decision.verdict and decision.budget is None):
            raise Discarded(_SHORTAGE_S)  # Time out no rank that this node failed to ask.
        return Judged(result, view, decision, needs_more, clock() - began)

    def _decide(self, view: View, now: float) -> tuple[View, Decision, bool]:
        view = dataclasses.replace(view, skewed_s=self._rules.record_roll_call(view, now))
        decision = judge(view)
        return view, decision, needs_full_reports(view, decision)

    def _check(self) -> None:
        """Raise `Discarded` if the attempt is over, or the daemon has been frozen for too long."""
        if self._attempt is not self._job.current or self._attempt.verdict is not None:
            raise Discarded(None)
        if not self._freezes.check_roll_call():
            raise Discarded
