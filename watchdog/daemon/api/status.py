"""Builds a job's entry in `meshdog status`."""

import asyncio
import logging
import math
import time
from collections.abc import Sequence
from typing import Any

import msgspec

from watchdog.core import fmt, stack_reading
from watchdog.core.checks.activity import activities
from watchdog.core.grouping import group_by
from watchdog.core.hardware import Hardware, is_healthy
from watchdog.core.judge import judge
from watchdog.core.report import evidence, overview
from watchdog.core.report.late_answers import LateNode
from watchdog.core.report.shown_state import in_mid_step_as_running
from watchdog.core.samples import RankReport
from watchdog.core.states import JobStatus, RankStatus
from watchdog.core.verdicts import Finding, Kind
from watchdog.core.view import View
from watchdog.daemon.api.shown_view import ShownViews
from watchdog.daemon.base.tasks import REST_PER_WORK, spawn
from watchdog.daemon.checks import local_readings
from watchdog.daemon.control.hardware_warnings import WARNING_KINDS
from watchdog.daemon.control.job_controller import JobController
from watchdog.daemon.control.shown_save import last_save

log = logging.getLogger(__name__)
_MIN_INTERVAL_S = 0.05  # Between two roll calls for one job. It limits a flood, and is too short for a user to notice.
_NODES_PER_YIELD = 64


class StatusPoller:
    """Makes one job's roll calls for `status`. Concurrent requests share one, so they do not add load on the ranks."""

    def __init__(self, views: ShownViews) -> None:
        self._views = views
        self._next: asyncio.Task[dict[str, Any] | None] | None = None
        self._polling = asyncio.Lock()
        self._not_before = 0.0

    async def poll(self, job: JobController) -> dict[str, Any] | None:
        """Return the job's status from a roll call that starts after this call, or None after an internal error."""
        self._next = self._next or spawn(self._poll(job))
        return await asyncio.shield(self._next)

    async def _poll(self, job: JobController) -> dict[str, Any] | None:
        async with self._polling:
            await asyncio.sleep(self._not_before - time.monotonic())
            self._next = None
            try:
                view, late = await self._views.read(job)
                began = time.monotonic()
                status = await job_status(job, view, late)
            except Exception:  # An error in one job must not hide the other jobs.
                log.exception("internal error in job %s", job.name)
                return None
            self._not_before = began + max(_MIN_INTERVAL_S, (time.monotonic() - began) * (1 + REST_PER_WORK))
            return status


def id_of(job: JobController) -> str:
    """Return the id that users see for a job, which is the id of its current attempt."""
    return job.current.id.random_id


def _round(seconds: float) -> float | None:
    """Round a time for JSON. Infinity, which JSON lacks, becomes None."""
    return round(seconds, 2) if math.isfinite(seconds) else None


def with_private_text(status: dict[str, Any], job: JobController, uid: int) -> dict[str, Any]:
    """Return the status with what only root and the owner may see, if `uid` is one of them.

    That is the verdict's full summary, which may quote an exception, and the places in the script where steps are slow.
    """
    if uid not in (0, job.key.uid) or status["id"] != id_of(job):
        return status
    status = status | {"slowdowns": _slowdowns(job, private=True)}
    ending = job.endings.get(job.current)
    return status if ending is None else status | {"summary": ending.finding.summary}


def _slowdowns(job: JobController, private: bool) -> list[dict[str, Any]]:
    known = job.slowdowns.get(job.current)
    return [msgspec.to_builtins(found) | ({} if private else {"place": ""}) for found in known.found] if known else []


def _late_fields(late: Sequence[LateNode]) -> dict[str, Any] | None:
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


