"""Reads a job's entry in `meshdog status`. core/report/job_entries.py builds it, from a copy of the job's state."""

import logging
import time
from functools import partial
from typing import Any

import msgspec

from watchdog.core.checks.activity import activities
from watchdog.core.report.job_entries import JobFacts, node_details, status_parts
from watchdog.core.verdicts import Kind
from watchdog.daemon.api.shown_view import ShownViews
from watchdog.daemon.base.low_priority import compute_in_order_for, give_way
from watchdog.daemon.checks import local_readings
from watchdog.daemon.control.job_controller import JobController
from watchdog.daemon.control.shown_save import last_save

log = logging.getLogger(__name__)


async def read_status(views: ShownViews, job: JobController) -> dict[str, Any] | None:
    """Make a roll call. Return the job's entry without private text, or None after an internal error."""
    try:
        view, late = await views.read(job)
        checks = msgspec.to_builtins(activities(local_readings.current(job, last=1).series))
        parts = await compute_in_order_for(view.world_size, partial(status_parts, facts_of(job), view, late))
        details = []
        for node in parts.entry["nodes"]:  # Encoded at once, since a large job's would be a million objects.
            await give_way()
            details.append(msgspec.Raw(msgspec.json.encode(node_details(parts, view, node))))
    except Exception:  # An error in one job must not hide the other jobs.
        log.exception("internal error in job %s", job.name)
        return None
    return parts.entry | {"checks": checks, "node_details": details}


def id_of(job: JobController) -> str:
    """Return the id that users see for a job, which is the id of its current attempt."""
    return job.current.id.random_id


def facts_of(job: JobController) -> JobFacts:
    """Return a copy of what the views show of the job's state. Another thread may read it."""
    open_warnings = [warning.finding for warning in job.warnings.active]
    warnings = [{"kind": warning.kind_name, "summary": warning.headline} for warning in open_warnings]
    incidents = (*job.checks.warnings.incidents.values(), *job.saves.warnings)
    warnings += [{"kind": incident.kind, "summary": incident.headline} for incident in incidents]
    fields = {
        "job": job.name,
        "job_address": job.address,
        "id": id_of(job),
        "world_size": job.key.world_size,
        "attempt": job.current.id.number,
        "mode": "observe" if job.state.observe else "enforce",
        "uid": job.key.uid,
        "scheduler_job": job.scheduler_job,
        "warnings": warnings,
        "can_save": job.state.can_save,
        "has_bad_save": bool(job.bad_save_kind),
        "last_save": msgspec.to_builtins(last_save(job, time.monotonic())),
        "slowdowns": _slowdowns(job, private=False),
    }
    has_stall_warning = any(warning.kind is Kind.STALL for warning in open_warnings)
    if (ending := job.endings.get(job.current)) is None:
        return JobFacts(fields, has_stall_warning)
    return JobFacts(fields, has_stall_warning, ending.verdict.finding, ending.finding.headline, ending.observed)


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
