"""GPU faults, and what GPUs and links add to a finding that another rule has made."""

import re
from collections.abc import Iterable

from msgspec.structs import replace

from watchdog.core import fmt
from watchdog.core.hardware import Fault, Severity
from watchdog.core.samples import RankReport
from watchdog.core.states import JobStatus
from watchdog.core.verdicts import Budget, Cause, Decision, Finding, Kind, Trait, blame
from watchdog.core.view import View
from watchdog.core.wait_graph import Graph

_GPU_WORDS = re.compile("cuda|nccl|cublas|cudnn|gpu|device", re.I)
_FATAL_SIGNALS = (-6, -7, -11)  # How native code gives up: SIGABRT, SIGBUS and SIGSEGV.
_COINCIDES_S = 30
_LATE_NEWS_S = 2  # A fault may be heard of this long after the death that it caused.
_MAX_NOTES = 3
_STANDSTILL_S, _STANDSTILL_STEPS = 10, 3  # A job must stand still for both after a grave fault.
_RUNS_AHEAD_S = 2  # CUDA is asynchronous, so a rank may still issue collectives just after its GPU has stopped.
_COMPUTING_RATIO = 0.05  # Of the time in which a GPU's memory is used. A kernel that only waits hardly uses it.


def gpu_fault(ranks: Iterable[RankReport]) -> Finding | None:
    """A fault that is surely fatal, or a doubtful one after which the rank failed as a GPU makes it fail."""
    struck = [
        rank
        for rank in ranks
        if rank.gpu is not None
        and not rank.done
        and (rank.gpu.impact == "fatal" or (rank.gpu.impact == "suspect" and _failed_on_its_gpu(rank)))
        and not _had_left(rank)
    ]
    return _fault(struck, Cause.HARDWARE) if struck else None


def judge_gpu_standstill(view: View, graph: Graph) -> Decision | None:
    """End a job that has stood still since a grave fault, unless anything else could explain its pause."""
    struck = [rank for rank in view.live if _is_severe(rank) and not rank.finished]
    if not struck or view.unwatched or any(rank.phase for rank in view.live):
        return None
    step_s = max(rank.step_s for rank in view.live)
    if not step_s or _has_a_computing_gpu(view):  # Until a step has been timed, any pause may be just a step.
        return None
    limit_s = max(_STANDSTILL_S, _STANDSTILL_STEPS * step_s, view.limits.deadlock)
    struck = [rank for rank in struck if _may_hold_up_the_job(rank, graph, limit_s)]
    if not struck:
        return None
    # Waiters may spin, so of them only data on the move counts as work.
    work_ages = (
        min(rank.work_age_s, rank.activity_age_s) if graph.counts_work_of(rank.rank) else rank.traffic_age_s
        for rank in view.live
    )
    still_s = min(view.gap_s, max(_fault_of(rank).first_age_s for rank in struck), *work_ages)
    finding = _fault(struck, Cause.HARDWARE, (f"nothing has completed for {fmt.duration(still_s)} since",))
    summary = f"no progress for {fmt.duration(view.gap_s)}, after a GPU fault on {struck[0].node}"
    return Decision(JobStatus.WAITING, summary, finding, Budget("deadlock", limit_s, still_s))


def _is_severe(rank: RankReport) -> bool:
    return rank.gpu is not None and rank.gpu.severe


def _has_a_computing_gpu(view: View) -> bool:
    used = {uuid for rank in view.live if rank.gpu is not None for uuid in rank.gpu.uuids}
    gpus = (gpu for node in view.hardware.values() for gpu in node.gpus if gpu.uuid in used)
    return any((gpu.value("memory_utilization_ratio") or 0) >= _COMPUTING_RATIO for gpu in gpus)


def _may_hold_up_the_job(rank: RankReport, graph: Graph, limit_s: float) -> bool:
    """Return whether the fault of this rank's GPU can be why the job stands still."""
    fault_age_s = _fault_of(rank).first_age_s
    if rank.quiet_s < fault_age_s - _RUNS_AHEAD_S or rank.earlier_beat_age_s < fault_age_s:
        return False  # It has made progress since.
    if not graph.roots:
        return True  # Every rank waits for the GPUs.
    had_paused_before = rank.quiet_s > fault_age_s + limit_s
    return rank.rank in graph.roots and not had_paused_before


def _had_left(rank: RankReport) -> bool:
    return rank.exit is not None and (rank.exit.status == 0 or rank.quiet_s > _fault_of(rank).age_s + _LATE_NEWS_S)


def _failed_on_its_gpu(rank: RankReport) -> bool:
    if rank.error is not None:
        return bool(_GPU_WORDS.search(rank.error.message)) and "out of memory" not in rank.error.message
    return rank.exit is not None and rank.exit.status in _FATAL_SIGNALS


