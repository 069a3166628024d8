"""Runs the work for metrics, status and other views so that it does not delay the judging of jobs.

Work that can be divided stays on the event loop, and calls `give_way` between its pieces. The rest goes to one thread.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

from watchdog.daemon.base.tasks import FEW_RANKS, REST_PER_WORK, clock, compute, spawn

T = TypeVar("T")
_TURN_S = 0.004  # All views together keep the loop no longer than this and one piece of work.
# Between two turns. Without it, each of the dozens of passes of the loop that end a job would wait for a turn.
_PAUSE_S = 0.002


@dataclass
class _Queues:
    """The views that wait for one event loop's next turn, or for the thread."""

    for_turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    for_thread: asyncio.Lock = field(default_factory=asyncio.Lock)
    turn_ends_at: float = 0


_queues: WeakKeyDictionary[asyncio.AbstractEventLoop, _Queues] = WeakKeyDictionary()


def _own_queues() -> _Queues:
    loop = asyncio.get_running_loop()
    return _queues.get(loop) or _queues.setdefault(loop, _Queues())


async def give_way() -> None:
    """Return at once if the views' turn on the event loop lasts, and otherwise wait for the next."""
    queues = _own_queues()
    if clock() >= queues.turn_ends_at:
        async with queues.for_turn:
            if clock() >= queues.turn_ends_at:
                await asyncio.sleep(_PAUSE_S)
                queues.turn_ends_at = clock() + _TURN_S


async def compute_in_order(call: Callable[[], T]) -> T:
    """Like `compute`, but run one call at a time. The judge calls `compute` itself, and so never waits for these."""
    async with _own_queues().for_thread:
        return await compute(call)


async def compute_in_order_for(ranks: int, call: Callable[[], T]) -> T:
    """Like `compute_in_order`, but make the call on the event loop if it reads the reports of only a few ranks."""
    if ranks > FEW_RANKS:
        return await compute_in_order(call)
    await give_way()
    return call()


class SharedCall(Generic[T]):
    """Makes one call at a time, with a rest after each. All who ask meanwhile share the next, so no queue grows."""

    def __init__(self, call: Callable[[], Awaitable[T]], shortest_rest_s: float = 0, longest_rest_s: float = 1) -> None:
        self._call, self._shortest_rest_s, self._longest_rest_s = call, shortest_rest_s, longest_rest_s
        self._next: asyncio.Task[T] | None = None
        self._calling = asyncio.Lock()
        self._rests_until = 0.0

    def start(self) -> asyncio.Task[T]:
        """Return the task of a call that has not yet begun."""
        self._next = self._next or spawn(self._run())
        return self._next

    async def result(self) -> T:
        return await asyncio.shield(self.start())

    async def _run(self) -> T:
        async with self._calling:
            await asyncio.sleep(self._rests_until - clock())
            self._next, began_cpu_s = None, time.process_time()
            try:
                return await self._call()
            finally:
                rest_s = min((time.process_time() - began_cpu_s) * REST_PER_WORK, self._longest_rest_s)
                self._rests_until = clock() + max(rest_s, self._shortest_rest_s)
