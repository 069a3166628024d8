"""Keeps a record of every attempt of every job on this node."""

import asyncio
import math
import secrets
import time
from collections.abc import Collection
from functools import partial
from weakref import WeakSet

from watchdog.core.incident import Incident
from watchdog.core.mesh.attempts import Assignment
from watchdog.core.runs import accounting, lineage
from watchdog.core.runs.meter import Meter, Reading, Stretch
from watchdog.core.runs.record import FORMAT, RunRecord, write_interval_s
from watchdog.core.runs.report import Outcome, Report
from watchdog.daemon.base.tasks import REST_PER_WORK, log_failure, may_fail, spawn
from watchdog.daemon.control.job_controller import JobController
from watchdog.daemon.ranks.rank import Rank
from watchdog.daemon.runs import record_files
from watchdog.daemon.runs.attempt_recorder import AttemptRecorder, Origin
from watchdog.daemon.runs.record_store import RecordStore

_OPEN_RECORDERS = 3  # A verdict or a slow starter may still come for an attempt that is this far back.
_READ_S = 10  # The longest wait for the stored records, before an attempt's record is begun afresh.
_FLUSH_S = 1
_FIRST_NODES = 8  # Of a larger job, only these read the other nodes' folders, and print the summary.
_REPORT_KEPT_S = 1
_BURST_S = 0.5  # One scrape may use the time for reports that has been left unused over this long.
_WRITE_S_PER_JOB, _WRITE_S = 0.02, (0.5, 10)  # With many jobs, each one's record is written less often.


class _JobRuns:
    """The attempts of one job that are being recorded."""

    def __init__(self) -> None:
        self.recorders: list[AttemptRecorder] = []
        self.seen: WeakSet[Assignment] = WeakSet()
        self.states: dict[AttemptRecorder, tuple[object, ...]] = {}  # Each one's `state` when it was last stored.
        self.report: tuple[Report | None, float] = None, -math.inf  # With the time until which it may be reused.


