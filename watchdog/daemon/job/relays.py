"""This node as a relay: it asks some members for another node, and keeps their answers until that node fetches them.

The answers are passed up as they came, so their ages still count from the moment at which each report was made.
"""

import asyncio
from collections.abc import Awaitable, Callable

import msgspec
from msgspec.structs import replace

from watchdog.core.mesh import packets
from watchdog.core.mesh.wire import Member, PackedAnswers, Relay, Relayable, RelayReply, Request
from watchdog.daemon.base.tasks import clock, may_fail, spawn, until
from watchdog.daemon.job.fan_out import HOLD_S, FanOut
from watchdog.daemon.job.job import Job

_MAX_RELAYS = 64  # At once, for one job.
_GATHER_S = 0.2  # A reply waits this long for further answers, so that one is enough if every member is prompt.
_KEEP_S = 5.0  # After the last answer, in case the reply that held it was lost.
_PACKED_BYTES = 256 << 10  # Before compression. The caller decodes this much without a pause, in a few milliseconds.
_REPLY_BYTES = 512 << 10
_NO_ANSWER = msgspec.Raw(msgspec.msgpack.encode(None))
AnswerHere = Callable[[Request], Awaitable[object]]


class _Relaying(FanOut[msgspec.Raw]):
    """One request that this node relays."""

    def __init__(self, job: Job, order: Relay, request: Relayable) -> None:
        super().__init__(job, lambda peer: replace(request, to=peer.id), msgspec.Raw, order.timeout_s, order.retry_s)
        self._answers: list[tuple[str, msgspec.Raw]] = []  # Those that are not packed yet.
        self._packed: list[PackedAnswers] = []
        self._is_done = False

    async def run(self, order: Relay, answer_here: AnswerHere) -> None:
        """Ask the members. Only those in this node's own table are dialled, at the addresses that it has for them."""
        table = self._job.state.members

        async def ask_here() -> None:
            with may_fail("answer a request that this node relays"):
                answer = await answer_here(self._request(table.me))
                self._keep_answer(table.me, msgspec.Raw(msgspec.msgpack.encode(answer)))

        members = [member for key in dict.fromkeys(order.members) if (member := table.by_id.get(key)) is not None]
        await asyncio.gather(ask_here(), self._run(members, order.left_s))
        self._is_done = True

    def _keep_answer(self, peer: Member, answer: msgspec.Raw | None) -> None:
        self._answers.append((peer.id, _NO_ANSWER if answer is None else answer))
        if sum(len(raw) for _, raw in self._answers) >= _PACKED_BYTES:
            self._pack()

    def _keep_packed(self, packed: PackedAnswers, new: list[Member]) -> None:
        self._packed.append(packed)

    def _pack(self) -> None:
        if self._answers:
            member_ids, answers = zip(*self._answers, strict=True)
            self._packed.append(PackedAnswers(member_ids, packets.pack(answers)))
            self._answers = []

    async def reply(self, fetched: int) -> RelayReply:
        """Return the answers that follow the first `fetched` packs. Wait a little for some."""
        gathered_at = clock() + _GATHER_S

        def is_ready() -> bool:
            return self._is_done or (clock() >= gathered_at and bool(self._answers or len(self._packed) > fetched))

        await until(is_ready, HOLD_S, slowest_s=0.02)
        self._pack()
        end, size = fetched, 0
        while end < len(self._packed) and size < _REPLY_BYTES:
            end, size = end + 1, size + len(self._packed[end].data)
        return RelayReply(tuple(self._packed[fetched:end]), self._is_done and end >= len(self._packed))


class Relays:
    """The requests that this node is relaying for one job."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._running: dict[tuple[str, str], _Relaying] = {}  # By the sender's id and the request's.

    async def answer(self, order: Relay, answer_here: AnswerHere) -> RelayReply | None:
        """Begin to relay a request unless that has begun already, and return the next answers."""
        key = (order.sender, order.id)
        if key not in self._running and order.request is not None and len(self._running) < _MAX_RELAYS:
            self._running[key] = _Relaying(self._job, order, order.request)
            spawn(self._run(key, order, answer_here))
        return await self._running[key].reply(order.fetched) if key in self._running else None

    async def _run(self, key: tuple[str, str], order: Relay, answer_here: AnswerHere) -> None:
        try:
            await self._running[key].run(order, answer_here)
            await asyncio.sleep(_KEEP_S)
        finally:
            del self._running[key]
