"""The stored incidents as the live views list them: in brief, a page at a time, and with their owners' names."""

import math
from typing import Any

import msgspec

from watchdog.core.incident import Incident
from watchdog.daemon.api.user_names import UserNames
from watchdog.daemon.incidents import incident_files
from watchdog.daemon.incidents.store import Store

PAGE_SIZE = 20
_BRIEF_FIELDS = (
    *("id", "job", "node", "kind", "action", "severity", "scheduler_job", "time", "resolved", "advice"),
    *("last_save", "fault_of", "next_step", "uid", "attempt", "world_size"),
)


class IncidentList:
    """Reads the store on behalf of a user. Only an incident's owner and root get its private text."""

    def __init__(self, store: Store, names: UserNames) -> None:
        self._store, self._names = store, names

    async def page(self, uid: int, number: int = 1, find: str = "") -> dict[str, Any]:
        """Return a page of the incidents that have every word of `find`. The first has the latest, and in each the
        oldest comes first. A number beyond the last page gives the last.
        """
        found = self._store.all()
        if words := find.casefold().split():
            names = await self._names.of(incident.uid for incident in found)
            texts = ((incident, _searched_text(incident, names[incident.uid])) for incident in found)
            found = [incident for incident, text in texts if all(word in text for word in words)]
        pages = max(1, math.ceil(len(found) / PAGE_SIZE))
        number = min(number, pages)
        listed = found[: len(found) - (number - 1) * PAGE_SIZE][-PAGE_SIZE:]
        return {"incidents": await self._briefs(listed, uid), "found": len(found), "page": number, "pages": pages}

    async def one(self, uid: int, wanted: str) -> dict[str, Any]:
        """Return the incident whose id, or an earlier id, begins with `wanted`. Raises RequestError."""
        return (await self._briefs([incident_files.find(self._store.all(), wanted)], uid))[0]

    async def _briefs(self, incidents: list[Incident], uid: int) -> list[dict[str, Any]]:
        names = await self._names.of(incident.uid for incident in incidents)
        return [_brief(incident, uid in (0, incident.uid)) | {"owner": names[incident.uid]} for incident in incidents]


def _brief(incident: Incident, private: bool) -> dict[str, Any]:
    """Return an incident without its culprits and suspects, which may be thousands. Its summary names a few."""
    summary = incident.summary if private else incident.headline
    return {name: msgspec.to_builtins(getattr(incident, name)) for name in _BRIEF_FIELDS} | {"summary": summary}


def _searched_text(incident: Incident, owner: str) -> str:
    """Return the text in which a search looks. It has nothing private, which a search could otherwise reveal."""
    kinds = incident.kind, incident.kind.replace("_", " "), incident.action
    return " ".join((incident.id, incident.job, incident.scheduler_job, owner, *kinds, incident.headline)).casefold()
