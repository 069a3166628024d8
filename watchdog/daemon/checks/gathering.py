"""Gathers every node's readings for one review."""

import asyncio
from collections import Counter
from collections.abc import Container
from functools import partial

from watchdog.core.checks.comparisons import Comparison
from watchdog.core.checks.readings import Hashes
from watchdog.core.checks.review import Review
from watchdog.core.checks.review_plan import Reason, needed_for, nodes_behind
from watchdog.core.checks.warnings import CheckWarning
from watchdog.core.fmt import spans
from watchdog.core.mesh import wire
from watchdog.core.mesh.members import ranks_in
from watchdog.core.verdicts import DIVERGED, NONFINITE, SAME_DATA
from watchdog.daemon.base.tasks import clock, compute_for, map_concurrently
from watchdog.daemon.checks import local_readings, peers
from watchdog.daemon.job import fan_out
from watchdog.daemon.job.job import Job

_PATIENCE_S, _ASK_AGAIN_S = 3.0, 0.3  # For nodes that have not answered, or have yet to take the reading that differs.
_MAX_OPEN_CALLS = 512


async def report(job: Job, reasons: tuple[Reason, ...], warnings: tuple[CheckWarning, ...] = ()) -> wire.ReadingsReport:
    """Return this node's answer to a review."""
    is_late = not await local_readings.refresh(job)
    ranks = spans(rank.assignment.rank for rank in local_readings.ranks(job))
    return wire.ReadingsReport(needed_for(reasons, local_readings.current(job)), ranks, warnings, is_late)


def _evidence(review: Review, open_kinds: Container[str]) -> list[Comparison]:
    kinds = review.new_kinds(open_kinds)
    found = [divergence.first for divergence in review.divergences] if DIVERGED in kinds else []
    return found + ([same.comparison for same in review.same_data] if SAME_DATA in kinds else [])


class Gathering:
    """The answers to one review. Only the nodes that can improve it are asked a second time."""

    def __init__(self, job: Job, reasons: tuple[Reason, ...]) -> None:
        self._job, self._attempt, self._reasons = job, job.current, reasons
        self._answers: dict[str, wire.ReadingsReport] = {}  # By member id.
        self._refusers: dict[str, wire.Member] = {}  # Their daemons take no readings, so they have none to add.
        self._usable: dict[str, wire.ReadingsReport] = {}
        self.has_every_rank = False

    def _without_duplicates(self) -> dict[str, wire.ReadingsReport]:
        """Return the answers, less any two that speak for one rank. One of those has ranks of an earlier launch."""
        claims = Counter(rank for answer in self._answers.values() for rank in ranks_in(answer.ranks))
        if len(claims) == claims.total():
            return self._answers
        alone = (key for key, answer in self._answers.items() if all(claims[n] == 1 for n in ranks_in(answer.ranks)))
        return {key: self._answers[key] for key in alone}

    @property
    def warnings(self) -> list[CheckWarning]:
        """The warnings of the nodes that have other ones than this node."""
        return [warning for answer in self._usable.values() for warning in answer.warnings]

    async def run(self, open_kinds: Container[str]) -> Review:
        deadline, members = clock() + _PATIENCE_S, self._job.state.members
        await self._ask(None)
        while True:
            review, behind = await compute_for(self._job.key.world_size, partial(self._review, open_kinds))
            if review.first_nonfinite and NONFINITE not in open_kinds and not self._is_about(NONFINITE):
                # It began during this review, perhaps on a rank that had already answered.
                self._reasons, self._answers = (*self._reasons, Reason(NONFINITE, False)), {}
                return await self.run(open_kinds)
            has_every_rank = self.has_every_rank
            if (has_every_rank and not behind) or clock() >= deadline:
                return review
            await asyncio.sleep(_ASK_AGAIN_S)
            if not has_every_rank:
                behind |= {key for key, answer in self._answers.items() if answer.is_late or not answer.ranks}
                behind |= self._answers.keys() - self._usable.keys()
            silent = [peer for peer in members.present() if peer.ranks and peer.id not in self._answers]
            silent = [peer for peer in silent if peer.id not in self._refusers and not has_every_rank]
            await asyncio.gather(self._ask(behind), self._ask_again(silent))

    def _is_about(self, kind: str) -> bool:
        return any(reason.kind == kind for reason in self._reasons)

    def _review(self, open_kinds: Container[str]) -> tuple[Review, set[str]]:
        """Return what the answers so far show, and the ids of the nodes that could add to that."""
        self._usable = self._without_duplicates()
        parts = [answer.ranks for answer in self._usable.values() if not answer.is_late]
        parts += [peer.ranks for peer in self._refusers.values()]
        self.has_every_rank = len({rank for part in parts for rank in ranks_in(part)}) >= self._job.key.world_size
        nodes = {key: answer.readings for key, answer in self._usable.items()}
        review = Review(nodes.values(), is_of_whole_job=True)
        # Guessed copies count only with every rank's reading, so those too are worth waiting for.
        evidence = _evidence(review, open_kinds) or _evidence(Review(nodes.values()), open_kinds)
        return review, nodes_behind(evidence, nodes)

    def _request(self, peer: wire.Member) -> wire.FetchReadings:
        job = self._job
        return wire.FetchReadings(*job.request_header(peer, self._attempt), self._reasons, job.state.warnings_digest)

    async def _ask(self, only: Container[str] | None) -> None:
        job = self._job
        others = fan_out.ask_all(job, self._request, wire.ReadingsReport, peers.CALL_S, only=only)
        here, answers = await asyncio.gather(report(job, self._reasons), others)
        self._answers |= {job.state.member_id: here} | answers

    async def _ask_again(self, silent: list[wire.Member]) -> None:
        """Ask the nodes that gave no answer, and this time find out which of them refuse."""
        deadline = clock() + peers.CALL_S

        async def ask(peer: wire.Member) -> None:
            if clock() < deadline:
                answer, is_refused = await peers.call(self._job, peer, self._request(peer), wire.ReadingsReport)
                if answer is not None:
                    self._answers[peer.id] = answer
                elif is_refused:
                    self._refusers[peer.id] = peer

        await map_concurrently(ask, silent, _MAX_OPEN_CALLS)

    async def differing_parameters(self, review: Review) -> list[str]:
        """Return the parameters that differ between two ranks in the first divergence, or none if that is unknown."""
        first = review.divergences[0].first
        fetches = (self._hashes(ranks[0], first.series.check, first.index) for ranks in first.alike[:2])
        one, other = await asyncio.gather(*fetches)
        return one.differing_from(other) if one and other else []

    async def _hashes(self, rank: int, check: str, index: int) -> Hashes | None:
        job = self._job
        if (found := local_readings.hashes(job, rank, check, index)) or (peer := peers.member_of(job, rank)) is None:
            return found
        request = wire.FetchHashes(*job.request_header(peer, self._attempt), rank, check, index)
        fetch = partial(job.mesh.call, peer.address, request, Hashes, peers.CALL_S)
        return await fetch() or await fetch()  # No later review adds the names, so one lost call should not cost them.
