"""What one node knows about one job. The daemon reads and updates it, and `JobGossip` shares it with the peers."""

import random
from functools import partial

from msgspec.structs import replace

from watchdog.core.checks.bad_saves import BadSaves
from watchdog.core.fmt import spans
from watchdog.core.mesh.attempts import Assignment, Attempts, LocalAttempt
from watchdog.core.mesh.directives import PAUSE, Directives
from watchdog.core.mesh.members import Members
from watchdog.core.mesh.wire import Member
from watchdog.core.samples import LastSave, NodeStatus
from watchdog.core.saves import preemption
from watchdog.core.verdicts import Finding, Verdict

_ID_BITS = 39  # An id has ten hex digits, and `assign` uses the top bit. Earlier releases draw all 40 bits at random.


class JobState:
    """A job's attempts and their verdicts, its member nodes, its directives and its mode."""

    def __init__(self, world_size: int, node: str, rng: random.Random, restarts: int = 0, attempt: int = 1) -> None:
        """`restarts` is this node's `--restarts`, and `attempt` the number of the first attempt."""
        self.world_size, self.rng = world_size, rng
        self.member_id = f"{rng.getrandbits(64):016x}"  # This node's id in the job's mesh.
        self.new_id = partial(_random_id, rng)  # Not a method, which would make a reference cycle with the attempts.
        self.attempts = Attempts(self.new_id, attempt)
        self.members = Members(Member(self.member_id, 0, node, restarts=restarts, relays=True))
        self.directives = Directives()
        self.new_verdicts: list[LocalAttempt] = []  # Attempts whose new or better verdict the daemon has yet to act on.
        self.beats = 0  # Merged across nodes by maximum, so it rises whenever any rank of the job beats.
        self.observes_here = False  # A rank on this node asks for observe mode.
        self.trained = False  # A rank of the current attempt on this node has beaten.
        self.status = NodeStatus()  # What this node's ranks are doing. Every gossip message carries it.
        self.last_save: LastSave | None = None  # In the current attempt.
        self.bad_saves = BadSaves()  # In the current attempt.
        self.warnings_digest = 0  # Of the current attempt's warnings about readings. Every gossip message carries it.
        self.other_warnings: tuple[Member, int] | None = None  # A peer with another digest, for the daemon to ask.
        self.can_save = False  # A rank of the current attempt on this node has called `should_save()`.
        self.is_saving = False  # A rank on this node is in a save that has yet to be confirmed.

    @property
    def observe(self) -> bool:
        """Return whether the job is in observe mode, which it is if any node asks for that."""
        return self.observes_here or self.members.observed

    @property
    def others_alive(self) -> bool:
        """Return whether another node has live ranks of the job."""
        return self.members.running > self.members.me.running

    @property
    def incomplete(self) -> bool:
        """Return whether some ranks are on no node that this one is in contact with."""
        return self.members.rank_count < self.world_size

    @property
    def paused_until(self) -> float:
        return self.directives.ends_at(PAUSE)

    def assign(self, assignment: Assignment, now: float) -> LocalAttempt | None:
        """Add a process to its attempt and return that attempt, or None if a live process here has its rank."""
        me, current = self.members.me, self.attempts.current
        # Nodes keep the lowest id, so a restarted daemon takes a high one. Its peers' incidents then keep their ids.
        if assignment.found_training and not current.assignments and not self.members.by_id:
            current.id = replace(current.id, random_id=f"{int(current.id.random_id, 16) | 1 << _ID_BITS:x}")
            current.random_ids.add(current.id.random_id)
        sharing = self.members.sharing_ranks_with(replace(me, ranks=spans([assignment.rank])))
        return self.attempts.assign(assignment, now, any(member.node != me.node for member in sharing))

    def verdict_for(self, finding: Finding, attempt: LocalAttempt, waits_for_evidence: bool) -> Verdict:
        """Return the verdict that this node would issue."""
        was_signalled = self.members.were_cancelled(finding)
        finding = preemption.instead_of(finding, was_signalled, self.is_saving or (was_signalled and self.can_save))
        if attempt is self.attempts.current:
            finding = replace(finding, last_save=self.last_save)
        observe = self.observe and not finding.overrides_observe
        return Verdict(attempt.id, self.member_id, finding, observe, waits_for_evidence)


def _random_id(rng: random.Random) -> str:
    """Return an id for an attempt or a warning."""
    return f"{rng.getrandbits(_ID_BITS):010x}"
