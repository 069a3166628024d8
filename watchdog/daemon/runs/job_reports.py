"""Keeps the reports of the jobs that have metrics up to date. A thread makes them, from copies of the records."""

import asyncio
import time
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

from watchdog.core.grouping import group_by
from watchdog.core.runs import accounting, lineage
from watchdog.core.runs.record import RunRecord
from watchdog.core.runs.report import Report
from watchdog.daemon.base.low_priority import SharedCall, compute_in_order
from watchdog.daemon.base.tasks import may_fail
from watchdog.daemon.control.job_controller import JobController
from watchdog.daemon.runs.run_log import RunLog

_KEPT_S = 1  # A running job's report is not made again sooner, however often it is scraped.
_WAIT_S = 1  # If new reports take longer, as for a job of a thousand attempts, a scrape gets the last ones.


class _Made(NamedTuple):
    """A report, and what it was made from."""

    report: Report
    records: list[RunRecord]  # The job's own.
    is_whole: bool  # The records of other daemons had been read.
    checked_at: float


class JobReports:
    """Each job's report, as `meshdog report` would have given it a moment ago."""

    def __init__(self, runs: RunLog) -> None:
        self._runs = runs
        self._made: WeakKeyDictionary[JobController, _Made] = WeakKeyDictionary()
        self._wanted: list[JobController] = []
        self._renewal = SharedCall(self._renew)

    async def recent(self, jobs: list[JobController]) -> dict[JobController, Report]:
        """Return the reports of those jobs that have had a rank here."""
        self._wanted = [job for job in jobs if job not in self._made or not _is_recent(self._made[job])]
        if self._wanted:
            await asyncio.wait([self._renewal.start()], timeout=_WAIT_S)
        return {job: self._made[job].report for job in jobs if job in self._made}

    async def _renew(self) -> None:
        wanted, self._wanted, changed = self._wanted, [], {}
        for job in wanted:
            with may_fail("account for a job's time"):
                records, made = await self._runs.copy_records(job), self._made.get(job)
                if made and made.is_whole and made.records == records:
                    self._made[job] = made._replace(checked_at=time.monotonic())
                elif records:
                    changed[job] = records
        for jobs in group_by(changed, lambda job: (changed[job][-1].uid, changed[job][-1].job)).values():
            with may_fail("account for a job's time"):
                await self._make({job: changed[job] for job in jobs})

    async def _make(self, namesakes: dict[JobController, list[RunRecord]]) -> None:
        """Make the reports of jobs that have one owner and name, and so the same candidates for earlier attempts."""
        own, earlier = await self._runs.copy_namesakes(next(iter(namesakes.values()))[-1])
        attempts = await compute_in_order(partial(lineage.own_and_earlier, own, earlier or []))
        for job, records in namesakes.items():
            report = await compute_in_order(partial(_report_up_to, records[-1], attempts))
            self._made[job] = _Made(report, records, earlier is not None, time.monotonic())


def _is_recent(made: _Made) -> bool:
    return made.is_whole and time.monotonic() - made.checked_at < _KEPT_S


def _report_up_to(last: RunRecord, attempts: list[RunRecord]) -> Report:
    return accounting.report_of(lineage.attempts_up_to(last, attempts))
