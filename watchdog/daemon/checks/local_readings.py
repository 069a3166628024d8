"""This node's readings, as it reports them to another node or to itself."""

from msgspec.structs import replace

from watchdog.core.checks.readings import Hashes, NodeReadings
from watchdog.daemon.base.tasks import until
from watchdog.daemon.job.job import Job

_HOOKS_ANSWER_S = 1.0


def current(job: Job, last: int | None = None) -> NodeReadings:
    """Return the readings that the hooks have sent. With `last`, return only so many of each series."""
    ranks = [(rank.assignment.rank, rank.hook.readings) for rank in job.ranks_of(job.current)]
    series = [one for number, readings in ranks for one in readings.series(number)]
    nonfinite = tuple(filter(None, (readings.nonfinite(number) for number, readings in ranks)))
    if last is not None:
        series = [replace(one, readings=one.readings[-last:]) for one in series]
    return NodeReadings(job.host.node, tuple(series), nonfinite)


async def fresh(job: Job) -> NodeReadings:
    """Return the readings, after asking the hooks for any that they have yet to send.

    Otherwise a NaN could seem to have begun on the rank whose hook happened to report first.
    """
    ranks = job.live_ranks
    for rank in ranks:
        rank.hook.request_snapshot(collectives=False)  # A hook adds its unsent readings to each snapshot.
    await until(lambda: not any(rank.alive and rank.hook.has_open_request for rank in ranks), _HOOKS_ANSWER_S)
    return current(job)


def hashes(job: Job, rank_number: int, check: str, index: int) -> Hashes | None:
    ranks = (rank for rank in job.ranks_of(job.current) if rank.assignment.rank == rank_number)
    return next((rank.hook.readings.hashes(check, index) for rank in ranks), None)