def _fault_of(rank: RankReport) -> Fault:
    assert rank.gpu is not None and rank.gpu.fault is not None
    return rank.gpu.fault


def _fault(struck: list[RankReport], cause: Cause, notes: tuple[str, ...] = ()) -> Finding:
    # Ranks often hold a stray context on their node's first GPU, which does not make it theirs.
    owners = [rank for rank in struck if rank.gpu and _fault_of(rank).gpu in ("", rank.gpu.uuids[0])] or struck
    first = min(owners, key=lambda rank: rank.rank)
    fault = _fault_of(first)
    subject = fmt.who(first) if len(owners) == 1 else fmt.ranks(rank.rank for rank in owners)
    raised = (f"rank {first.rank} raised {fmt.exception(first.error)}",) if first.error else ()
    return Finding(
        Kind.GPU_FAULT,
        f"a GPU fault struck {subject} {fmt.at_step(first)}: on {first.node}, {fault.text}",
        blame(*owners),
        notes=(*raised, *notes),
        advice=fault.advice,
        cause=cause,
        restart=all(rank.abort is None or rank.abort.restart for rank in struck),
    )


def with_hardware(finding: Finding, view: View) -> Finding:
    """Add what the hardware explains of a wait that has run out, or of a failure."""
    if not finding.kind.has(Trait.HARDWARE_NOTES):
        return finding
    blamed = view.among(culprit.rank for culprit in finding.culprits)
    transport = not finding.culprits and (not finding.suspects or finding.cause is Cause.COMMUNICATION)
    candidates = list(view.ranks.values()) if transport else blamed or view.among(finding.suspects)
    if finding.kind is not Kind.CRASH:
        if struck := _with_impact(candidates, "suspect"):
            return _fault(struck, finding.cause, (finding.headline, *finding.notes))
        if silent := _with_impact(candidates, "silent"):
            finding = _with_silent_gpus(finding, silent)
    elif transport and (struck := [rank for rank in candidates if _is_severe(rank)]):
        return _fault(struck, finding.cause, (finding.headline, *finding.notes))
    notes = _gpu_notes(view, blamed or candidates)
    if transport or finding.cause is Cause.COMMUNICATION:
        links = _coinciding(view, view.hardware, "link", view.gap_s)
        notes += [note for note, _ in links]
        if links and transport:
            headline = f"{finding.headline}; {links[0][0]}"
            advice = f"{links[0][1].advice} {finding.advice}"
            finding = replace(finding, headline=headline, advice=advice, infrastructure=True)
            notes.remove(links[0][0])
    return replace(finding, notes=(*finding.notes, *notes)) if notes else finding


def _with_impact(ranks: list[RankReport], impact: str) -> list[RankReport]:
    return [rank for rank in ranks if rank.gpu is not None and rank.gpu.impact == impact]


def _with_silent_gpus(finding: Finding, silent: list[RankReport]) -> Finding:
    first = silent[0]
    finding = replace(finding, advice=f"{_fault_of(first).advice} {finding.advice}", infrastructure=True)
    if finding.culprits:
        return finding
    if len(silent) > 1:
        return replace(finding, suspects=tuple(rank.rank for rank in silent))
    headline = f"{fmt.who(first)} hung {fmt.at_step(first)}, and its GPU does not answer"
    notes = (finding.headline, *finding.notes)
    return replace(finding, headline=headline, culprits=blame(first), suspects=(), notes=notes, sure=False)


def _gpu_notes(view: View, ranks: list[RankReport]) -> list[str]:
    uuids = {uuid for rank in ranks if rank.gpu for uuid in rank.gpu.uuids}
    since_s = max((rank.beat_age_s for rank in ranks), default=0)
    found = _coinciding(view, {rank.node for rank in ranks}, "gpu", since_s, uuids)
    return [note for note, _ in found]


def _coinciding(
    view: View, nodes: Iterable[str], part: str, since_s: float, uuids: Iterable[str] = ()
) -> list[tuple[str, Fault]]:
    """Concerns that arose as the job stopped or later, and grave ones that are older and still hold."""
    ours = {"", *uuids}
    found = [
        (f"on {node}, {each.text}, {fmt.duration(each.age_s)} ago", each)
        for node in sorted(nodes)
        for each in (view.hardware[node].faults if node in view.hardware else ())
        if each.part == part and each.gpu in ours and each.severity is not Severity.NOTE
        if each.age_s <= since_s + _COINCIDES_S or (each.open and each.severity is not Severity.WARNING)
    ]
    return found[:_MAX_NOTES]
