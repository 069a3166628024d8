"""What is said of an incident, in any format."""

import pwd
import secrets
import time
from datetime import datetime, timezone
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from watchdog.core import fmt
from watchdog.core.states import Action
from watchdog.core.verdicts import Culprit, blamed_nodes
from watchdog.daemon.incidents.incident_files import Incident

_MAX_CULPRITS, _MAX_NOTES = 64, 6
_TEXT, _NOTE = 600, 300
_WHAT_NEXT = {
    "abort": "The job asked for this itself: read its reason, and its output.",
    "manual": "Nothing, if this was meant.",
}


class Alert(Struct, frozen=True, kw_only=True):
    id: str
    status: str = "firing"  # Or resolved.
    kind: str
    action: str
    severity: str
    job: str = ""
    scheduler_job: str = ""
    user: str = ""
    uid: int = 0
    attempt: int = 1
    world_size: int = 1
    culprits: tuple[Culprit, ...] = ()
    culprit_count: int = 0
    culprit_nodes: tuple[str, ...] = ()
    headline: str
    summary: str
    notes: tuple[str, ...] = ()
    next_action: str
    restart: bool = True
    node: str  # That sends it.
    time: float
    resolved: float | None = None
    group: str  # The first incident of its restart loop, else its own id.
    repeats: int = 1  # Incidents in that loop so far.
    test: bool = False

    @property
    def is_warning(self) -> bool:
        return self.action == Action.WARNED

    @property
    def event(self) -> str:
        """What is told of an incident once. One that turns out to be critical is told again."""
        return "critical" if (self.status, self.severity) == ("firing", "critical") else self.status

    def fields(self) -> dict[str, Any]:
        found: dict[str, Any] = msgspec.to_builtins(self)
        return found

    def without_details(self) -> "Alert":
        return replace(self, summary=self.headline, notes=())


def nodes_blamed(incident: Incident) -> tuple[str, ...]:
    return blamed_nodes(incident.kind, incident.node, (culprit.node for culprit in incident.culprits))


def alert_of(incident: Incident) -> Alert:
    """`user` is left for `user_name`, which may have to ask a directory."""
    advice = incident.advice or _WHAT_NEXT.get(incident.kind, "Read the job's output, and the details.")
    return Alert(
        id=incident.id,
        status="firing" if incident.resolved is None else "resolved",
        kind=incident.kind,
        action=incident.action,
        severity=incident.severity,
        job=fmt.printable(incident.job, 200),
        scheduler_job=fmt.printable(incident.scheduler_job, 200),
        uid=incident.uid,
        attempt=incident.attempt,
        world_size=incident.world_size,
        culprits=incident.culprits[:_MAX_CULPRITS],
        culprit_count=len(incident.culprits),
        culprit_nodes=nodes_blamed(incident)[:_MAX_CULPRITS],
        headline=fmt.printable(incident.headline, _TEXT),
        summary=fmt.printable(incident.summary, _TEXT),
        notes=tuple(fmt.printable(note, _NOTE) for note in incident.notes[:_MAX_NOTES]),
        next_action=fmt.printable(advice, _TEXT),
        restart=incident.restart,
        node=incident.node,
        time=incident.time,
        resolved=incident.resolved,
        group=incident.id,
    )


def user_name(uid: int) -> str:
    try:
        return fmt.printable(pwd.getpwuid(uid).pw_name, 64)
    except KeyError:
        return str(uid)


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def sample(node: str, uid: int, severity: str) -> Alert:
    incident_id, text = secrets.token_hex(5), f"this is a test from {node}, and no job was touched"
    return Alert(
        id=incident_id,
        kind="hang",
        action="observed",
        severity=severity,
        job="alert-test",
        scheduler_job="0",
        user=user_name(uid),
        uid=uid,
        culprits=(Culprit(0, node),),
        culprit_count=1,
        culprit_nodes=(node,),
        headline=text,
        summary=text,
        next_action="Nothing. `meshdog alert-test` sent this.",
        node=node,
        time=time.time(),
        group=incident_id,
        test=True,
    )
