"""Builds a job's entries in `status` and in the overview, from a roll call and what its daemon knows besides."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import to_builtins

from watchdog.core import fmt, stack_reading
from watchdog.core.grouping import group_by
from watchdog.core.hardware import Hardware, is_healthy
from watchdog.core.judge import judge
from watchdog.core.report import evidence, overview
from watchdog.core.report.late_answers import LateNode
from watchdog.core.report.shown_state import in_mid_step_as_running
from watchdog.core.samples import RankReport
from watchdog.core.states import JobStatus, RankStatus
from watchdog.core.verdicts import WARNING_KINDS, Finding, Kind
from watchdog.core.view import View

Json = dict[str, Any]
_MAX_WARNINGS = 8
_MAX_STACKS_READ = 64  # Of marked ranks, to say what they all wait for.


@dataclass(frozen=True)
class JobFacts:
    """A copy of what the daemon knows of a job without a roll call."""

    fields: Json  # Those of the job's entry that no rank's report affects.
    has_stall_warning: bool = False
    verdict: Finding | None = None
    verdict_headline: str = ""  # As judged again with the stacks, if it was.
    is_observed: bool = False  # The verdict ends nothing.


@dataclass(frozen=True)
class JobStatusParts:
    """A job's entry in `status` without its nodes, and the data from which `node_details` makes each of those."""

    entry: Json
    statuses: dict[int, RankStatus]
    node_ranks: dict[str, list[RankReport]]


@dataclass(frozen=True)
class JobOverview:
    """A job's entry in the overview, with the data that is needed to show any one of its nodes."""

    entry: Json
    view: View
    statuses: dict[int, RankStatus]
    grid_statuses: dict[int, RankStatus]  # Also has unwatched ranks, and shows a rank in mid-step as running.
    node_ranks: dict[str, list[int]]


def status_parts(facts: JobFacts, view: View, late: Sequence[LateNode]) -> JobStatusParts:
    entry, finding = _common_fields(facts, view, late)
    statuses, node_ranks = evidence.rank_statuses(view), group_by(view.among(view.ranks), lambda rank: rank.node)
    entry |= {
        "culprits": to_builtins(list(finding.culprits)) if finding else [],
        "suspects": list(finding.suspects) if finding else [],
        "nodes": sorted(node_ranks),
        "silent_nodes": sorted({absence.node for absence in view.absences}),
        "unseen_ranks": fmt.ranges(view.unwatched),
        "silent_ranks": fmt.ranges(number for absence in view.absences for number in absence.ranks),
        "ranks": to_builtins(evidence.ranks_by_state(view, statuses)),
    }
    return JobStatusParts(entry, statuses, node_ranks)


def node_details(parts: JobStatusParts, view: View, node: str) -> Json:
    """Return one node's ranks and hardware, as `status` shows them."""
    ranks = [rank_details(rank, parts.statuses[rank.rank]) for rank in parts.node_ranks[node]]
    return {"node": node, "ranks": ranks, **hardware_status(view.hardware.get(node, Hardware()))}


def job_overview(facts: JobFacts, view: View, late: Sequence[LateNode]) -> JobOverview:
    entry, finding = _common_fields(facts, view, late)
    statuses = evidence.rank_statuses(view)
    grid_statuses = overview.grid_statuses(view, statuses, calm=finding is None)
    if finding is not None and finding.is_stop:
        grid_statuses = overview.after_stop(grid_statuses)
    node_ranks = overview.placement(view)
    culprits = {culprit.rank: culprit.node for culprit in finding.culprits} if finding else {}
    marked = overview.marked_ranks(culprits, finding.suspects if finding else (), view.world_size)
    few = view.among(marked) if len(marked) <= _MAX_STACKS_READ else ()
    awaited = {_waits_for(rank, statuses[rank.rank]) for rank in few}
    # Leave out the stall warning: the job's summary describes the same stall, and is more recent.
    warnings = [warning for warning in entry["warnings"] if warning["kind"] != Kind.STALL.value]
    entry |= {
        "warnings": warnings[:_MAX_WARNINGS],
        "warnings_open": len(warnings),
        "marked": fmt.ranges(marked),
        "marked_as": "culprit" if entry["verdict"] and culprits else "suspect",
        "marked_waits_for": awaited.pop() if len(awaited) == 1 else "",
        "grid": overview.grid(grid_statuses),
        "placement": [(node, fmt.ranges(numbers)) for node, numbers in node_ranks.items()],
        "silent_nodes": len({absence.node for absence in view.absences}),
        "nodes": overview.worst_nodes(node_ranks, view.hardware, grid_statuses, marked),
        "hardware": overview.hardware_totals(view.hardware.values()),
    }
    entry["urgency"] = overview.urgency(entry)
    return JobOverview(entry, view, statuses, grid_statuses, node_ranks)


