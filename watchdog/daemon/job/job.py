"""One job on this node: its state, its ranks, and the means to reach its other nodes."""

from collections import deque
from dataclasses import dataclass
from weakref import WeakKeyDictionary, WeakSet

from msgspec.structs import replace

from watchdog.core.incident import Incident
from watchdog.core.limits import Limits, longest_limits
from watchdog.core.mesh.attempts import Assignment, LocalAttempt
from watchdog.core.mesh.directives import PAUSE
from watchdog.core.mesh.gossip import JobGossip
from watchdog.core.mesh.packets import fit
from watchdog.core.mesh.wire import Address, Gossip, Member
from watchdog.core.report import evidence
from watchdog.core.runs.record import MAX_INCIDENTS
from watchdog.core.samples import RankReport
from watchdog.core.saves.history import SaveHistory
from watchdog.core.slowdowns.slowdown import Slowdowns, Stragglers
from watchdog.core.startup.rank_conflicts import RankConflicts
from watchdog.core.states import Action, Outcome
from watchdog.core.verdicts import Finding, Kind
from watchdog.core.view import NodeReport
from watchdog.daemon.base.tasks import clock, may_fail
from watchdog.daemon.incidents.incident_files import incident_of
from watchdog.daemon.incidents.recorder import Recorder
from watchdog.daemon.job.job_key import JobKey
from watchdog.daemon.net.mesh_transport import MeshTransport
from watchdog.daemon.ranks import peer_ranks
from watchdog.daemon.ranks.rank import Host, Rank


