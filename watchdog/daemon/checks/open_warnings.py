"""One attempt's `diverged`, `same_data` and `nonfinite` warnings on this node: their incidents, and `end_on`."""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from watchdog.core import fmt
from watchdog.core.checks import findings
from watchdog.core.checks.warnings import CheckWarning, CheckWarnings
from watchdog.core.incident import Incident
from watchdog.core.mesh.attempts import LocalAttempt
from watchdog.core.mesh.wire import AnnounceChecks, Member
from watchdog.core.states import Action, Outcome
from watchdog.core.verdicts import Finding
from watchdog.daemon.base.tasks import clock, spawn
from watchdog.daemon.job import fan_out
from watchdog.daemon.job.job import Job
from watchdog.daemon.ranks import stderr_writer

_ANNOUNCE_TIMEOUT_S = 2  # Short, because a node that misses the announcement sees that in gossip.


class OpenWarnings:
    """Keeps the incidents in line with `state`, which other nodes' announcements and reports are merged into."""

    def __init__(self, job: Job, condemn: Callable[[Finding, LocalAttempt], None]) -> None:
        self.state = CheckWarnings()
        self.incidents: dict[str, Incident] = {}  # The open ones, by kind.
        self._job, self._condemn = job, condemn

    @property
    def ids(self) -> tuple[str, ...]:
        return tuple(incident.id for incident in self.incidents.values())

    def adopt(self, warnings: Iterable[CheckWarning]) -> bool:
        """Merge these warnings, record and print the changes, and return whether there were any."""
        job, adopted = self._job, self.state.merge(map(self._with_last_bad_save, warnings))
        for warning in adopted:
            job.state.bad_saves.record(warning, job.save_calls)
        if adopted:
            job.update_last_save(clock())
        for warning in adopted:
            if (known := self.incidents.get(warning.kind)) and (warning.is_resolved or known.id != warning.id):
                self._resolve(warning.kind)
            if warning.kind in self.incidents:
                self._correct(warning)
            elif not (warning.is_resolved or job.current.verdict or self._ends_the_job(warning.kind)):
                self._open(warning)
        self.end_if_asked()
        return bool(adopted)

    def _with_last_bad_save(self, warning: CheckWarning) -> CheckWarning:
        """Note where the bad saves end in a warning that was just resolved, for nodes that learn of that later."""
        is_just_resolved = warning.is_resolved and warning.last_bad_save_call is None
        return replace(warning, last_bad_save_call=self._job.save_calls) if is_just_resolved else warning

    def _open(self, warning: CheckWarning) -> None:
        """Record and print a warning. In observe mode, one that would end the job is recorded as an observed verdict.

        It does not become the attempt's verdict, because the job goes on, and must still be judged if it hangs.
        """
        job = self._job
        is_observed = job.state.observe and self._is_in_end_on(warning.kind)
        incident = self.incidents[warning.kind] = job.with_hardware(self._incident(warning, is_observed))
        job.record(incident)
        stderr_writer.print_warning(job.ranks_of(job.current), incident)

    def _correct(self, warning: CheckWarning) -> None:
        """Record a better version of an open warning. It stays one incident, which is counted and alerted once."""
        job, earlier = self._job, self.incidents[warning.kind]
        incident = self._incident(warning, is_observed=not earlier.is_warning)
        incident = self.incidents[warning.kind] = replace(incident, time=earlier.time, evidence=earlier.evidence)
        job.record(incident, earlier)
        if incident.headline != earlier.headline:
            stderr_writer.print_warning(job.ranks_of(job.current), incident)

    def _incident(self, warning: CheckWarning, is_observed: bool) -> Incident:
        job, finding = self._job, self._with_last_save(warning)
        if is_observed:
            return job.new_incident(warning.id, findings.as_verdict(finding), Action.OBSERVED, job.current)
        return job.new_incident(warning.id, finding, Action.WARNED, job.current)

    def _with_last_save(self, warning: CheckWarning) -> Finding:
        """Return the warning's finding with the save to resume from, unless the fault leaves the weights usable."""
        job, finding = self._job, warning.finding
        if warning.good_save_calls is None:
            return finding
        if job.state.last_save is None and job.state.can_save:
            return replace(finding, notes=(*finding.notes, fmt.NO_GOOD_SAVE))
        return replace(finding, last_save=job.state.last_save)

    def announce(self) -> None:
        """Send the state to the other nodes."""
        job, attempt, warnings = self._job, self._job.current, tuple(self.state.latest.values())

        def request(peer: Member) -> AnnounceChecks:
            return AnnounceChecks(*job.request_header(peer, attempt), warnings)

        spawn(fan_out.ask_all(job, request, bool, _ANNOUNCE_TIMEOUT_S))

    def _is_in_end_on(self, kind: str) -> bool:
        return any(kind in rank.end_on for rank in self._job.live_ranks)

    def _ends_the_job(self, kind: str) -> bool:
        state = self._job.state
        return self._is_in_end_on(kind) and not state.observe and clock() >= state.paused_until

    def end_if_asked(self) -> None:
        """Issue a verdict if an open warning's kind is in `end_on`. A pause only delays that."""
        for kind, warning in self.state.open.items():
            if self._job.current.verdict is None and self._ends_the_job(kind):
                self._condemn(findings.as_verdict(self._with_last_save(warning)), self._job.current)

    def close(self, outcome: Outcome, ended_by: str = "") -> None:
        """Close the incidents, because the attempt is over on this node."""
        for kind in list(self.incidents):
            self._resolve(kind, outcome, ended_by)

    def _resolve(self, kind: str, outcome: Outcome = Outcome.RESOLVED, ended_by: str = "") -> None:
        if (incident := self.incidents.pop(kind)).is_warning:
            self._job.recorder.resolve(incident, self._job.state.members.sender_order, outcome, ended_by)
