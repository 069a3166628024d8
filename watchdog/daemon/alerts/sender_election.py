"""Which of the nodes that have an alert sends it.

They stand in a line. Each waits for its turn and then claims the alert from all the others, which makes them wait
again. Whoever has sent it says so. A node that is lost says nothing, and the next one's turn comes.
"""

import asyncio
import contextlib
import math
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from watchdog.core.mesh.members import SenderOrder
from watchdog.core.mesh.wire import Address, LeaseRequest, Request
from watchdog.daemon.base.tasks import clock
from watchdog.daemon.net.mesh_transport import MeshTransport, caller

T = TypeVar("T")
LEASE_S = 4.0
_LONGEST_LEASE_S = 120
_TURN_S = 0.5
_ANSWER_S = 2.0
_ASKED_FIRST, _OPEN_CALLS = 8, 256
_REMEMBERED = 4096
_GO, _WAIT, _DONE, _STILL_OPEN = "go", "wait", "done", "open"


@dataclass(eq=False)
class Turn:
    keys: tuple[str, ...]  # The alert's, for each id that its incident and its target have had.
    line: SenderOrder
    since: float = field(default_factory=clock)
    claiming: bool = False
    holding: bool = False
    held_at: float = -math.inf
    gave_way_until: float = -math.inf
    yielded: int = 0
    askers: set[Address] = field(default_factory=set)  # Told to wait, and perhaps not in our line.
    woken: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def position(self) -> int:
        return self.line.position + self.yielded * (len(self.line.others) + 1)

    def give_way(self) -> None:
        """This node cannot reach the target, so it goes to the end of the line."""
        if self.line.others:
            self.holding, self.yielded, self.gave_way_until = False, self.yielded + 1, clock() + LEASE_S

    def lease_s(self, claimed_at: float) -> float:
        """It grows, or a service that is down would have every alert claimed again and again."""
        return min(max(LEASE_S, (claimed_at - self.since) / 4), _LONGEST_LEASE_S)


class SenderElection:
    def __init__(self, mesh: MeshTransport, is_still_open: Callable[[Sequence[str]], bool]) -> None:
        self.done: dict[str, None] = {}
        self.own: set[Turn] = set()
        self._mesh, self._is_still_open = mesh, is_still_open
        self._id = secrets.token_hex(8)
        self._claimed_at: dict[str, float] = {}  # By another node, perhaps before this one had the alert.

    def is_done(self, turn: Turn) -> bool:
        return any(key in self.done for key in turn.keys)

    def is_anothers(self, turn: Turn) -> bool:
        return not (turn.holding or turn.claiming) and self._last_claimed(turn) > turn.held_at

    def _last_claimed(self, turn: Turn) -> float:
        return max(self._claimed_at.get(key, -math.inf) for key in turn.keys)

    def note_done(self, keys: Iterable[str]) -> None:
        for key in keys:
            _remember(self.done, key, None)

    async def serve(self, claim: Request) -> str:
        assert isinstance(claim, LeaseRequest)
        if claim.sender == self._id:
            return _GO
        ours = [turn for turn in self.own if any(key in claim.keys for key in turn.keys)]
        if claim.done or any(key in self.done for key in claim.keys):
            self.note_done(claim.keys)
            for turn in ours:
                turn.woken.set()
            return _DONE
        if self._is_still_open(claim.keys):
            return _STILL_OPEN
        for turn in ours:
            ahead = turn.claiming and (turn.position, self._id) < (claim.position, claim.sender)
            if ahead or turn.holding:
                turn.askers.add((caller.get(), claim.port))
                return _WAIT
            turn.claiming = False
        self._note_claimed(claim.keys)
        return _GO

    def _note_claimed(self, keys: Iterable[str]) -> None:
        for key in keys:
            _remember(self._claimed_at, key, clock())

    async def take(self, turn: Turn) -> bool:
        """Returns once it is this node's to send, or with False once it need not be sent from here."""
        while not self.is_done(turn):
            if turn.holding:
                return True
            claimed_at = self._last_claimed(turn)
            free_at = max(turn.since, turn.gave_way_until, claimed_at + turn.lease_s(claimed_at))
            if (left_s := free_at + _TURN_S * math.log2(1 + turn.position) - clock()) > 0:
                await self.rest(turn, left_s)
            elif _STILL_OPEN in await self._claim(turn):
                return False  # The last node to see a warning end says so.
        return False

    async def rest(self, turn: Turn, seconds: float) -> None:
        turn.woken.clear()
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(turn.woken.wait(), seconds)

    async def _claim(self, turn: Turn) -> set[str | None]:
        turn.claiming, others = True, turn.line.others
        claim = LeaseRequest("", self._id, "", turn.keys, turn.position, self._mesh.address[1])
        # A latecomer learns from a few that it is too late, and spares the rest.
        answers = set((await self._ask(others[:_ASKED_FIRST], claim)).values())
        if answers.isdisjoint((_DONE, _STILL_OPEN)):
            answers.update((await self._ask(others[_ASKED_FIRST:], claim)).values())
        turn.holding, turn.claiming = turn.claiming and answers <= {_GO, None}, False
        if _DONE in answers:
            self.note_done(turn.keys)
        elif turn.holding:
            turn.held_at = clock()
        else:
            self._note_claimed(turn.keys)
        return answers

    async def tell_done(self, turn: Turn) -> None:
        news = LeaseRequest("", self._id, "", turn.keys, done=True)
        answers = await self._ask(list(dict.fromkeys((*turn.line.others, *turn.askers))), news)
        # Once more, since a sidecar that has left cannot be asked.
        await self._ask([address for address, answer in answers.items() if answer is None], news)

    async def _ask(self, addresses: Sequence[Address], claim: LeaseRequest) -> dict[Address, str | None]:
        waiting, answers = deque(addresses), {}

        async def work() -> None:
            while waiting:
                address = waiting.popleft()
                answers[address] = await self._mesh.call(address, claim, str, _ANSWER_S)

        await asyncio.gather(*(work() for _ in range(min(len(waiting), _OPEN_CALLS))))
        return answers


def _remember(memory: dict[str, T], key: str, value: T) -> None:
    memory[key] = value
    if len(memory) > _REMEMBERED:
        del memory[next(iter(memory))]
