"""A job's entry in the overview. Live views ask without end, so the daemon and not they sets the roll calls' pace."""

import asyncio
import logging
import time
from dataclasses import dataclass
from typing import Any

from watchdog.core import fmt
from watchdog.core.hardware import Hardware
from watchdog.core.mesh.wire import Purpose
from watchdog.core.report import evidence, overview
from watchdog.core.states import JobStatus, RankStatus
from watchdog.core.view import View
from watchdog.daemon.api.status import heading, id_of, rank_details
from watchdog.daemon.base.errors import RequestError
from watchdog.daemon.base.tasks import spawn
from watchdog.daemon.control.job_controller import JobController
from watchdog.daemon.incidents.incident_files import Incident
from watchdog.daemon.job import roll_call

log = logging.getLogger(__name__)
_SPACING_S = 1.0
_SPACING_S_PER_NODE = 0.005
# A rank that has stood still is asked for a dump that holds its GIL. The judge asks at least this often anyway.
_STILL_S, _STILL_SPACING_S = 2.0, 5.0
_REST_PER_WORK = 9
_PATIENCE_S = 1.0  # For a fresh reading, where there is an older one to give.
_KEPT_S = 60
_MAX_WARNINGS = 8


@dataclass(frozen=True)
class JobOverview:
    entry: dict[str, Any]
    view: View
    statuses: dict[int, RankStatus]
    kinds: dict[int, RankStatus]  # As the grid shows them.
    places: dict[str, list[int]]
    taken_at: float


class OverviewCache:
    def __init__(self) -> None:
        self._reading: JobOverview | None = None
        self._taking: asyncio.Task[None] | None = None
        self._forgetting: asyncio.TimerHandle | None = None
        self._news: object = None
        self._rest_until = self._due_at = 0.0

    async def read(self, job: JobController) -> dict[str, Any] | None:
        reading = await self._latest(job)
        return reading.entry | {"age_s": round(time.monotonic() - reading.taken_at, 1)} if reading else None

    async def node(self, job: JobController, name: str) -> dict[str, Any]:
        reading = self._reading or await self._latest(job)
        if reading is None or name not in reading.places:
            raise RequestError("that job has no such node; api/v1/overview lists them")
        view = reading.view
        ranks = [
            rank_details(view.ranks[number], reading.statuses[number]) | {"kind": reading.kinds[number].value}
            if number in view.ranks
            else {"rank": number, "state": "silent", "kind": "silent"}
            for number in reading.places[name]
        ]
        return {"node": name, "ranks": ranks, **overview.machine(view.hardware.get(name, Hardware()))}

    async def _latest(self, job: JobController) -> JobOverview | None:
        now, verdict = time.monotonic(), job.current.verdict
        news = (id_of(job), verdict and verdict.tag, job.warnings.ids, now < job.state.paused_until)
        due = now >= self._rest_until and (now >= self._due_at or news != self._news)
        if due and (self._taking is None or self._taking.done()):
            self._news, self._taking = news, spawn(self._take(job))
        if self._taking is not None:
            await asyncio.wait([self._taking], timeout=_PATIENCE_S if self._reading else None)
        return self._reading

    async def _take(self, job: JobController) -> None:
        began, cpu_s = time.monotonic(), time.thread_time()
        spacing_s = _SPACING_S
        try:
            view = (await roll_call.call_roll(job, Purpose.STATUS)).view
            self._reading = reading = await summarise(job, view)
            if reading.entry["state"] != JobStatus.ENDING and any(rank.quiet_s >= _STILL_S for rank in view.live):
                spacing_s = _STILL_SPACING_S
            spacing_s = max(spacing_s, len(reading.places) * _SPACING_S_PER_NODE)
        except Exception:  # One job must not hide the others.
            log.exception("internal error in job %s", job.name)
        # Decoding the answers is most of the work, so the whole loop's time during the call is counted.
        self._rest_until = time.monotonic() + (time.thread_time() - cpu_s) * _REST_PER_WORK
        self._due_at = began + spacing_s
        if self._forgetting is not None:
            self._forgetting.cancel()
        kept_s = max(self._due_at, self._rest_until) - time.monotonic() + _KEPT_S
        self._forgetting = asyncio.get_running_loop().call_later(kept_s, self._forget)

    def _forget(self) -> None:
        """A large job's view is tens of megabytes, and nobody is looking."""
        self._reading = None


async def summarise(job: JobController, view: View) -> JobOverview:
    """In stages, between which the loop goes on judging."""
    taken_at = time.monotonic()
    entry, finding = heading(job, view)
    await asyncio.sleep(0)
    statuses = evidence.rank_statuses(view)
    await asyncio.sleep(0)
    kinds, places = overview.grid_statuses(view, statuses, calm=finding is None), overview.placement(view)
    culprits = {each.rank: each.node for each in finding.culprits} if finding else {}
    marked = overview.pointed_at(culprits, finding.suspects if finding else (), view.world_size)
    warnings = [each for each in entry["warnings"] if each["kind"] != "stall"]  # The summary says that, and is newer.
    entry |= {
        "warnings": warnings[:_MAX_WARNINGS],
        "warnings_open": len(warnings),
        "marked": fmt.ranges(marked),
        "marked_as": "culprit" if entry["verdict"] and culprits else "suspect",
        "grid": overview.grid(kinds),
    }
    await asyncio.sleep(0)
    entry |= {
        "placement": [(node, fmt.ranges(numbers)) for node, numbers in places.items()],
        "silent_nodes": len({absence.node for absence in view.absences}),
        "nodes": overview.worst_nodes(places, view.hardware, kinds, marked),
    }
    await asyncio.sleep(0)
    entry["hardware"] = overview.hardware_totals(view.hardware.values())
    return JobOverview(entry, view, statuses, kinds, places, taken_at)


def incident_in_brief(incident: Incident, private: bool) -> dict[str, Any]:
    """Without its culprits and suspects, which may be thousands. Its summary names the first ones."""
    names = ("id", "job", "node", "kind", "action", "severity", "scheduler_job", "time", "resolved", "advice")
    summary = incident.summary if private else incident.headline
    return {name: getattr(incident, name) for name in names} | {"summary": summary}
