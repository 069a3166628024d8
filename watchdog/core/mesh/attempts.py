"""One node's record of a job's attempts: which processes belong together, and so which ones a verdict may end.

A verdict must end the launch that failed, and never the relaunch that follows it. No launcher variable identifies a
launch across nodes, so each node works that out from when processes start, step and exit. This module holds the
record. `agreement` decides how the messages of peers change it.

Terms:
- An *attempt* is one launch of the job. A node's share of it is a `LocalAttempt`, and the latest is *current*.
- An attempt has a number and a *random id*. Each node draws its own, and nodes that find that they are in the same
  attempt keep the lowest. They remember the others too, so that a verdict with any of them finds the same processes.
- An attempt is *closed* once it has a verdict, or once all its processes on this node have exited.
- A process that is still alive when the next attempt opens is *carried over*: it is in both attempts. It may be left
  over from the old launch, or be an early starter of the new one.
- If a process is probably left over, it has an *origin*: the earlier attempt that its failure ends, in place of the
  current one. To *isolate* processes is to make up an origin for them, when this node knows no earlier attempt.

Invariants:
1. Only a verdict condemns a process. Opening an attempt, adopting a peer's attempt and isolating never do.
2. A verdict condemns only the processes of its own attempt, including those that are assigned to it later.
3. A process that has stepped twice in the current attempt has no origin, and is in no earlier attempt.
4. A verdict with an unknown random id applies only if a process here provably started before it was issued.
5. An attempt's verdict is replaced only by one that takes precedence, so all nodes settle on the same one.
6. The number of the current attempt never decreases.

Limits:
- Invariant 4 is tested for the node as a whole: if one process passes, the verdict condemns all of the local attempt.
- A carried process that was never seen to step gets no origin here. Unless `agreement` gives it one, its failure ends
  the new attempt.
- Only the last `_MAX_ATTEMPTS` attempts are remembered, and none survives a restart of the daemon.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile

from msgspec.structs import replace

from watchdog.core.verdicts import AttemptId, Verdict

_MAX_ATTEMPTS = 8
_MAX_RANDOM_IDS = 8192  # For one attempt. Every node of the job may have drawn one.
BACKLOG_S = 0.05  # Time for a daemon that was frozen to read the events and packets that queued up meanwhile.
_FROZEN_S = 1.0  # A longer freeze of the daemon counts as one of the node. A busy machine can cause a shorter one.
_STEPS_TO_JOIN = 2  # A carried process's first step may have begun in the earlier attempt, so it needs a second.


@dataclass(eq=False)
class Assignment:
    """A process on this node, and the rank that it is assigned to."""

    rank: int
    started_at: float  # Never earlier than the true start, so the process surely existed at any later time.
    alive: bool = True
    condemned: bool = False
    steps: int = 0  # How often this daemon has seen it step since it entered the current attempt or was isolated.
    registered_at: float = -math.inf  # When it was assigned, or its start if it registered with an earlier daemon.
    stepped_at: float | None = None  # When this daemon first saw it step.
    last_two_steps_at: tuple[float, float] = (-math.inf, -math.inf)  # When this daemon saw them, oldest first.
    found_training: bool = False  # It had beaten before this daemon found it, and has not stepped since.
    origin: "LocalAttempt | None" = None  # The earlier attempt that its failure ends, if it is probably left over.


@dataclass(eq=False)
class LocalAttempt:
    """This node's share of one attempt."""

    id: AttemptId
    random_ids: set[str]  # Every random id that a node is known to have used for this attempt.
    assignments: dict[int, Assignment] = field(default_factory=dict)  # By rank.
    left_before_a_step: set[int] = field(default_factory=set)  # Ranks whose process was removed before it stepped.
    verdict: Verdict | None = None
    closed_at: float | None = None  # When it got a verdict or its last process here exited, whichever came first.
    advanced: bool = False  # A rank on some node has been seen to step twice in this attempt.
    observed: bool = False  # Its verdict is only reported, and no process is signalled.

    def living(self) -> list[Assignment]:
        return [assignment for assignment in self.assignments.values() if assignment.alive]

    def goes_on_in(self, other: "LocalAttempt") -> bool:
        """Return whether its processes are in `other`, as after a restart of this daemon, or an observed verdict."""
        return other is self or (bool(self.assignments) and self.assignments.items() <= other.assignments.items())

    def began_before(self, moment: float | None) -> bool:
        """Return whether a process here started before `moment`. Exited ones count only if there is a verdict."""
        assignments = self.assignments.values() if self.verdict else self.living()
        return moment is not None and any(assignment.started_at < moment for assignment in assignments)


