"""The rules for a job that makes progress while some of its ranks fall behind."""

from itertools import pairwise

from watchdog.core import fmt
from watchdog.core.rules import causes
from watchdog.core.rules.advice import for_a_hang, how_to_allow
from watchdog.core.rules.rank_notes import describe_rank
from watchdog.core.rules.suspects import minority, phase_budget
from watchdog.core.samples import RankReport
from watchdog.core.states import JobStatus
from watchdog.core.verdicts import Budget, Decision, Finding, Kind, blame
from watchdog.core.view import View
from watchdog.core.wait_graph import Graph


def stepping(view: View) -> list[RankReport]:
    """Return the ranks that have beaten and are expected to keep beating."""
    return [rank for rank in view.live if rank.beats and not (rank.finished or rank.may_idle)]


def step_of(rank: RankReport) -> int:
    """Return the rank's step number, or its count of beats if the script gives no step."""
    return rank.beats if rank.step is None else rank.step


def judge_laggard(view: View, graph: Graph) -> Decision | None:
    """Detect a rank that used to beat, but makes no progress while the others keep beating.

    The rank must not be waiting for another rank. Outside a phase, work restarts its timer, and it is a `desync` after
    the `uneven` timeout, or after the `external` timeout if it waits for a reply. In a phase, it is a `hang` after the
    phase's timeout.
    """
    behind = [rank for rank in stepping(view) if rank.behind_s > 0 and rank.rank not in graph.waiting]
    if not behind:
        return None
    budgets = {rank.rank: phase_budget(rank, view.limits.busy, rank.behind_s) or _budget(view, rank) for rank in behind}
    worst = min(behind, key=lambda rank: budgets[rank.rank].left_s)
    budget = budgets[worst.rank]
    # Also blame the ranks that fell behind at about the same time.
    culprits = [rank for rank in behind if budgets[rank.rank].left_s <= budget.left_s + budget.limit_s / 4]
    latest = min(view.ranks.values(), key=lambda rank: rank.beat_age_s)
    headline = (
        f"{fmt.who(worst)} stopped beating {fmt.at_step(worst)}, while the rest ran on;"
        f" rank {latest.rank} {'last beat' if latest.step is None or latest.automatic else 'is'} {fmt.at_step(latest)}"
    )
    kind = Kind.DESYNC if worst.phase is None else Kind.HANG
    advice = for_a_hang(how_to_allow(budget, view), [worst])
    finding = Finding(kind, headline, blame(*culprits), notes=tuple(describe_rank(worst)), advice=advice)
    return Decision(JobStatus.UNEVEN, headline, causes.with_hang(finding, [worst]), budget)


def _budget(view: View, rank: RankReport) -> Budget:
    """Return the budget of a laggard that is in no phase.

    Use the `uneven` timeout, or the `external` timeout if that is longer and the rank waits for a reply.
    """
    limits = view.limits
    if rank.has_waited_outside and rank.outside_age_s < limits.uneven < limits.external_s:
        return Budget("external", limits.external_s, rank.behind_s)
    return Budget("uneven", limits.uneven, rank.behind_s)


def comparable(view: View) -> list[RankReport]:
    """Return the ranks whose steps should match. Inferred steps may differ, as when a gradient scaler skips some."""
    return [rank for rank in stepping(view) if not rank.automatic]


def step_extremes(view: View) -> tuple[RankReport, RankReport] | None:
    """Return the ranks with the lowest and the highest step, or None if there are not two to compare."""
    ranks = comparable(view)
    return (min(ranks, key=step_of), max(ranks, key=step_of)) if len(ranks) > 1 else None


def steps_apart(low: RankReport, high: RankReport) -> int:
    """Return how far apart two ranks are. Count beats if the lower step has just begun again, as in a new epoch."""
    steps, beats_ahead = step_of(high) - step_of(low), low.beats - high.beats
    return min(steps, beats_ahead) if beats_ahead >= max(step_of(low), 1) else steps


def describe_skew(low: RankReport, high: RankReport) -> str:
    return f"rank {low.rank} is at step {step_of(low)} and rank {high.rank} at step {step_of(high)}"


def outliers(view: View, tolerance: float) -> list[RankReport]:
    """Split the ranks at the widest gap in their steps, and return the smaller side if the gap is wide enough."""
    ranks = sorted(comparable(view), key=step_of)
    gap, split = max((step_of(b) - step_of(a), step_of(b)) for a, b in pairwise(ranks))
    return minority(ranks, lambda rank: step_of(rank) >= split) if gap > tolerance / 2 else []


def judge_skew(view: View, graph: Graph) -> Decision | None:
    """Detect step numbers that are further apart than `max_step_skew`.

    That is a `desync` if it lasts for the `uneven` timeout.
    """
    ends, allowed = step_extremes(view), view.limits.max_step_skew
    if ends is None or steps_apart(*ends) <= allowed:
        return None
    culprits = outliers(view, allowed)
    headline = f"steps have stayed more than {allowed:.0f} apart: {describe_skew(*ends)}"
    suspects = () if culprits else tuple(sorted(rank.rank for rank in ends))
    advice = "If this is expected, raise MESHDOG_MAX_STEP_SKEW or MESHDOG_TIMEOUT_UNEVEN."
    advice += " If not, check that every rank resumed from the same checkpoint, and skips the same batches."
    finding = Finding(Kind.DESYNC, headline, blame(*culprits), suspects, advice=advice)
    return Decision(JobStatus.UNEVEN, headline, finding, Budget("uneven", view.limits.uneven, view.skewed_s))
