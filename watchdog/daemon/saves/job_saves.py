"""One job's saves on this node: following its ranks, ending it once they stop, and reporting what happens."""

from collections.abc import Callable

from msgspec.structs import replace

from watchdog.common.save_protocol import SaveState, Stage, unpack
from watchdog.core import fmt
from watchdog.core.incident import Incident
from watchdog.core.mesh.attempts import LocalAttempt
from watchdog.core.saves import orders, preemption
from watchdog.core.saves.orders import SaveResult
from watchdog.core.states import Action
from watchdog.core.verdicts import SAVE_WARNING, Finding, Kind
from watchdog.daemon.base.tasks import clock, spawn
from watchdog.daemon.job.job import Job
from watchdog.daemon.ranks import stderr_writer
from watchdog.daemon.saves import local_ranks
from watchdog.daemon.saves.requests import SaveRequest, SaveRequests
from watchdog.daemon.saves.triggers import SaveTriggers

_SAVING = (SaveState.OFFERED, SaveState.SAVING, SaveState.WAITING_TO_STOP)
_FAILED = "failed"


class JobSaves:
    """Connects a job's requests, triggers and ranks. For a job that never calls `should_save()`, it does nothing."""

    def __init__(self, job: Job, condemn: Callable[[Finding, LocalAttempt], None]) -> None:
        self.requests = SaveRequests(job, self._report)
        self.has_stored = False  # `store_without_verdict` has been called for the current attempt.
        self._job, self._condemn = job, condemn
        self._triggers: SaveTriggers | None = None
        self._printed: SaveResult | None = None  # Every request of a round gets the same result.
        self._was_bad = False  # The last save was. Of an interval's bad saves, only the first is printed.
        self._warnings: dict[str, Incident] = {}  # The open ones, by subject.

    @property
    def is_used(self) -> bool:
        """Whether a rank of the current attempt here has called `should_save()`."""
        return bool(local_ranks.saving_ranks(self._job))

    def begin_attempt(self) -> None:
        self._triggers, self.has_stored, self._was_bad = None, False, False
        self.resolve_warnings()

    def close(self) -> None:
        """Finish the open requests and resolve the warnings, because this node is leaving the job."""
        for request in self.requests.open:
            self.requests.finish(request, SaveResult("this node's daemon has left the job"))
        self.resolve_warnings()

    def sample(self, now: float) -> None:
        """Put the last save, and whether one is under way, in the job's state, for verdicts and for `status`."""
        state, saving = self._job.state, local_ranks.saving_ranks(self._job)
        for rank, cells in saving:
            if orders.state_in(cells) is SaveState.STOPPING:
                self._job.save_history(rank).record_stop(cells, now)
        self._job.update_last_save(now)
        states = [(orders.state_in(cells), unpack(cells.order)[1]) for _, cells in saving]
        if saving and not state.can_save:
            self._job.host.on_can_save()
        state.can_save = bool(saving)
        state.is_saving = any(rank_state in _SAVING and stage < Stage.FAILED for rank_state, stage in states)

    def tick(self, now: float) -> None:
        job, saving = self._job, local_ranks.saving_ranks(self._job)
        stopping = next((cells for _, cells in saving if orders.state_in(cells) is SaveState.STOPPING), None)
        if stopping is not None and not self._has_stopped:
            self._condemn(preemption.stopped(orders.reason_in(stopping), stopping.step, self._caution()), job.current)
        stop = self._stop_result()
        for rank, cells in saving:
            if stop and rank.alive:
                local_ranks.confirm_stop(rank)
            elif cells.is_ordered:
                local_ranks.tidy_up(rank)
        self.requests.finish_if_ended(stop)
        training = [(rank, cells) for rank, cells in saving if local_ranks.may_still_save(rank)]
        if training and job.current.verdict is None:
            self._triggers = self._triggers or SaveTriggers(job, self.requests, self._warn, training[0][0])
            self._triggers.tick(training, now)

    @property
    def _has_stopped(self) -> bool:
        """Whether the attempt's verdict is a stop after a save, or one that takes precedence over that."""
        verdict = self._job.current.verdict
        return verdict is not None and not verdict.observe and verdict.finding.cause <= preemption.CAUSE

    def _stop_result(self) -> SaveResult | None:
        verdict = self._job.current.verdict
        if verdict is None or not verdict.finding.is_stop:
            return None
        return SaveResult(step=verdict.finding.failure.step, stopped=True)

    def _caution(self) -> str:
        """Return why the save that has just been made may hold bad weights, or "" if nothing says so."""
        job = self._job
        job.update_last_save(clock())
        kind = job.bad_save_kind or job.state.bad_saves.kind_at(job.save_calls)  # Its confirmation may be yet to come.
        return fmt.bad_save(kind, job.state.last_save) if kind else ""

    def _report(self, request: SaveRequest, result: SaveResult) -> None:
        """Print a request's result on the job's stderr. A failure is a warning too, on the leader alone."""
        job = self._job
        if self._triggers is not None:
            self._triggers.record_result(request.reason, result)
        request.caution = "" if result.problem else self._caution()
        if request.attempt.verdict is not None or not self.is_used:
            return
        if not result.problem:
            self.resolve_warnings(_FAILED)
            is_news = request.reason != "interval" or (request.caution and not self._was_bad)
            self._was_bad = bool(request.caution)
            if is_news and not result.stopped and result is not self._printed:
                self._printed, but = result, f", but {request.caution}" if request.caution else ""
                self.print(f"every rank {fmt.saved(result.step)} (reason: {request.reason}){but}")
        elif result.has_ended and request.reason in ("interval", "time_limit", "hardware"):
            return  # Nobody waits for this save, and the job is finishing.
        elif not self.requests.is_leader:
            self.print(f"no save was confirmed: {result.problem}")
        elif any(local_ranks.may_still_save(rank) for rank in job.ranks_of(job.current)):
            self._warn(_FAILED, f"no save was confirmed: {result.problem}")

    def print(self, text: str) -> None:
        line = fmt.printable(f"job {self._job.name}: {text}")
        spawn(stderr_writer.write(self._job.ranks_of(self._job.current), f"meshdog: {line}.\n"))

    def _warn(self, subject: str, headline: str) -> None:
        """Raise a warning, unless one on this subject is open."""
        if subject not in self._warnings:
            job, finding = self._job, Finding(Kind.STALL, headline, new_kind=SAVE_WARNING)
            incident = job.new_incident(job.state.new_id(), finding, Action.WARNED, job.current)
            self._warnings[subject] = incident
            job.recorder.record(incident)
            stderr_writer.print_warning(job.ranks_of(job.current), incident)

    @property
    def warnings(self) -> list[Incident]:
        return list(self._warnings.values())

    def resolve_warnings(self, *subjects: str) -> None:
        """Resolve the warnings on these subjects, or with none given all warnings."""
        for subject in self._warnings.keys() & (subjects or self._warnings):
            self._job.recorder.resolve(self._warnings.pop(subject))

    def store_without_verdict(self, finding: Finding) -> None:
        """Store an incident for the attempt, without ending anything or sending alerts. A verdict replaces it."""
        job = self._job
        if job.current.verdict is None:
            self.has_stored, finding = True, replace(finding, last_save=job.state.last_save)
            job.recorder.store.put(job.new_incident(job.current.id.random_id, finding, Action.OBSERVED, job.current))
