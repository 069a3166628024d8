"""This node's readings, as it reports them to another node or to itself."""

from watchdog.core.checks.neighbours import brief
from watchdog.core.checks.readings import Hashes, NodeReadings
from watchdog.daemon.base.tasks import until
from watchdog.daemon.job.job import Job
from watchdog.daemon.ranks.rank import Rank

_HOOKS_ANSWER_S = 1.0


def ranks(job: Job) -> list[Rank]:
    """Return the ranks that surely belong to the current attempt.

    A process that is left over from an earlier launch has the same checks and indexes as a new one, and other weights.
    """
    return [rank for rank in job.ranks_of(job.current) if not job.state.attempts.may_be_left_over(rank.assignment)]


def current(job: Job, last: int | None = None) -> NodeReadings:
    """Return the readings that the hooks have sent. With `last`, return only so many of each series, in brief."""
    kept = [(rank.assignment.rank, rank.hook.readings) for rank in ranks(job)]
    series = [one for number, readings in kept for one in readings.series(number)]
    nonfinite = tuple(filter(None, (readings.nonfinite(number) for number, readings in kept)))
    if last is not None:
        series = [brief(one, one.readings[-last:]) for one in series]
    return NodeReadings(job.host.node, tuple(series), nonfinite)


async def refresh(job: Job) -> bool:
    """Ask the hooks for any readings that they have yet to send, and return whether all have answered.

    Otherwise a NaN could seem to have begun on the rank whose hook happened to report first.
    """
    asked = job.live_ranks
    for rank in asked:
        rank.hook.request_snapshot(collectives=False)  # A hook adds its unsent readings to each snapshot.
    await until(lambda: not any(rank.alive and rank.hook.has_open_request for rank in asked), _HOOKS_ANSWER_S)
    # A rank that has registered meanwhile, as after a restart of this daemon, was not asked.
    return all(rank in asked and not rank.hook.has_open_request for rank in job.live_ranks)


def hashes(job: Job, rank_number: int, check: str, index: int) -> Hashes | None:
    having = (rank for rank in ranks(job) if rank.assignment.rank == rank_number)
    return next((rank.hook.readings.hashes(check, index) for rank in having), None)
