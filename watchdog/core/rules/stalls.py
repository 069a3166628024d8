"""Nobody makes progress: how long to wait, and whom to blame then."""

from watchdog.core import words
from watchdog.core.rules import absences, deaths
from watchdog.core.rules.suspects import how_to_allow, minority, only_one, phase_budget, portrait
from watchdog.core.samples import RankReport
from watchdog.core.verdicts import Budget, Cause, Culprit, Decision, Finding, Kind, blame
from watchdog.core.view import View
from watchdog.core.waits import Graph

_ROOTED = ("broadcast", "reduce", "gather", "scatter")


def judge_stall(view: View, graph: Graph) -> Decision:
    roots = [rank for rank in view.live if rank.rank in graph.roots]
    unseen = graph.roots & view.unseen
    budget = max(_excuses(view, graph, roots), key=lambda each: each.left_s)
    finding = _finding(view, graph, roots, unseen, budget)
    if not view.advanced:
        return Decision("starting", f"starting, with {len(view.ranks)} of {view.world_size} ranks", finding, budget)
    if finding.kind is Kind.TEARDOWN:
        return Decision("finishing", "training has finished, and the ranks are exiting", finding, budget)
    named = [culprit.rank for culprit in finding.culprits] or finding.suspects
    summary = f"no progress for {words.duration(view.gap_s)}"
    summary += f", waiting for {words.ranks(named)}" if named and len(named) < view.world_size else ""
    renewed = budget.name == "stall" and budget.used_s < min(view.gap_s, budget.limit_s) / 2
    return Decision(
        "waiting", summary, finding, budget, Budget("busy", view.limits.busy, view.gap_s) if renewed else None
    )


def _excuses(view: View, graph: Graph, roots: list[RankReport]) -> list[Budget]:
    """The job lives for as long as any of these lasts."""
    limits, gap_s = view.limits, view.gap_s
    if not view.advanced:
        # A script that was never changed, and has shown no step, may not be a trainer at all.
        unchanged = any(rank.automatic for rank in view.live)
        idle, busy_s = "startup", float("inf") if unchanged else max(limits.busy, limits.startup)
    else:
        idle, busy_s = "teardown" if all(rank.finished for rank in view.live) else "stall", limits.busy
    busy = Budget("busy", busy_s, gap_s)

    def unless_idle(active_age_s: float) -> Budget:
        return min(Budget(idle, getattr(limits, idle), min(gap_s, active_age_s)), busy, key=lambda b: b.left_s)

    excuses = [budget for rank in view.live if (budget := phase_budget(rank, limits.busy, gap_s))]
    excuses += [unless_idle(rank.work_age_s) for rank in roots if rank.phase is None]
    # One that has finished an earlier run is still tearing down, whatever has started since.
    leaving = (rank for rank in view.live if rank.carried and rank.finished)
    excuses += [Budget("teardown", limits.teardown, rank.idle_s) for rank in leaving if rank.quiet_s < busy_s]
    # Nobody can tell whether an unwatched rank works. Before the first beat, it has just not come.
    excuses += absences.standing_excuses(view, graph, unless_idle(gap_s), busy if view.advanced else unless_idle(gap_s))
    if not roots and not graph.roots & view.unseen:
        # Waiters may spin, so only data on the move shows that a collective is under way.
        excuses.append(unless_idle(min(rank.traffic_age_s for rank in view.live)))
    return excuses


