"""The vote on a restart, and how its leader counts it.

After a verdict, each node keeps sending its vote to one leader. The leader decides once, and gives every node that same
answer. It allows a restart only if it has a recent `ready` vote from every node, so no old rank is left anywhere.

A node that misses that answer gives up, and the others start an attempt that cannot train. To make this rare, the
leader of a small job asks every node to vote once more when the last one is ready, and only then decides.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Final, NamedTuple

from msgspec import Meta, Struct

from watchdog.core import fmt
from watchdog.core.failures import Next, NextStep
from watchdog.core.retries.decision import combine, exit_because

HOLD_S = 1.0  # The leader delays its answer for up to this long, so that a decision reaches the nodes at once.
_MAX_HELD = 100  # With more nodes than this it answers at once, because each held answer takes a connection.
_S_PER_NODE = 0.002  # Votes are sent less often in a large job, so that the load on the leader does not grow.
_SHORTEST_SILENCE_S, _LONGEST_SILENCE_S = 10, 300
_MAX_VOTES = 1 << 17
_SCAN_S = 0.25  # Between two searches for silent nodes, each of which reads every vote.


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
    all_ready: bool = False  # The decision is about to be taken.
    again: bool = False  # The node is to vote again at once.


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
        self.others: Sequence[VoteCount] = ()  # The counts on the same restart that this node leads in other roles.
        self._giving_up: NextStep | None = None  # The decision that the latest search for silent nodes called for.
        self._votes: dict[str, _Received] = {}
        self._told: set[str] = set()
        self._ready: set[str] = set()
        self._unconfirmed: set[str] | None = None  # Once all are ready: the nodes that have not voted again since.
        self._waits_since = math.inf  # When the first node was ready.
        self._counted_at = self._scanned_at = -math.inf

    def lead(self, voters: Mapping[str, str] | None, timing: Timing) -> None:
        """Take the voters and the times from the leader's own vote. Other nodes' votes may have come before it."""
        self.voters, self.timing = voters, timing
        if voters is not None:
            self._ready &= voters.keys()

    @property
    def is_awaited(self) -> bool:
        return bool(self._ready)

    @property
    def stage(self) -> tuple[bool, bool, bool]:
        """A value that changes whenever the answers that are being held back must be sent."""
        return self.is_awaited, self._unconfirmed is not None, self.decision is not None

    def record(self, voter: str, vote: Vote, seq: int, now: float) -> None:
        """Count a vote, unless a later one of that node has overtaken it, and take the decision if it is due."""
        known = self._votes.get(voter)
        if (len(self._votes) >= _MAX_VOTES) if known is None else seq <= known.seq:
            return
        self._votes[voter] = _Received(vote, seq, now)
        if self.decision is not None or (self.voters is not None and voter not in self.voters):
            return
        if vote.state == VoteState.LEAVING:
            step = exit_because("one of its nodes is leaving") if vote.step.action == Next.RESTART else vote.step
            self.decision = combine([step, *self._steps()])
            return
        # A leader that was frozen has heard nobody meanwhile, and may now be reading old votes. So it starts again.
        if self.timing is not None and now - self._counted_at > self.timing.recent_s:
            self._ready, self._unconfirmed, self._waits_since = set(), None, math.inf
        self._counted_at = now
        if vote.state == VoteState.READY:
            self._ready.add(voter)
        else:
            self._ready.discard(voter)
        self._waits_since = min(self._waits_since, now) if self._ready else math.inf
        if self.timing is not None:
            self.decision = self._for_all_ready(voter, self.timing, now) or self._for_silent_nodes(self.timing, now)

    def must_confirm(self, voter: str) -> bool:
        """Return whether all are ready, and this node has yet to vote once more."""
        return voter in (self._unconfirmed or ())

    def _steps(self) -> list[NextStep]:
        return [self._votes[voter].vote.step for voter in self._ready]

    def _for_all_ready(self, voter: str, timing: Timing, now: float) -> NextStep | None:
        if not self.voters or len(self._ready) < len(self.voters):
            self._unconfirmed = None
            return None
        if self._unconfirmed is None:
            self._unconfirmed = set(self._ready) if timing.hold_s else set()
        else:
            self._unconfirmed.discard(voter)
        if self._unconfirmed or any(now - self._votes[other].at > timing.recent_s for other in self._ready):
            return None
        return combine(self._steps())

    def _for_silent_nodes(self, timing: Timing, now: float) -> NextStep | None:
        """Give up only on nodes that every count with a ready node misses: one may vote in just some of them."""
        if now - self._scanned_at < _SCAN_S:
            return None
        self._giving_up = None
        if now - self._waits_since >= timing.silence_s:
            self._scanned_at, self._giving_up = now, self._find_silent_nodes(timing, now)
        others = [count for count in self.others if count.is_awaited and now - count._counted_at <= timing.recent_s]
        steps = [count._giving_up for count in (self, *others) if count._giving_up is not None]
        if len(steps) <= len(others):
            return None
        mildest = min(steps, key=lambda step: len(step.silent_nodes))
        if all(set(mildest.silent_nodes) <= set(step.silent_nodes) for step in steps):
            return mildest
        return combine([*self._steps(), exit_because("its nodes did not all vote with the same leader")])

    def _find_silent_nodes(self, timing: Timing, now: float) -> NextStep | None:
        if not self.voters:
            return combine([*self._steps(), exit_because("not all of its nodes were found")])
        age_s = {voter: now - self._votes[voter].at if voter in self._votes else math.inf for voter in self.voters}
        if max(age_s.values()) < timing.silence_s:
            return None
        return combine([*self._steps(), self._without_silent_nodes(age_s, self.voters, timing)])

    def _without_silent_nodes(self, age_s: Mapping[str, float], voters: Mapping[str, str], timing: Timing) -> NextStep:
        silent = {voter for voter in voters if age_s[voter] >= timing.silence_s}
        if any(voter in self._votes and self._votes[voter].vote.state == VoteState.TRAINING for voter in silent):
            return exit_because("its launcher has gone on without some nodes")
        nodes = sorted({voters[voter] for voter in silent})
        down = set(nodes) - {node for voter, node in voters.items() if voter not in silent}  # No task answers there.
        # Unless most nodes have voted just now, the leader may be the one that is cut off.
        answering = {node for voter, node in voters.items() if age_s[voter] <= timing.recent_s}
        has_majority = 2 * len(answering) > len(set(voters.values()))
        why = f"{fmt.names(nodes, 4)} did not agree to a restart within {fmt.duration(timing.silence_s)}"
        return exit_because(why, down if has_majority else (), down)

    def reply_to(self, voter: str) -> VoteReply:
        """Return the answer for a node. One that was not in the ended attempt may not restart."""
        if self.decision is None:
            return VoteReply(None, self.is_awaited, self._unconfirmed is not None, self.must_confirm(voter))
        self._told.add(voter)
        if self.voters is not None and voter not in self.voters:
            return VoteReply(combine([self.decision, exit_because("this node had none of its ranks")]))
        return VoteReply(self.decision)

    def is_outdated(self, now: float) -> bool:
        """Return whether a restart was decided so long ago that the other nodes may have given up waiting for it."""
        is_restart = self.decision is not None and self.decision.action == Next.RESTART
        return is_restart and self.timing is not None and now - self._counted_at >= self.timing.silence_s

    def has_told_all(self, now: float) -> bool:
        """Return whether every node that is still voting has been given the decision."""
        recent_s = self.timing.recent_s if self.timing else 0
        voting = (VoteState.ENDING, VoteState.READY)
        waiting = (voter for voter, got in self._votes.items() if got.vote.state in voting and now - got.at <= recent_s)
        return self.decision is None or self._told.issuperset(waiting)
