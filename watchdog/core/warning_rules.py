"""The rules for warnings about a job. Unlike the judge, they remember earlier roll calls. They never end a job."""

import math
from collections.abc import Iterable, Sequence

from watchdog.core import fmt
from watchdog.core.limits import Limits
from watchdog.core.rules import laggards
from watchdog.core.rules.advice import for_a_stall
from watchdog.core.samples import RankReport
from watchdog.core.slowdowns.slowdown import Stragglers
from watchdog.core.slowdowns.straggler_rule import StragglerRule
from watchdog.core.states import JobStatus
from watchdog.core.verdicts import Decision, Finding, Kind, blame
from watchdog.core.view import View

_BROKEN = (JobStatus.DEADLOCKED, JobStatus.SILENT, JobStatus.FAILING, JobStatus.FAILED)
STALL_FLOOR_S = 10  # Shorter gaps are common in healthy jobs, so they get no early `stall` warning.
_DEBUGGER_FLOOR_S = 1  # A debugger that nobody can reach is probably a forgotten breakpoint, so warn almost at once.
_UNWATCHED_AFTER_S = 10  # After the first beat, the other nodes' daemons get this long to join.
_SKEW_FLOOR = 10  # Steps must be further apart than this for a `step_skew` warning.
SKEW_ROLL_CALLS = 3  # A `step_skew` warning needs steps to be apart in this many roll calls in a row.

Mark = tuple[int, int, int, int]  # At one beat: the count of beats, the step, the collectives issued, and the rank.


