"""The vote on a restart, and how its leader counts it.

After a verdict, each node keeps sending its vote to one leader. The leader decides once, and gives every node that same
answer. It allows a restart only if it has a recent `ready` vote from every node, so no old rank is left anywhere.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Final, NamedTuple

from msgspec import Meta, Struct

from watchdog.core import fmt
from watchdog.core.failures import NextStep
from watchdog.core.retries.decision import combine, exit_because

HOLD_S = 1.0  # The leader delays its answer for up to this long, so that a decision reaches the nodes at once.
_MAX_HELD = 100  # With more nodes than this it answers at once, because each held answer takes a connection.
_S_PER_NODE = 0.002  # Votes are sent less often in a large job, so that the load on the leader does not grow.
_SHORTEST_SILENCE_S, _LONGEST_SILENCE_S = 10, 300
_MAX_VOTES = 1 << 17


class VoteState:
    """The values of `Vote.state`."""

    ENDING: Final = "ending"  # The node is still ending the attempt, or waiting out a delay.
    READY: Final = "ready"  # Nothing of the attempt is left on the node.
    LEAVING: Final = "leaving"  # The node will not restart, whatever the others do.
    TRAINING: Final = "training"  # Its launcher has restarted the job, so the node has stopped voting.


class Vote(Struct, frozen=True):
    """One node's state, and what it would do next."""

    state: Annotated[str, Meta(max_length=16)]
    step: NextStep = NextStep()


class VoteReply(Struct, frozen=True, omit_defaults=True):
    """The leader's answer to a vote."""

    decision: NextStep | None = None
    is_awaited: bool = False  # Some node is ready, and waits for the rest.


class Timing(NamedTuple):
    """The times of one vote."""

    interval_s: float  # Between one node's votes.
    hold_s: float
    recent_s: float  # An older vote does not count towards a restart, because its node may have been lost since.
    silence_s: float  # How long a node that does not answer is waited for.


def timing(nodes: int, node_lost_s: float) -> Timing:
    """Return the times for this many nodes, given the job's `node_lost` timeout."""
    is_held = nodes <= _MAX_HELD
    interval_s = HOLD_S if is_held else nodes * _S_PER_NODE
    recent_s = 2 * interval_s + HOLD_S
    silence_s = max(min(max(node_lost_s, _SHORTEST_SILENCE_S), _LONGEST_SILENCE_S), 3 * recent_s)
    return Timing(interval_s, HOLD_S if is_held else 0, recent_s, silence_s)


class _Received(NamedTuple):
    vote: Vote
    seq: int
    at: float


class VoteCount:
    """The leader's count of the votes on one restart."""

    def __init__(self) -> None:
        self.voters: Mapping[str, str] | None = None  # Each node's name by its id, once the leader knows them all.
        self.timing: Timing | None = None  # None until the leader has voted itself.
        self.decision: NextStep | None = None
        self._votes: dict[str, _Received] = {}
        self._told: set[str] = set()
        self._ready: set[str] = set()
        self._first_ready_at = math.inf

    @property
    def is_awaited(self) -> bool:
        return bool(self._ready)

    def record(self, voter: str, vote: Vote, seq: int, now: float) -> None:
        """Count a vote, unless a later one of that node has overtaken it."""
        known = self._votes.get(voter)
        if (len(self._votes) >= _MAX_VOTES) if known is None else seq <= known.seq:
            return
        self._votes[voter] = _Received(vote, seq, now)
        if self.voters is not None and voter not in self.voters:
            return
        was_ready = voter in self._ready
        self._ready.discard(voter)
        if vote.state == VoteState.LEAVING and self.decision is None:
            self.decision = vote.step
        elif vote.state == VoteState.READY:
            self._ready.add(voter)
            self._first_ready_at = min(self._first_ready_at, now)
            if not was_ready and len(self._ready) >= len(self.voters or ()):
                self.decide(now)

    def decide(self, now: float) -> None:
        """Take the decision, if every node is ready or some node has been silent for too long."""
        if self.decision is not None or self.timing is None or not self._ready:
            return
        voters, silence_s = self.voters or {}, self.timing.silence_s
        steps = [self._votes[voter].vote.step for voter in self._ready if not voters or voter in voters]
        age_s = {voter: now - self._votes[voter].at if voter in self._votes else math.inf for voter in voters}
        if voters and self._ready.issuperset(voters) and max(age_s.values()) <= self.timing.recent_s:
            self.decision = combine(steps)
        elif now - self._first_ready_at < silence_s:
            return
        elif not voters:
            self.decision = combine([*steps, exit_because("not all of its nodes were found")])
        elif silent := [voter for voter in voters if age_s[voter] >= silence_s]:
            self.decision = combine([*steps, self._without(silent, voters, silence_s)])

    def _without(self, silent: list[str], voters: Mapping[str, str], silence_s: float) -> NextStep:
        if any(voter in self._votes and self._votes[voter].vote.state == VoteState.TRAINING for voter in silent):
            return exit_because("its launcher has gone on without some nodes")
        nodes = sorted({voters[voter] for voter in silent})
        answering = {node for voter, node in voters.items() if voter not in silent}
        # A node on which another task answers is up. If most are silent, the leader may be the one that is cut off.
        down = [node for node in nodes if node not in answering]
        why = f"{fmt.names(nodes, 4)} did not agree to a restart within {fmt.duration(silence_s)}"
        return exit_because(why, down if len(down) < len(answering) else (), down)

    def reply_to(self, voter: str) -> VoteReply:
        """Return the answer for a node. One that was not in the ended attempt may not restart."""
        if self.decision is None:
            return VoteReply(is_awaited=self.is_awaited)
        self._told.add(voter)
        if self.voters is not None and voter not in self.voters:
            return VoteReply(combine([self.decision, exit_because("this node had none of its ranks")]))
        return VoteReply(self.decision)

    def has_told_all(self, now: float) -> bool:
        """Return whether every node that is still voting has been given the decision."""
        recent_s = self.timing.recent_s if self.timing else 0
        voting = (VoteState.ENDING, VoteState.READY)
        waiting = (voter for voter, got in self._votes.items() if got.vote.state in voting and now - got.at <= recent_s)
        return self.decision is None or self._told.issuperset(waiting)
