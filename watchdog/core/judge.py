"""The judge: a pure function from a view of the job to a decision with its reason."""

from msgspec.structs import replace

from watchdog.core import words
from watchdog.core.rules import absences, deadlocks, deaths, hardware, laggards, stalls
from watchdog.core.verdicts import Decision
from watchdog.core.view import View
from watchdog.core.wait_graph import build_graph

_BRIEF_S = 2.0  # A shorter wait is ordinary training, and not worth a word in `status`.
_TIMED_RULES = (
    absences.judge_node_lost,
    hardware.judge_gpu_standstill,
    deaths.judge_bad_exit,
    deaths.judge_abandoned,
    deadlocks.judge_deadlock,
    laggards.judge_laggard,
    laggards.judge_skew,
    stalls.judge_stall,
)


def judge(view: View) -> Decision:
    decision = _decide(view)
    if decision.finding is None or decision.state == "running":
        return decision
    return replace(decision, finding=hardware.with_hardware(decision.finding, view))


def _decide(view: View) -> Decision:
    failure = deaths.first_cause(list(view.ranks.values()))
    if view.paused_s > 0 and not any(rank.abort for rank in view.ranks.values()):
        return Decision("paused", f"paused for another {words.duration(view.paused_s)}")
    if failure is not None:
        return Decision("failed", failure.headline, failure)
    graph = build_graph(view)
    if (decision := deaths.judge_victims(view, graph)) is not None:
        return decision
    if not view.live:
        return deaths.judge_exited(view)
    if (decision := _hold(view)) is not None:
        return decision
    decisions = [decision for rule in _TIMED_RULES if (decision := rule(view, graph)) is not None]
    # Of those that have run out, the first explains the most.
    nearest = min(decisions, key=lambda decision: max(decision.left_s, 0))
    brief = nearest.budget is not None and nearest.budget.used_s < min(_BRIEF_S, nearest.budget.limit_s / 2)
    if nearest.state in ("waiting", "uneven", "deadlocked") and brief and view.gap_s < _BRIEF_S:
        front = view.front(view.live)
        return Decision("running", f"training {words.at_step(front)}", nearest.finding, nearest.budget)
    return nearest


def _hold(view: View) -> Decision | None:
    if debugged := [rank.rank for rank in view.live if rank.debugger]:
        return Decision("held", f"timers are held: a debugger or a prompt has {words.ranks(debugged)}")
    if all(rank.stopped for rank in view.live) and not deaths.bad_leavers(view):
        return Decision("held", "timers are held: every rank is stopped")
    if view.advanced and view.unseen and all(rank.mute and not rank.finished for rank in view.ranks.values()):
        return Decision("held", "timers are held: no rank that beats is watched")
    return None
