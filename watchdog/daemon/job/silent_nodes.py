"""Checks whether a node whose daemon is silent is still up, and whether its ranks still run."""

import asyncio
import math
from collections.abc import Iterable

from msgspec.structs import replace

from watchdog.core.mesh.wire import Echo, Member, MemberState
from watchdog.core.view import NodeCheck
from watchdog.daemon.base.tasks import clock, log_failure
from watchdog.daemon.job.job import Job
from watchdog.daemon.ranks import peer_ranks

_MAX_NODES_PROBED, _FIRST_TRIES, _LATER_TRIES = 8, 10, 3
_TIMEOUT_S = 1.0  # The roll call waits for these probes, so they get about as long as its own requests.


def _to_check(job: Job, member_ids: Iterable[str]) -> list[Member]:
    """Return those of these members that have ranks and have not left."""
    peers = (job.state.members.by_id.get(member_id) for member_id in member_ids)
    return [peer for peer in peers if peer is not None and peer.ranks and peer.state is not MemberState.LEFT]


async def probe_kernels(job: Job) -> None:
    """Connect to the nodes that fell silent most recently, so that the transport records whether their kernels answer.

    Until a node has answered, make many connections, so that packet loss cannot make it seem to be down.
    """
    since, now, targets = job.state.members.not_alive_since, clock(), []
    for peer in _to_check(job, reversed(since))[:_MAX_NODES_PROBED]:
        has_answered = job.mesh.reachability.check(peer.id, peer.address, now).answered_s < now - since[peer.id]
        targets += [peer] * (_LATER_TRIES if has_answered else _FIRST_TRIES)
    calls = (job.mesh.call(peer.address, Echo(peer.id, job.state.member_id, ""), bool, _TIMEOUT_S) for peer in targets)
    await asyncio.gather(*calls)


def check(job: Job, member_ids: Iterable[str]) -> tuple[NodeCheck, ...]:
    """Return this node's evidence on whether each member's machine is up and its ranks run. Nothing is sent."""
    peers, now, checks = _to_check(job, member_ids), clock(), []
    try:
        connections = peer_ranks.connections(job.live_ranks) if peers else []
    except OSError as error:
        log_failure("read the ranks' connections", error)
        connections = [peer_ranks.RankConnection(peer.address[0], None) for peer in peers]  # Assume they are open.
    for peer in peers:
        ages = [connection.closed_s for connection in connections if connection.host == peer.address[0]]
        closed_s = min((age_s for age_s in ages if age_s is not None), default=math.inf)
        reachability = job.mesh.reachability.check(peer.id, peer.address, now)
        checks.append(replace(reachability, ranks_run=_any_runs(job, peer), connected=None in ages, closed_s=closed_s))
    return tuple(checks)


def _any_runs(job: Job, peer: Member) -> bool | None:
    """Return whether any of the member's ranks runs, or None if its pids cannot be checked from this daemon."""
    record = job.gossip.peers.get(peer.id)
    try:
        return peer_ranks.any_runs(record.pids if record else None)
    except OSError as error:
        log_failure("read another daemon's ranks", error)
        return None
