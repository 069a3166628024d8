"""Keeps a record of every attempt of every job on this node."""

import asyncio
import copy
import math
import secrets
import time
from collections.abc import Collection, Iterable
from functools import partial
from weakref import WeakSet

from watchdog.core.incident import Incident
from watchdog.core.mesh.attempts import Assignment
from watchdog.core.runs import accounting, lineage
from watchdog.core.runs.meter import Meter, Reading, Stretch
from watchdog.core.runs.record import FORMAT, RunRecord, write_interval_s
from watchdog.core.runs.report import Outcome, Report
from watchdog.daemon.base.low_priority import compute_in_order, give_way
from watchdog.daemon.base.tasks import log_failure, may_fail, spawn
from watchdog.daemon.control.job_controller import JobController
from watchdog.daemon.ranks.rank import Rank
from watchdog.daemon.runs import record_files
from watchdog.daemon.runs.attempt_recorder import AttemptRecorder, Origin
from watchdog.daemon.runs.record_store import RecordStore

_OPEN_RECORDERS = 3  # A verdict or a slow starter may still come for an attempt that is this far back.
_READ_S = 10  # The longest wait for the stored records, before an attempt's record is begun afresh.
_FLUSH_S = 1
_FIRST_NODES = 8  # Of a larger job, only these read the other nodes' folders, and print the summary.
_WRITE_S_PER_JOB, _WRITE_S = 0.02, (0.5, 10)  # With many jobs, each one's record is written less often.


class _JobRuns:
    """The attempts of one job that are being recorded."""

    def __init__(self) -> None:
        self.recorders: list[AttemptRecorder] = []
        self.seen: WeakSet[Assignment] = WeakSet()
        self.states: dict[AttemptRecorder, tuple[object, ...]] = {}  # Each one's `state` when it was last stored.


class RunLog:
    """Call `update` at every tick, and `close` when the daemon stops."""

    def __init__(self, state_dir: str) -> None:
        self._store, self._origin = RecordStore(state_dir), Origin(record_files.this_daemon())
        self._started_at = time.monotonic()
        self._jobs: dict[JobController, _JobRuns] = {}
        self._ended: list[RunRecord] = []  # This daemon's own latest records, once they can no longer change.
        # By owner and name: the records that were stored before a job that is here now was first asked about.
        self._earlier: dict[tuple[int, str], asyncio.Task[list[RunRecord]]] = {}
        self._run_began_at = math.inf
        self._sums_up = self._reads_other_nodes = True

    def begin_command(self) -> None:
        """Note that `meshdog run` has started its command, or has started it again."""
        self._run_began_at = time.monotonic()
        daemon, launcher, _, launch = self._origin
        self._origin = Origin(daemon, launcher or secrets.token_hex(8), self._run_began_at, launch + 1)

    def update(self, jobs: Collection[JobController], now: float) -> None:
        for job in jobs:
            if not job.is_dormant:
                with may_fail("record a job's run"):
                    self._update_job(job, now)
        if len(self._jobs) > len(jobs):
            for job in self._jobs.keys() - set(jobs):
                with may_fail("record a job's run"):
                    self._close_job(job, now)
            if self._earlier and not self._origin.launcher:  # A sidecar needs them for its summary.
                wanted = {(job.key.uid, job.name) for job in jobs}
                self._earlier = {named: task for named, task in self._earlier.items() if named in wanted}

    def _update_job(self, job: JobController, now: float) -> None:
        if (runs := self._jobs.get(job)) is None:
            runs = self._jobs[job] = _JobRuns()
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
            self._keep(copy.copy(recorder.record), recorder.file_name)  # A view may still be describing the original.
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
        recorders = [each for each in self._recorders() if each.record.started >= began]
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

    def _recorders(self) -> list[AttemptRecorder]:
        return [recorder for runs in self._jobs.values() for recorder in runs.recorders]

    def _read_earlier(self, record: RunRecord) -> asyncio.Task[list[RunRecord]]:
        async def read() -> list[RunRecord]:
            try:
                return await self._store.read(record_files.job_prefix(*named), self._reads_other_nodes)
            except OSError as error:
                log_failure("read the records of earlier runs", error)
                return []

        if (named := (record.uid, record.job)) not in self._earlier:
            self._earlier[named] = spawn(read())
        return self._earlier[named]

    async def copy_records(self, job: JobController) -> list[RunRecord]:
        """Return the records of a job's latest attempts, oldest first."""
        return await _copies(self._jobs[job].recorders) if job in self._jobs else []

    async def copy_namesakes(self, last: RunRecord) -> tuple[list[RunRecord], list[RunRecord] | None]:
        """Return the records with the same owner and name: this daemon's, and other daemons' once they are read."""
        reading, ended = self._read_earlier(last), [each for each in self._ended if _are_namesakes(each, last)]
        copies = await _copies(each for each in self._recorders() if _are_namesakes(each.record, last))
        return copies + ended, list(reading.result()) if reading.done() else None

    def closing_report(self) -> tuple[Report, int] | None:
        """Return the report on the longest job of a sidecar that has closed, and how many runs of other jobs it had."""
        if not (self._ended and self._sums_up):
            return None
        longest = max(self._ended, key=lambda record: (record.meter.steps > 0, record.meter.last.at_s))
        attempts = lineage.find_job(self._ended, longest.id) or [longest]
        reading = self._earlier.get((longest.uid, longest.job))
        earlier = reading.result() if reading is not None and reading.done() and not reading.cancelled() else []
        namesakes = lineage.own_and_earlier([each for each in self._ended if _are_namesakes(each, longest)], earlier)
        report = accounting.report_of(lineage.attempts_up_to(attempts[-1], namesakes))
        return report, len({record.id for record in self._ended}) - len(attempts)

    @property
    def is_saved(self) -> bool:
        return self._store.is_saved

    async def find_job(self, name: str | None, uid: int) -> list[RunRecord]:
        """Return the records of the latest job with this name or id, among those that the user `uid` may read."""
        stored = await self._store.read(f"{uid}-" if uid else "", other_nodes=True)
        ended = list(self._ended)
        copies = await _copies(each for each in self._recorders() if each.held_readings is None)
        own = [record for record in (*copies, *ended) if uid in (0, record.uid)]
        return await compute_in_order(partial(lineage.find_job, [*own, *stored], name))


def _are_namesakes(one: RunRecord, other: RunRecord) -> bool:
    return (one.uid, one.job) == (other.uid, other.job)


async def _copies(recorders: Iterable[AttemptRecorder]) -> list[RunRecord]:
    copies = []
    for recorder in list(recorders):
        await give_way()
        copies.append(recorder.copy_record())
    return copies
