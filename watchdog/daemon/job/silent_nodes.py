"""Finding out what has become of a node whose daemon is silent, and of its ranks."""

import asyncio
import math
from collections.abc import Iterable

from msgspec.structs import replace

from watchdog.core.mesh.wire import Echo, Member, MemberState
from watchdog.core.view import NodeCheck
from watchdog.daemon.base.tasks import clock, log_failure
from watchdog.daemon.job.job import Job
from watchdog.daemon.ranks import peer_ranks

_MAX_NODES_ASKED, _FIRST_TRIES, _LATER_TRIES = 8, 10, 3
_TIMEOUT_S = 1.0


def _cards(job: Job, members: Iterable[str]) -> list[Member]:
    cards = (job.state.members.by_id.get(member) for member in members)
    return [card for card in cards if card is not None and card.ranks and card.state is not MemberState.LEFT]


async def ask_kernels(job: Job) -> None:
    """Connect to the latest nodes to fall silent, many times at first, so that lost packets hide no live kernel."""
    doubted_at, now, cards = job.state.members.doubted_at, clock(), []
    for card in _cards(job, reversed(doubted_at))[:_MAX_NODES_ASKED]:
        has_answered = job.mesh.contacts.check(card.id, card.address, now).answered_s < now - doubted_at[card.id]
        cards += [card] * (_LATER_TRIES if has_answered else _FIRST_TRIES)
    await asyncio.gather(
        *(job.mesh.call(c.address, Echo(c.id, job.state.member_id, ""), bool, _TIMEOUT_S) for c in cards)
    )


def check(job: Job, members: Iterable[str]) -> tuple[NodeCheck, ...]:
    """Return what this node knows of each of these members, without asking anybody."""
    cards, now = _cards(job, members), clock()
    checks = [job.mesh.contacts.check(card.id, card.address, now) for card in cards]
    try:
        connections = peer_ranks.connections(rank for rank in job.ranks_of(job.current) if rank.alive) if cards else []
    except OSError as error:
        log_failure("read the ranks' connections", error)
        connections = [peer_ranks.RankConnection(card.address[0], None) for card in cards]  # Any of them may be open.
    for index, card in enumerate(cards):
        ages = [connection.closed_s for connection in connections if connection.host == card.address[0]]
        closed_s = min((age_s for age_s in ages if age_s is not None), default=math.inf)
        checks[index] = replace(
            checks[index], ranks_run=_any_runs(job, card), connected=None in ages, closed_s=closed_s
        )
    return tuple(checks)


def _any_runs(job: Job, card: Member) -> bool | None:
    link = job.gossip.peers.get(card.id)
    try:
        return peer_ranks.any_runs(link.pids if link else None)
    except OSError as error:
        log_failure("read another daemon's ranks", error)
        return None
