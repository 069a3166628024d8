"""`gpu_warning` and `link_warning`. The node that sees the cause raises them, without waiting for a roll call."""

import math
import os
import secrets
from collections.abc import Collection

from msgspec.structs import replace

from watchdog.core.hardware import Fault, Severity
from watchdog.core.health.fault_log import FaultEntry
from watchdog.core.report import evidence
from watchdog.core.states import Action
from watchdog.core.verdicts import Finding, Kind, blame
from watchdog.daemon.base.tasks import spawn
from watchdog.daemon.control.job_controller import JobController
from watchdog.daemon.incidents.incident_files import Incident, incident_of
from watchdog.daemon.incidents.recorder import Recorder
from watchdog.daemon.ranks import stderr_writer
from watchdog.daemon.ranks.rank import Host, Rank

KINDS = {"gpu": Kind.GPU_WARNING, "link": Kind.LINK_WARNING}


class HardwareWarnings:
    def __init__(self, host: Host, recorder: Recorder) -> None:
        self._host, self._recorder = host, recorder
        self._open: dict[FaultEntry, dict[JobController | None, Incident | None]] = {}

    def tend(self, jobs: Collection[JobController], now: float) -> None:
        """One incident for each job that a concern touches, or one for the node if it touches none."""
        entries = self._host.hardware.fault_log.entries.values()
        holding = [each for each in entries if now < each.open_until and each.fault.severity is not Severity.NOTE]
        for entry in self._open.keys() - set(holding):
            self._resolve(*self._open.pop(entry).values())
        for entry in holding:
            raised = self._open.setdefault(entry, {})
            for job in [*jobs, None]:
                if (earlier := raised.get(job)) and _has_become_critical(earlier, entry.fault, job):
                    self._resolve(raised.pop(job))
            for job in jobs:
                if job not in raised and (ranks := _touched(job, entry)):
                    raised[job] = None if _is_its_verdict(job, entry) else self._raise(entry.fault, job, ranks, now)
            if not raised:
                raised[None] = self._raise(entry.fault, None, [], now)
            for ended in [job for job in raised if job is not None and job not in jobs]:
                self._resolve(raised.pop(ended))
                raised.setdefault(None, None)

    def resolve_all(self) -> None:
        while self._open:
            self._resolve(*self._open.popitem()[1].values())

    def _resolve(self, *incidents: Incident | None) -> None:
        for incident in filter(None, incidents):
            self._recorder.resolve(incident)

    def _raise(self, fault: Fault, job: JobController | None, ranks: list[Rank], now: float) -> Incident:
        node, incident_id = self._host.node, secrets.token_hex(5)
        users = [rank.report(now) for rank in ranks if rank.gpus.uuids[:1] == (fault.gpu,)]
        finding = Finding(KINDS[fault.part], f"on {node}, {fault.text}", blame(*users), advice=fault.advice)
        finding = replace(finding, infrastructure=_is_critical(fault, ranks))
        if job is None:
            incident = incident_of(incident_id, finding, Action.WARNED, node, os.geteuid())
        else:
            incident = job.new_incident(incident_id, finding, Action.WARNED, job.current)
            opening = f"warning for job {incident.job} ({incident.kind})"
            spawn(stderr_writer.tell(ranks, stderr_writer.compose(opening, finding, incident_id)))
        state = evidence.of_hardware({node: self._host.hardware.report(now)}, users)
        self._recorder.record(incident := replace(incident, evidence=state))
        return incident


def _is_critical(fault: Fault, ranks: list[Rank]) -> bool:
    if fault.severity is Severity.PROCESS:
        return any(rank.process.pid in fault.pids for rank in ranks)
    return fault.severity in (Severity.NODE, Severity.FABRIC)


def _has_become_critical(warning: Incident, fault: Fault, job: JobController | None) -> bool:
    """NVML may tell of an Xid first, without the text or the pid that the kernel log then adds."""
    ranks = job.ranks_of(job.current) if job is not None else []
    return warning.severity != "critical" and _is_critical(fault, ranks)


def _touched(job: JobController, entry: FaultEntry) -> list[Rank]:
    """Its ranks here, if the concern arose while they ran, or is an earlier one that lasts and is about their GPU."""
    ranks = [rank for rank in job.ranks_of(job.current) if rank.alive]
    arose = any(rank.assignment.started_at <= entry.seen_at for rank in ranks)
    lasts = math.isinf(entry.open_until) or entry.fault.severity is Severity.NODE
    theirs = not entry.fault.gpu or any(entry.fault.gpu in rank.gpus.uuids for rank in ranks)
    return ranks if arose or (lasts and theirs) else []


def _is_its_verdict(job: JobController, entry: FaultEntry) -> bool:
    verdict, ranks = job.current.verdict, job.ranks_of(job.current)
    uses_it = any(entry.fault.gpu in ("", *rank.gpus.uuids) for rank in ranks)
    return verdict is not None and verdict.finding.kind is Kind.GPU_FAULT and entry.fault.part == "gpu" and uses_it
