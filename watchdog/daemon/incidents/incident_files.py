"""Reads and writes incidents: one JSON file each, which is replaced atomically."""

import contextlib
import hashlib
import logging
import os
import re
import time

import msgspec

from watchdog.core import fmt
from watchdog.core.incident import Incident
from watchdog.core.retries.decision import decide, with_next_step
from watchdog.core.states import Action
from watchdog.core.verdicts import Finding
from watchdog.daemon.base.errors import RequestError
from watchdog.daemon.base.files import read_stored, write_stored

log = logging.getLogger(__name__)
FORMAT = 1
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

    If `wanted` is None, return the latest verdict, or else the latest warning.
    """
    if wanted is None:
        found = ([incident for incident in incidents if not incident.is_warning] or incidents)[-1:]
    else:
        found = [item for item in incidents if any(name.startswith(wanted) for name in (item.id, *item.aliases))]
    if len(found) > 1:
        raise RequestError(f"{len(found)} incidents begin with {wanted!r}; give more of the id")
    if not found:
        raise RequestError(f"no incident {wanted!r}; `meshdog incidents` lists them" if wanted else "no incidents yet")
    return found[0]


def _path(folder: str, incident_id: str) -> str:
    """Return an incident's path. Another node may have chosen the id, so hash one that is not a safe file name."""
    name = incident_id if _ID.fullmatch(incident_id) else hashlib.sha256(ascii(incident_id).encode()).hexdigest()[:32]
    return os.path.join(folder, f"{name}.json")


def read_one(folder: str, incident_id: str) -> Incident | None:
    """Return a stored incident, or log why it cannot be read and return None."""
    try:
        return read_stored(_path(folder, incident_id), Incident, FORMAT)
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
