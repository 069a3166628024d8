"""What one `meshdog run` remembers from attempt to attempt."""

from collections.abc import Collection
from dataclasses import dataclass, field

from watchdog.core.failures import NextStep
from watchdog.core.incident import Incident
from watchdog.core.mesh.wire import Member
from watchdog.core.retries.decision import Restarts, decide

MAX_VERDICTS = 64


@dataclass
class RestartHistory:
    """The restarts that this node allows and has made, and the job's verdicts so far."""

    allowed: int = 0
    used: int = 0
    verdicts: list[Incident] = field(default_factory=list)  # Oldest first.

    def add(self, verdict: Incident) -> None:
        self.verdicts = [*self._other_than(verdict), verdict][-MAX_VERDICTS:]

    def _other_than(self, incident: Incident) -> list[Incident]:
        return [verdict for verdict in self.verdicts if verdict.id not in (incident.id, *incident.aliases)]

    def decide(self, incident: Incident, members: Collection[Member] = (), by_launcher: bool = False) -> NextStep:
        """Return what follows an incident of a job with these nodes. Without restarts, no repeat is looked for."""
        lowest = min(members, key=lambda member: (member.restarts, member.node), default=None)
        differ = lowest is not None and any(member.restarts != lowest.restarts for member in members)
        allowed = self.allowed if lowest is None else lowest.restarts
        restarts = Restarts(allowed, self.used, by_launcher, lowest.node if lowest and differ else "")
        return decide(incident, self._other_than(incident) if allowed else (), restarts)
