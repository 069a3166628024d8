"""The stored incidents as the live views list them: in brief, a page at a time, and with their owners' names."""

import asyncio
import math
from typing import Any

import msgspec

from watchdog.core import fmt
from watchdog.core.incident import Incident
from watchdog.core.report.public_evidence import public_evidence
from watchdog.daemon.api.user_names import UserNames
from watchdog.daemon.base.low_priority import give_way
from watchdog.daemon.base.tasks import may_fail, spawn
from watchdog.daemon.incidents import incident_files
from watchdog.daemon.incidents.store import Store

PAGE_SIZE = 20
_READ_WAIT_S = 1.0  # For an incident's evidence. A later answer has it if the disk is slower.
_CACHED_EVIDENCE = 16
_BRIEF_FIELDS = (
    *("id", "job", "node", "kind", "action", "severity", "scheduler_job", "time", "resolved", "advice"),
    *("last_save", "fault_of", "next_step", "uid", "attempt", "world_size"),
    *("closed", "outcome", "ended_by", "job_address"),
)


class IncidentList:
    """Reads the store on behalf of a user. Only an incident's owner and root get its private text."""

    def __init__(self, store: Store, names: UserNames) -> None:
        self._store, self._names = store, names
        self._evidence: dict[str, tuple[Incident, dict[str, Any] | None]] = {}  # With the version that it was read for.
        self._reading: asyncio.Task[None] | None = None

    async def page(self, uid: int, number: int = 1, find: str = "") -> dict[str, Any]:
        """Return a page of the incidents that have every word of `find`. The first has the latest, and in each the
        oldest comes first. A number beyond the last page gives the last.
        """
        await give_way()
        found = self._store.all()
        if words := find.casefold().split():
            names = await self._names.of(incident.uid for incident in found)
            found = [incident for incident in found if await _matches(incident, names[incident.uid], words)]
        pages = max(1, math.ceil(len(found) / PAGE_SIZE))
        number = min(number, pages)
        listed = found[: len(found) - (number - 1) * PAGE_SIZE][-PAGE_SIZE:]
        return {"incidents": await self._briefs(listed, uid), "found": len(found), "page": number, "pages": pages}

    async def one(self, uid: int, wanted: str) -> dict[str, Any]:
        """Return the incident whose id, or an earlier id, begins with `wanted`. Raises RequestError."""
        await give_way()
        incident = incident_files.find(self._store.all(), wanted)
        (brief,) = await self._briefs([incident], uid)
        return brief | {
            "culprits": fmt.ranges(culprit.rank for culprit in incident.culprits),
            "suspects": fmt.ranges(incident.suspects),
            "blamed_nodes": fmt.names(incident.blamed_nodes, 3),
            "aftermath": incident.kill_notes,
            "evidence": await self._public_evidence(incident),
        }

    async def _public_evidence(self, incident: Incident) -> dict[str, Any] | None:
        """Return the evidence that anybody may see. One file is read at a time, so a hung disk holds one thread."""
        version, evidence = self._evidence.get(incident.id, (None, None))
        if version is incident:
            return evidence
        if self._reading is None or self._reading.done():
            self._reading = spawn(self._read_evidence(incident))
        await asyncio.wait([self._reading], timeout=_READ_WAIT_S)
        return self._evidence.get(incident.id, (None, None))[1]

    async def _read_evidence(self, incident: Incident) -> None:
        with may_fail("read an incident's evidence"):
            evidence = (await self._store.with_evidence(incident)).evidence
            self._evidence[incident.id] = incident, public_evidence(evidence) if evidence else None
            if len(self._evidence) > _CACHED_EVIDENCE:
                del self._evidence[next(iter(self._evidence))]

    async def _briefs(self, incidents: list[Incident], uid: int) -> list[dict[str, Any]]:
        names = await self._names.of(incident.uid for incident in incidents)
        return [_brief(incident, uid in (0, incident.uid)) | {"owner": names[incident.uid]} for incident in incidents]


def _brief(incident: Incident, private: bool) -> dict[str, Any]:
    """Return an incident without its culprits and suspects, which may be thousands. Its summary names a few."""
    summary = incident.summary if private else incident.headline
    fields = {name: msgspec.to_builtins(getattr(incident, name)) for name in _BRIEF_FIELDS}
    return fields | {"summary": summary, "outcome_text": fmt.outcome(incident.outcome)}


async def _matches(incident: Incident, owner: str, words: list[str]) -> bool:
    await give_way()
    text = _searched_text(incident, owner)
    return all(word in text for word in words)


def _searched_text(incident: Incident, owner: str) -> str:
    """Return the text in which a search looks. It has nothing private, which a search could otherwise reveal."""
    job = incident.job, incident.job_address, incident.scheduler_job, owner
    kinds = incident.kind, incident.kind.replace("_", " "), incident.action
    return " ".join((incident.id, *job, *kinds, incident.headline)).casefold()
