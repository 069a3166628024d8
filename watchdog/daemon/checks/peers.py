"""Finds the other nodes that the checks need, and calls them."""

import asyncio
import contextlib
from typing import TypeVar

from watchdog.core.mesh.members import overlap
from watchdog.core.mesh.wire import Member, MemberState, Refused, Request
from watchdog.daemon.job.job import Job

T = TypeVar("T")
CALL_S = 2.0


def has_rank(member: Member, rank: int) -> bool:
    return overlap(member.ranks, ((rank, rank),))


def member_of(job: Job, rank: int) -> Member | None:
    """Return the other node that runs this rank, if it is known. Of several, prefer a live one, then the newest."""
    members = reversed(job.state.members.present())
    having = [member for member in members for low, high in member.ranks if low <= rank <= high]
    return min(having, key=lambda member: (not member.running, member.state), default=None)


def in_order(job: Job) -> list[Member]:
    """Return the nodes with ranks that come before this one in the order of ids."""
    members = job.state.members
    earlier = (member for member in members.present() if member.ranks and member.id < members.me.id)
    return sorted(earlier, key=lambda member: (member.state is not MemberState.ALIVE, member.id))


async def call(job: Job, peer: Member, request: Request, kind: type[T]) -> tuple[T | None, bool]:
    """Return a node's answer or None, and whether it refused the request, as a daemon of an earlier release does."""

    async def exchange() -> tuple[T | None, bool]:
        try:
            return await job.mesh.exchange(peer.address, request, kind), False
        except Refused:
            return None, True

    with contextlib.suppress(OSError, EOFError, asyncio.TimeoutError):
        return await asyncio.wait_for(exchange(), CALL_S)
    return None, False