class WarningRules:
    """Finds the warnings of one attempt. After each roll call, call `record_roll_call` and then `warnings`."""

    def __init__(self) -> None:
        self._previous: dict[int, RankReport] = {}  # The ranks at the last roll call.
        self._previous_at = 0.0
        self._has_progressed = True  # Between the last two roll calls.
        self._skewed_s = 0.0
        self._spreads: list[int] = []  # The highest step minus the lowest, in the last few roll calls.
        self._has_missed_some = False
        self._straggler = StragglerRule()
        self._advanced_at: float | None = None  # When a roll call first showed a beat.

    def record_missed_roll_call(self) -> None:
        """Record that a survey or another node has taken a roll call's place, so that a skew may have ended unseen."""
        self._has_missed_some = True

    def record_roll_call(self, view: View, now: float) -> float:
        """Record a roll call. Return how long steps have stayed further apart than `max_step_skew`."""
        if self._has_missed_some:
            self._has_missed_some, self._skewed_s, self._spreads = False, 0, []
        beats = [r.beats - self._previous[r.rank].beats for r in view.live if r.rank in self._previous]
        ends = laggards.step_extremes(view)
        spread = laggards.steps_apart(*ends) if ends else 0
        if spread <= view.limits.max_step_skew or view.paused_s:
            self._skewed_s = 0
        elif any(beats) and self._spreads and self._spreads[-1] > view.limits.max_step_skew:
            self._skewed_s += now - self._previous_at
        if any(beats):
            # Nodes answer at slightly different moments, so ignore a spread that 0.1 s of steps would explain.
            blur = math.ceil(max(beats) / max(now - self._previous_at, 0.1) * 0.1) if spread else 0
            self._spreads = [*self._spreads[1 - SKEW_ROLL_CALLS :], spread if spread > blur else 0]
        if view.advanced and self._advanced_at is None:
            self._advanced_at = now
        self._has_progressed = view.gap_s < now - self._previous_at
        self._previous, self._previous_at = view.ranks, now
        return self._skewed_s

    def warnings(
        self,
        view: View,
        decision: Decision,
        longest_gap_s: float,
        now: float,
        already_open: Sequence[Finding] = (),
        stragglers: Stragglers | None = None,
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
        unjudged_skew = open_now.get(Kind.STEP_SKEW) if len(self._spreads) < SKEW_ROLL_CALLS else None
        # Another timeout may take over from the one that was warned of. That does not resolve a stall.
        is_still_stuck = decision.state in _BROKEN or not (self._has_progressed or view.paused_s)
        found = (
            _stall_warning(view, decision, longest_gap_s) or (open_now.get(Kind.STALL) if is_still_stuck else None),
            self._unwatched(view, now),
            self._straggler.warning(view, stragglers, open_now.get(Kind.STRAGGLER)),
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
            advice = "Call watchdog.beat() on every rank."
            if any(rank.automatic for rank in view.live):
                advice = "meshdog counts optimizer steps as beats. Check that every rank is meant to train, and does."
            return Finding(Kind.UNWATCHED, headline, suspects=no_beats, advice=advice)
        return None

    def _step_skew(self, view: View) -> Finding | None:
        """Return a `step_skew` warning if step numbers have stayed apart for several roll calls."""
        ends = laggards.step_extremes(view)
        floor = skew_floor(view.limits)
        if ends is None or len(self._spreads) < SKEW_ROLL_CALLS or min(self._spreads) <= floor:
            return None
        headline = f"steps are drifting apart: {laggards.describe_skew(*ends)}"
        advice = "To end such a job, set MESHDOG_MAX_STEP_SKEW."
        return Finding(Kind.STEP_SKEW, headline, blame(*laggards.outliers(view, floor)), advice=advice)


def _stall_warning(view: View, decision: Decision, longest_gap_s: float) -> Finding | None:
    """Return a `stall` warning once half of the budget is used, or sooner if the gap is unusually long for this job."""
    budget, finding = decision.outer or decision.budget, decision.finding
    if budget is None or finding is None:
        return None
    threshold_s = budget.limit_s / 2
    if decision.state is JobStatus.HELD:  # A held job has a budget only if nobody can reach its debugger.
        threshold_s = min(threshold_s, _DEBUGGER_FLOOR_S)
    elif budget.name in ("stall", "external", "busy", "uneven"):
        threshold_s = min(threshold_s, max(STALL_FLOOR_S, 5 * longest_gap_s))
    if budget.used_s < threshold_s or budget.name == "deadlock":
        return None
    return Finding(
        Kind.STALL,
        f"{decision.summary}; the limit is {fmt.duration(budget.limit_s)} ({budget.name})",
        finding.culprits,
        finding.suspects,
        notes=finding.notes,
        advice=finding.advice if decision.state is JobStatus.HELD else for_a_stall(budget, view),
        sure=finding.sure,
        budget=budget.name,
    )


def skew_floor(limits: Limits) -> float:
    """Return how far apart steps may be without a `step_skew` warning."""
    return min(_SKEW_FLOOR, limits.max_step_skew)


def marks_of(view: View) -> list[Mark]:
    return [(*mark, r.rank) for r in laggards.stepping(view) if r.snapshot for mark in r.snapshot.marks]


def crossed_marks(marks: Iterable[Mark]) -> tuple[Mark, Mark] | None:
    """Return one rank's mark, and another's at a later step with fewer collectives, if there are such.

    If the ranks are in step, a rank at a later step has issued at least as many collectives as one at an earlier step.
    """
    most: Mark | None = None
    for mark in sorted(marks):
        beats, step, issued, number = mark
        if most is not None and most[0] < beats and most[1] < step and most[2] > issued and most[3] != number:
            return most, mark
        if most is None or issued > most[2]:
            most = mark
    return None


def _collective_skew(view: View) -> Finding | None:
    """Return a `step_skew` warning if collective counts and step numbers disagree."""
    if (crossed := crossed_marks(marks_of(view))) is None:
        return None
    most, (_, step, issued, number) = crossed
    return Finding(
        Kind.STEP_SKEW,
        f"collective counts are drifting apart: rank {most[3]} had issued {most[2]} at step {most[1]},"
        f" but rank {number} only {issued} at step {step}",
        suspects=tuple(sorted((most[3], number))),
        advice="A rank skips or repeats a collective, so tensors of different steps are being combined.",
    )
