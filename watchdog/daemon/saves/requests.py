"""One job's requests for a save. The node of rank 0 merges them into rounds, and the other nodes pass theirs to it."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from watchdog.common.save_protocol import REASONS, Stage
from watchdog.core.mesh.attempts import LocalAttempt
from watchdog.core.mesh.members import overlap
from watchdog.core.mesh.wire import AskForSave
from watchdog.core.saves import agreement
from watchdog.core.saves.orders import SaveOrder, SaveResult
from watchdog.daemon.base.tasks import clock, may_fail, spawn, until
from watchdog.daemon.job.job import Job
from watchdog.daemon.saves import leader
from watchdog.daemon.saves.leader import Round

_TRIES = 3  # Rounds for one request, if their problems may pass.
_RETRY_S = 0.5
_ANSWER_WITHIN_S = 1.0  # The answer to a request waits this long for its result.
_ASK_S_PER_NODE = 0.004  # Every node may have the same request, as after a scheduler's SIGTERM, so ask less often.
_MANY_NODES = 64  # With more, answers do not wait, as that would take up all of the leader's connections.
_KEPT_S = 60  # A result is kept for whoever has yet to ask again.
_RANK_0 = ((0, 0),)
_ENDED = SaveResult("the job ended first")
_INTERNAL_ERROR = SaveResult("the daemon failed with an internal error; its log has the details")


@dataclass(eq=False)
class SaveRequest:
    """A request for a save, and its result once it has one."""

    reason: str
    stop: bool
    attempt: LocalAttempt
    deadline: float
    tries: int = 0
    result: SaveResult | None = None
    caution: str = ""  # Why its save may hold bad weights, and which is the last good one.


class SaveRequests:
    """The open and recent requests, by id. `on_result` is called once for each request."""

    def __init__(self, job: Job, on_result: Callable[[SaveRequest, SaveResult], None]) -> None:
        self._job, self._on_result = job, on_result
        self._by_id: dict[str, SaveRequest] = {}
        self._leading: asyncio.Task[None] | None = None

    @property
    def is_leader(self) -> bool:
        return 0 in self._job.current.assignments

    @property
    def open(self) -> list[SaveRequest]:
        return [request for request in self._by_id.values() if request.result is None]

    def add(self, reason: str, stop: bool, request_id: str = "") -> SaveRequest:
        """Make a request, unless one with this id is known, and return it."""
        job, request_id = self._job, request_id or self._job.state.new_id()
        if (request := self._by_id.get(request_id)) is None:
            # An interval's request waits for the next call, however long the steps are.
            deadline = math.inf if reason == "interval" else clock() + job.limits.save
            known = reason if reason in REASONS else "requested"
            request = self._by_id[request_id] = SaveRequest(known, stop, job.current, deadline)
            if not self.is_leader:
                spawn(self._pass_on(request_id, request))
            elif self._leading is None or self._leading.done():
                self._leading = spawn(self._lead())
        return request

    async def answer(self, asked: AskForSave) -> SaveResult | None:
        """Make or find a peer's request, and return its result, or say that it is pending."""
        if not self.is_leader:
            return None
        request = self.add(asked.reason, asked.stop, asked.id)
        if self._job.state.members.nodes_with_ranks <= _MANY_NODES:
            await until(lambda: request.result, _ANSWER_WITHIN_S, slowest_s=0.02)
        return request.result or SaveResult(is_pending=True)

    def finish(self, request: SaveRequest, result: SaveResult) -> None:
        if request.result is None:
            request.result = result
            asyncio.get_running_loop().call_later(_KEPT_S, self._forget, request)
            self._on_result(request, result)

    def _forget(self, request: SaveRequest) -> None:
        self._by_id = {request_id: other for request_id, other in self._by_id.items() if other is not request}

    def finish_if_ended(self, stop: SaveResult | None) -> None:
        """Finish the requests of an attempt that is over. `stop` is the save by which the current one has stopped."""
        current = self._job.current
        for request in self._of_current_attempt():
            if current.verdict is not None and not current.observed:
                self.finish(request, stop or _ENDED)

    def _of_current_attempt(self) -> list[SaveRequest]:
        """Finish the requests of earlier attempts, and return the rest."""
        for request in self.open:
            if request.attempt.goes_on_in(self._job.current):
                request.attempt = self._job.current
            else:
                self.finish(request, _ENDED)
        return self.open

    async def _lead(self) -> None:
        while self._of_current_attempt():
            served, result = self.open, _INTERNAL_ERROR
            with may_fail("lead a save"):
                served, result = await self._run_round(Round(self._job))
            for request in served:
                request.tries += 1
                if not result.may_pass or request.tries == _TRIES:
                    self.finish(request, result)
            await asyncio.sleep(_RETRY_S if result.may_pass else 0)

    async def _run_round(self, round_: Round) -> tuple[list[SaveRequest], SaveResult]:
        """Run a round, and return its result with the requests that it applies to."""
        round_.begin(round_.order)
        outcome = await self._agree(round_)
        served = self._open_for(round_)
        if isinstance(outcome, SaveOrder):
            outcome = await self._save(round_, outcome, served)
            # A later request may be meant for a later step. A stop leaves none, and an interval starts again.
            later = self._open_for(round_) if not outcome.problem else []
            served += [request for request in later if outcome.stopped or request.reason == "interval"]
        elif outcome.may_pass:
            outcome = await round_.older_daemons() or outcome
        await round_.end(outcome)
        return list(dict.fromkeys(served)), outcome

    def _open_for(self, round_: Round) -> list[SaveRequest]:
        """Return the open requests that a round may serve. Those of a later attempt wait for their own."""
        return self.open if round_.attempt is self._job.current else []

    async def _agree(self, round_: Round) -> SaveOrder | SaveResult:
        """Return the order to save, which is yet to be sent, or the result if the ranks cannot agree."""
        while True:
            outcome = await round_.exchange()
            self._finish_overdue(round_, self._open_for(round_))
            if not self._open_for(round_):
                return _ENDED
            if isinstance(outcome, SaveResult) or outcome.stage is Stage.SAVE:
                return outcome
            if outcome != round_.order:
                round_.begin(outcome)

    async def _save(self, round_: Round, order: SaveOrder, served: list[SaveRequest]) -> SaveResult:
        """Order the save for these requests, and wait until every rank has confirmed it or it has failed."""
        deciding = [request for request in served if request.stop] or served
        reason = min((request.reason for request in deciding), key=REASONS.index)
        round_.begin(replace(order, reason=reason, stop=deciding[0].stop))
        deadline = min(clock() + order.timeout_s, max(request.deadline for request in deciding))
        while not isinstance(outcome := await round_.exchange(), SaveResult):
            if clock() > deadline:
                return agreement.overdue(round_.order, round_.ranks())
            self._finish_overdue(round_, [request for request in self.open if request.deadline < deadline])
            if all(request.result for request in served):  # The attempt is over.
                return deciding[0].result or _ENDED
        return outcome

    def _finish_overdue(self, round_: Round, requests: list[SaveRequest]) -> None:
        if overdue := [request for request in requests if clock() > request.deadline]:
            result = agreement.overdue(round_.order, round_.ranks())
            for request in overdue:
                self.finish(request, result)

    async def _pass_on(self, request_id: str, request: SaveRequest) -> None:
        """Send a request to the node of rank 0, again and again, until it has a result."""
        job, members, heard_at = self._job, self._job.state.members, clock()
        patience_s = agreement.longest_wait_s(job.limits, members.nodes_with_ranks)
        while request.result is None:
            leaders = [member for member in members.present() if member.running and overlap(member.ranks, _RANK_0)]
            answer = None
            for peer in leaders[-1:]:
                asked = AskForSave(*job.request_header(peer, request.attempt), request_id, request.reason, request.stop)
                answer = await job.mesh.call(peer.address, asked, SaveResult, _ANSWER_WITHIN_S + 1)
            # Ranks that are saving can finish without the leader, so do not give up on them.
            if answer is not None or (job.state.is_saving and clock() < request.deadline):
                heard_at = clock()
            if answer is not None and not answer.is_pending:
                self.finish(request, answer)
            elif clock() - heard_at > patience_s:
                silent = SaveResult("no daemon answers for rank 0; check that one runs there, and can be reached")
                self.finish(request, await leader.older_daemons(job, {peer.id for peer in leaders}) or silent)
            await asyncio.sleep(0.05 + members.nodes_with_ranks * _ASK_S_PER_NODE)