def _finding(view: View, graph: Graph, roots: list[RankReport], unseen: frozenset[int], budget: Budget) -> Finding:
    waits = (graph.describe(view),) if graph.waiting else ()
    advice = how_to_allow(budget)
    if not view.advanced and view.unseen:
        return _missing_ranks(view, advice)
    finishing = view.advanced and all(rank.finished for rank in view.live)
    gone = [rank for rank in deaths.departed(view) if rank.rank in graph.roots]
    explained = any(rank.stopped for rank in roots) or (roots and graph.waiting and not graph.blind)
    if 0 < len(gone) <= len(view.live) and not (finishing or explained) and budget.name in ("stall", "startup"):
        return deaths.left_early(gone, waits, advice, Cause.TIMEOUT)

    candidates = roots if finishing else [rank for rank in roots if not rank.finished] or roots
    culprits, sure = _single_out(view, graph, candidates, budget)
    if unseen and not any(rank.stopped for rank in culprits):
        culprits = []
    kind = Kind.TEARDOWN if finishing else Kind.HANG if view.advanced else Kind.STARTUP
    suspects = () if culprits else tuple(sorted({rank.rank for rank in candidates} | unseen))
    notes = [*waits]
    for rank in (culprits or candidates)[:2]:
        notes += portrait(rank, working=rank.work_age_s < min(view.limits.stall, rank.quiet_s / 2))
    if unseen:
        silent = ", ".join(sorted(each.node for each in view.absences)[:3])
        notes.append(f"no daemon watches {words.ranks(unseen)}" + f"; silent: {silent}" * bool(silent))
    if not sure:
        notes.append("no collective is visible, so this blame is less sure: it rests on stacks and beats")
    return Finding(
        kind,
        _headline(view, graph, kind, culprits, suspects, budget),
        blame(*culprits),
        suspects,
        notes=tuple(notes),
        advice=advice if culprits or suspects else f"Check the network and the GPUs. {advice}",
        restart=not finishing,
        sure=sure,
        infrastructure=kind is Kind.HANG and not (culprits or suspects) and _is_the_transports(graph),
    )


def _in_one_collective(graph: Graph) -> bool:
    return len(graph.waits) == 1 and not graph.blind


def _is_the_transports(graph: Graph) -> bool:
    """Ranks that disagree on a collective's root, which is not recorded, wait in just the same way."""
    if not _in_one_collective(graph):
        return False
    return not any(each.operation in _ROOTED for each in graph.waits[0].issued.values())


def _single_out(
    view: View, graph: Graph, candidates: list[RankReport], budget: Budget
) -> tuple[list[RankReport], bool]:
    """At most one culprit, and whether the blame is sure."""
    if len(candidates) <= 1:
        return candidates, True
    if found := only_one(candidates, lambda rank: rank.stopped):
        return found, True
    if budget.name.startswith("phase ") and (found := only_one(candidates, lambda rank: rank.phase)):
        return found, True
    if budget.name == "busy" and (found := only_one(candidates, lambda rank: rank.work_age_s < view.limits.stall)):
        return found, bool(graph.waiting)
    if graph.waiting:
        return [], True
    furthest = max(rank.beats for rank in candidates)
    found = (
        only_one(candidates, lambda rank: not rank.responsive)
        or only_one(candidates, lambda rank: rank.in_flight)
        or only_one(minority(candidates, lambda rank: rank.stack), lambda _: True)
        or only_one(candidates, lambda rank: 0 < rank.beats < furthest)
    )
    return found, not found


def _headline(
    view: View, graph: Graph, kind: Kind, culprits: list[RankReport], suspects: tuple[int, ...], budget: Budget
) -> str:
    inside = f" in {budget.name}" if budget.name.startswith("phase ") else ""
    gap = words.duration(view.gap_s)
    if kind is Kind.TEARDOWN:
        subject = words.who(culprits[0]) if culprits else words.ranks(suspects or graph.waiting)
        return f"training had finished, but {subject} did not exit within {gap}"
    if culprits:
        return f"{words.who(culprits[0])} hung{inside} {words.at_step(culprits[0])}"
    if suspects:
        return f"no progress{inside} for {gap}, and no one rank stands out; suspects: {words.ranks(suspects)}"
    if _in_one_collective(graph):
        return f"all ranks wait in one collective, {graph.waits[0].name}, which has not moved for {gap}"
    return f"every rank waits in communication, and nothing has moved for {gap}"


def _missing_ranks(view: View, advice: str) -> Finding:
    heard = ", ".join(sorted(view.heard)[:8])
    return Finding(
        Kind.STARTUP,
        f"{words.ranks(view.unseen)} of {view.world_size} never started",
        tuple(Culprit(number, None) for number in sorted(view.unseen)),
        notes=(f"no daemon that knows of them was heard; the daemons heard are those of {heard}",),
        advice=f"Check that their launcher ran, and that their daemon has the key and can be reached. {advice}",
    )