class Attempts:
    """The recent attempts of one job on this node, oldest first."""

    def __init__(self, new_random_id: Callable[[], str], first_number: int = 1) -> None:
        self._new_random_id = new_random_id
        self.history: list[LocalAttempt] = []
        self._last_freeze = (0.0, -math.inf)  # When this daemon last stopped running, and when it had caught up.
        self.open(first_number)

    @property
    def current(self) -> LocalAttempt:
        return self.history[-1]

    def find(self, random_id: str) -> LocalAttempt | None:
        """Return the attempt that has or had this random id."""
        for attempt in reversed(self.history):  # Each message asks several times, and a generator costs far more.
            if random_id in attempt.random_ids:
                return attempt
        return None

    def open(self, number: int, random_id: str | None = None) -> LocalAttempt:
        """Begin a later attempt, and carry over every live process that a verdict is not about to kill."""
        living = self.current.living() if self.history else []
        carried = {process.rank: process for process in living if self.current.observed or not process.condemned}
        for assignment in carried.values():
            # A process that never stepped may be an early starter of the new launch, so it gets no origin.
            assignment.origin = assignment.origin or (self.current if assignment.steps else None)
            assignment.condemned, assignment.steps = False, 0
        attempt_id = AttemptId(number, random_id or self._new_random_id())
        self.history = [*self.history[1 - _MAX_ATTEMPTS :], LocalAttempt(attempt_id, {attempt_id.random_id}, carried)]
        return self.current

    def assign(self, assignment: Assignment, now: float, held_elsewhere: bool = False) -> LocalAttempt | None:
        """Add a new process to its attempt and return that attempt, or None if a live process here has its rank.

        `held_elsewhere` says that another node has or had a process for this rank.
        """
        current = self.current
        previous = current.assignments.get(assignment.rank)
        if previous is not None and previous.alive and not previous.condemned:
            return None
        # Go by its start and not by `now`: a slow starter belongs to an attempt that closed while it imported torch.
        started_after_close = current.closed_at is not None and assignment.started_at >= current.closed_at
        # A spare node knows the attempt only from gossip. If it gets a rank that trained elsewhere, that is a relaunch.
        is_on_spare_node = held_elsewhere and current.advanced and not current.assignments
        # If this rank's earlier process never stepped, it may have belonged to this attempt. The new one cannot.
        is_second = previous is not None or assignment.rank in current.left_before_a_step
        if is_second or started_after_close or is_on_spare_node:
            current = self.open(current.id.number + 1)
        current.assignments[assignment.rank] = assignment
        assignment.registered_at = assignment.started_at if assignment.found_training else self._earliest(now)
        assignment.condemned = current.verdict is not None
        # A replaced node's ranks register one by one. Give a late one the origin of those that it was launched with.
        launched_with = (
            other
            for other in current.living()
            if assignment.found_training or assignment.started_at < other.registered_at
        )
        if origin := next((other.origin for other in launched_with if other.origin), None):
            origin.assignments[assignment.rank] = assignment
            assignment.origin, assignment.found_training = origin, False
        if current.verdict is None:
            current.closed_at = None  # The other processes here may have exited before this slow starter registered.
        return current

    def record_step(self, assignment: Assignment, now: float) -> None:
        """Record a step. The second in the current attempt takes the process out of all earlier attempts."""
        assignment.steps, assignment.found_training = assignment.steps + 1, False
        assignment.stepped_at = assignment.stepped_at or self._earliest(now)
        assignment.last_two_steps_at = assignment.last_two_steps_at[1], now
        if assignment.steps == _STEPS_TO_JOIN and self.current.assignments.get(assignment.rank) is assignment:
            assignment.origin, self.current.advanced = None, True
            for earlier in self.history[:-1]:
                if earlier.assignments.get(assignment.rank) is assignment:
                    del earlier.assignments[assignment.rank]

    def may_be_left_over(self, assignment: Assignment) -> bool:
        """Return whether a process of the current attempt is in an earlier one too."""
        if assignment.origin is not None:
            return True
        return any(earlier.assignments.get(assignment.rank) is assignment for earlier in self.history[:-1])

    def isolate(self, assignments: list[Assignment]) -> None:
        """Give these processes a made-up earlier attempt as their origin, so that their failure ends only them.

        They also stay in the current attempt, and rejoin it fully if they step twice.
        """
        attempt_id = AttemptId(max(1, self.current.id.number - 1), self._new_random_id())
        origin = LocalAttempt(attempt_id, {attempt_id.random_id}, {process.rank: process for process in assignments})
        self.history = [*self.history[1 - _MAX_ATTEMPTS : -1], origin, self.current]
        for assignment in assignments:
            assignment.origin, assignment.found_training, assignment.steps = origin, False, 0

    def remove_after(self, ended_in: LocalAttempt, assignment: Assignment) -> None:
        """Take a carried process out of every attempt after the one in which it has failed or been condemned.

        Peers may still be in any of them. One that has a verdict and is no longer current keeps it, for its ending.
        """
        for later in takewhile(lambda attempt: attempt is not ended_in, reversed(self.history)):
            if later.assignments.get(assignment.rank) is assignment and (later is self.current or not later.verdict):
                del later.assignments[assignment.rank]
                if assignment.stepped_at is None:
                    later.left_before_a_step.add(assignment.rank)

    def withdraw(self, assignment: Assignment) -> None:
        """Take a process out of every attempt, because it turned out not to be this job's rank."""
        for attempt in self.history:
            if attempt.assignments.get(assignment.rank) is assignment:
                del attempt.assignments[assignment.rank]

    def record_freeze(self, since: float, now: float) -> None:
        """Record that this daemon did not run between `since` and `now`."""
        self._last_freeze = (since, now + BACKLOG_S)

    def was_frozen_at(self, moment: float) -> bool:
        """Return whether `moment` lies in this daemon's latest freeze, and that freeze lasted over `_FROZEN_S`."""
        since, until = self._last_freeze
        return since < moment < until and until - since > _FROZEN_S

    def _earliest(self, now: float) -> float:
        """Return the earliest time of an event that is noticed now. Just after a freeze, that is the freeze's start."""
        return self._last_freeze[0] if now < self._last_freeze[1] else now

    def record_exit(self, assignment: Assignment, now: float) -> None:
        """Record that a process has exited, and close the current attempt if none of its processes here is left."""
        assignment.alive = False
        if self.current.closed_at is None and self.current.assignments and not self.current.living():
            self.current.closed_at = self._earliest(now)

    def close(self, now: float) -> None:
        """Keep later processes out of the current attempt. It may have had processes only on other nodes."""
        if self.current.closed_at is None and not self.current.living():
            self.current.closed_at = now

    def merge(self, theirs: AttemptId, closed: bool, closed_after: float | None) -> None:
        """Reconcile the current attempt with a peer's. If theirs is `closed`, it closed after `closed_after`."""
        current = self.current
        if self.find(theirs.random_id) or theirs.number < current.id.number:
            return  # We know that attempt already, or the peer is behind and will adopt ours.
        if closed and not current.began_before(closed_after):  # Our processes may be a relaunch, so do not join it.
            if closed_after is not None and current.closed_at is None and current.living():
                self.open(theirs.number + 1)  # Take a higher number, so that the peer adopts our attempt.
        elif theirs.number > current.id.number:  # The peer saw a relaunch first, or this daemon is new to the job.
            self.open(theirs.number, theirs.random_id)
        elif current.closed_at is None:  # Two nodes of one launch have each drawn a random id.
            self.add_random_id(current, theirs.random_id)

    def add_random_id(self, attempt: LocalAttempt, random_id: str) -> None:
        """Record another random id of an attempt, and use the lowest from now on."""
        if len(attempt.random_ids) < _MAX_RANDOM_IDS:
            attempt.random_ids.add(random_id)
        attempt.id = AttemptId(attempt.id.number, min(attempt.id.random_id, random_id))

    def condemn(self, verdict: Verdict, now: float, issued_after: float | None = None) -> LocalAttempt | None:
        """Apply a verdict and return its attempt. Return None if it does not apply, or is no better than the last.

        `issued_after` is the earliest time at which the verdict can have been issued, if that is known.
        """
        attempt = self.find(verdict.attempt.random_id)
        if attempt is None:  # For example, a rank crashed before its node and this one had met.
            number = verdict.attempt.number
            if number < self.current.id.number or not self.current.began_before(issued_after):
                return None  # Our processes may be the relaunch that followed this verdict.
            if number > self.current.id.number and self.current.verdict is not None:
                # Our attempt is over and theirs is a later one, unless a restart made this daemon lose count.
                has_restarted = any(process.found_training for process in self.current.assignments.values())
                return self._renumber(verdict) if has_restarted else None
            attempt = self.current if number == self.current.id.number else self.open(number)
            self.add_random_id(attempt, verdict.attempt.random_id)
        if attempt.verdict is not None and attempt.verdict.precedence <= verdict.precedence:
            return None
        if attempt.verdict is None:
            attempt.closed_at = self._earliest(now) if attempt.closed_at is None else attempt.closed_at
            for assignment in attempt.assignments.values():
                # A late verdict in observe mode kills nothing, so a carried process stays in the current attempt.
                if attempt is self.current or not verdict.observe:
                    assignment.condemned = True
                # A carried process that is condemned is about to be killed, which must not end a later attempt.
                if assignment.condemned:
                    self.remove_after(attempt, assignment)
        attempt.verdict = verdict
        return attempt

    def _renumber(self, theirs: Verdict) -> LocalAttempt:
        """Give the current attempt the id in a peer's verdict, and keep the better of the two verdicts.

        This is for a daemon that restarted, and issued its own verdict before it had received the attempt's real id.
        """
        attempt = self.current
        assert attempt.verdict is not None
        attempt.id = theirs.attempt
        attempt.random_ids.add(theirs.attempt.random_id)
        ours = replace(attempt.verdict, attempt=theirs.attempt)
        attempt.verdict = min(ours, theirs, key=lambda verdict: verdict.precedence)
        return attempt

    def rearm(self) -> None:
        """Open a new attempt for a job that outlived an observed verdict, so that it can get another."""
        self.open(self.current.id.number + 1)
