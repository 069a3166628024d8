"""Reads and writes incidents: one JSON file each, which is replaced atomically."""

import contextlib
import hashlib
import logging
import math
import os
import re
import time

import msgspec

from watchdog.core import fmt
from watchdog.core.incident import Incident
from watchdog.core.retries.decision import decide, with_next_step
from watchdog.core.states import Action, Outcome
from watchdog.core.verdicts import Finding, Trait, kinds_with
from watchdog.daemon.base.errors import RequestError
from watchdog.daemon.base.files import read_stored, write_stored
from watchdog.daemon.incidents import warning_locks

log = logging.getLogger(__name__)
FORMAT = 1
NOT_FOUND, AMBIGUOUS = "no incident", "incidents begin with"  # The command line tells a daemon's errors apart by these.
_AFTERMATH_S = 120
_ID = re.compile(r"[0-9a-f]{6,32}")


def incident_of(incident_id: str, finding: Finding, action: Action, node: str, uid: int) -> Incident:
    """Return a new incident for a finding. The caller fills in the job, if there is one."""
    incident = Incident(
        format=FORMAT,
        id=incident_id,
        job="",
        kind=finding.kind_name,
        action=action.value,
        culprits=finding.culprits,
        summary=finding.summary,
        headline=finding.headline,
        suspects=finding.suspects,
        sure=finding.sure,
        notes=fmt.notes(finding),
        advice=finding.advice,
        restart=finding.restart,
        severity=finding.severity(action is Action.WARNED),
        last_save=finding.last_save,
        time=time.time(),
        uid=uid,
        node=node,
        fault_of=finding.fault_of,
        failure=finding.failure,
    )
    return with_next_step(incident, decide(incident))


def find(incidents: list[Incident], wanted: str | None) -> Incident:
    """Return the incident with an id that starts with `wanted`. Raises RequestError unless there is exactly one.

    If `wanted` is None, return the latest of the incidents, which are oldest first.
    """
    if wanted is None:
        found = _latest(incidents)
    else:
        found = [item for item in incidents if any(name.startswith(wanted) for name in (item.id, *item.aliases))]
    if len(found) > 1:
        raise RequestError(f"{len(found)} {AMBIGUOUS} {wanted!r}; give more of the id")
    if not found:
        raise RequestError(NOT_FOUND + (f" {wanted!r}; `meshdog incidents` lists them" if wanted else "s yet"))
    return found[0]


def _latest(incidents: list[Incident]) -> list[Incident]:
    """Return a list of the latest incident. A hardware warning just after a verdict is part of that failure."""
    verdict_at = max((incident.time for incident in incidents if not incident.is_warning), default=-math.inf)
    return [
        incident
        for incident in incidents
        if incident.kind not in kinds_with(Trait.HARDWARE_WARNING) or not 0 <= incident.time - verdict_at < _AFTERMATH_S
    ][-1:]


def _path(folder: str, incident_id: str) -> str:
    """Return an incident's path. Another node may have chosen the id, so hash one that is not a safe file name."""
    name = incident_id if _ID.fullmatch(incident_id) else hashlib.sha256(ascii(incident_id).encode()).hexdigest()[:32]
    return os.path.join(folder, f"{name}.json")


def lock_path(folder: str, incident_id: str) -> str:
    return warning_locks.lock_path(_path(folder, incident_id))


def read_one(folder: str, incident_id: str) -> Incident | None:
    """Return a stored incident, or log why it cannot be read and return None.

    An open warning whose daemon has died is returned as closed, at the time when it was last written.
    """
    try:
        incident = read_stored(path := _path(folder, incident_id), Incident, FORMAT)
        if incident.is_open and warning_locks.is_held(lock_path(folder, incident_id)) is False:
            return incident.close(max(os.stat(path).st_mtime, incident.time), Outcome.DAEMON_STOPPED)
        return incident
    except (OSError, ValueError, msgspec.DecodeError) as error:
        log.warning("skipped %s.json in %s, and left it as it is: %s", incident_id, folder, error)
        return None


def read_all(folder: str) -> list[Incident]:
    """Return the stored incidents without their evidence, oldest first."""
    names = (name.removesuffix(".json") for name in os.listdir(folder) if name.endswith(".json"))
    found = (read_one(folder, name) for name in names if _ID.fullmatch(name))
    incidents = (msgspec.structs.replace(incident, evidence=None) for incident in found if incident)
    return sorted(incidents, key=lambda incident: incident.time)


def write(folder: str, incident: Incident) -> None:
    write_stored(_path(folder, incident.id), msgspec.json.encode(incident) + b"\n")


def remove(folder: str, incident_id: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(_path(folder, incident_id))
