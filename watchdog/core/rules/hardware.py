"""The rules for GPU faults, and the notes on GPUs and links that are added to other rules' findings."""

import re
from collections.abc import Iterable

from msgspec.structs import replace

from watchdog.core import fmt
from watchdog.core.failures import FaultOf
from watchdog.core.hardware import Fault, FaultSeverity
from watchdog.core.samples import RankReport
from watchdog.core.states import JobStatus
from watchdog.core.verdicts import PREEMPTED, Budget, Cause, Decision, Finding, Kind, Trait, blame
from watchdog.core.view import View
from watchdog.core.wait_graph import Graph

_GPU_WORDS = re.compile("cuda|nccl|cublas|cudnn|gpu|device", re.I)
_FATAL_SIGNALS = (-6, -7, -11)  # The signals that native code dies of: SIGABRT, SIGBUS and SIGSEGV.
_COINCIDES_S = 30  # A fault is mentioned if it came up to this long before the last progress, as it may act late.
_REPORT_DELAY_S = 2  # A fault may be reported this long after the death that it caused.
_MAX_NOTES = 3
# A job may survive a severe fault, so it must first make no progress for this many seconds and this many step times.
_STANDSTILL_S, _STANDSTILL_STEPS = 10, 3
_RUNS_AHEAD_S = 2  # CUDA is asynchronous, so a rank may still issue collectives just after its GPU has stopped.
_COMPUTING_RATIO = 0.05  # A GPU that uses its memory for this share of the time is computing, and not just waiting.


def gpu_fault(ranks: Iterable[RankReport]) -> Finding | None:
    """Return a `gpu_fault` that ends the job at once, with no timeout.

    It needs a fault that is surely fatal, or a possible one on a rank that then failed with a GPU error or a signal.
    """
    affected = [rank for rank in ranks if not rank.done and _has_lost_its_work(rank) and not _exited_before_fault(rank)]
    return _fault_finding(affected, Cause.HARDWARE) if affected else None


def judge_gpu_standstill(view: View, graph: Graph) -> Decision | None:
    """Detect a job that has made no progress since a severe GPU fault. That is a `gpu_fault`.

    Nothing else may explain the gap: no rank is unwatched or in a phase, and no GPU is computing. Work restarts the
    timer. The limit is the longest of the `deadlock` timeout, `_STANDSTILL_S` and `_STANDSTILL_STEPS` steps.
    """
    affected = [rank for rank in view.live if _is_severe(rank) and not rank.finished]
    if not affected or view.unwatched or any(rank.phase for rank in view.live):
        return None
    step_s = max(rank.step_s for rank in view.live)
    if not step_s or _has_a_computing_gpu(view):  # Until a step has been timed, any gap may be just a step.
        return None
    limit_s = max(_STANDSTILL_S, _STANDSTILL_STEPS * step_s, view.limits.deadlock)
    affected = [rank for rank in affected if _may_hold_up_the_job(rank, graph, limit_s)]
    if not affected:
        return None
    # Waiters may spin, so for them only moving data counts as work.
    work_ages = (
        min(rank.work_age_s, rank.activity_age_s) if graph.counts_work_of(rank.rank) else rank.traffic_age_s
        for rank in view.live
    )
    still_s = min(view.gap_s, max(_fault_of(rank).first_age_s for rank in affected), *work_ages)
    finding = _fault_finding(affected, Cause.HARDWARE, (f"nothing has completed for {fmt.duration(still_s)} since",))
    summary = f"no progress for {fmt.duration(view.gap_s)}, after a GPU fault on {affected[0].node}"
    return Decision(JobStatus.WAITING, summary, finding, Budget("deadlock", limit_s, still_s))


def _has_lost_its_work(rank: RankReport) -> bool:
    impact = rank.gpu.impact if rank.gpu is not None else ""
    return impact == "fatal" or (impact == "suspect" and _failed_on_its_gpu(rank))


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
        return False  # The rank has made progress since the fault.
    if not graph.roots:
        return True  # Every rank waits for the GPUs.
    was_quiet_before_fault = rank.quiet_s > fault_age_s + limit_s
    return rank.rank in graph.roots and not was_quiet_before_fault


def _exited_before_fault(rank: RankReport) -> bool:
    """Return whether the rank exited with 0, or exited too long before the fault to have died of it."""
    return rank.exit is not None and (rank.exit.status == 0 or rank.quiet_s > _fault_of(rank).age_s + _REPORT_DELAY_S)


def _failed_on_its_gpu(rank: RankReport) -> bool:
    """Return whether the rank failed as a GPU fault makes it fail. Running out of memory does not count."""
    if rank.error is not None:
        return bool(_GPU_WORDS.search(rank.error.message)) and "out of memory" not in rank.error.message
    return rank.exit is not None and rank.exit.status in _FATAL_SIGNALS


