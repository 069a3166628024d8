"""One round, as the daemon of rank 0 leads it. `core/saves/agreement.py` decides what to order next."""

import asyncio
import math
from collections.abc import Container

from msgspec.structs import replace

from watchdog.common.save_protocol import Stage
from watchdog.core import fmt
from watchdog.core.mesh.attempts import LocalAttempt
from watchdog.core.mesh.wire import Echo, Member, OrderSave
from watchdog.core.saves import agreement
from watchdog.core.saves.orders import RankSave, SaveOrder, SaveResult
from watchdog.daemon.base.tasks import clock, map_concurrently
from watchdog.daemon.job import fan_out
from watchdog.daemon.job.job import Job
from watchdog.daemon.saves import local_ranks

_CALL_S = local_ranks.ANSWER_WITHIN_S + 0.7  # A node that does not answer in time is asked again.
_REST_S, _REST_S_PER_NODE = 0.02, 0.0002  # Before an order is repeated, so that refusals cause no busy loop.
_LAST_ORDER_TRIES = 3
_MAX_OPEN_CALLS = 256
_ORDER_WITH_NO_EFFECT = SaveOrder(1, Stage.CANCELLED)


class Round:
    """Sends orders, and keeps the answers to the latest."""

    def __init__(self, job: Job) -> None:
        self._job, self._attempt = job, job.current
        wait_s = agreement.longest_wait_s(job.limits, job.state.members.nodes_with_ranks)
        self.order = SaveOrder(1 + job.state.rng.getrandbits(55), wait_s=wait_s, timeout_s=job.limits.save)
        self._answers: dict[str, tuple[tuple[RankSave, ...], float]] = {}  # By member id, with when they were asked.
        self._stage_began = -math.inf

    @property
    def attempt(self) -> LocalAttempt:
        """The attempt that gets the orders. It never changes to one with new processes, even if this one is over."""
        if self._attempt.goes_on_in(self._job.current):
            self._attempt = self._job.current
        return self._attempt

    def begin(self, order: SaveOrder) -> None:
        """Move on to a new stage."""
        self.order, self._answers, self._stage_began = order, {}, clock()

    async def exchange(self) -> SaveOrder | SaveResult:
        """Send the order to every node that has yet to carry it out, and return what follows from the answers."""
        if self._answers:
            await asyncio.sleep(_REST_S + _REST_S_PER_NODE * len(self._answers))
        await self._send()
        return agreement.advance(self.order, self.ranks(), self._job.key.world_size, clock() - self._stage_began)

    def ranks(self) -> list[RankSave]:
        """Return each rank's latest answer. If two nodes answer for a rank, prefer a process that still trains."""
        now, size = clock(), self._job.key.world_size
        ranks = [replace(rank, age_s=now - at) for answer, at in self._answers.values() for rank in answer]
        ranks.sort(key=lambda rank: (not rank.has_ended, -rank.age_s))
        return list({rank.rank: rank for rank in ranks if 0 <= rank.rank < size}.values())

    async def end(self, result: SaveResult) -> None:
        """Send the result to the nodes. A rank whose node misses it waits, and then asks the store."""
        if self.order.stage is Stage.CHECK:
            return
        failed = Stage.FAILED if self.order.stage is Stage.SAVE else Stage.CANCELLED
        self.begin(replace(self.order, stage=failed if result.problem else Stage.CONFIRMED))
        for _ in range(_LAST_ORDER_TRIES):
            await self._send()

    async def _send(self) -> None:
        job, order, began, members = self._job, self.order, clock(), self._job.state.members
        # A call to a node that has been replaced would make every stage wait for its timeout.
        known = members.present() if members.rank_count >= job.key.world_size else members.by_id.values()
        peers = {member.id for member in known if member.ranks and not self._has_done(member)}

        def request(peer: Member) -> OrderSave:
            return OrderSave(*job.request_header(peer, self.attempt), order)

        async def obey_here() -> None:
            if self.attempt is job.current and not self._has_done(members.me):
                self._answers[job.state.member_id] = (await local_ranks.obey(job, order), clock())

        others, _ = await asyncio.gather(
            fan_out.ask_all(job, request, tuple[RankSave, ...], _CALL_S, only=peers), obey_here()
        )
        self._answers |= {member_id: (ranks, began) for member_id, ranks in others.items()}

    def _has_done(self, member: Member) -> bool:
        """Return whether all of a node's ranks have carried out the order. A new daemon finds them one by one."""
        ranks, _ = self._answers.get(member.id, ((), 0))
        has_all = len(ranks) >= max(1, sum(high - low + 1 for low, high in member.ranks))
        return has_all and all(agreement.has_done(self.order, rank) for rank in ranks)

    async def older_daemons(self) -> SaveResult | None:
        """Return the result if some daemons answer, but not to an order, because their release cannot save."""
        members = self._job.state.members.present()
        silent = {member.id for member in members if member.ranks and member.id not in self._answers}
        return await older_daemons(self._job, silent) if self.order.stage is Stage.CHECK else None


async def older_daemons(job: Job, member_ids: Container[str]) -> SaveResult | None:
    """Return the result if any of these members answers an older kind of request, but refuses one about a save.

    A refusal comes at once. A call that times out shows only that the network is losing packets.
    """

    def request(peer: Member) -> Echo:
        return Echo(*job.request_header(peer, job.current))

    async def refuses(peer: Member) -> bool:
        began, order = clock(), OrderSave(*job.request_header(peer, job.current), _ORDER_WITH_NO_EFFECT)
        answer = await job.mesh.call(peer.address, order, tuple[RankSave, ...], _CALL_S)
        return answer is None and clock() - began < _CALL_S / 2

    answered = await fan_out.ask_all(job, request, bool, _CALL_S, only=member_ids)
    peers = [member for member in job.state.members.present() if answered.get(member.id)]
    refusals = await map_concurrently(refuses, peers, _MAX_OPEN_CALLS)
    if nodes := sorted({peer.node for peer, refused in zip(peers, refusals, strict=True) if refused}):
        problem = f"the daemon on {fmt.names(nodes, 3)} is of a release that cannot save; upgrade and restart it"
        return SaveResult(problem, may_pass=True)  # It may only be starting.
    return None
