"""The judge: a pure function from a view of the job to a decision, with its reason.

It checks for a pause, then for failed ranks, then for reasons to hold the timers. Otherwise it runs every rule in
`_TIMED_RULES`, and returns the decision whose budget runs out first. docs/verdicts.md describes the rules for users.
"""

import dataclasses
from typing import NamedTuple

from msgspec.structs import replace

from watchdog.core import fmt
from watchdog.core.rules import absences, deadlocks, deaths, debuggers, hardware, laggards, leftovers, stalls
from watchdog.core.samples import RankReport
from watchdog.core.states import JobStatus
from watchdog.core.verdicts import Cause, Decision, Finding, Kind
from watchdog.core.view import View
from watchdog.core.wait_graph import Graph, build_graph

_BRIEF_S = 2.0  # A shorter wait is ordinary training, so `status` still says that the job is running.
# If several budgets have run out, the earliest rule here wins, so rules that explain more come first.
_TIMED_RULES = (
    absences.judge_node_lost,
    absences.judge_lost_after_signal,
    absences.judge_killed_container,
    hardware.judge_gpu_standstill,
    deaths.judge_bad_exit,
    deaths.judge_abandoned,
    deadlocks.judge_deadlock,
    laggards.judge_laggard,
    laggards.judge_skew,
    stalls.judge_stall,
)


def judge(view: View) -> Decision:
    """Return the job's state, with the finding and the budget of the rule that is closest to ending the job."""
    decision = _decide(view := _mark_done_if_training_is_over(view))
    if decision.finding is None or decision.state is JobStatus.RUNNING:
        return decision
    return replace(decision, finding=hardware.with_hardware(decision.finding, view))


def is_outdated(view: View, decision: Decision, has_beaten: bool, pause_has_changed: bool) -> bool:
    """Return whether a verdict must be judged again, given what has happened since its view was made.

    A beat matters only to a verdict on a job that stood still as a whole.
    """
    if decision.verdict is None:
        return False
    stood_still = decision.budget is not None and view.gap_s >= decision.budget.used_s
    return pause_has_changed or (has_beaten and stood_still)


class Ruling(NamedTuple):
    """A verdict that is due, and how to issue it."""

    finding: Finding
    only_leftovers: bool = False  # End only the processes that are left over from an earlier attempt.
    needs_new_evidence: bool = False  # The roll call lacks the evidence for it, so collect that again.


def final_ruling(view: View, decision: Decision, here: tuple[RankReport, ...], diagnosis: Finding) -> Ruling | None:
    """Return the verdict that this node should issue now, if any.

    `here` are this node's own ranks. The view may show another node's process for the same rank number. `diagnosis`
    holds the notes and advice to add to a `startup` verdict.
    """
    if leftover := leftovers.replaced_here(here, view):
        return Ruling(leftover, only_leftovers=True)
    if (finding := decision.verdict) is None:
        return None
    if leftover := leftovers.instead_of(finding, view):
        return Ruling(leftover, only_leftovers=True)
    if finding.kind is Kind.STARTUP:
        finding = replace(finding, notes=(*diagnosis.notes, *finding.notes), advice=diagnosis.advice + finding.advice)
    # Nodes that still make progress leave GPU readings out of a roll call. Issue a GPU verdict now, and collect the
    # readings afterwards for its report.
    return Ruling(finding, needs_new_evidence=finding.cause is Cause.HARDWARE)


def _decide(view: View) -> Decision:
    failure = deaths.first_cause(list(view.ranks.values()))
    if view.paused_s > 0 and not any(rank.abort for rank in view.ranks.values()):
        return Decision(JobStatus.PAUSED, f"paused for another {fmt.duration(view.paused_s)}")
    if failure is not None:
        return Decision(JobStatus.FAILED, failure.headline, failure)
    graph = build_graph(view)
    if (decision := deaths.judge_victims(view, graph)) is not None:
        return decision
    if not view.live:
        return deaths.judge_exited(view)
    if (decision := _judge_held(view, graph)) is not None:
        return decision
    decisions = [decision for rule in _TIMED_RULES if (decision := rule(view, graph)) is not None]
    nearest = min(decisions, key=lambda decision: max(decision.left_s, 0))
    brief = nearest.budget is not None and nearest.budget.used_s < min(_BRIEF_S, nearest.budget.limit_s / 2)
    if nearest.state in (JobStatus.WAITING, JobStatus.UNEVEN, JobStatus.DEADLOCKED) and brief and view.gap_s < _BRIEF_S:
        latest = view.last_to_beat(view.live)
        return Decision(JobStatus.RUNNING, f"training {fmt.at_step(latest)}", nearest.finding, nearest.budget)
    return nearest


def _judge_held(view: View, graph: Graph) -> Decision | None:
    """Return a decision to hold the timers, if the job may be standing still on purpose or cannot be observed."""
    if (decision := debuggers.judge_debugger(view)) is not None:
        return decision
    ranks, bad_exits = view.ranks.values(), deaths.bad_exits(view)
    if all(rank.stopped for rank in view.live) and not bad_exits:
        return Decision(JobStatus.HELD, "timers are held: every rank is stopped")
    if view.advanced and view.unwatched and all(rank.no_progress_signal and not rank.finished for rank in ranks):
        return Decision(JobStatus.HELD, "timers are held: no rank that beats is watched")
    if all(rank.may_idle and not rank.pool_idle_s for rank in view.live) and not (graph.waiting or bad_exits):
        reason = "it has started the ranks of another job" if view.live[0].is_parent else "it waits for its next task"
        return Decision(JobStatus.HELD, f"timers are held: {reason}")
    return None


def _mark_done_if_training_is_over(view: View) -> View:
    """Return the view with every rank marked `done`, if each has destroyed its default group or exited cleanly."""
    ranks = view.ranks.values()
    if view.unwatched or not any(rank.groups_destroyed for rank in ranks) or not all(map(_has_stopped_training, ranks)):
        return view
    limits = view.limits
    if not all(rank.finished for rank in view.live):
        # The user may have raised the `stall` timeout to allow this very wait.
        limits = replace(limits, teardown=max(limits.teardown, limits.stall))
    return dataclasses.replace(view, ranks={rank.rank: replace(rank, done=True) for rank in ranks}, limits=limits)


def _has_stopped_training(rank: RankReport) -> bool:
    if rank.done or rank.groups_destroyed:
        return True
    has_left = not deaths.is_bad_exit(rank.exit) if rank.exit is not None else rank.shutting_down
    return has_left and rank.error is None
