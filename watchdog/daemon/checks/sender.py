"""Sends this node's new readings to the nodes of its ranks' neighbours."""

import math

from watchdog.core.checks.neighbours import Neighbour, by_neighbour
from watchdog.core.checks.readings import Series
from watchdog.core.mesh.wire import Member, MemberState, SendReadings
from watchdog.daemon.base.tasks import clock, spawn
from watchdog.daemon.checks import local_readings, peers
from watchdog.daemon.job.job import Job

_LOOK_AGAIN_S = 0.5  # For the node of a rank that is on no known one.


class Sender:
    """Sends one attempt's readings. At most one call to each neighbour runs at a time."""

    def __init__(self, job: Job) -> None:
        self._job, self._attempt = job, job.current
        self._series: tuple[Series, ...] = ()
        self._next_ranks: dict[tuple[str, int], int] = {}  # By check and rank, if that next rank is on another node.
        self._due_at = math.inf
        self._neighbours: dict[str, Neighbour] = {}  # By member id.
        self._calling: set[str] = set()
        self._member_ids: dict[int, str] = {}  # By rank, so that a large job's member table is seldom searched.
        self._searched: tuple[int, set[int]] = (-1, set())  # The table's digest, and the ranks that it lacks.

    def record_change(self, series: tuple[Series, ...]) -> None:
        """Take all this node's series, of which some have new readings."""
        readings = {rank.assignment.rank: rank.hook.readings for rank in local_readings.ranks(self._job)}
        next_ranks = {(one.check, one.rank): readings[one.rank].next_rank(one.check) for one in series}
        self._next_ranks = {key: rank for key, rank in next_ranks.items() if rank not in self._attempt.assignments}
        self._series, self._due_at = series, -math.inf

    def tick(self, now: float) -> None:
        if now < self._due_at:
            return
        members = {rank: self._member_of(rank) for rank in dict.fromkeys(self._next_ranks.values())}
        self._due_at = now + _LOOK_AGAIN_S if None in members.values() else math.inf

        def next_member(series: Series) -> str | None:
            member = members.get(self._next_ranks.get((series.check, series.rank), -1))
            return member.id if member else None

        routes = by_neighbour(self._series, next_member)
        self._neighbours = {key: self._neighbours.get(key) or Neighbour() for key in routes}
        for member_id in (key for key in routes if key not in self._calling):
            neighbour, series = self._neighbours[member_id], routes[member_id]
            if now >= (send_at := neighbour.send_at(series, now)):
                self._calling.add(member_id)
                spawn(self._send(self._job.state.members.by_id[member_id], neighbour, neighbour.unsent(series)))
            else:
                self._due_at = min(self._due_at, send_at)

    def _member_of(self, rank: int) -> Member | None:
        members = self._job.state.members
        known = members.by_id.get(self._member_ids.get(rank, ""))
        if known and known.state is MemberState.ALIVE and known.running and peers.has_rank(known, rank):
            return known
        if self._searched[0] != members.digest:
            self._searched = (members.digest, set())
        if rank in self._searched[1] or (member := peers.member_of(self._job, rank)) is None:
            self._searched[1].add(rank)
            return None
        self._member_ids |= {other: member.id for other in self._next_ranks.values() if peers.has_rank(member, other)}
        return member

    async def _send(self, peer: Member, neighbour: Neighbour, series: list[Series]) -> None:
        job, began = self._job, clock()
        try:
            request = SendReadings(*job.request_header(peer, self._attempt), tuple(series))
            is_taken, is_refused = await peers.call(job, peer, request, bool)
        finally:
            self._calling.discard(peer.id)
            self._due_at = -math.inf
        if is_taken:
            neighbour.record_sent(series, began)
        else:
            neighbour.record_failure(is_refused, clock())
            self._member_ids.clear()  # Its daemon may have restarted, with another id.
