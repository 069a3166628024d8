"""A sidecar leaves with its command. It first hands on the reports of its dead ranks, which would be unwatched."""

import asyncio
from collections.abc import Iterable

from msgspec.structs import replace

from watchdog.core.mesh.attempts import LocalAttempt
from watchdog.core.mesh.wire import Handoff
from watchdog.core.samples import RankReport
from watchdog.daemon.base.tasks import clock
from watchdog.daemon.job.job import Job

_HEIRS = 3
_TIMEOUT_S = 1.0
_MAX_RANKS = 2048  # So that the request stays under its limit.
_AGES = [name for name in RankReport.__struct_fields__ if name.endswith("age_s") or name == "quiet_s"]


def inherit(job: Job, attempt: LocalAttempt, ranks: Iterable[RankReport]) -> None:
    now = clock()
    held = job.handoffs.setdefault(attempt, {})
    held.update({rank.rank: (rank, now) for rank in ranks if not rank.alive and 0 <= rank.rank < job.key.world_size})


def inherited(job: Job, attempt: LocalAttempt) -> tuple[RankReport, ...]:
    now, held = clock(), job.handoffs.get(attempt, {}).values()
    return tuple(replace(rank, **{age: getattr(rank, age) + now - at for age in _AGES}) for rank, at in held)


async def bequeath(job: Job) -> None:
    gossip, attempt = job.gossip, job.current
    dead = [replace(rank, gpu=None, counters=None) for rank in job.report(attempt, brief=True).ranks if not rank.alive]
    ranks = (*dead, *inherited(job, attempt))[:_MAX_RANKS]
    heirs = sorted((card for card in job.state.members.present() if card.running), key=lambda card: card.id)
    if ranks and attempt.verdict is None:
        requests = {
            card: Handoff(card.id, job.state.member_id, gossip.name_for(card.id, attempt), ranks)
            for card in heirs[:_HEIRS]
        }
        await asyncio.gather(*(job.mesh.call(card.address, each, bool, _TIMEOUT_S) for card, each in requests.items()))
