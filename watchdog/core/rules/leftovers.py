"""The rules for leftovers: processes from an earlier attempt that have not trained in this one. Only they are ended."""

from watchdog.core import fmt
from watchdog.core.samples import RankReport
from watchdog.core.startup import rank_conflicts
from watchdog.core.verdicts import Cause, Finding, Kind, blame
from watchdog.core.view import View

_ADVICE = "A launcher should end all of an attempt's ranks before it starts the next."


def instead_of(finding: Finding, view: View) -> Finding | None:
    """Return a finding against only the leftovers, to use instead of one from a timeout or a communication error.

    It applies if leftovers are alive and no new process has beaten yet. The new processes are not ended, because they
    may only be waiting for the leftovers to be replaced too.
    """
    newcomers = [rank for rank in view.ranks.values() if not rank.from_earlier_attempt]
    leftovers = [rank for rank in view.live if rank.from_earlier_attempt]
    if finding.cause < Cause.TIMEOUT or not leftovers or any(rank.beats for rank in newcomers):
        return None
    if not newcomers:
        return finding
    replaced, left = (fmt.ranks(rank.rank for rank in ranks) for ranks in (newcomers, leftovers))
    headline = f"new processes took the place of {replaced}, and {left} never trained with them"
    return Finding(Kind.LEFT_EARLY, headline, blame(*newcomers), advice=_advice(leftovers))


def replaced_here(here: tuple[RankReport, ...], view: View) -> Finding | None:
    """Return a `hang` if a leftover here has been quiet for the `stall` timeout, and a new process has its rank.

    One of the two processes must have beaten. Until then, either could be the job's real rank.
    """
    leftovers = [rank for rank in here if rank.from_earlier_attempt and rank.alive]
    replaced = [rank for rank in leftovers if not view.ranks.get(rank.rank, rank).from_earlier_attempt]
    certain = [rank for rank in replaced if rank.beats or view.ranks[rank.rank].beats]
    idle = [rank for rank in certain if rank.quiet_s >= view.limits.stall]
    if not idle or view.paused_s > 0:
        return None
    headline = f"{fmt.who(idle[0])} is left over from an earlier attempt, and another process has its rank number"
    return Finding(Kind.HANG, headline, blame(*idle), advice=_advice(idle))


def _advice(leftovers: list[RankReport]) -> str:
    """Return the advice for leftovers.

    Before the first beat, a rank that was started twice looks like a replaced one.
    """
    if any(rank.beats for rank in leftovers):
        return _ADVICE
    return f"{_ADVICE} If there was no restart, a rank was started twice. {rank_conflicts.FIX}"
