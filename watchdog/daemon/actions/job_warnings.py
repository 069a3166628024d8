"""Warnings: raised by whichever node calls the roll, and told to all the others."""

from msgspec.structs import replace

from watchdog.core.mesh.wire import AnnounceWarnings, Member, OpenWarning
from watchdog.core.report import evidence
from watchdog.core.states import Action
from watchdog.core.verdicts import Finding
from watchdog.daemon.base.tasks import may_fail, spawn
from watchdog.daemon.incidents.incident_files import Incident
from watchdog.daemon.job import roll_call
from watchdog.daemon.job.job import Job
from watchdog.daemon.ranks import stderr_writer

_ANNOUNCE_TIMEOUT_S = 2


class JobWarnings:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._open: dict[str, tuple[OpenWarning, Incident]] = {}

    @property
    def active(self) -> list[OpenWarning]:
        return [alarm for alarm, _ in self._open.values()]

    @property
    def ids(self) -> tuple[str, ...]:
        return tuple(sorted(self._open))

    def conclude(self, findings: list[Finding], elsewhere: set[tuple[str, ...]]) -> None:
        """From our own roll call. A warning of a kind that is already open stays the same incident."""
        by_kind = {alarm.finding.kind: alarm for alarm in self.active}
        alarms = tuple(
            by_kind.get(finding.kind) or OpenWarning(self._job.state.new_id(), finding) for finding in findings
        )
        self.adopt(alarms)
        if elsewhere - {self.ids}:
            gossip, attempt = self._job.gossip, self._job.current

            def request(card: Member) -> AnnounceWarnings:
                return AnnounceWarnings(card.id, gossip.state.member_id, gossip.name_for(card.id, attempt), alarms)

            spawn(roll_call.ask_all(self._job, request, bool, _ANNOUNCE_TIMEOUT_S))

    def adopt(self, alarms: tuple[OpenWarning, ...]) -> None:
        job = self._job
        for resolved in self._open.keys() - {alarm.id for alarm in alarms}:
            job.recorder.resolve(self._open.pop(resolved)[1], job.state.members.line)
        for alarm in alarms:
            if alarm.id not in self._open:
                incident = job.new_incident(alarm.id, alarm.finding, Action.WARNED, job.current)
                with may_fail("take the evidence for a warning"):
                    here = job.report(job.current)
                    incident = replace(incident, evidence=evidence.of_hardware({here.node: here.hardware}, here.ranks))
                self._open[alarm.id] = (alarm, incident)
                job.record(incident)
                text = stderr_writer.compose(f"warning for job {job.name} ({incident.kind})", alarm.finding, alarm.id)
                spawn(stderr_writer.tell(job.ranks_of(job.current), text))
