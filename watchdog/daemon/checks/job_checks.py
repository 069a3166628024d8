"""One attempt's checks on this node: comparing with neighbours, and reviewing the whole job if they differ."""

import asyncio
import copy
import math
import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial

from msgspec.structs import replace

from watchdog.core.checks.neighbours import ReceivedReadings
from watchdog.core.checks.outcomes import is_partial, outcome
from watchdog.core.checks.readings import NodeReadings
from watchdog.core.checks.review import Review
from watchdog.core.checks.review_plan import Reason, ReviewSchedule, positions_to_ask, sample_interval_s
from watchdog.core.checks.warnings import CheckWarning
from watchdog.core.mesh import wire
from watchdog.core.mesh.attempts import LocalAttempt
from watchdog.core.mesh.survey_plan import is_surveyed
from watchdog.core.verdicts import CHECK_KINDS, DIVERGED, SAME_DATA, Finding
from watchdog.core.view import NodeReport
from watchdog.daemon.base.tasks import clock, compute_for, may_fail, spawn
from watchdog.daemon.checks import gathering, local_readings, peers
from watchdog.daemon.checks.open_warnings import OpenWarnings
from watchdog.daemon.checks.sender import Sender
from watchdog.daemon.job.job import Job

_IN_ROLL_CALL = 2  # How many of each series' last readings a roll call carries: as many as show a recovery.
_REMEMBERED_DIGESTS = 16


