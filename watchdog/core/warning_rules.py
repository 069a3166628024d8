"""The rules for warnings about a job. Unlike the judge, they remember earlier roll calls. They never end a job."""

import math
import statistics
from collections.abc import Sequence

from watchdog.core import fmt
from watchdog.core.health.gpus import POWER_CAP
from watchdog.core.rules import laggards
from watchdog.core.rules.suspects import how_to_allow
from watchdog.core.samples import RankReport
from watchdog.core.states import JobStatus
from watchdog.core.verdicts import Decision, Finding, Kind, blame
from watchdog.core.view import View

_STALL_FLOOR_S = 10  # Shorter gaps are common in healthy jobs, so they get no early `stall` warning.
_DEBUGGER_FLOOR_S = 1  # A debugger that nobody can reach is probably a forgotten breakpoint, so warn almost at once.
_UNWATCHED_AFTER_S = 10  # After the first beat, the other nodes' daemons get this long to join.
_WINDOW_TICKS = (60, 600)  # The fewest hook ticks from which to name a straggler, and the most in one window.
_STRAGGLER_MARGIN = 0.08  # The share of time that the other ranks spend waiting must exceed a straggler's by this.
_STRAGGLER_SIGMAS = 3  # The difference in the share of time spent waiting must be this many times the sampling noise.
_SKEW_FLOOR = 10  # Steps must be further apart than this for a `step_skew` warning.
_SKEW_ROLL_CALLS = 3  # A `step_skew` warning needs steps to be apart in this many roll calls in a row.


class WarningRules:
    """Finds the warnings of one attempt. After each roll call, call `record_roll_call` and then `warnings`."""

    def __init__(self) -> None:
        self._previous: dict[int, RankReport] = {}  # The ranks at the last roll call.
        self._previous_at = 0.0
        self._skewed_s = 0.0
        self._spreads: list[int] = []  # The highest step minus the lowest, in the last few roll calls.
        self._window: dict[int, RankReport] = {}  # The ranks at the start of the straggler window.
        self._straggler: Finding | None = None
        self._advanced_at: float | None = None  # When a roll call first showed a beat.

    def record_roll_call(self, view: View, now: float) -> float:
        """Record a roll call. Return how long steps have stayed further apart than `max_step_skew`."""
        beats = [r.beats - self._previous[r.rank].beats for r in view.live if r.rank in self._previous]
        ends = laggards.step_extremes(view)
        spread = laggards.step_of(ends[1]) - laggards.step_of(ends[0]) if ends else 0
        if spread <= view.limits.max_step_skew or view.paused_s:
            self._skewed_s = 0
        elif any(beats) and self._spreads and self._spreads[-1] > view.limits.max_step_skew:
            self._skewed_s += now - self._previous_at
        if any(beats):
            # Nodes answer at slightly different moments, so ignore a spread that 0.1 s of steps would explain.
            blur = math.ceil(max(beats) / max(now - self._previous_at, 0.1) * 0.1) if spread else 0
            self._spreads = [*self._spreads[1 - _SKEW_ROLL_CALLS :], spread if spread > blur else 0]
        if view.advanced and self._advanced_at is None:
            self._advanced_at = now
        self._previous, self._previous_at = view.ranks, now
        return self._skewed_s

    def warnings(
        self, view: View, decision: Decision, longest_gap_s: float, now: float, already_open: Sequence[Finding] = ()
    ) -> list[Finding]:
        """Return the warnings that should be open now.

        Another node may have raised those in `already_open`. They stay open until this node has seen enough roll calls
        to check them.
        """
        if not view.live:
            return []
        open_now = {finding.kind: finding for finding in already_open}
        if Kind.UNWATCHED in open_now and self._advanced_at is not None:
            self._advanced_at = -math.inf
        if not self._window and Kind.STRAGGLER in open_now:
            self._window = {rank.rank: rank for rank in laggards.stepping(view)}
            self._straggler = open_now[Kind.STRAGGLER]
        unjudged_skew = open_now.get(Kind.STEP_SKEW) if len(self._spreads) < _SKEW_ROLL_CALLS else None
        found = (
            _stall_warning(decision, longest_gap_s),
            self._unwatched(view, now),
            self._find_straggler(view, decision),
            self._step_skew(view) or _collective_skew(view) or unjudged_skew,
        )
        return [finding for finding in found if finding is not None]

    def _unwatched(self, view: View, now: float) -> Finding | None:
        """Return an `unwatched` warning if the job trains, but some ranks have no daemon or never beat."""
        if self._advanced_at is None or now - self._advanced_at < min(_UNWATCHED_AFTER_S, view.limits.stall):
            return None
        if view.unwatched:
            advice = "Start a daemon there with the same key, and give it a --peer if it cannot reach MASTER_ADDR."
            headline = f"no daemon is known to watch {fmt.ranks(view.unwatched)}, so stalls get the `busy` timeout"
            return Finding(Kind.UNWATCHED, headline, suspects=tuple(sorted(view.unwatched)), advice=advice)
        no_beats = tuple(rank.rank for rank in view.live if not rank.beats)
        if no_beats and max(rank.beats for rank in view.ranks.values()) > 1:
            headline = f"the job advances, but {fmt.ranks(no_beats)} never beat"
            return Finding(Kind.UNWATCHED, headline, suspects=no_beats, advice="Call watchdog.beat() on every rank.")
        return None

    def _find_straggler(self, view: View, decision: Decision) -> Finding | None:
        """Return a `straggler` warning if one rank waits for clearly less of the time than the others do.

        Step times cannot show a slow rank, because they are equal in synchronous training.
        """
        ranks = {rank.rank: rank for rank in laggards.stepping(view)}
        steady = decision.budget is not None and decision.budget.used_s < _STALL_FLOOR_S
        if len(ranks) < 2 or ranks.keys() != self._window.keys() or not steady:
            self._window, self._straggler = ranks, None
            return None
        start = self._window
        ticks = min(rank.ticks - start[n].ticks for n, rank in ranks.items())
        if ticks < _WINDOW_TICKS[0] or min(rank.beats - start[n].beats for n, rank in ranks.items()) < 10:
            return self._straggler
        shares = {n: (r.waiting_ticks - start[n].waiting_ticks) / (r.ticks - start[n].ticks) for n, r in ranks.items()}
        slowest = min(shares, key=lambda number: shares[number])
        own = shares.pop(slowest)
        usual = statistics.median(shares.values())
        noise = math.sqrt((own * (1 - own) + usual * (1 - usual) / min(len(shares), 3) + 0.01) / ticks)
        if usual - own >= max(_STRAGGLER_MARGIN, _STRAGGLER_SIGMAS * noise):
            headline = f"{fmt.who(ranks[slowest])} keeps the others waiting:"
            headline += f" they wait {usual:.0%} of the time, and it waits {own:.0%}"
            advice = "Look at that rank's data loading, and at its node's CPU and GPU."
            if throttled := _throttling(ranks[slowest], view):
                headline += f"; its GPU is throttled: {throttled}"
                advice = "Check that GPU's cooling, power supply and power limit."
            self._straggler = Finding(Kind.STRAGGLER, headline, blame(ranks[slowest]), advice=advice)
        elif ticks >= _WINDOW_TICKS[1]:
            self._straggler = None
        if ticks >= _WINDOW_TICKS[1]:
            self._window = ranks
        return self._straggler

    def _step_skew(self, view: View) -> Finding | None:
        """Return a `step_skew` warning if step numbers have stayed apart for several roll calls."""
        ends = laggards.step_extremes(view)
        floor = min(_SKEW_FLOOR, view.limits.max_step_skew)
        if ends is None or len(self._spreads) < _SKEW_ROLL_CALLS or min(self._spreads) <= floor:
            return None
        headline = f"steps are drifting apart: {laggards.describe_skew(*ends)}"
        advice = "To end such a job, set MESHDOG_MAX_STEP_SKEW."
        return Finding(Kind.STEP_SKEW, headline, blame(*laggards.outliers(view, floor)), advice=advice)