def common_fields(job: JobController, view: View, late: Sequence[LateNode]) -> tuple[dict[str, Any], Finding | None]:
    """Return the fields that `status` and the overview share, and the finding that names the culprits or suspects."""
    open_warnings = [warning.finding for warning in job.warnings.active]
    warned = any(warning.kind is Kind.STALL for warning in open_warnings)
    decision = in_mid_step_as_running(view, judge(view), warned) if view.ranks else None
    state, summary = (decision.state, decision.summary) if decision else (JobStatus.STARTING, "no rank has registered")
    budget = decision and (decision.outer or decision.budget)
    if (ending := job.endings.get(job.current)) is not None:
        summary, budget = ending.finding.headline, None
        state = JobStatus.OBSERVED if ending.observed else JobStatus.ENDING if view.live else JobStatus.ENDED
    suspected = overview.suspected_finding(view, decision, warned) if decision else None
    warnings = [{"kind": warning.kind_name, "summary": warning.headline} for warning in open_warnings]
    incidents = (*job.checks.warnings.incidents.values(), *job.saves.warnings)
    warnings += [{"kind": incident.kind, "summary": incident.headline} for incident in incidents]
    fields = {
        "job": job.name,
        "job_address": job.address,
        "id": id_of(job),
        "state": state.value,
        "summary": summary,
        "world_size": job.key.world_size,
        "ranks_seen": len(view.ranks.keys() - {number for node in late for number in node.ranks}),
        "step": max((rank.step for rank in view.ranks.values() if rank.step is not None), default=None),
        "step_is_counted": any(rank.step_is_counted for rank in view.ranks.values()),
        "attempt": job.current.id.number,
        "mode": "observe" if job.state.observe else "enforce",
        "uid": job.key.uid,
        "scheduler_job": job.scheduler_job,
        "verdict": ending and ending.verdict.finding.kind_name,
        "budget": budget and {"name": budget.name, "limit_s": _round(budget.limit_s), "used_s": _round(budget.used_s)},
        "warnings": warnings + _hardware_warnings(view),
        "can_save": job.state.can_save,
        "has_bad_save": bool(job.bad_save_kind),
        "last_save": msgspec.to_builtins(last_save(job, time.monotonic())),
        "late": _late_fields(late),
        "slowdowns": _slowdowns(job, private=False),
    }
    return fields, ending.verdict.finding if ending else suspected


async def job_status(job: JobController, view: View, late: Sequence[LateNode] = ()) -> dict[str, Any]:
    """Return the job's full entry in `status`, without private text."""
    fields, finding = common_fields(job, view, late)
    return fields | {
        "culprits": msgspec.to_builtins(list(finding.culprits)) if finding else [],
        "suspects": list(finding.suspects) if finding else [],
        "nodes": sorted({rank.node for rank in view.ranks.values()}),
        "silent_nodes": sorted({absence.node for absence in view.absences}),
        "unseen_ranks": fmt.ranges(view.unwatched),
        "silent_ranks": fmt.ranges(number for absence in view.absences for number in absence.ranks),
        "ranks": msgspec.to_builtins(evidence.ranks_by_state(view)),
        "checks": msgspec.to_builtins(activities(local_readings.current(job, last=1).series)),
        "node_details": await _node_details(view),
    }


def _hardware_warnings(view: View) -> list[dict[str, str]]:
    return [
        {"kind": WARNING_KINDS[fault.part].value, "summary": f"on {node}, {fault.text}"}
        for node, hardware in sorted(view.hardware.items())
        for fault in hardware.faults
        if fault.warns
    ]


def hardware_status(hardware: Hardware) -> dict[str, Any]:
    """Return one node's GPUs, links, faults and collectors, as `status` shows them."""
    faults = [fault for fault in hardware.faults if fault.warns]
    return {
        "gpus": [msgspec.to_builtins(gpu) | {"healthy": is_healthy(gpu, faults)} for gpu in hardware.gpus],
        "links": msgspec.to_builtins(hardware.links),
        "concerns": msgspec.to_builtins(faults),
        "collectors": msgspec.to_builtins(hardware.collectors),
    }


async def _node_details(view: View) -> list[dict[str, Any]]:
    """Return each node's ranks and hardware."""
    statuses, by_node = evidence.rank_statuses(view), group_by(view.among(view.ranks), lambda rank: rank.node)
    details = []
    for node in sorted(by_node):
        ranks = [rank_details(rank, statuses[rank.rank]) for rank in by_node[node]]
        details.append({"node": node, "ranks": ranks, **hardware_status(view.hardware.get(node, Hardware()))})
        if len(details) % _NODES_PER_YIELD == 0:
            await asyncio.sleep(0)  # Let the event loop judge jobs in the meantime.
    return details


def waits_for(rank: RankReport, status: RankStatus) -> str:
    """Return what an idle or working rank waits for, such as "its DataLoader", or "" if its stack does not say."""
    return stack_reading.waits_for(rank.stack) if status in (RankStatus.IDLE, RankStatus.WORKING) else ""


def rank_details(rank: RankReport, status: RankStatus) -> dict[str, Any]:
    return {
        "rank": rank.rank,
        "pid": rank.pid,
        "alive": rank.alive,
        "state": evidence.describe_status(rank, status),
        "step": rank.step,
        "step_is_counted": rank.step_is_counted,
        "beat_age_s": _round(rank.beat_age_s),
        "waits_for": waits_for(rank, status),
        "collectives": msgspec.to_builtins(rank.counters),
        "gpus": list(rank.gpu.uuids) if rank.gpu else [],
        "gpus_sure": bool(rank.gpu and rank.gpu.sure),
    }