def _common_fields(facts: JobFacts, view: View, late: Sequence[LateNode]) -> tuple[Json, Finding | None]:
    """Return the fields that `status` and the overview share, and the finding that names the culprits or suspects."""
    state, summary, budget, finding = JobStatus.STARTING, "no rank has registered", None, facts.verdict
    if facts.verdict is not None:
        summary = facts.verdict_headline
        state = JobStatus.OBSERVED if facts.is_observed else JobStatus.ENDING if view.live else JobStatus.ENDED
    elif view.ranks:
        decision = in_mid_step_as_running(view, judge(view), facts.has_stall_warning)
        state, summary, budget = decision.state, decision.summary, decision.outer or decision.budget
        finding = overview.suspected_finding(view, decision, facts.has_stall_warning)
    fields = {
        "state": state.value,
        "summary": summary,
        "ranks_seen": len(view.ranks.keys() - {number for node in late for number in node.ranks}),
        "step": max((rank.step for rank in view.ranks.values() if rank.step is not None), default=None),
        "step_is_counted": any(rank.step_is_counted for rank in view.ranks.values()),
        "verdict": facts.verdict and facts.verdict.kind_name,
        "budget": budget and {"name": budget.name, "limit_s": _round(budget.limit_s), "used_s": _round(budget.used_s)},
        "warnings": facts.fields["warnings"] + _hardware_warnings(view),
        "late": _late_fields(late),
    }
    return facts.fields | fields, finding


def _round(seconds: float) -> float | None:
    """Round a time for JSON. Infinity, which JSON lacks, becomes None."""
    return round(seconds, 2) if math.isfinite(seconds) else None


def _late_fields(late: Sequence[LateNode]) -> Json | None:
    """Return which nodes are late, and the age of the oldest answer shown for them, which is None if one has none."""
    if not late:
        return None
    ages = [node.age_s for node in late if node.age_s is not None]
    return {
        "nodes": sorted(node.node for node in late)[: overview.LISTED_NODES],
        "count": len(late),
        "ranks": fmt.ranges(number for node in late for number in node.ranks),
        "age_s": _round(max(ages)) if len(ages) == len(late) else None,
    }


def _hardware_warnings(view: View) -> list[dict[str, str]]:
    return [
        {"kind": WARNING_KINDS[fault.part].value, "summary": f"on {node}, {fault.text}"}
        for node, hardware in sorted(view.hardware.items())
        for fault in hardware.faults
        if fault.warns
    ]


def hardware_status(hardware: Hardware) -> Json:
    """Return one node's GPUs, links, faults and collectors, as `status` shows them."""
    faults = [fault for fault in hardware.faults if fault.warns]
    return {
        "gpus": [to_builtins(gpu) | {"healthy": is_healthy(gpu, faults)} for gpu in hardware.gpus],
        "links": to_builtins(hardware.links),
        "concerns": to_builtins(faults),
        "collectors": to_builtins(hardware.collectors),
    }


def _waits_for(rank: RankReport, status: RankStatus) -> str:
    """Return what an idle or working rank waits for, such as "its DataLoader", or "" if its stack does not say."""
    return stack_reading.waits_for(rank.stack) if status in (RankStatus.IDLE, RankStatus.WORKING) else ""


def rank_details(rank: RankReport, status: RankStatus) -> Json:
    return {
        "rank": rank.rank,
        "pid": rank.pid,
        "alive": rank.alive,
        "state": evidence.describe_status(rank, status),
        "step": rank.step,
        "step_is_counted": rank.step_is_counted,
        "beat_age_s": _round(rank.beat_age_s),
        "waits_for": _waits_for(rank, status),
        "collectives": to_builtins(rank.counters),
        "gpus": list(rank.gpu.uuids) if rank.gpu else [],
        "gpus_sure": bool(rank.gpu and rank.gpu.sure),
    }
