"""Processes that were carried over from an earlier attempt, and never trained in this one."""

from watchdog.core import fmt
from watchdog.core.samples import RankReport
from watchdog.core.startup import rank_conflicts
from watchdog.core.verdicts import Cause, Finding, Kind, blame
from watchdog.core.view import View

_ADVICE = "A launcher should end all of an attempt's ranks before it starts the next."


def in_place_of(finding: Finding, view: View) -> Finding | None:
    """A wait has run out between leftovers and newcomers that have yet to train. Only the leftovers go."""
    newcomers = [rank for rank in view.ranks.values() if not rank.carried]
    leftovers = [rank for rank in view.live if rank.carried]
    if finding.cause < Cause.TIMEOUT or not leftovers or any(rank.beats for rank in newcomers):
        return None
    if not newcomers:
        return finding
    replaced, left = (fmt.ranks(rank.rank for rank in ranks) for ranks in (newcomers, leftovers))
    headline = f"new processes took the place of {replaced}, and {left} never trained with them"
    return Finding(Kind.LEFT_EARLY, headline, blame(*newcomers), advice=_advice(leftovers))


def displaced(here: tuple[RankReport, ...], view: View) -> Finding | None:
    """A leftover on this node idles, while a process on another node has its slot.

    If neither has ever beaten, either could be the job's real rank.
    """
    ousted = [rank for rank in here if rank.carried and rank.alive and not view.ranks.get(rank.rank, rank).carried]
    certain = [rank for rank in ousted if rank.beats or view.ranks[rank.rank].beats]
    idle = [rank for rank in certain if rank.quiet_s >= view.limits.stall]
    if not idle or view.paused_s > 0:
        return None
    headline = f"{fmt.who(idle[0])} is left over from an earlier attempt, and another process has its place"
    return Finding(Kind.HANG, headline, blame(*idle), advice=_advice(idle))


def _advice(leftovers: list[RankReport]) -> str:
    """Before the first beat, a rank that is started twice looks the same as one that is replaced."""
    if any(rank.beats for rank in leftovers):
        return _ADVICE
    return f"{_ADVICE} If there was no restart, a rank was started twice. {rank_conflicts.FIX}"
