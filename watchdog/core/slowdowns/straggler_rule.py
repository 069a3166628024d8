"""The rule for the `straggler` warning: a few ranks keep all the others waiting, step after step."""

import math
import statistics
from collections import deque

from msgspec.structs import replace

from watchdog.core import fmt
from watchdog.core.health.gpus import POWER_CAP
from watchdog.core.rules import laggards
from watchdog.core.samples import RankReport
from watchdog.core.slowdowns.causes import highest_of
from watchdog.core.slowdowns.slowdown import Cause, Stragglers
from watchdog.core.verdicts import Finding, Kind, blame
from watchdog.core.view import View

_MARGIN = 0.08  # The share of the time that a straggler must cost. Half of that keeps its warning open.
_WINDOW_TICKS = (60, 600)  # The fewest hook ticks from which to name a straggler, and the most.
_FEWEST_BEATS = 10
_SIGMAS = 3  # The difference in the share of ticks spent waiting must be this many times the sampling noise.
_SIGMAS_BEYOND_CHANCE = 1.5  # It must also exceed by this much what the lowest of that many equal ranks would show.
_THROTTLED = "Check that GPU's cooling, power supply and power limit."
_NOT_TIMED = "Look at that rank's data loading, and at its node's CPU and GPU."

_Counts = dict[int, tuple[int, int, int]]  # By rank: its beats, its hook's ticks, and those at which it waited.


class StragglerRule:
    """Goes by the timed steps. Where they cannot be had, it counts the ticks at which each rank was waiting."""

    def __init__(self) -> None:
        self._counts: deque[_Counts] = deque()

    def warning(self, view: View, timed: Stragglers | None, is_open: Finding | None) -> Finding | None:
        """Return the warning that should be open after this roll call."""
        found = _from_timed_steps(view, timed, is_open is not None) if timed is not None else None
        if found is None and (timed is None or timed.is_partial):
            found = self._from_ticks(view, is_open)
        if found and is_open and set(found.culprits).isdisjoint(is_open.culprits) and found is not is_open:
            return None  # Another rank is slow now, so resolve this warning before the next is raised.
        return found

    def _from_ticks(self, view: View, is_open: Finding | None) -> Finding | None:
        """Return a warning if one rank waits clearly less than the others, in both halves of the window."""
        ranks, counts = {rank.rank: rank for rank in laggards.stepping(view)}, self._counts
        if len(ranks) < 2:
            return None
        if any(rank.beat_age_s > max(2 * rank.step_s, 0.5) for rank in ranks.values()):
            return is_open  # A pause or a hang is under way. It counts, in one half, only once it is over.
        if counts and counts[0].keys() != ranks.keys():
            counts.clear()
        counts.append({number: (rank.beats, rank.ticks, rank.waiting_ticks) for number, rank in ranks.items()})
        while len(counts) > 3 and _least(counts[1], counts[-1], 1) >= _WINDOW_TICKS[1]:
            counts.popleft()
        first, middle, last = counts[0], counts[len(counts) // 2], counts[-1]
        ticks = _least(first, last, 1)
        if len(counts) < 3 or ticks < _WINDOW_TICKS[0] or _least(first, last, 0) < _FEWEST_BEATS:
            return is_open
        shares = _waiting_shares(first, last)
        slowest = min(shares, key=shares.__getitem__)
        own, usual = _own_and_usual(shares, slowest)
        halves = (_own_and_usual(_waiting_shares(*half), slowest) for half in ((first, middle), (middle, last)))
        if not stands_out(own, usual, len(shares), ticks) or any(theirs - its < _MARGIN for its, theirs in halves):
            return is_open if ticks < _WINDOW_TICKS[1] else None
        headline = f"{fmt.who(ranks[slowest])} keeps the others waiting:"
        headline += f" they wait {usual:.0%} of the time, and it waits {own:.0%}"
        finding = Finding(Kind.STRAGGLER, headline, blame(ranks[slowest]), advice=_NOT_TIMED)
        return _with_throttling(finding, ranks[slowest], view)


def stands_out(own: float, usual: float, ranks: int, ticks: int) -> bool:
    """Return whether the lowest share of ticks spent waiting is further below the usual one than chance explains."""
    if ticks < _WINDOW_TICKS[0] or not 0 <= own <= usual <= 1:
        return False
    noise = math.sqrt((own * (1 - own) + usual * (1 - usual) / min(ranks - 1, 3) + 0.01) / ticks)
    by_chance = (highest_of(ranks) + _SIGMAS_BEYOND_CHANCE) * math.sqrt(usual * (1 - usual) / ticks)
    return usual - own >= max(_MARGIN, _SIGMAS * noise, by_chance)


def _from_timed_steps(view: View, timed: Stragglers, is_open: bool) -> Finding | None:
    for slowdown in timed.found:
        ranks = [view.ranks[number] for number in slowdown.ranks if number in view.ranks]
        if ranks and slowdown.share >= (_MARGIN / 2 if is_open else _MARGIN):
            who = f"{fmt.who(ranks[0])} keeps" if slowdown.rank_count == 1 else f"{fmt.ranks(slowdown.ranks)} keep"
            headline = f"{who} the others waiting for {slowdown.share:.0%} of the time: {slowdown.summary}"
            detail = f"the time goes at {slowdown.place}" if slowdown.place else ""
            finding = Finding(Kind.STRAGGLER, headline, blame(*ranks), detail=detail, advice=slowdown.advice)
            return _with_throttling(finding, ranks[0], view) if slowdown.cause == Cause.SLOW_RANK else finding
    return None


def _least(start: _Counts, end: _Counts, field: int) -> int:
    return min(counts[field] - start[number][field] for number, counts in end.items())


def _waiting_shares(start: _Counts, end: _Counts) -> dict[int, float]:
    return {n: (waiting - start[n][2]) / max(ticks - start[n][1], 1) for n, (_, ticks, waiting) in end.items()}


def _own_and_usual(shares: dict[int, float], rank: int) -> tuple[float, float]:
    return shares[rank], statistics.median(share for number, share in shares.items() if number != rank)


def _with_throttling(finding: Finding, rank: RankReport, view: View) -> Finding:
    """Add why the rank's GPU is throttled, if it is. A power cap is left out if most ranks have one."""
    capped = sum(POWER_CAP in other.gpu.throttled for other in view.live if other.gpu)
    reasons = rank.gpu.throttled if rank.gpu else ()
    if not (why := ", ".join(reason for reason in reasons if reason != POWER_CAP or capped <= len(view.live) / 2)):
        return finding
    return replace(finding, headline=f"{finding.headline}; its GPU is throttled: {why}", advice=_THROTTLED)
