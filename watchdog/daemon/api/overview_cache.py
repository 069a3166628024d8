"""Builds and caches a job's entry in the overview, which the status page and `status --watch` show.

Those views poll for as long as they are open, so the cache decides how often to make a roll call.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from watchdog.core.hardware import Hardware
from watchdog.core.report import overview
from watchdog.core.report.job_entries import JobOverview, job_overview, rank_details
from watchdog.core.report.late_answers import LateNode
from watchdog.core.states import JobStatus, RankStatus
from watchdog.core.view import View
from watchdog.daemon.api.shown_view import ShownViews
from watchdog.daemon.api.status import facts_of, id_of
from watchdog.daemon.base.errors import RequestError
from watchdog.daemon.base.low_priority import compute_in_order_for
from watchdog.daemon.base.tasks import spawn
from watchdog.daemon.control.job_controller import JobController

log = logging.getLogger(__name__)
_INTERVAL_S = 1.0  # Between roll calls for a running job. Views refresh every 2 s, so each refresh has new data.
_INTERVAL_S_PER_NODE = 0.005  # Limits a large job to 200 nodes' answers a second.
# A roll call asks a rank that makes no progress for a Flight Recorder dump, which holds the rank's GIL. So once a rank
# has been quiet for 2 s, make a roll call only every 5 s. The judge's own roll calls are at least that frequent.
_QUIET_S, _QUIET_INTERVAL_S = 2.0, 5.0
_REST_PER_WORK = 9  # Keeps one job's overview to a tenth of a core.
_REFRESH_WAIT_S = 1.0  # If a refresh takes longer, serve the cached overview, so that a slow node delays no view.
_KEEP_S = 60  # How long an overview stays cached once it is out of date. An open view asks again far sooner.


class OverviewCache:
    """One job's latest overview, shared by all viewers and refreshed only on request."""

    def __init__(self, views: ShownViews) -> None:
        self._views = views
        self._cached: JobOverview | None = None
        self._refreshing: asyncio.Task[None] | None = None
        self._expiry: asyncio.TimerHandle | None = None
        self._events: object = None  # The attempt, verdict, warnings and pause at the last refresh.
        self._taken_at = self._rest_until = self._due_at = 0.0

    async def read(self, job: JobController) -> dict[str, Any] | None:
        """Return the job's entry in the overview, with its age, or None if it could not be built."""
        cached = await self._latest(job)
        return cached.entry | {"age_s": round(time.monotonic() - self._taken_at, 1)} if cached else None

    async def node(self, job: JobController, name: str) -> dict[str, Any]:
        """Return one node's ranks and hardware from the cached overview. Raises RequestError."""
        cached = self._cached or await self._latest(job)
        if cached is None or name not in cached.node_ranks:
            raise RequestError("that job has no such node; api/v1/overview lists them")
        view = cached.view
        ranks = [  # The JSON key "kind" holds the rank's status in the grid.
            rank_details(view.ranks[number], cached.statuses[number]) | {"kind": cached.grid_statuses[number].value}
            if number in view.ranks
            else {"rank": number, "state": RankStatus.SILENT.value, "kind": RankStatus.SILENT.value}
            for number in cached.node_ranks[name]
        ]
        return {"node": name, "ranks": ranks, **overview.machine(view.hardware.get(name, Hardware()))}

    async def _latest(self, job: JobController) -> JobOverview | None:
        """Return the cached overview, after refreshing it if that is due. A new verdict or warning makes it due."""
        now, verdict = time.monotonic(), job.current.verdict
        warning_ids = (*job.warnings.ids, *job.checks.warnings.ids)
        events = (id_of(job), verdict and verdict.tag, warning_ids, now < job.state.paused_until)
        due = now >= self._rest_until and (now >= self._due_at or events != self._events)
        if due and (self._refreshing is None or self._refreshing.done()):
            self._events, self._refreshing = events, spawn(self._refresh(job))
        if self._refreshing is not None:
            await asyncio.wait([self._refreshing], timeout=_REFRESH_WAIT_S if self._cached else None)
        return self._cached

    async def _refresh(self, job: JobController) -> None:
        """Make a roll call, cache its summary, and schedule the next refresh and the expiry."""
        began, cpu_s = time.monotonic(), time.process_time()
        interval_s = _INTERVAL_S
        try:
            view, late = await self._views.read(job)
            taken_at, cached = time.monotonic(), await summarise(job, view, late)
            self._taken_at, self._cached = taken_at, cached
            changes_soon = late or cached.entry["state"] in (JobStatus.ENDING, JobStatus.PAUSED)
            if not changes_soon and any(rank.quiet_s >= _QUIET_S for rank in view.live):
                interval_s = _QUIET_INTERVAL_S
            interval_s = max(interval_s, len(cached.node_ranks) * _INTERVAL_S_PER_NODE)
        except Exception:  # An error in one job must not hide the other jobs.
            log.exception("internal error in job %s", job.name)
        # Count all the daemon's CPU time during the roll call: most of the work is decoding the nodes' answers.
        self._rest_until = time.monotonic() + (time.process_time() - cpu_s) * _REST_PER_WORK
        self._due_at = began + interval_s
        if self._expiry is not None:
            self._expiry.cancel()
        keep_s = max(self._due_at, self._rest_until) - time.monotonic() + _KEEP_S
        self._expiry = asyncio.get_running_loop().call_later(keep_s, self._expire)

    def _expire(self) -> None:
        """Drop the overview, which nobody is viewing. A large job's takes tens of megabytes."""
        self._cached = None


async def summarise(job: JobController, view: View, late: Sequence[LateNode] = ()) -> JobOverview:
    return await compute_in_order_for(view.world_size, partial(job_overview, facts_of(job), view, late))
