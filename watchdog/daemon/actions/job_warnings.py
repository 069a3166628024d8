"""A job's open warnings. The node that runs the roll call raises them, and announces them to the others."""

from msgspec.structs import replace

from watchdog.core.incident import Incident
from watchdog.core.mesh.wire import AnnounceWarnings, Member, OpenWarning
from watchdog.core.states import Action, Outcome
from watchdog.core.verdicts import Finding
from watchdog.daemon.base.tasks import spawn
from watchdog.daemon.job import fan_out
from watchdog.daemon.job.job import Job
from watchdog.daemon.ranks import stderr_writer

_ANNOUNCE_TIMEOUT_S = 2  # Short, because the next roll call shows which nodes missed the announcement.


class JobWarnings:
    """The warnings that are open for one job, each with its incident."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._open: dict[str, tuple[OpenWarning, Incident]] = {}

    @property
    def active(self) -> list[OpenWarning]:
        return [warning for warning, _ in self._open.values()]

    @property
    def ids(self) -> tuple[str, ...]:
        return tuple(sorted(self._open))

    def update(self, findings: list[Finding], peer_ids: set[tuple[str, ...]]) -> None:
        """Open a warning for each finding of this node's roll call, and resolve all other warnings.

        A warning of a kind that is already open stays the same incident. `peer_ids` has each peer's open warning ids:
        if any peer's differ from ours, announce ours to all.
        """
        job, attempt = self._job, self._job.current
        findings = [replace(finding, cancelled=job.state.members.were_cancelled(finding)) for finding in findings]
        by_kind = {warning.finding.kind: warning for warning in self.active}
        warnings = tuple(by_kind.get(finding.kind) or OpenWarning(job.state.new_id(), finding) for finding in findings)

        def request(peer: Member) -> AnnounceWarnings:
            return AnnounceWarnings(*job.request_header(peer, attempt), warnings)

        self.adopt(warnings)
        if peer_ids - {self.ids}:
            spawn(fan_out.ask_all(job, request, bool, _ANNOUNCE_TIMEOUT_S))

    def close(self, outcome: Outcome | None, ended_by: str = "") -> None:
        """Close every warning, because the attempt is over on this node. By default, its ranks show the outcome."""
        for warning_id in list(self._open):
            self._close(warning_id, outcome, ended_by)

    def _close(self, warning_id: str, outcome: Outcome | None = None, ended_by: str = "") -> None:
        job, incident = self._job, self._open.pop(warning_id)[1]
        outcome = outcome or job.warning_outcome(incident.kind)
        job.recorder.resolve(incident, job.state.members.sender_order, outcome, ended_by)

    def adopt(self, warnings: tuple[OpenWarning, ...]) -> None:
        """Make these the open warnings: record and print the new ones, and resolve all that are not among them."""
        job = self._job
        for resolved in self._open.keys() - {warning.id for warning in warnings}:
            self._close(resolved)
        for warning in warnings:
            if warning.id not in self._open:
                incident = job.with_hardware(job.new_incident(warning.id, warning.finding, Action.WARNED, job.current))
                self._open[warning.id] = (warning, incident)
                job.record(incident)
                stderr_writer.print_warning(job.ranks_of(job.current), incident)
