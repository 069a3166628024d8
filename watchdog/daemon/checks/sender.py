"""Sends this node's new readings to the nodes of its ranks' neighbours."""

import asyncio
import math

from watchdog.core.checks.neighbours import NeighbourReadings
from watchdog.core.checks.readings import Series
from watchdog.core.mesh.wire import Member, SendReadings
from watchdog.daemon.base.tasks import clock, spawn
from watchdog.daemon.checks import local_readings
from watchdog.daemon.job.job import Job

_CALL_S = 2.0
_RETRY_S = (0.5, 600.0)  # The shortest and longest wait after a failure. A daemon of an earlier release always refuses.


def member_of(job: Job, rank: int) -> Member | None:
    """Return the other node that runs this rank, if it is known."""
    members = job.state.members.present()
    having = (member for member in members if any(low <= rank <= high for low, high in member.ranks))
    return max(having, key=lambda member: member.running, default=None)


class Sender:
    """Sends one attempt's readings. At most one round of calls runs at a time."""

    def __init__(self, job: Job, neighbours: NeighbourReadings) -> None:
        self._job, self._neighbours = job, neighbours
        self._due_at = math.inf
        self._task: asyncio.Task[None] | None = None
        self._members: dict[int, Member | None] = {}  # By rank. It holds while the member table's digest does.
        self._digest = -1
        self._retries: dict[str, tuple[float, float]] = {}  # By member id: when to try again, and the last wait.

    def record_change(self, series: tuple[Series, ...], now: float) -> None:
        if series and self._job.key.world_size > len(self._job.current.assignments):
            self._due_at = min(self._due_at, self._neighbours.send_at(series, now))

    def tick(self, now: float) -> None:
        if now >= self._due_at and (self._task is None or self._task.done()):
            self._due_at = math.inf
            self._task = spawn(self._send_all())

    async def _send_all(self) -> None:
        job = self._job
        readings = {rank.assignment.rank: rank.hook.readings for rank in job.ranks_of(job.current)}
        if self._digest != job.state.members.digest:
            self._members, self._digest = {}, job.state.members.digest

        def next_member(series: Series) -> str | None:
            if (rank := readings[series.rank].next_rank(series.check)) in readings:
                return None
            if rank not in self._members:
                self._members[rank] = member_of(job, rank)
            if (member := self._members[rank]) is None:  # Its node may not have joined yet.
                self._due_at = min(self._due_at, clock() + 1)
                return None
            return member.id

        unsent = self._neighbours.unsent(local_readings.current(job).series, next_member)
        await asyncio.gather(*(self._send(member_id, series) for member_id, series in unsent.items()))

    async def _send(self, member_id: str, series: list[Series]) -> None:
        job = self._job
        retry_at, wait_s = self._retries.get(member_id, (-math.inf, 0))
        if clock() >= retry_at and (peer := job.state.members.by_id.get(member_id)) is not None:
            request = SendReadings(*job.request_header(peer, job.current), tuple(series))
            if await job.mesh.call(peer.address, request, bool, _CALL_S):
                self._neighbours.record_sent(member_id, series, clock())
                self._retries.pop(member_id, None)
                return
            wait_s = min(max(2 * wait_s, _RETRY_S[0]), _RETRY_S[1])
            retry_at = clock() + wait_s
            self._retries[member_id] = (retry_at, wait_s)
        self._due_at = min(self._due_at, max(retry_at, clock() + _RETRY_S[0]))