@dataclass(eq=False, repr=False)
class Job:
    """One job's state, ranks and connections on this node. `JobController` adds the loop that drives them."""

    key: JobKey
    name: str
    gossip: JobGossip
    host: Host
    mesh: MeshTransport
    recorder: Recorder
    limits: Limits
    scheduler_job: str = ""
    address: str = ""  # A second name for commands, such as HOST:PORT. It tells apart jobs that run the same script.
    array_task: str = ""

    def __post_init__(self) -> None:
        self.state = self.gossip.state
        self.ranks: dict[Assignment, Rank] = {}
        self.missed_last_call: dict[str, None] = {}  # The ids of the members that missed this node's last roll call.
        # The reports that peers have handed off, by attempt and rank, each with the time at which it arrived.
        self.handoffs: WeakKeyDictionary[LocalAttempt, dict[int, tuple[RankReport, float]]] = WeakKeyDictionary()
        self.claims = RankConflicts()  # Duplicate ranks and differing world sizes, found while the job starts.
        self.duplicates: WeakSet[Rank] = WeakSet()  # Processes here whose rank is assigned to another process.
        self.split_note = ""  # For a verdict on a job of one rank that seems to be part of a larger job.
        self.other_keys: dict[Address, float] = {}  # When we last replied to each daemon with another mesh key.
        # By process and not by attempt, because the same processes go on after an observed verdict.
        self.save_histories: WeakKeyDictionary[Rank, SaveHistory] = WeakKeyDictionary()
        self.bad_save_kind = ""  # The kind of warning because of which the newest save may hold bad weights.
        self.slowdowns: WeakKeyDictionary[LocalAttempt, Slowdowns] = WeakKeyDictionary()  # The same on every node.
        self.stragglers: WeakKeyDictionary[LocalAttempt, Stragglers] = WeakKeyDictionary()  # So are these.
        self.suspects: WeakKeyDictionary[LocalAttempt, int] = WeakKeyDictionary()  # A rank to time, from a survey.
        self.warning_ids: WeakKeyDictionary[LocalAttempt, deque[str]] = WeakKeyDictionary()  # The latest ones.
        self.is_dormant = False  # It has ended, and waits for its turn to be ticked. See `dormant_jobs.py`.

    @property
    def current(self) -> LocalAttempt:
        return self.state.attempts.current

    def name_of(self, attempt: LocalAttempt) -> str:
        return self.gossip.name.of(attempt) or self.name

    def ranks_of(self, attempt: LocalAttempt) -> list[Rank]:
        return [self.ranks[assignment] for assignment in attempt.assignments.values() if assignment in self.ranks]

    @property
    def live_ranks(self) -> list[Rank]:
        """The current attempt's ranks on this node that have not exited."""
        return [rank for rank in self.ranks_of(self.current) if rank.alive]

    @property
    def save_calls(self) -> int:
        """The most calls of `should_save()` that a rank of the current attempt here had made at the last sample."""
        cells = (rank.timers.heartbeat.save for rank in self.ranks_of(self.current))
        return max((save.calls for save in cells if save is not None), default=0)

    def save_history(self, rank: Rank) -> SaveHistory:
        return self.save_histories.setdefault(rank, SaveHistory())

    def update_last_save(self, now: float) -> None:
        """Work out the current attempt's last good save, from the last sample and the warnings."""
        histories = []
        for rank in self.ranks_of(self.current):
            if (cells := rank.timers.heartbeat.save) is not None:
                (history := self.save_history(rank)).record(cells)
                history.mark(self.state.bad_saves)
                histories.append((history, rank.timers.heartbeat))
        if not histories:
            self.state.last_save, self.bad_save_kind = None, ""
            return
        history, heartbeat = max(histories, key=lambda pair: pair[0].newest_call)
        self.state.last_save, self.bad_save_kind = history.last_good(heartbeat, now), history.bad_kind

    def request_header(self, peer: Member, attempt: LocalAttempt) -> tuple[str, str, str]:
        """Return the first fields of a request to a peer about an attempt: the ids of recipient, sender and attempt."""
        return peer.id, self.state.member_id, self.gossip.random_id_for(peer.id, attempt)

    def update_settings(self) -> None:
        """Take the job's timeouts and mode from its ranks on this node."""
        if ranks := self.ranks_of(self.current):
            self.limits = longest_limits(rank.limits for rank in ranks)
            self.gossip.node_lost_s = self.limits.node_lost
            self.state.observes_here = any(rank.is_only_observed for rank in ranks)

    def shortest_s(self) -> float:
        """Return the shortest timeout, including those of open phases, after which a rank here could end the job."""
        phases = (rank.timers.heartbeat.phase for rank in self.ranks_of(self.current))
        return min([self.limits.shortest_s, *(phase.budget_s for phase in phases if phase and phase.budget_s)])

    def report(self, attempt: LocalAttempt, brief: bool = False) -> NodeReport:
        """Return this node's report on an attempt. `brief` leaves out most of the hardware readings."""
        now = clock()
        ranks = self.ranks_of(attempt)
        return NodeReport(
            self.host.node,
            self.limits,
            tuple(rank.report(now) for rank in ranks),
            hardware=self.host.hardware.report(now, brief),
            has_more_stacks=any(rank.tree.descendants for rank in ranks),
        )

    def send_gossip(self) -> None:
        """Send the messages that gossip has queued."""
        outbox, self.gossip.outbox = self.gossip.outbox, []
        for address, message in outbox:
            self.mesh.send(address, self._with_pids(message) if self.mesh.is_own_address(address[0]) else message)

    def _with_pids(self, message: Gossip) -> Gossip:
        """Add the pids of the ranks, so that another daemon on this machine can check them if this one falls silent."""
        with may_fail("list the pids of this node's ranks"):
            return fit(replace(message, pids=peer_ranks.pids_of(self.live_ranks)))
        return message

    def warn_once(self, text: str) -> None:
        """Print a warning about this job on the stderr of one live rank."""
        for rank in self.live_ranks[:1]:
            rank.hook.warn_once(f"job {self.name}: {text}")

    def pause(self, seconds: float) -> None:
        """Hold the job's timers on every node. Zero seconds ends a pause."""
        self.gossip.start_directive(PAUSE, seconds, clock())
        self.send_gossip()

    def new_incident(self, incident_id: str, finding: Finding, action: Action, attempt: LocalAttempt) -> Incident:
        """Return an incident with this job's details filled in. It is not yet recorded."""
        if action is Action.WARNED:
            self.warning_ids.setdefault(attempt, deque(maxlen=MAX_INCIDENTS)).append(incident_id)
        elif self.split_note and finding.kind is Kind.HANG:
            finding = replace(finding, notes=(*finding.notes, self.split_note))
        incident = incident_of(incident_id, finding, action, self.host.node, self.key.uid)
        incident = replace(incident, attempt=attempt.id.number, world_size=self.key.world_size)
        incident = replace(incident, array_task=self.array_task)
        return replace(incident, job=self.name_of(attempt), scheduler_job=self.scheduler_job, job_address=self.address)

    def warning_outcome(self, kind: str) -> Outcome:
        """Return what it means that the job no longer shows the cause of a warning. A clean exit resolves a stall."""
        exits = (rank.exit for rank in self.ranks_of(self.current) if not rank.alive)
        if any(exit is None or not exit.is_clean for exit in exits) or not (self.live_ranks or kind == Kind.STALL):
            return Outcome.JOB_ENDED
        return Outcome.PAUSED if clock() < self.state.paused_until else Outcome.RESOLVED

    def with_hardware(self, warning: Incident) -> Incident:
        """Return a warning with this node's GPUs and links as its evidence, if they can be read."""
        with may_fail("take the evidence for a warning"):
            here = self.report(self.current)
            return replace(warning, evidence=evidence.of_hardware({here.node: here.hardware}, here.ranks))
        return warning

    def record(self, incident: Incident, earlier: Incident | None = None) -> None:
        """Record an incident. Every node of the job records it, so the nodes elect one of them to send its alerts."""
        self.recorder.record(incident, earlier, self.state.members.sender_order)
