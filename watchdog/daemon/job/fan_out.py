"""Sends one request to many members and gathers their answers: directly in a small job, and through relays in a large.

A relay only saves the caller work. If a branch brings nothing new for a while, the node above it divides the rest of
that branch again, and in the end asks directly. So no member counts as silent unless the caller itself has tried it.
"""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Container, Coroutine, Sequence
from typing import Any, Generic, TypeVar, cast

from watchdog.core.mesh import packets, tree
from watchdog.core.mesh.wire import Member, MemberState, PackedAnswers, Refused, Relay, Relayable, RelayReply, Request
from watchdog.daemon.base.tasks import clock, spawn
from watchdog.daemon.job.job import Job

T = TypeVar("T")
HOLD_S = 0.4  # The longest that a relay holds a request while it has nothing new to reply.
_MAX_ASKED_DIRECTLY = 192  # At once. Each has up to `_MAX_OPEN_TRIES` connections open.
_MAX_OPEN_TRIES = 3
_STARTED_PER_PASS = 8  # Of the event loop. Calls that begin together take each later step together, which holds it.
_OVERLAP = 0.42  # Tries begin this share of a timeout apart: just longer than a roll call waits for a frozen rank.
_MAX_LOST_CALLED = 64
_EXTRA_S_PER_NODE = 0.0018  # Added to the deadline for each node, in case the caller has to ask them all itself.
_HOP_S = 0.3  # For a relay to pass a request down and the answers up, on top of the time that an answer may take.
_RELAY_CALL_S = 5.0  # A reply of many segments takes seconds if packets are lost.


async def keep_asking(
    job: Job, peer: Member, request: Request, kind: type[T], timeout_s: float, every_s: float, deadline: float
) -> tuple[T | None, bool]:
    """Return a member's answer or None, and whether it refused the request or had no answer to give.

    While gossip shows the member alive, a new try begins `every_s`, even if earlier ones are still open. On a lossy
    network that is faster than TCP, which waits twice as long after each lost segment.
    """
    tries: dict[asyncio.Future[T | None], float] = {}  # With the time before which a failure is not a timeout.
    try_at, is_first = clock(), True
    try:
        while True:
            now = clock()
            may_try = deadline - now > every_s / 4 and (is_first or peer.id not in job.state.members.not_alive_since)
            if may_try and (now >= try_at or not tries) and len(tries) < _MAX_OPEN_TRIES:
                limit_s, try_at, is_first = min(timeout_s, deadline - now), now + every_s, False
                tries[asyncio.ensure_future(job.mesh.call(peer.address, request, kind, limit_s))] = now + limit_s / 2
            if not tries:
                return None, False
            wait_s = try_at - now if may_try and try_at > now else None
            done, _ = await asyncio.wait(tries, timeout=wait_s, return_when=asyncio.FIRST_COMPLETED)
            for ended in [one for one in tries if one in done]:
                if (answer := ended.result()) is not None or clock() < tries.pop(ended):
                    return answer, answer is None
    finally:
        for one in tries:
            one.cancel()


