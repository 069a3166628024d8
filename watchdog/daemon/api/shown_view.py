"""Makes the roll calls for `status`, `stacks` and the overview, and keeps a node whose answer is late in view."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

from watchdog.core.mesh.attempts import LocalAttempt
from watchdog.core.mesh.wire import Purpose
from watchdog.core.report.late_answers import USABLE_S, LastAnswers, LateNode, with_last_answers
from watchdog.core.report.shown_state import with_real_progress
from watchdog.core.view import NodeReport, View
from watchdog.daemon.base.gradual_freeing import free_gradually
from watchdog.daemon.base.low_priority import compute_in_order_for
from watchdog.daemon.base.tasks import FEW_RANKS, clock, until
from watchdog.daemon.control.job_controller import JobController
from watchdog.daemon.job import roll_call

_MORE_TRIES = 4  # For a late node with no recent answer to show. Together they take about a second.
_JUDGE_WAIT_S = 2.0  # The judge may wait longer for a silent node, but by then it has decoded the other answers.


class ShownView(NamedTuple):
    """A view of a job that is only for showing, and the nodes whose answer was late."""

    view: View
    late: Sequence[LateNode] = ()


class ShownViews:
    """Makes every job's status roll calls, and remembers their answers for as long as somebody keeps asking."""

    def __init__(self) -> None:
        self._last: dict[LocalAttempt, tuple[LastAnswers, asyncio.TimerHandle]] = {}
        self._calling: WeakKeyDictionary[JobController, asyncio.Lock] = WeakKeyDictionary()

    async def call_roll(self, job: JobController, purpose: Purpose) -> roll_call.RollCallResult:
        """Make a roll call. For a large job, first wait for any other to finish, so as not to slow the judge's."""
        if job.key.world_size <= FEW_RANKS:
            return await roll_call.call_roll(job, purpose)
        async with self._calling.setdefault(job, asyncio.Lock()):
            await until(lambda: not job.judge_loop.is_calling, _JUDGE_WAIT_S, slowest_s=0.02)
            return await roll_call.call_roll(job, purpose)

    async def read(self, job: JobController) -> ShownView:
        attempt = job.current
        result = await self.call_roll(job, Purpose.STATUS)
        last = self._last_answers(attempt)
        free_gradually(last.reports)
        last.record(result.answers, clock())
        members = job.state.members
        late = last.late_nodes(result.view, members.by_id.values(), members.not_alive_since, clock())
        answers: dict[str, NodeReport] = {}
        for _ in range(_MORE_TRIES):
            if unknown := {node.member_id for node in late if node.is_worth_waiting_for} - answers.keys():
                answers |= await roll_call.call_others(job, attempt, Purpose.STATUS, only=unknown)
        last.record(answers, clock())
        late = [replace(n, answer=answers[n.member_id], age_s=0) if n.member_id in answers else n for n in late]
        view = result.view
        if late or view.paused_s:
            view = await compute_in_order_for(
                view.world_size, lambda: with_real_progress(with_last_answers(view, late))
            )
            view = roll_call.with_gradual_freeing(view)
        return ShownView(view, [node for node in late if node.member_id not in answers])

    def _last_answers(self, attempt: LocalAttempt) -> LastAnswers:
        """Return an attempt's last answers, and put off dropping them. A large job's take tens of megabytes."""
        last, expiry = self._last.get(attempt, (LastAnswers(), None))
        if expiry is not None:
            expiry.cancel()
        self._last[attempt] = last, asyncio.get_running_loop().call_later(USABLE_S, self._drop, attempt)
        return last

    def _drop(self, attempt: LocalAttempt) -> None:
        free_gradually(self._last.pop(attempt)[0].reports)
