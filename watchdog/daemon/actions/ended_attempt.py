"""What a node notes about an attempt when it is condemned, to decide what follows."""

from msgspec.structs import replace

from watchdog.core.failures import NextStep
from watchdog.core.incident import Incident
from watchdog.core.mesh.attempts import LocalAttempt
from watchdog.core.mesh.wire import Member, MemberState
from watchdog.core.rules.causes import step_of
from watchdog.core.states import Action
from watchdog.core.verdicts import Finding, Verdict
from watchdog.daemon.base.tasks import clock
from watchdog.daemon.job.job import Job


class EndedAttempt:
    """How far a condemned attempt had got, and which nodes it ran on."""

    def __init__(self, job: Job, attempt: LocalAttempt) -> None:
        self._job, self._attempt, now = job, attempt, clock()
        ranks = job.ranks_of(attempt)
        reports = [report for rank in ranks if (report := rank.timers.report(0, now)).beats]
        self._step = max((step for report in reports if (step := step_of(report)) is not None), default=None)
        self._is_counted = any(report.automatic or report.step is None for report in reports)
        self._trained_s = round(now - min((rank.assignment.stepped_at or now for rank in ranks), default=now), 3)
        self.launcher_has_restarts = any(rank.hook.identity.restarts_left for rank in ranks)
        self.uses_gpus = any(rank.gpus.uuids for rank in ranks)
        self._members: list[Member] = []
        self._has_all_ranks, self._node_count = False, 1
        self._table_version: tuple[int, int] | None = None  # That of the member table when it was last read.
        self._find_members()

    @property
    def members(self) -> list[Member]:
        """The nodes that had the attempt's ranks, beginning with this one."""
        self._find_members()
        return self._members

    @property
    def has_all_ranks(self) -> bool:
        """Whether `members` is complete. A verdict may come before the nodes have met."""
        self._find_members()
        return self._has_all_ranks

    def _find_members(self) -> None:
        if self._has_all_ranks or (self._members and self._attempt is not self._job.current):
            return
        table, is_complete = self._job.state.members, not self._job.state.incomplete
        if (version := (table.digest, len(table.by_id))) == self._table_version:  # A vote asks many times a second.
            return
        self._table_version = version
        others = [member for member in table.by_id.values() if member.ranks and (member.present or not is_complete)]
        self._members = [table.me, *others]
        self._node_count = len({member.node for member in self._members})
        covered = 0  # Every rank below this one is on a member.
        for low, high in sorted(span for member in self._members for span in member.ranks):
            covered = max(covered, high + 1) if low <= covered else covered
        self._has_all_ranks = covered >= self._job.key.world_size

    def departed(self) -> list[str]:
        """Return the names of the attempt's nodes whose daemon has left the job."""
        table = self._job.state.members
        left = {other for other in table.absent_ids() if table.by_id[other].state is MemberState.LEFT}
        return sorted({member.node for member in self.members if member.id in left}) if left else []

    def incident(self, finding: Finding, verdict: Verdict, is_observed: bool) -> Incident:
        failure = replace(finding.failure, trained_s=self._trained_s, node_count=self._node_count)
        if failure.step is None and not failure.signature:
            failure = replace(failure, step=self._step, is_counted=self._is_counted)
        action = Action.OBSERVED if is_observed else Action.KILLED
        finding = replace(finding, failure=failure)
        return self._job.new_incident(verdict.attempt.random_id, finding, action, self._attempt)

    def plan(self, incident: Incident) -> NextStep:
        """Return what will follow the incident, if all goes as expected."""
        return self._job.host.restarts.decide(incident, self.members, self.launcher_has_restarts)
