"""What the parts that serve one job on this node have in common."""

from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, WeakSet

from msgspec.structs import replace

from watchdog.core.limits import Limits, longest_limits
from watchdog.core.mesh.attempts import Assignment, LocalAttempt
from watchdog.core.mesh.gossip import JobGossip
from watchdog.core.mesh.members import SenderOrder
from watchdog.core.mesh.wire import Address, Gossip, fit
from watchdog.core.samples import RankReport
from watchdog.core.startup.rank_conflicts import RankConflicts
from watchdog.core.verdicts import Finding
from watchdog.core.view import NodeReport
from watchdog.daemon.base.tasks import clock, may_fail
from watchdog.daemon.incidents.incident_files import Incident, incident_of
from watchdog.daemon.incidents.store import Store
from watchdog.daemon.job.job_key import JobKey
from watchdog.daemon.net.mesh_transport import MeshTransport
from watchdog.daemon.ranks import peer_ranks
from watchdog.daemon.ranks.rank import Host, Rank

Alerter = Callable[[Incident, Callable[[], SenderOrder]], None]


@dataclass
class Job:
    key: JobKey
    name: str
    gossip: JobGossip
    host: Host
    mesh: MeshTransport
    store: Store
    limits: Limits
    alert: Alerter = lambda incident, line: None
    scheduler_job: str = ""
    ranks: dict[Assignment, Rank] = field(default_factory=dict)
    unanswering: dict[str, None] = field(default_factory=dict)  # Members that missed this node's last roll call.
    handoffs: WeakKeyDictionary[LocalAttempt, dict[int, tuple[RankReport, float]]] = field(
        default_factory=WeakKeyDictionary
    )
    claims: RankConflicts = field(default_factory=RankConflicts)
    duplicates: WeakSet[Rank] = field(default_factory=WeakSet)  # Processes here whose slot another holds.
    other_keys: dict[Address, float] = field(default_factory=dict)  # Daemons that have this job under another key.

    @property
    def current(self) -> LocalAttempt:
        return self.gossip.attempts.current

    def ranks_of(self, attempt: LocalAttempt) -> list[Rank]:
        return [self.ranks[assignment] for assignment in attempt.assignments.values() if assignment in self.ranks]

    def update_settings(self) -> None:
        if ranks := self.ranks_of(self.current):
            self.limits = longest_limits(rank.limits for rank in ranks)
            self.gossip.node_lost_s = self.limits.node_lost
            self.gossip.observes_here = any(rank.is_only_observed for rank in ranks)

    def shortest_s(self) -> float:
        """The least time after which a quiet rank here could have the job ended."""
        phases = (rank.timers.heartbeat.phase for rank in self.ranks_of(self.current))
        return min([self.limits.shortest_s, *(phase.budget_s for phase in phases if phase and phase.budget_s)])

    def report(self, attempt: LocalAttempt, brief: bool = False) -> NodeReport:
        now = clock()
        ranks = self.ranks_of(attempt)
        return NodeReport(
            self.host.node,
            self.limits,
            tuple(rank.report(now) for rank in ranks),
            hardware=self.host.hardware.report(now, brief),
            has_workers=any(rank.tree.descendants for rank in ranks),
        )

    def send_gossip(self) -> None:
        outbox, self.gossip.outbox = self.gossip.outbox, []
        for address, message in outbox:
            self.mesh.send(address, self._with_pids(message) if self.mesh.is_here(address[0]) else message)

    def _with_pids(self, message: Gossip) -> Gossip:
        """Add the pids of the ranks, so that a daemon on this machine can look for them if this one falls silent."""
        with may_fail("name this machine's pids"):
            return fit(replace(message, pids=peer_ranks.pids_of(r for r in self.ranks_of(self.current) if r.alive)))
        return message

    def incident(self, incident_id: str, finding: Finding, action: str, attempt: LocalAttempt) -> Incident:
        incident = incident_of(incident_id, finding, action, self.host.node, self.key.uid)
        incident = replace(incident, attempt=attempt.id.number, world_size=self.key.world_size)
        return replace(incident, job=self.name, scheduler_job=self.scheduler_job)

    def record(self, incident: Incident) -> None:
        self.store.put(incident)
        self.alert(incident, self.gossip.members.line)