class RunLog:
    """Call `update` at every tick, and `close` when the daemon stops."""

    def __init__(self, state_dir: str) -> None:
        self._store, self._origin = RecordStore(state_dir), Origin(record_files.this_daemon())
        self._started_at = time.monotonic()
        self._jobs: dict[JobController, _JobRuns] = {}
        self._ended: list[RunRecord] = []  # This daemon's own latest records, once they can no longer change.
        # By file name prefix: the records that were stored before a job that is here now was first asked about.
        self._earlier: dict[str, asyncio.Task[list[RunRecord]]] = {}
        self._run_began_at = math.inf
        self._sums_up = self._reads_other_nodes = True
        self._stale_reports: dict[_JobRuns, None] = {}  # In the order in which they were asked for.
        self._rests_until = -math.inf

    def begin_command(self) -> None:
        """Note that `meshdog run` has started its command, or has started it again."""
        self._run_began_at = time.monotonic()
        daemon, launcher, _, launch = self._origin
        self._origin = Origin(daemon, launcher or secrets.token_hex(8), self._run_began_at, launch + 1)

    def update(self, jobs: Collection[JobController], now: float) -> None:
        for job in jobs:
            with may_fail("record a job's run"):
                self._update_job(job, now)
        while self._stale_reports and time.monotonic() >= self._rests_until:
            del self._stale_reports[runs := next(iter(self._stale_reports))]
            with may_fail("account for a job's time"):
                self._recent_report(runs)
        if len(self._jobs) > len(jobs):
            for job in self._jobs.keys() - set(jobs):
                with may_fail("record a job's run"):
                    self._close_job(job, now)
            if not self._origin.launcher:  # A sidecar needs them for its summary.
                wanted = {record_files.job_prefix(job.key.uid, job.name) for job in jobs}
                self._earlier = {prefix: task for prefix, task in self._earlier.items() if prefix in wanted}

    def _update_job(self, job: JobController, now: float) -> None:
        if (runs := self._jobs.get(job)) is None:
            runs = self._jobs[job] = _JobRuns()
            job.read_report = partial(self._recent_report, runs)
        for assignment, rank in job.ranks.items():
            if assignment not in runs.seen:
                runs.seen.add(assignment)
                if not any(rank in recorder.ranks.values() for recorder in runs.recorders):
                    self._add(job, runs, rank)
        for recorder in list(runs.recorders):
            recorder.update(now, recorder is runs.recorders[-1])
            if not recorder.ranks and recorder.record.meter.steps <= 1:  # They were no ranks of this job.
                self._discard(runs, recorder)
            elif recorder.held_readings is None and self._is_due(runs, recorder, now):
                self._write(runs, recorder, now)
        while len(runs.recorders) > _OPEN_RECORDERS:
            self._close(runs, runs.recorders[0], now)

    def _is_due(self, runs: _JobRuns, recorder: AttemptRecorder, now: float) -> bool:
        has_changed, unsaved_s = runs.states.get(recorder) != recorder.state, now - recorder.written_at
        if not recorder.is_running:
            return has_changed
        if unsaved_s < min(max(_WRITE_S[0], len(self._jobs) * _WRITE_S_PER_JOB), _WRITE_S[1]):
            return False
        return has_changed or unsaved_s > write_interval_s(recorder.record.meter.last.at_s)

    def _add(self, job: JobController, runs: _JobRuns, rank: Rank) -> None:
        holders = (each for each in job.state.attempts.history if rank.assignment in each.assignments.values())
        attempt = [job.current, *holders][-1]
        candidates = [each for each in runs.recorders if attempt in each.attempts] or runs.recorders
        if candidates and candidates[-1].takes(rank, attempt):
            candidates[-1].add(rank)
            return
        for earlier in runs.recorders:  # Their ranks were only left over.
            earlier.attempts = [earlier.attempts[0], *(each for each in earlier.attempts[1:] if each is not attempt)]
        runs.recorders.append(recorder := AttemptRecorder(job, attempt, rank, self._origin))
        self._origin = self._origin._replace(launched_at=None)
        self._reads_other_nodes = rank.assignment.rank < _FIRST_NODES * rank.hook.identity.local_size
        if self._origin.launcher:
            self._read_earlier(recorder.record)
        elif rank.assignment.started_at < self._started_at:
            recorder.held_readings = []
            spawn(self._continue(recorder))

    async def _continue(self, recorder: AttemptRecorder) -> None:
        """Continue the record of ranks that were running before this daemon, if an earlier daemon has left one."""
        await asyncio.wait([reading := self._read_earlier(recorder.record)], timeout=_READ_S)
        if (old := recorder.continue_from(reading.result() if reading.done() else [])) is not None:
            recorder.file_name = record_files.file_name(old)
            reading.result().remove(old)

    def _discard(self, runs: _JobRuns, recorder: AttemptRecorder) -> None:
        runs.recorders.remove(recorder)
        runs.states.pop(recorder, None)
        self._store.remove(recorder.file_name)
        if recorder.record.launch_s:
            self._origin = self._origin._replace(launched_at=self._run_began_at)

    def _write(self, runs: _JobRuns, recorder: AttemptRecorder, now: float) -> None:
        recorder.file_name = self._store.put(recorder.describe(), recorder.file_name)
        recorder.written_at, runs.states[recorder] = now, recorder.state

    def _close(self, runs: _JobRuns, recorder: AttemptRecorder, now: float) -> None:
        runs.recorders.remove(recorder)
        if recorder.held_readings is None:  # Or else it might replace a longer record of the same attempt.
            self._sums_up = recorder.describe().first_rank < _FIRST_NODES * max(1, len(recorder.ranks))
            if recorder.is_running:
                recorder.record.outcome = Outcome.UNKNOWN
            self._keep(recorder.record, recorder.file_name)
        runs.states.pop(recorder, None)

    def _keep(self, record: RunRecord, old_name: str = "") -> None:
        self._store.put(record, old_name)
        self._ended.append(record)
        del self._ended[: -record_files.KEPT]

    def _close_job(self, job: JobController, now: float) -> None:
        try:
            self._update_job(job, now)
        finally:
            runs = self._jobs.pop(job)
        for recorder in list(runs.recorders):
            self._close(runs, recorder, now)

    async def close(self) -> None:
        """Store every record. An attempt that still runs is marked `unknown`, until a daemon continues its record."""
        self.update((), time.monotonic())
        await self._store.flush(_FLUSH_S)

    def record_launch_failure(self, incident: Incident) -> None:
        """Record a verdict on the launchers of `meshdog run`. It ends an attempt even if no rank has been seen."""
        began = time.time() - (age_s := time.monotonic() - self._run_began_at)
        recorders = [each for runs in self._jobs.values() for each in runs.recorders if each.record.started >= began]
        for recorder in recorders:
            recorder.record_launch_failure(incident)
        if recorders or any(record.started >= began for record in self._ended):
            return
        meter = Meter(Reading(age_s), gap=Stretch(age_s))
        record = RunRecord(format=FORMAT, id=incident.id, job=incident.job, started=began, meter=meter)
        record.uid, record.node, record.scheduler_job = incident.uid, incident.node, incident.scheduler_job
        record.launchers, record.outcome, record.incidents = (self._origin.launcher,), Outcome.FAILED, (incident.id,)
        record.kind, record.headline, record.verdict = incident.kind, incident.headline, incident.id
        self._keep(record)

    def _own_records(self) -> list[RunRecord]:
        recorders = (each for runs in self._jobs.values() for each in runs.recorders if each.held_readings is None)
        return [*(recorder.describe() for recorder in recorders), *self._ended]

    def _read_earlier(self, record: RunRecord) -> asyncio.Task[list[RunRecord]]:
        async def read() -> list[RunRecord]:
            try:
                return await self._store.read(prefix, self._reads_other_nodes)
            except OSError as error:
                log_failure("read the records of earlier runs", error)
                return []

        if (prefix := record_files.job_prefix(record.uid, record.job)) not in self._earlier:
            self._earlier[prefix] = spawn(read())
        return self._earlier[prefix]

    def _report_up_to(self, last: RunRecord) -> Report:
        """Return the report on a job that has run here. It lacks other daemons' attempts until they have been read."""
        reading = self._earlier.get(record_files.job_prefix(last.uid, last.job))
        earlier = reading.result() if reading is not None and reading.done() and not reading.cancelled() else []
        own = [*(recorder.record for runs in self._jobs.values() for recorder in runs.recorders), *self._ended]
        alike = [record for record in own if (record.uid, record.job) == (last.uid, last.job)]
        # This node's own view comes first, since a copy that was read from disk is out of date.
        known = {name for record in alike for name in (record.id, *record.aliases)}
        others = [record for record in earlier if known.isdisjoint((record.id, *record.aliases))]
        return accounting.report_of(lineage.attempts_up_to(last, lineage.one_for_each_attempt([*alike, *others])))

    def _recent_report(self, runs: _JobRuns) -> Report | None:
        """Return a job's report for the metrics. If reports have just taken long, return the last and renew it soon."""
        if (began := time.monotonic()) < runs.report[1] or not runs.recorders:
            return runs.report[0]
        if began < self._rests_until:
            self._stale_reports[runs] = None
            return runs.report[0]
        self._stale_reports.pop(runs, None)
        last = [recorder.describe() for recorder in runs.recorders][-1]
        is_whole = self._read_earlier(last).done()
        report, now = self._report_up_to(last), time.monotonic()
        runs.report = report, now + _REPORT_KEPT_S if is_whole else now
        self._rests_until = max(self._rests_until, began - _BURST_S) + (now - began) * (1 + REST_PER_WORK)
        return report

    def closing_report(self) -> tuple[Report, int] | None:
        """Return the report on the longest job of a sidecar that has closed, and how many runs of other jobs it had."""
        if not (self._ended and self._sums_up):
            return None
        longest = max(self._ended, key=lambda record: (record.meter.steps > 0, record.meter.last.at_s))
        attempts = lineage.find_job(self._ended, longest.id) or [longest]
        return self._report_up_to(attempts[-1]), len({record.id for record in self._ended}) - len(attempts)

    @property
    def is_saved(self) -> bool:
        return self._store.is_saved

    async def find_job(self, name: str | None, uid: int) -> list[RunRecord]:
        """Return the records of the latest job with this name or id, among those that the user `uid` may read."""
        stored = await self._store.read(f"{uid}-" if uid else "", other_nodes=True)
        return lineage.find_job([*(each for each in self._own_records() if uid in (0, each.uid)), *stored], name)
