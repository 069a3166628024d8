"""A sidecar leaves with its command. It first hands on the reports of its dead ranks, which would be unwatched."""

import asyncio
from collections.abc import Iterable

from msgspec.structs import replace

from watchdog.core.mesh.attempts import Round
from watchdog.core.mesh.wire import Bequest
from watchdog.core.samples import RankReport
from watchdog.daemon.base.tasks import clock
from watchdog.daemon.job.job import JobContext

_HEIRS = 3
_TIMEOUT_S = 1.0
_MAX_RANKS = 2048  # So that the request stays under its limit.
_AGES = [name for name in RankReport.__struct_fields__ if name.endswith("age_s") or name == "quiet_s"]


def inherit(job: JobContext, round: Round, ranks: Iterable[RankReport]) -> None:
    now = clock()
    held = job.bequests.setdefault(round, {})
    held.update({rank.rank: (rank, now) for rank in ranks if not rank.alive and 0 <= rank.rank < job.key.world_size})


def inherited(job: JobContext, round: Round) -> tuple[RankReport, ...]:
    now, held = clock(), job.bequests.get(round, {}).values()
    return tuple(replace(rank, **{age: getattr(rank, age) + now - at for age in _AGES}) for rank, at in held)


async def bequeath(job: JobContext) -> None:
    gossip, round = job.gossip, job.current
    dead = [replace(rank, gpu=None, counters=None) for rank in job.report(round, brief=True).ranks if not rank.alive]
    ranks = (*dead, *inherited(job, round))[:_MAX_RANKS]
    heirs = sorted((card for card in gossip.members.present() if card.running), key=lambda card: card.id)
    if ranks and round.verdict is None:
        requests = {
            card: Bequest(card.id, gossip.id, gossip.name_for(card.id, round), ranks) for card in heirs[:_HEIRS]
        }
        await asyncio.gather(*(job.mesh.call(card.address, each, bool, _TIMEOUT_S) for card, each in requests.items()))
