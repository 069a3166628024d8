"""Incidents as they are stored: one JSON file each, replaced whole or not at all."""

import contextlib
import hashlib
import logging
import os
import re
import time
from typing import Any

import msgspec
from msgspec import Struct, field

from watchdog.core.report.evidence import Evidence
from watchdog.core.states import Action
from watchdog.core.verdicts import Culprit, Finding
from watchdog.daemon.base.errors import RequestError
from watchdog.daemon.base.files import read_stored, write_whole

log = logging.getLogger(__name__)
FORMAT = 1
_ID = re.compile(r"[0-9a-f]{6,32}")


class Incident(Struct, frozen=True, kw_only=True):
    format: int
    id: str
    job: str
    kind: str
    action: str  # An `Action`'s value. It is text, as `kind` is, so that a later release may add more.
    culprits: tuple[Culprit, ...] = ()
    summary: str
    headline: str = ""
    suspects: tuple[int, ...] = ()
    sure: bool = True
    notes: tuple[str, ...] = ()
    advice: str = ""
    restart: bool = True
    time: float
    resolved: float | None = None
    uid: int = 0
    node: str = ""
    attempt: int = 1
    world_size: int = 1
    aliases: tuple[str, ...] = ()  # Ids that it was given before the nodes agreed.
    severity: str = ""  # Empty in those that were stored before there were alerts.
    scheduler_job: str = ""
    kill_notes: tuple[str, ...] = field(
        name="aftermath", default=()
    )  # Of the kill on this node: interrupted phases, survivors, GPU memory.
    evidence: Evidence | None = None

    @property
    def is_warning(self) -> bool:
        return self.action == Action.WARNED

    def shown(self, private: bool = True, evidence: bool = False) -> dict[str, Any]:
        """Stacks and exception text are private to the job's owner and root."""
        fields: dict[str, Any] = msgspec.to_builtins(self)
        if not (private and evidence):
            del fields["evidence"]
        return fields if private else fields | {"summary": self.headline, "notes": []}


def incident_of(incident_id: str, finding: Finding, action: Action, node: str, uid: int) -> Incident:
    """As yet of no job."""
    return Incident(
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
        notes=finding.notes,
        advice=finding.advice,
        restart=finding.restart,
        severity=finding.severity(action is Action.WARNED),
        time=time.time(),
        uid=uid,
        node=node,
    )


def find(incidents: list[Incident], wanted: str | None) -> Incident:
    """By the start of its id, or the latest that ended a job. Raises RequestError with the mend."""
    if wanted is None:
        found = ([each for each in incidents if not each.is_warning] or incidents)[-1:]
    else:
        found = [each for each in incidents if any(name.startswith(wanted) for name in (each.id, *each.aliases))]
    if len(found) > 1:
        raise RequestError(f"{len(found)} incidents begin with {wanted!r}; give more of the id")
    if not found:
        raise RequestError(f"no incident {wanted!r}; `meshdog incidents` lists them" if wanted else "no incidents yet")
    return found[0]


def _path(folder: str, incident_id: str) -> str:
    """Return its file. Another node chooses the id, so one that is no safe file name is hashed."""
    name = incident_id if _ID.fullmatch(incident_id) else hashlib.sha256(ascii(incident_id).encode()).hexdigest()[:32]
    return os.path.join(folder, f"{name}.json")


def read_one(folder: str, incident_id: str) -> Incident | None:
    try:
        return read_stored(_path(folder, incident_id), Incident, FORMAT)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        log.warning("skipped %s.json in %s, and left it as it is: %s", incident_id, folder, error)
        return None


def read_all(folder: str) -> list[Incident]:
    """Oldest first, without their evidence."""
    names = (name.removesuffix(".json") for name in os.listdir(folder) if name.endswith(".json"))
    found = (read_one(folder, name) for name in names if _ID.fullmatch(name))
    return sorted((msgspec.structs.replace(each, evidence=None) for each in found if each), key=lambda e: e.time)


def write(folder: str, incident: Incident) -> None:
    write_whole(_path(folder, incident.id), msgspec.json.encode(incident) + b"\n")


def remove(folder: str, incident_id: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(_path(folder, incident_id))
