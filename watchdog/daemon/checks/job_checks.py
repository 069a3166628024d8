"""One attempt's checks on this node: comparing with neighbours, and reviewing the whole job if they differ."""

import asyncio
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from watchdog.core.checks.neighbours import NeighbourReadings, ReviewSchedule
from watchdog.core.checks.readings import Hashes, NodeReadings
from watchdog.core.checks.review import Review
from watchdog.core.checks.warnings import CheckWarning
from watchdog.core.mesh import wire
from watchdog.core.mesh.attempts import LocalAttempt
from watchdog.core.verdicts import DIVERGED, NONFINITE, Finding
from watchdog.core.view import NodeReport
from watchdog.daemon.base.tasks import clock, may_fail, spawn
from watchdog.daemon.checks import local_readings
from watchdog.daemon.checks.open_warnings import OpenWarnings
from watchdog.daemon.checks.sender import Sender, member_of
from watchdog.daemon.job import roll_call
from watchdog.daemon.job.job import Job

_CALL_S = 2.0
_PATIENCE_S, _ASK_AGAIN_S = 3.0, 0.3  # A review waits for ranks that have yet to take the reading that differs.
_IN_ROLL_CALL = 3  # How many of each series' last readings a routine roll call carries.


class JobChecks:
    """Costs next to nothing for a job whose hooks send no readings."""

    def __init__(self, job: Job, condemn: Callable[[Finding, LocalAttempt], None]) -> None:
        self.warnings = OpenWarnings(job, condemn)
        self._job, self._attempt = job, job.current
        self._neighbours, self._schedule = NeighbourReadings(), ReviewSchedule()
        self._sender = Sender(job, self._neighbours)
        self._changes = 0
        self._has_news = False  # Something has changed since this node last compared with its neighbours.
        self._has_recovered = False  # The last comparison showed that the losses here are finite again.
        self._review: asyncio.Task[None] | None = None

    @property
    def _is_judged(self) -> bool:
        return self._job.current is self._attempt and self._attempt.verdict is None

    def tick(self, now: float) -> None:
        if not self._is_judged:
            return
        job = self._job
        if (changes := sum(rank.hook.readings.changes for rank in job.ranks_of(job.current))) != self._changes:
            self._changes, self._has_news = changes, True
            self._sender.record_change(local_readings.current(job, last=1).series, now)
        self._sender.tick(now)
        self.warnings.end_if_asked()
        if self._review is not None and not self._review.done():
            return
        if self._has_news:
            self._has_news = False
            self._compare_with_neighbours(now)
        if now >= self._schedule.due_at:
            self._review = spawn(self._run_review())

    def _compare_with_neighbours(self, now: float) -> None:
        review = Review([local_readings.current(self._job), NodeReadings(series=self._neighbours.received)])
        open_kinds, had_recovered = self.warnings.state.open, self._has_recovered
        self._has_recovered = review.shows_recovery_from(NONFINITE)
        if review.new_kinds(open_kinds) or (NONFINITE in open_kinds and self._has_recovered and not had_recovered):
            self._want_review(now)

    def _want_review(self, now: float) -> None:
        members = self._job.state.members
        self._schedule.want(members.nodes_with_ranks, members.position, now)

    def add_to(self, report: NodeReport) -> NodeReport:
        """Return an answer to a routine roll call, with the warnings and the last few readings."""
        readings = local_readings.current(self._job, _IN_ROLL_CALL)
        warnings = tuple(self.warnings.state.latest.values())
        return replace(report, readings=readings if readings.series or readings.nonfinite else None, warned=warnings)

    def record_roll_call(self, answers: Mapping[str, NodeReport]) -> None:
        """Use a routine roll call to compare ranks that are not neighbours, and to bring all nodes up to date."""
        if not self._is_judged:
            return
        self._adopt([warning for report in answers.values() for warning in report.warned])
        state = self.warnings.state
        if behind := {key for key, report in answers.items() if report.readings and state.are_ahead_of(report.warned)}:
            self.warnings.announce(behind)
        theirs = (report.readings for report in answers.values() if report.readings)
        review = Review([local_readings.current(self._job, _IN_ROLL_CALL), *theirs])
        if review.new_kinds(state.open) or any(map(review.shows_recovery_from, state.open)):
            self._want_review(clock())

    def _adopt(self, warnings: list[CheckWarning]) -> bool:
        if has_changed := self.warnings.adopt(warnings):
            self._schedule.cancel()
            self._schedule.record_change(clock())
            self._has_news = True  # A fault of another kind may still need a review.
        return has_changed

    async def answer(self, request: wire.CheckRequest) -> object:
        """Return the answer to another node's request."""
        job = self._job
        if isinstance(request, wire.FetchHashes):
            return local_readings.hashes(job, request.rank, request.check, request.index)
        if isinstance(request, wire.FetchReadings):
            self._schedule.record_review(job.state.members.nodes_with_ranks, clock())
            self._has_news = True  # That node may fail before it has finished.
            return wire.ReadingsReport(await local_readings.fresh(job), tuple(self.warnings.state.latest.values()))
        if isinstance(request, wire.SendReadings):
            self._neighbours.receive(request.series)
            self._has_news = True
        else:
            self._adopt(list(request.warnings))
        return True

    async def _run_review(self) -> None:
        with may_fail("compare the ranks' readings"):
            self._schedule.record_review(self._job.state.members.nodes_with_ranks, clock())
            deadline, state = clock() + _PATIENCE_S, self.warnings.state
            while True:
                review, has_every_node = await self._gather()
                is_complete = has_every_node and all(map(review.is_complete, review.new_kinds(state.open)))
                if is_complete or clock() >= deadline or not self._is_judged:
                    break
                await asyncio.sleep(_ASK_AGAIN_S)
            parameters = await self._differing_parameters(review) if DIVERGED in review.new_kinds(state.open) else []
            if self._is_judged:
                self._act_on(review, parameters, has_every_node)

    async def _gather(self) -> tuple[Review, bool]:
        """Return a review of all readings that can be had, and whether every node of the job gave its own."""
        job, members = self._job, self._job.state.members

        def request(peer: wire.Member) -> wire.FetchReadings:
            return wire.FetchReadings(*job.request_header(peer, self._attempt))

        here, answers = await asyncio.gather(
            local_readings.fresh(job), roll_call.ask_all(job, request, wire.ReadingsReport, _CALL_S)
        )
        if self._is_judged:
            self._adopt([warning for answer in answers.values() for warning in answer.warnings])
        has_all = not job.state.incomplete and all(peer.id in answers for peer in members.present() if peer.ranks)
        return Review([here, *(answer.readings for answer in answers.values())]), has_all

    async def _differing_parameters(self, review: Review) -> list[str]:
        """Return the parameters that differ between two ranks in the first divergence, or none if that is unknown."""
        first = review.divergences[0].first
        fetches = (self._hashes(ranks[0], first.series.check, first.index) for ranks in first.alike[:2])
        one, other = await asyncio.gather(*fetches)
        return one.differing_from(other) if one and other else []

    async def _hashes(self, rank: int, check: str, index: int) -> Hashes | None:
        job = self._job
        if (found := local_readings.hashes(job, rank, check, index)) or (peer := member_of(job, rank)) is None:
            return found
        request = wire.FetchHashes(*job.request_header(peer, self._attempt), rank, check, index)
        return await job.mesh.call(peer.address, request, Hashes, _CALL_S)

    def _act_on(self, review: Review, parameters: list[str], has_every_node: bool) -> None:
        """Raise and resolve warnings. A node that did not answer may still have the fault, so it blocks the latter."""
        state, size, attempt = self.warnings.state, self._job.key.world_size, self._attempt.id.random_id
        over = [warning for kind, warning in state.open.items() if has_every_node and review.shows_recovery_from(kind)]
        new = review.new_kinds(state.open)
        raised = [review.warning(kind, state.next_serial(kind), attempt, size, parameters) for kind in new]
        if self._adopt([*(replace(warning, is_resolved=True) for warning in over), *raised]):
            self.warnings.announce()
