"""Raises and resolves the warnings `gpu_warning` and `link_warning`.

The node that has a fault raises the warning itself, without a roll call. `core/health/affected_jobs.py` decides which
jobs are warned.
"""

import os
import secrets
from collections.abc import Collection

from msgspec.structs import replace

from watchdog.core.hardware import Fault, FaultSeverity
from watchdog.core.health.affected_jobs import LocalRank, affects_job, fault_of, is_covered_by_verdict, is_critical
from watchdog.core.health.fault_log import FaultEntry
from watchdog.core.incident import Incident
from watchdog.core.report import evidence
from watchdog.core.states import Action, Outcome
from watchdog.core.verdicts import WARNING_KINDS, Finding, blame
from watchdog.daemon.control.job_controller import JobController
from watchdog.daemon.incidents.incident_files import incident_of
from watchdog.daemon.incidents.recorder import Recorder
from watchdog.daemon.ranks import stderr_writer
from watchdog.daemon.ranks.rank import Host, Rank


class HardwareWarnings:
    """The open warnings about this node's hardware faults."""

    def __init__(self, host: Host, recorder: Recorder) -> None:
        self._host, self._recorder = host, recorder
        # Each fault's warnings by job. The key None is the node. The value None means that no warning is needed.
        self._open: dict[FaultEntry, dict[JobController | None, Incident | None]] = {}

    def update(self, jobs: Collection[JobController], now: float) -> None:
        """Raise one warning for each job that an open fault affects, or one for the node if the fault affects no job.

        Resolve a warning once its fault has closed or its job has gone. Replace it if the fault has become critical.
        """
        still_open = (entry for entry in self._host.hardware.fault_log.entries.values() if now < entry.open_until)
        active = [entry for entry in still_open if entry.fault.severity is not FaultSeverity.NOTE]
        for entry in self._open.keys() - set(active):
            self._resolve(*self._open.pop(entry).values())
        for entry in active:
            raised = self._open.setdefault(entry, {})
            for job in [*jobs, None]:
                if (earlier := raised.get(job)) and _has_become_critical(earlier, entry.fault, job):
                    self._resolve(raised.pop(job))
            for job in (job for job in jobs if job not in raised):
                if affects_job(entry, _facts(ranks := job.live_ranks)):
                    is_reported = _has_verdict_for(job, entry.fault)
                    raised[job] = None if is_reported else self._raise(entry.fault, job, ranks, now)
            if not raised:
                raised[None] = self._raise(entry.fault, None, [], now)
            for ended in [job for job in raised if job is not None and job not in jobs]:
                self._resolve(raised.pop(ended), outcome=Outcome.JOB_ENDED)
                raised.setdefault(None, None)  # The fault has been reported, so the node needs no warning now.

    def resolve_all(self) -> None:
        while self._open:
            self._resolve(*self._open.popitem()[1].values(), outcome=Outcome.DAEMON_STOPPED)

    def _resolve(self, *incidents: Incident | None, outcome: Outcome = Outcome.RESOLVED) -> None:
        for incident in filter(None, incidents):
            self._recorder.resolve(incident, outcome=outcome)

    def _raise(self, fault: Fault, job: JobController | None, ranks: list[Rank], now: float) -> Incident:
        """Record a warning for the job, or else for the node, and print it on the standard error of `ranks`."""
        node, incident_id = self._host.node, secrets.token_hex(5)
        on_that_gpu = [rank.report(now) for rank in ranks if rank.gpus.uuids[:1] == (fault.gpu,)]
        kind, headline = WARNING_KINDS[fault.part], f"on {node}, {fault.text}"
        critical = is_critical(fault, _facts(ranks))
        finding = Finding(kind, headline, blame(*on_that_gpu), advice=fault.advice, infrastructure=critical)
        finding = replace(finding, fault_of=fault_of(fault))
        if job is None:
            incident = incident_of(incident_id, finding, Action.WARNED, node, os.geteuid())
        else:
            incident = job.new_incident(incident_id, finding, Action.WARNED, job.current)
            stderr_writer.print_warning(ranks, incident)
            if critical and fault.part == "gpu" and job.saves.is_used:
                job.saves.requests.add("hardware", stop=False)  # The job may well train on, so it is not stopped.
        hardware = evidence.of_hardware({node: self._host.hardware.report(now)}, on_that_gpu)
        self._recorder.record(incident := replace(incident, evidence=hardware))
        return incident


def _has_become_critical(warning: Incident, fault: Fault, job: JobController | None) -> bool:
    """Return whether the fault is now critical, although its warning is not.

    NVML may report an Xid first. The kernel log then adds the Xid's text and pid, which can make it critical.
    """
    ranks = job.live_ranks if job is not None else []
    return warning.severity != "critical" and is_critical(fault, _facts(ranks))


def _has_verdict_for(job: JobController, fault: Fault) -> bool:
    """Return whether the job's verdict already reports this fault, so that a warning would repeat it."""
    kind = job.current.verdict.finding.kind if job.current.verdict is not None else None
    return is_covered_by_verdict(fault, kind, _facts(job.ranks_of(job.current)))


def _facts(ranks: list[Rank]) -> list[LocalRank]:
    return [LocalRank(rank.process.pid, rank.assignment.started_at, rank.gpus.uuids) for rank in ranks]
