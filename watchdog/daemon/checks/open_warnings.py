"""One attempt's `diverged`, `same_data` and `nonfinite` warnings on this node: their incidents, and `end_on`."""

from collections.abc import Callable, Container, Iterable

from watchdog.core.checks import findings
from watchdog.core.checks.warnings import CheckWarning, CheckWarnings
from watchdog.core.incident import Incident
from watchdog.core.mesh.attempts import LocalAttempt
from watchdog.core.mesh.wire import AnnounceChecks, Member
from watchdog.core.states import Action
from watchdog.core.verdicts import Finding
from watchdog.daemon.base.tasks import clock, spawn
from watchdog.daemon.job import roll_call
from watchdog.daemon.job.job import Job
from watchdog.daemon.ranks import stderr_writer

_ANNOUNCE_TIMEOUT_S = 2  # Short, because the next roll call shows which nodes missed the announcement.


class OpenWarnings:
    """Keeps the incidents in line with `state`, which other nodes' announcements and reports are merged into."""

    def __init__(self, job: Job, condemn: Callable[[Finding, LocalAttempt], None]) -> None:
        self.state = CheckWarnings()
        self.incidents: dict[str, Incident] = {}  # The open ones, by kind.
        self._job, self._condemn = job, condemn

    def adopt(self, warnings: Iterable[CheckWarning]) -> bool:
        """Merge these warnings, record and print the changes, and return whether there were any."""
        job, adopted = self._job, self.state.merge(warnings)
        for warning in adopted:
            job.state.bad_saves.record(warning, job.save_calls)
            if (known := self.incidents.get(warning.kind)) and (warning.is_resolved or known.id != warning.id):
                self._resolve(warning.kind)
            if not (warning.is_resolved or job.current.verdict or self._ends_the_job(warning.kind)):
                self._open(warning)
        self.end_if_asked()
        return bool(adopted)

    def _open(self, warning: CheckWarning) -> None:
        """Record and print a warning. In observe mode, one that would end the job is recorded as an observed verdict.

        It does not become the attempt's verdict, because the job goes on, and must still be judged if it hangs.
        """
        job = self._job
        if job.state.observe and self._is_in_end_on(warning.kind):
            incident = job.new_incident(warning.id, findings.as_verdict(warning.finding), Action.OBSERVED, job.current)
        else:
            incident = job.new_incident(warning.id, warning.finding, Action.WARNED, job.current)
        self.incidents[warning.kind] = incident
        job.record(incident)
        stderr_writer.print_warning(job.ranks_of(job.current), incident)

    def announce(self, only: Container[str] | None = None) -> None:
        """Send the state to the other nodes, or to those in `only`."""
        job, attempt, warnings = self._job, self._job.current, tuple(self.state.latest.values())

        def request(peer: Member) -> AnnounceChecks:
            return AnnounceChecks(*job.request_header(peer, attempt), warnings)

        spawn(roll_call.ask_all(job, request, bool, _ANNOUNCE_TIMEOUT_S, only=only))

    def _is_in_end_on(self, kind: str) -> bool:
        return any(kind in rank.end_on for rank in self._job.live_ranks)

    def _ends_the_job(self, kind: str) -> bool:
        state = self._job.state
        return self._is_in_end_on(kind) and not state.observe and clock() >= state.paused_until

    def end_if_asked(self) -> None:
        """Issue a verdict if an open warning's kind is in `end_on`. A pause only delays that."""
        for kind, warning in self.state.open.items():
            if self._job.current.verdict is None and self._ends_the_job(kind):
                self._condemn(findings.as_verdict(warning.finding), self._job.current)

    def close(self) -> None:
        """Resolve the incidents, because the attempt is over on this node."""
        for kind in list(self.incidents):
            self._resolve(kind)

    def _resolve(self, kind: str) -> None:
        if (incident := self.incidents.pop(kind)).is_warning:
            self._job.recorder.resolve(incident, self._job.state.members.sender_order)
