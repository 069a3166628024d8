"""What the views say of a job where the judge's own figures would mislead a reader. The judge never sees this."""

import dataclasses
import math

from msgspec.structs import replace

from watchdog.core import fmt
from watchdog.core.samples import RankReport
from watchdog.core.states import MOVING_S, JobStatus
from watchdog.core.verdicts import Decision
from watchdog.core.view import View

_FIRST_STEP_S = 10.0  # The usual wait of a rank that has beaten only once. A `stall` warning also waits this long.


def usual_wait_s(rank: RankReport) -> float:
    """Return how long the rank may go without progress in an ordinary step: twice its step time or recurring gap."""
    return max(_usual_wait_by_steps_s(rank), 2 * rank.recurring_gap_s)


def _usual_wait_by_steps_s(rank: RankReport) -> float:
    if rank.step_s:
        return 2 * rank.step_s
    if math.isfinite(rank.earlier_beat_age_s):  # One step has been timed.
        return 2 * (rank.earlier_beat_age_s - rank.beat_age_s)
    return _FIRST_STEP_S if rank.beats == 1 else 0


def in_mid_step_as_running(view: View, decision: Decision, warned: bool) -> Decision:
    """Return the decision as `running` if the job's wait is only that of an ordinary step.

    The judge starts a timeout in every step that takes more than a moment. That is worth showing once the wait is
    unusual, a rank is stopped, there is a stall warning (`warned`), or half of the timeout has passed.
    """
    budget = decision.outer or decision.budget
    if warned or budget is None or decision.state not in (JobStatus.WAITING, JobStatus.UNEVEN):
        return decision
    is_usual = max(view.gap_s, budget.used_s) <= max(map(usual_wait_s, view.live), default=0)
    if not is_usual or decision.left_s <= budget.used_s or any(rank.stopped for rank in view.live):
        return decision
    return replace(decision, state=JobStatus.RUNNING, summary=f"training {fmt.at_step(view.last_to_beat(view.live))}")


def with_real_progress(view: View) -> View:
    """Return a paused job's view with the time since each rank really made progress.

    A pause holds the timers by restarting them all the time, so that every rank seems to have just made progress.
    """
    if not view.paused_s:
        return view
    return dataclasses.replace(view, ranks={number: rank_as_if_not_paused(rank) for number, rank in view.ranks.items()})


def rank_as_if_not_paused(rank: RankReport) -> RankReport:
    """Usage is not measured during a pause, so a rank counts as working while it runs Python or is on a CPU."""
    quiet_s = min(rank.beat_age_s, rank.counters.changed_s if rank.counters else math.inf)
    runs_python = rank.responsive and rank.still_s is not None and rank.still_s < MOVING_S and not rank.sleeps
    is_on_a_cpu = rank.process is not None and rank.process.state == "running"
    return replace(rank, quiet_s=quiet_s, activity_age_s=0 if runs_python or is_on_a_cpu else math.inf)