def _throttling(rank: RankReport, view: View) -> str:
    """Return why the rank's GPU is throttled, if it is. A power cap is left out if most ranks have one."""
    capped = sum(POWER_CAP in other.gpu.throttled for other in view.live if other.gpu)
    reasons = rank.gpu.throttled if rank.gpu else ()
    return ", ".join(reason for reason in reasons if reason != POWER_CAP or capped <= len(view.live) / 2)


def _stall_warning(decision: Decision, longest_gap_s: float) -> Finding | None:
    """Return a `stall` warning once half of the budget is used, or sooner if the gap is unusually long for this job."""
    budget, finding = decision.outer or decision.budget, decision.finding
    if budget is None or finding is None:
        return None
    threshold_s = budget.limit_s / 2
    if decision.state is JobStatus.HELD:  # A held job has a budget only if nobody can reach its debugger.
        threshold_s = min(threshold_s, _DEBUGGER_FLOOR_S)
    elif budget.name in ("stall", "external", "busy", "uneven"):
        threshold_s = min(threshold_s, max(_STALL_FLOOR_S, 5 * longest_gap_s))
    if budget.used_s < threshold_s or budget.name == "deadlock":
        return None
    return Finding(
        Kind.STALL,
        f"{decision.summary}; the limit is {fmt.duration(budget.limit_s)} ({budget.name})",
        finding.culprits,
        finding.suspects,
        notes=finding.notes,
        advice=finding.advice if decision.state is JobStatus.HELD else how_to_allow(budget),
        sure=finding.sure,
        budget=budget.name,
    )


def _collective_skew(view: View) -> Finding | None:
    """Return a `step_skew` warning if collective counts and step numbers disagree.

    If the ranks are in step, a rank at a later step has issued at least as many collectives as one at an earlier step.
    """
    marks = sorted((*mark, r.rank) for r in laggards.stepping(view) if r.snapshot for mark in r.snapshot.marks)
    most: tuple[int, int, int, int] | None = None
    for mark in marks:
        beats, step, issued, number = mark
        if most is not None and most[0] < beats and most[1] < step and most[2] > issued and most[3] != number:
            return Finding(
                Kind.STEP_SKEW,
                f"collective counts are drifting apart: rank {most[3]} had issued {most[2]} at step {most[1]},"
                f" but rank {number} only {issued} at step {step}",
                suspects=tuple(sorted((most[3], number))),
                advice="A rank skips or repeats a collective, so tensors of different steps are being combined.",
            )
        if most is None or issued > most[2]:
            most = mark
    return None