def _fault_of(rank: RankReport) -> Fault:
    assert rank.gpu is not None and rank.gpu.fault is not None
    return rank.gpu.fault


def _fault_finding(affected: list[RankReport], cause: Cause, notes: tuple[str, ...] = ()) -> Finding:
    """Return the `gpu_fault` finding for these ranks."""
    # Blame the ranks whose main GPU has the fault. Other ranks often hold a stray context on their node's first GPU.
    owners = [rank for rank in affected if rank.gpu and _fault_of(rank).gpu in ("", rank.gpu.uuids[0])] or affected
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
        restart=all(rank.abort is None or rank.abort.restart for rank in affected),
    )


def with_hardware(finding: Finding, view: View) -> Finding:
    """Return the finding with notes on the GPU and link faults that may explain it.

    If a GPU fault is the likely cause, return a `gpu_fault` finding instead.
    """
    if not finding.kind.has(Trait.HARDWARE_NOTES) or finding.new_kind == PREEMPTED:
        return finding
    blamed = view.among(culprit.rank for culprit in finding.culprits)
    transport = not finding.culprits and (not finding.suspects or finding.cause is Cause.COMMUNICATION)
    candidates = list(view.ranks.values()) if transport else blamed or view.among(finding.suspects)
    if finding.kind is not Kind.CRASH:
        if affected := _with_impact(candidates, "suspect"):
            return _instead_of(finding, affected)
        if silent := _with_impact(candidates, "silent"):
            finding = _with_silent_gpus(finding, silent)
    elif transport and (affected := [rank for rank in candidates if _is_severe(rank)]):
        return _instead_of(finding, affected)
    notes = _gpu_notes(view, blamed or candidates)
    if transport or finding.cause is Cause.COMMUNICATION:
        links = _coinciding_faults(view, view.hardware, "link", view.gap_s)
        notes += [note for note, _ in links]
        if links and transport:
            headline = f"{finding.headline}; {links[0][0]}"
            advice = f"{links[0][1].advice} {finding.advice}"
            finding = replace(finding, headline=headline, advice=advice, infrastructure=True, fault_of=FaultOf.NETWORK)
            notes.remove(links[0][0])
    return replace(finding, notes=(*finding.notes, *notes)) if notes else finding


def _instead_of(finding: Finding, affected: list[RankReport]) -> Finding:
    """Return the `gpu_fault` finding that explains another finding."""
    fault = _fault_finding(affected, finding.cause, (finding.headline, *finding.notes))
    return replace(fault, last_save=finding.last_save)


def _with_impact(ranks: list[RankReport], impact: str) -> list[RankReport]:
    return [rank for rank in ranks if rank.gpu is not None and rank.gpu.impact == impact]


def _with_silent_gpus(finding: Finding, silent: list[RankReport]) -> Finding:
    """Return the finding with advice on GPUs that do not answer NVML. With no culprit, suspect their ranks."""
    first = silent[0]
    finding = replace(finding, advice=f"{_fault_of(first).advice} {finding.advice}", infrastructure=True)
    if finding.culprits:
        return replace(finding, fault_of=FaultOf.NODE)
    if len(silent) > 1:
        return replace(finding, suspects=tuple(rank.rank for rank in silent))
    headline = f"{fmt.who(first)} hung {fmt.at_step(first)}, and its GPU does not answer"
    notes = (finding.headline, *finding.notes)
    finding = replace(finding, headline=headline, culprits=blame(first), suspects=(), notes=notes, sure=False)
    return replace(finding, fault_of=FaultOf.NODE)


def _gpu_notes(view: View, ranks: list[RankReport]) -> list[str]:
    """Return notes on the faults of these ranks' GPUs since about their last beats."""
    uuids = {uuid for rank in ranks if rank.gpu for uuid in rank.gpu.uuids}
    since_s = max((rank.beat_age_s for rank in ranks), default=0)
    return [note for note, _ in _coinciding_faults(view, {rank.node for rank in ranks}, "gpu", since_s, uuids)]


def _coinciding_faults(
    view: View, nodes: Iterable[str], part: str, since_s: float, uuids: Iterable[str] = ()
) -> list[tuple[str, Fault]]:
    """Return (note, fault) for faults from about `since_s` ago or later, and for older open ones above WARNING."""
    ours = {"", *uuids}
    found = [
        (f"on {node}, {fault.text}, {fmt.duration(fault.age_s)} ago", fault)
        for node in sorted(nodes)
        for fault in (view.hardware[node].faults if node in view.hardware else ())
        if fault.part == part and fault.gpu in ours and fault.severity is not FaultSeverity.NOTE
        if fault.age_s <= since_s + _COINCIDES_S or (fault.open and fault.severity is not FaultSeverity.WARNING)
    ]
    return found[:_MAX_NOTES]
