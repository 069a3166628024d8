"""What a sidecar waits for after its ranks have exited, before it exits too."""

import asyncio
import math
from collections.abc import Callable

from watchdog.core.mesh.wire import MemberState
from watchdog.core.processes.launcher_policy import ExitedJob, is_sidecar_needed
from watchdog.core.rules.deaths import is_bad_exit
from watchdog.daemon.base.tasks import until
from watchdog.daemon.control.job_controller import JobController
from watchdog.daemon.job import handoff
from watchdog.daemon.main import Daemon
from watchdog.daemon.ranks.rank import Rank

_ENDING_S = 30  # The longest wait for a verdict's kill and writes, which are retried for ever if they keep failing.


def live_ranks(node: Daemon) -> list[Rank]:
    return [rank for job in node.registry.jobs.values() for rank in job.ranks.values() if rank.alive]


def linger_s(node: Daemon) -> float:
    """Return how long to wait for a verdict: long enough for the other nodes to prove a deadlock, but at most 30 s.

    The sidecar waits so that this node's exit status can reflect the verdict too.
    """
    return min(max((job.limits.deadlock for job in node.registry.jobs.values()), default=node.limits.deadlock), 27) + 3


def _is_needed(job: JobController) -> bool:
    ranks, members = job.ranks_of(job.current), job.state.members.by_id.values()
    exited = ExitedJob(
        all_done=all(rank.timers.heartbeat.done for rank in ranks),
        has_verdict=job.current.verdict is not None,
        has_error=any(rank.hook.error for rank in ranks),
        has_bad_exit=any(rank.exit is not None and is_bad_exit(rank.exit) for rank in ranks),
        never_met_peers=len(members) == 1 and job.state.incomplete and not job.state.trained,
        has_lost_peer=any(member.running and member.state is MemberState.LOST for member in members),
        others_alive=job.state.others_alive,
    )
    return is_sidecar_needed(exited)


def _may_restart(job: JobController) -> bool:
    """Return whether the ranks here left a job that runs on, and whose restart after a verdict needs this node."""
    restarts, heartbeats = job.host.restarts, [rank.timers.heartbeat for rank in job.ranks_of(job.current)]
    has_finished = all(heartbeat.done or heartbeat.groups_destroyed for heartbeat in heartbeats)
    runs_on = job.current.verdict is None and job.state.others_alive and not job.state.observe
    return restarts.used < restarts.allowed and runs_on and not has_finished


async def drain(node: Daemon, stop_waiting: Callable[[], object]) -> None:
    """Hand off the exited ranks' reports, wait while a verdict may still come, and finish acting on any verdict."""
    jobs = node.registry.jobs.values()

    async def hand_off_all() -> None:
        await asyncio.gather(*(handoff.send(job) for job in list(jobs)))

    await hand_off_all()  # Also before the wait, because a container may be stopped during it.
    await until(lambda: stop_waiting() or not any(map(_may_restart, jobs)), math.inf)
    await until(lambda: stop_waiting() or not any(map(_is_needed, jobs)), linger_s(node))
    await until(lambda: not any(ending.busy for job in jobs for ending in job.endings.values()), _ENDING_S)
    await hand_off_all()
