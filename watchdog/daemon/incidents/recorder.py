"""The one way to record an incident: store it, log it, count it and pass it on to the alerts."""

import asyncio
import logging
import time
from collections.abc import Callable

from watchdog.core.incident import Incident
from watchdog.core.mesh.members import SenderOrder
from watchdog.core.states import Outcome
from watchdog.core.verdicts import SETTLE_S
from watchdog.daemon.incidents.store import Store

log = logging.getLogger(__name__)
# Returns the nodes that could send an incident's alerts. The default, `SenderOrder`, means only this node.
Senders = Callable[[], SenderOrder]


class Recorder:
    """Records this node's verdicts and warnings."""

    def __init__(self, store: Store, alert: Callable[[Incident, Senders], None]) -> None:
        self.store, self._alert = store, alert
        self._uncounted: dict[str, Incident] = {}  # The latest version of each recent verdict, by its first id.

    def record(self, incident: Incident, earlier: Incident | None = None, senders: Senders = SenderOrder) -> None:
        """Record a new incident, or a new version of the `earlier` one."""
        self.store.put(incident)
        self._alert(incident, senders)
        if earlier is None or (earlier.id, earlier.headline) != (incident.id, incident.headline):
            job = f"job {incident.job}: " if incident.job else ""
            log.warning("%s%s, incident %s: %s", job, incident.kind, incident.id, incident.headline)
        if earlier is not None:
            self._uncounted |= dict.fromkeys(self._uncounted.keys() & {incident.id, *incident.aliases}, incident)
        elif incident.is_warning:
            self._count(incident)
        else:  # A better verdict may still change the kind, and a counter cannot be corrected, so count it later.
            self._uncounted[incident.id] = incident
            asyncio.get_running_loop().call_later(SETTLE_S, lambda: self._count(self._uncounted.pop(incident.id, None)))

    def resolve(
        self, warning: Incident, senders: Senders = SenderOrder, outcome: Outcome = Outcome.RESOLVED, ended_by: str = ""
    ) -> None:
        """Record that a warning is no longer open. `ended_by` is the id of the verdict that closes it, if one does."""
        self.record(warning.close(time.time(), outcome, ended_by), warning, senders)

    def _count(self, incident: Incident | None) -> None:
        if incident is not None:
            self.store.counts[incident.kind, incident.action] += 1
