"""The handoff: before a sidecar exits with its command, it sends the reports of its exited ranks to a few peers.

The peers add them to their own roll call answers. Otherwise those ranks would count as unwatched, and not as exited.
"""

import asyncio
from collections.abc import Iterable

from msgspec.structs import replace

from watchdog.core.mesh.attempts import LocalAttempt
from watchdog.core.mesh.wire import Handoff
from watchdog.core.samples import RankReport
from watchdog.daemon.base.tasks import clock
from watchdog.daemon.job.job import Job

_RECIPIENTS = 3
_TIMEOUT_S = 1.0  # Short, because the sidecar's exit waits for it.
_MAX_RANKS = 2048  # So that the request stays under the mesh's size limit.
_AGE_FIELDS = [name for name in RankReport.__struct_fields__ if name.endswith("age_s") or name == "quiet_s"]


def store(job: Job, attempt: LocalAttempt, ranks: Iterable[RankReport]) -> None:
    """Store the reports that a peer has handed off."""
    now = clock()
    kept = job.handoffs.setdefault(attempt, {})
    kept.update({rank.rank: (rank, now) for rank in ranks if not rank.alive and 0 <= rank.rank < job.key.world_size})


def received_reports(job: Job, attempt: LocalAttempt) -> tuple[RankReport, ...]:
    """Return the reports of exited ranks that peers sent before they left, with their ages brought up to date."""
    now, kept = clock(), job.handoffs.get(attempt, {}).values()
    return tuple(replace(rank, **{age: getattr(rank, age) + now - at for age in _AGE_FIELDS}) for rank, at in kept)


async def send(job: Job) -> None:
    """Send the reports of exited ranks to a few peers that still have live ranks, unless there is a verdict."""
    attempt = job.current
    dead = [replace(rank, gpu=None, counters=None) for rank in job.report(attempt, brief=True).ranks if not rank.alive]
    ranks = (*dead, *received_reports(job, attempt))[:_MAX_RANKS]
    peers = sorted((member for member in job.state.members.present() if member.running), key=lambda member: member.id)
    if ranks and attempt.verdict is None:
        requests = [(peer.address, Handoff(*job.request_header(peer, attempt), ranks)) for peer in peers[:_RECIPIENTS]]
        await asyncio.gather(*(job.mesh.call(address, request, bool, _TIMEOUT_S) for address, request in requests))
