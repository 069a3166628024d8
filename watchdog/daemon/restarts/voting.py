"""Sends this node's votes on a restart, and answers the other nodes' if it is their leader."""

import asyncio
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from watchdog.core import fmt
from watchdog.core.failures import Next, NextStep
from watchdog.core.mesh.wire import Address, Request, RestartVote
from watchdog.core.retries import votes
from watchdog.core.retries.decision import combine, exit_because
from watchdog.core.retries.votes import Timing, Vote, VoteCount, VoteReply, VoteState
from watchdog.daemon.actions.ended_attempt import EndedAttempt
from watchdog.daemon.base.tasks import clock, until
from watchdog.daemon.net.mesh_transport import MeshTransport

_NETWORK_S = 1.5  # For one call, besides the time for which the leader holds it.
_POLL_S = 0.02  # Every such wait delays the restart.
_MAX_COUNTS = 8


class Leader(NamedTuple):
    """The node that counts the votes, as one voter knows it."""

    id: str  # Random, so a vote never counts in another launch.
    node: str
    address: Address
    my_id: str  # The id by which the leader knows this node.
    size: int  # How many nodes vote.
    voters: Mapping[str, str] | None = None  # On the leader, once it knows all voters: their names by their ids.


def leader_of(ended: EndedAttempt) -> Leader | None:
    """Return the node of rank 0 as the leader, or None while some of the attempt's ranks are on no known node."""
    if not ended.has_all_ranks:
        return None
    members = ended.members
    first = min((member for member in members if member.ranks), key=lambda member: (member.ranks[0], member.id))
    voters = {member.id: member.node for member in members} if first is members[0] else None
    return Leader(first.id, first.node, first.address, members[0].id, len(members), voters)


@dataclass
class Voter:
    """What `Voting.agree` needs to know of this node. Its functions are called again for every vote."""

    restart: int  # The number of the restart that is voted on.
    vote: Callable[[], Vote]
    leaders: Callable[[], Sequence[Leader]]  # The first decides. Any other can only allow the restart.
    node_lost_s: float
    is_awaited: bool = False  # Set by `agree` once some node is ready.
    agreed_with: Leader | None = None  # Set by `agree` to the leader that decided.


class Voting:
    """One node's part in the votes on its job's restarts."""

    def __init__(self, mesh: MeshTransport) -> None:
        self._mesh, self._seq = mesh, itertools.count()
        self._counts: dict[tuple[str, int], VoteCount] = {}

    async def serve(self, request: Request) -> VoteReply | None:
        """Count a vote, and answer it. There is no answer until this node has voted too."""
        assert isinstance(request, RestartVote)
        count = self._count(request.to, request.restart)
        count.record(request.sender, request.vote, request.seq, clock())
        if request.vote.state in (VoteState.ENDING, VoteState.READY):
            was_awaited, hold_s = count.is_awaited, min(request.hold_s, votes.HOLD_S)
            await until(lambda: count.decision or count.is_awaited != was_awaited, hold_s, _POLL_S)
        return count.reply_to(request.sender) if count.timing or count.decision else None

    def _count(self, leader_id: str, restart: int) -> VoteCount:
        if (leader_id, restart) not in self._counts and len(self._counts) >= _MAX_COUNTS:
            del self._counts[next(iter(self._counts))]
        return self._counts.setdefault((leader_id, restart), VoteCount())

    async def agree(self, voter: Voter) -> NextStep | None:
        """Vote until there is a decision, and return it. Return None if the job trains again without one."""
        answered_at = clock()
        while True:
            vote, leaders, began = voter.vote(), voter.leaders(), clock()
            timing = votes.timing(leaders[0].size if leaders else 1, voter.node_lost_s)
            replies = await self._send(voter, vote, leaders, timing)
            if vote.state == VoteState.TRAINING:
                return None
            for leader, reply in replies:
                if reply.decision is not None and (leader is leaders[0] or reply.decision.action == Next.RESTART):
                    voter.agreed_with = leader
                    return reply.decision
                voter.is_awaited |= reply.is_awaited
            if vote.state == VoteState.LEAVING:
                return vote.step
            if vote.state != VoteState.READY or any(leader is leaders[0] for leader, _ in replies):
                answered_at = clock()
            elif clock() - answered_at >= timing.silence_s:
                return combine([vote.step, _without_a_leader(leaders, timing)])
            left_s = began + (timing.interval_s if replies else timing.interval_s / 4) - clock()
            await until(lambda vote=vote: voter.vote() != vote, left_s, _POLL_S)  # type: ignore[misc]

    async def _send(
        self, voter: Voter, vote: Vote, leaders: Sequence[Leader], timing: Timing
    ) -> list[tuple[Leader, VoteReply]]:
        """Send a vote to each leader, and return the answers. Stop waiting for them if the vote changes."""
        calls = [asyncio.ensure_future(self._call(leader, voter.restart, vote, timing)) for leader in leaders]

        def replies() -> list[tuple[Leader, VoteReply]]:
            done = ((leader, call.result()) for leader, call in zip(leaders, calls, strict=True) if call.done())
            return [(leader, reply) for leader, reply in done if reply is not None]

        def is_over() -> bool:
            has_decision = any(reply.decision for _, reply in replies())
            return has_decision or all(call.done() for call in calls) or voter.vote() != vote

        began = clock()
        try:
            await until(is_over, float("inf"), _POLL_S)
            # After a freeze, an answer may be so old that the job has been started elsewhere since.
            return replies() if clock() - began < timing.silence_s else []
        finally:
            for call in calls:
                call.cancel()

    async def _call(self, leader: Leader, restart: int, vote: Vote, timing: Timing) -> VoteReply | None:
        request = RestartVote(leader.id, leader.my_id, "", restart, next(self._seq), vote, timing.hold_s)
        if leader.id != leader.my_id:
            return await self._mesh.call(leader.address, request, VoteReply, timing.hold_s + _NETWORK_S)
        count = self._count(leader.id, restart)
        count.voters, count.timing = leader.voters, timing
        count.record(request.sender, vote, request.seq, clock())
        count.decide(clock())
        return await self.serve(request)

    async def tell_the_rest(self) -> None:
        """Wait until the nodes that still vote here have the decision. Call this before the node exits."""
        await until(lambda: all(count.has_told_all(clock()) for count in self._counts.values()), 60, _POLL_S)


def _without_a_leader(leaders: Sequence[Leader], timing: Timing) -> NextStep:
    if not leaders:
        return exit_because("not all of its nodes were found")
    node = leaders[0].node
    return exit_because(f"{node} did not agree to a restart within {fmt.duration(timing.silence_s)}", (), [node])