class FanOut(ABC, Generic[T]):
    """One node's part in taking a request to many members. The caller and its relays differ in what they keep."""

    def __init__(
        self, job: Job, request: Callable[[Member], Request], kind: type[T], timeout_s: float, retry_for_s: float
    ) -> None:
        self._job, self._request, self._kind = job, request, kind
        self._timeout_s, self._retry_for_s = timeout_s, retry_for_s
        self._open: dict[str, Member] = {}  # By id: the members that have neither answered nor been given up.
        self._failed_relays: set[str] = set()
        self._queue: deque[Member] = deque()  # Those that wait to be asked directly.
        self._workers = 0
        self._starting = asyncio.Semaphore(_STARTED_PER_PASS)
        self._tasks: list[asyncio.Task[None]] = []
        self._deadline = clock()
        self._settled = asyncio.Event()

    @abstractmethod
    def _keep_answer(self, peer: Member, answer: T | None) -> None:
        """Take the answer of a member that was asked directly, or None if it refused."""

    @abstractmethod
    def _keep_packed(self, packed: PackedAnswers, new: list[Member]) -> None:
        """Take answers that a relay has passed up. `new` are those of their members that had not yet answered."""

    async def _run(self, members: Sequence[Member], limit_s: float) -> None:
        """Ask the members, and return once each has answered or has been given up, or after `limit_s`."""
        self._open, self._deadline = {member.id: member for member in members}, clock() + limit_s
        try:
            if members:
                self._ask(members)
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._settled.wait(), limit_s + _HOP_S)
        finally:
            for task in self._tasks:
                task.cancel()

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.append(task := spawn(work))
        return task

    async def _wait_for_turn(self) -> None:
        async with self._starting:
            await asyncio.sleep(0)

    def _check_settled(self) -> None:
        if not self._open:
            self._settled.set()

    def _ask(self, members: Sequence[Member]) -> None:
        branches, direct = tree.split(members, tree.FANOUT, self._failed_relays)
        for branch in branches:
            self._start(self._ask_branch(branch))
        self._ask_directly(direct)

    def _ask_directly(self, members: Sequence[Member]) -> None:
        self._queue.extend(members)
        for _ in range(min(len(members), _MAX_ASKED_DIRECTLY - self._workers)):
            self._workers += 1
            self._start(self._work())

    async def _work(self) -> None:
        timeout_s = self._timeout_s
        every_s = timeout_s * _OVERLAP if self._retry_for_s else timeout_s
        while self._queue:
            if (peer := self._queue.popleft()).id in self._open:
                await self._wait_for_turn()
                deadline = min(self._deadline, clock() + max(timeout_s, self._retry_for_s))
                asking = keep_asking(self._job, peer, self._request(peer), self._kind, timeout_s, every_s, deadline)
                answer, is_refused = await asking
                if self._open.pop(peer.id, None) is not None and (answer is not None or is_refused):
                    self._keep_answer(peer, answer)
                self._check_settled()
        self._workers -= 1

    async def _ask_branch(self, branch: tree.Branch) -> None:
        """Leave a branch to its relay while that brings answers. Then ask the rest, but go on listening to it."""
        following = self._start(self._follow(branch))
        left, patience_s = branch.members, self._timeout_s + _HOP_S
        while True:
            await asyncio.wait([following], timeout=patience_s)
            before, left = len(left), [member for member in left if member.id in self._open]
            if following.done() or len(left) == before or len(left) <= tree.FANOUT:
                break
            patience_s = 2 * (self._timeout_s + _HOP_S)  # It is alive, and may be replacing a relay of its own.
        self._failed_relays.add(branch.relay.id)
        self._ask(left)

    async def _follow(self, branch: tree.Branch) -> None:
        """Send a relay its part of the work, and fetch its answers as they come."""
        await self._wait_for_turn()
        job, relay, member_ids = self._job, branch.relay, tuple(member.id for member in branch.members)
        header, inner = (relay.id, job.state.member_id, ""), cast(Relayable, self._request(relay))
        times = (self._timeout_s, self._retry_for_s, max(self._deadline - clock(), 0))
        request = Relay(*header, job.state.new_id(), inner, member_ids, *times)
        while any(member_id in self._open for member_id in member_ids):
            reply, _ = await keep_asking(job, relay, request, RelayReply, _RELAY_CALL_S, 1.5 * HOLD_S, self._deadline)
            if reply is None:
                return
            for packed in reply.answers:
                if new := [self._open.pop(key) for key in packed.members if key in self._open]:
                    self._keep_packed(packed, new)
            self._check_settled()
            if reply.is_last:
                return
            request = Relay(*header, request.id, fetched=request.fetched + len(reply.answers))


class _Caller(FanOut[T]):
    """The node that wants the answers. It alone decodes them, a few at a time."""

    async def gather(self, members: Sequence[Member], limit_s: float, shrink: Callable[[T], T]) -> dict[str, T]:
        self._shrink = shrink if len(members) > tree.FANOUT else lambda answer: answer
        self._answers: dict[str, T] = {}
        self._packed: deque[tuple[PackedAnswers, list[Member]]] = deque()
        await self._run(members, limit_s)
        await self._decode()
        return self._answers

    def _check_settled(self) -> None:
        if not self._packed:
            super()._check_settled()

    def _keep_answer(self, peer: Member, answer: T | None) -> None:
        if answer is not None:
            self._answers[peer.id] = self._shrink(answer)

    def _keep_packed(self, packed: PackedAnswers, new: list[Member]) -> None:
        self._packed.append((packed, new))
        if len(self._packed) == 1:
            self._start(self._decode())

    async def _decode(self) -> None:
        while self._packed:
            packed, new = self._packed[0]
            with contextlib.suppress(Refused):
                answers = dict(zip(packed.members, packets.unpack(packed.data, self._kind), strict=False))
                found = ((peer.id, answers.get(peer.id)) for peer in new)
                self._answers |= {key: self._shrink(answer) for key, answer in found if answer is not None}
            # A member that refused a relay may know the attempt by another id, or the relay may have been at fault.
            if (refused := [peer for peer in new if peer.id not in self._answers]) and clock() < self._deadline:
                self._open |= {peer.id: peer for peer in refused}
                self._ask_directly(refused)
            await asyncio.sleep(0)
            self._packed.popleft()
        self._check_settled()


async def ask_all(
    job: Job,
    request: Callable[[Member], Relayable],
    kind: type[T],
    timeout_s: float,
    retry_for_s: float = 0,
    only: Container[str] | None = None,
    shrink: Callable[[T], T] = lambda answer: answer,
) -> dict[str, T]:
    """Send a request to every member, or to those in `only`, and return the answers by member id.

    The requests must differ only in their header. A member that is asked directly gets `timeout_s`, or is asked again
    for `retry_for_s` while gossip shows it alive. A member may get the request more than once. If there are many
    members, `shrink` is applied to each answer as soon as it is decoded.
    """
    table = job.state.members
    absent = (table.by_id[member_id] for member_id in table.absent_ids())
    lost = [member for member in absent if member.state is MemberState.LOST and member.ranks]
    members = [member for member in table.in_order() if member.present] + lost[:_MAX_LOST_CALLED]
    members = members if only is None else [member for member in members if member.id in only]
    limit_s = max(timeout_s + len(members) * _EXTRA_S_PER_NODE, retry_for_s)
    limit_s += (tree.levels(len(members), tree.FANOUT) - 1) * 3 * (timeout_s + _HOP_S)  # To replace relays.
    return await _Caller(job, request, kind, timeout_s, retry_for_s).gather(members, limit_s, shrink)
