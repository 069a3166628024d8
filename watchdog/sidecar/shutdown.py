"""When a sidecar whose ranks have gone may go too."""

import asyncio
from collections.abc import Callable

from watchdog.core.mesh.wire import MemberState
from watchdog.core.rules.deaths import is_bad
from watchdog.daemon.base.tasks import until
from watchdog.daemon.control.job_controller import JobController
from watchdog.daemon.job import handoff
from watchdog.daemon.main import Daemon
from watchdog.daemon.ranks.rank import Rank

_ENDING_S = 30


def live_ranks(node: Daemon) -> list[Rank]:
    return [rank for job in node.registry.jobs.values() for rank in job.ranks.values() if rank.alive]


def linger_s(node: Daemon) -> float:
    """Long enough for the others to prove a deadlock, so that this node's exit status tells of it."""
    return min(max((job.limits.deadlock for job in node.registry.jobs.values()), default=node.limits.deadlock), 27) + 3


def _is_needed(job: JobController) -> bool:
    ranks = job.ranks_of(job.current)
    if not ranks or all(rank.timers.heartbeat.done for rank in ranks):
        return False
    failed = job.current.verdict is not None or any(rank.hook.error for rank in ranks)
    never_met = len(job.state.members.by_id) == 1 and job.state.incomplete and not job.state.trained and failed
    lost = any(card.running and card.state is MemberState.LOST for card in job.state.members.by_id.values())
    bereft = lost and any(rank.exit is not None and is_bad(rank.exit) for rank in ranks)
    return never_met or (job.current.verdict is None and (failed or bereft or job.state.others_alive))


async def part(node: Daemon, hurried: Callable[[], object]) -> None:
    jobs = node.registry.jobs.values()

    async def bequeath() -> None:
        await asyncio.gather(*(handoff.bequeath(job) for job in list(jobs)))

    await bequeath()  # At once too, since a container may not wait for us.
    await until(lambda: hurried() or not any(map(_is_needed, jobs)), linger_s(node))
    await until(lambda: not any(each.busy for job in jobs for each in job.endings.values()), _ENDING_S)
    await bequeath()