class JobChecks:
    """Costs next to nothing for a job whose hooks send no readings."""

    def __init__(self, job: Job, condemn: Callable[[Finding, LocalAttempt], None]) -> None:
        self.warnings = OpenWarnings(job, condemn)
        self._job, self._attempt = job, job.current
        self._sender, self._received, self._schedule = Sender(job), ReceivedReadings(), ReviewSchedule()
        self._changes, self._here = 0, NodeReadings()
        self._has_news = False  # Something has changed since this node last compared with its neighbours.
        self._suspected: list[Reason] = []  # By that comparison.
        self._seen_kinds: set[str] = set()  # The faults that any such comparison has shown.
        self._sampled_at = -math.inf  # When a roll call from this node last brought readings.
        self._fetched: deque[int] = deque(maxlen=_REMEMBERED_DIGESTS)  # Peers with these digests have nothing new.
        self._review: asyncio.Task[None] | None = None
        self._fetch: asyncio.Task[None] | None = None
        job.state.warnings_digest, job.state.other_warnings = 0, None

    @property
    def _is_judged(self) -> bool:
        return self._job.current is self._attempt and self._attempt.verdict is None

    def tick(self, now: float) -> None:
        if not self._is_judged:
            return
        job = self._job
        if self._changes or any(rank.hook.readings.changes for rank in job.ranks.values()):
            self._read_own_ranks()
            self._sender.tick(now)
        if job.state.other_warnings is not None:
            self._start_fetch(*job.state.other_warnings)
        if self.warnings.state.latest:
            self.warnings.end_if_asked()
            self._schedule.want(() if job.state.incomplete else self._corrections(), now)
        if self._has_news:
            self._has_news = False
            self._compare_with_neighbours(now)
        if not self._schedule.is_idle and self._is_judged and (self._review is None or self._review.done()):
            self._start_review_if_due(now)

    def _read_own_ranks(self) -> None:
        if (changes := sum(rank.hook.readings.changes for rank in local_readings.ranks(self._job))) != self._changes:
            self._changes, self._here, self._has_news = changes, local_readings.current(self._job), True
            self._sender.record_change(self._here.series)

    def _compare_with_neighbours(self, now: float) -> None:
        review = Review([self._here, NodeReadings(series=self._received.series)])
        faults = {kind for kind, found in ((DIVERGED, review.divergences), (SAME_DATA, review.same_data)) if found}
        self._seen_kinds |= faults
        open_kinds = self.warnings.state.open
        earlier, self._suspected = self._suspected, self._reasons(review, open_kinds, self._seen_kinds - faults)
        self._schedule.withdraw(reason for reason in earlier if reason not in self._suspected)
        self._schedule.want(self._suspected, now)

    def _reasons(self, review: Review, open_kinds: Collection[str], gone: Iterable[str] = ()) -> list[Reason]:
        """Return the reasons that some nodes' readings give to review all. The faults in `gone` have ended there."""
        over = [kind for kind in open_kinds if kind in gone or review.shows_recovery_from(kind)]
        reasons = [Reason(kind, False) for kind in review.new_kinds(open_kinds)]
        return reasons + [Reason(kind, True) for kind in over if not self._job.state.incomplete]

    def _corrections(self) -> list[Reason]:
        return [Reason(kind, True) for kind, warning in self.warnings.state.open.items() if is_partial(warning)]

    def wants_sample(self, now: float) -> bool:
        """Return whether a roll call should carry readings, by which ranks that are not neighbours are compared."""
        nodes = self._job.state.members.nodes_with_ranks
        return now - self._sampled_at >= sample_interval_s(nodes) and (self.needs_samples or not is_surveyed(nodes))

    @property
    def needs_samples(self) -> bool:
        """Whether surveys are not enough. They cannot show that a divergence, or the same data, has ended."""
        return any(kind in self.warnings.state.open for kind in (DIVERGED, SAME_DATA))

    def suspect_same_data(self) -> None:
        """Plan a review, because a survey has found equal readings that should differ."""
        if self._is_judged:
            self._schedule.want(self._that_hold([Reason(SAME_DATA, False)]), clock())

    def last_readings(self) -> NodeReadings:
        return local_readings.current(self._job, _IN_ROLL_CALL)

    def add_to(self, report: NodeReport) -> NodeReport:
        """Return an answer to a roll call, with the last few readings."""
        readings = self.last_readings()
        return replace(report, readings=readings) if readings.series or readings.nonfinite else report

    async def record_roll_call(self, answers: Mapping[str, NodeReport]) -> None:
        if self._is_judged and (theirs := [report.readings for report in answers.values() if report.readings]):
            self._sampled_at = clock()
            readings, open_kinds = [self.last_readings(), *theirs], dict(self.warnings.state.open)
            reasons = await compute_for(self._job.key.world_size, lambda: self._reasons(Review(readings), open_kinds))
            self._schedule.want(self._that_hold(reasons), clock())

    async def answer(self, request: wire.CheckRequest) -> object:
        """Return the answer to another node's request."""
        job, now = self._job, clock()
        if isinstance(request, wire.FetchHashes):
            return local_readings.hashes(job, request.rank, request.check, request.index)
        if isinstance(request, wire.FetchWarnings):
            return self._shared_warnings()
        if isinstance(request, wire.FetchReadings):
            self._record_review(self._that_hold(request.reasons), now)
            is_alike = request.warnings_digest == job.state.warnings_digest
            return await gathering.report(job, request.reasons, () if is_alike else self._shared_warnings())
        if isinstance(request, wire.SendReadings):
            self._received.add(request.series)
            self._has_news = True
        elif isinstance(request, wire.AskForReview):
            if not local_readings.ranks(job):
                return False
            self._schedule.want(self._that_hold(request.reasons), now)
        else:
            self._adopt(request.warnings)
            return True
        self.tick(now)
        return True

    def _that_hold(self, reasons: Iterable[Reason]) -> list[Reason]:
        """Return those of a peer's reasons that fit this node's warnings."""
        open_kinds = self.warnings.state.open
        return [one for one in reasons if one.kind in CHECK_KINDS and one.is_open == (one.kind in open_kinds)]

    def _shared_warnings(self) -> tuple[CheckWarning, ...]:
        """Return the warnings, unless they may be those of an earlier launch, whose ranks are left over here."""
        return tuple(self.warnings.state.latest.values()) if local_readings.ranks(self._job) else ()

    def _adopt(self, warnings: Iterable[CheckWarning]) -> bool:
        state, before = self.warnings.state, dict(self.warnings.state.latest)
        if not (self._is_judged and self.warnings.adopt(warnings)):
            return False
        changed = [kind for kind, warning in state.latest.items() if warning != before.get(kind)]
        self._schedule.record_change(changed)
        self._seen_kinds -= {kind for kind in changed if kind not in state.open}
        self._has_news = True  # A fault of another kind may still need a review.
        if self._job.current is self._attempt:
            versions = sorted((kind, warning.version) for kind, warning in state.latest.items())
            self._job.state.warnings_digest = zlib.crc32(ascii(versions).encode()) or 1
        return True

    def _start_fetch(self, peer: wire.Member, digest: int) -> None:
        """Fetch the warnings of a peer whose gossip shows other ones. So they reach a node that missed them."""
        job = self._job
        job.state.other_warnings = None

        async def fetch() -> None:
            request = wire.FetchWarnings(*job.request_header(peer, self._attempt))
            if warnings := await job.mesh.call(peer.address, request, tuple[CheckWarning, ...], peers.CALL_S):
                self._fetched.append(digest)
                self._adopt(warnings)

        is_new = digest != job.state.warnings_digest and digest not in self._fetched
        if is_new and (self._fetch is None or self._fetch.done()):
            self._fetch = spawn(fetch())

    def _start_review_if_due(self, now: float) -> None:
        members = self._job.state.members
        if not local_readings.ranks(self._job):
            return
        if reasons := self._schedule.due(members.nodes_with_ranks, members.position, now):
            self._review = spawn(self._run_review(reasons))
        elif reasons := self._schedule.take_requests(now):
            spawn(self._ask_for_review(reasons))

    def _record_review(self, reasons: Iterable[Reason], now: float) -> None:
        self._schedule.record_review(list(reasons), self._job.state.members.nodes_with_ranks, now)
        self._has_news = True  # So that another is planned, in case this one is cut short.

    async def _ask_for_review(self, reasons: tuple[Reason, ...]) -> None:
        job, earlier = self._job, peers.in_order(self._job)
        for peer in (earlier[position] for position in positions_to_ask(len(earlier))):
            request = wire.AskForReview(*job.request_header(peer, self._attempt), reasons)
            if await job.mesh.call(peer.address, request, bool, peers.CALL_S):
                return

    async def _run_review(self, reasons: tuple[Reason, ...]) -> None:
        """Gather every rank's readings, and raise, correct or resolve the warnings."""
        with may_fail("compare the ranks' readings"):
            job, state = self._job, self.warnings.state
            # Any review of all ranks corrects the partial warnings in `known`, so it must fetch their readings too.
            reasons = tuple(dict.fromkeys([*reasons, *self._corrections()]))
            self._record_review(reasons, clock())
            known, answers = dict(state.latest), gathering.Gathering(job, reasons)
            settled = {kind for kind, warning in state.open.items() if not is_partial(warning)}
            review = await answers.run(settled)
            is_wanted = DIVERGED in review.new_kinds(settled)
            parameters = await answers.differing_parameters(review) if is_wanted else []
            self._adopt(answers.warnings)
            # If the warnings have changed meanwhile, that may have been for later readings than these.
            if known == state.latest:
                attempt, size = self._attempt.id.random_id, job.key.world_size
                facts = (review, copy.deepcopy(state), attempt, size, parameters, answers.has_every_rank)
                changes = await compute_for(size, partial(outcome, *facts))
                if known == state.latest and self._adopt(changes):
                    self.warnings.announce()
