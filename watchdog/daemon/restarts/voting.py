"""Sends this node's votes on a restart, and answers the other nodes' if it is their leader."""

import asyncio
import contextlib
import itertools
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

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
_POLLS_WHEN_ENDING, _POLLS_WHEN_READY = 25, 4  # In each `HOLD_S`, or between the votes of a larger job.
# Once all nodes were ready, a silent leader is waited for this many times as long. The others may have restarted, and
# would then wait for this node until the `startup` timeout.
_PATIENCE = 4
_MAX_COUNTS, _MAX_LEADERS = 8, 4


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
    leaders: Callable[[], Sequence[Leader]]  # It follows the first, and takes only a restart from any other.
    node_lost_s: float
    is_awaited: bool = False  # Set by `agree` once some node is ready.
    agreed_with: Leader | None = None  # Set by `agree` to the leader that decided.
    asked: Sequence[Leader] = ()  # Set with it. Other nodes may have had the same decision from any of these.


@dataclass
class _Count:
    """A count that this node leads."""

    votes: VoteCount = field(default_factory=VoteCount)
    changed: asyncio.Event = field(default_factory=asyncio.Event)  # Set, and replaced, at each new stage.

    def wake(self) -> None:
        """Send the answers that are being held back."""
        self.changed.set()
        self.changed = asyncio.Event()


class Voting:
    """One node's part in the votes on its job's restarts."""

    def __init__(self, mesh: MeshTransport) -> None:
        self._mesh, self._seq = mesh, itertools.count()
        self._counts: dict[tuple[str, int], _Count] = {}
        self._allowed = 0  # The number of the latest restart that this node knows to be allowed.

    async def serve(self, request: Request) -> VoteReply | None:
        """Count a vote, and answer it. There is no answer until this node has voted too."""
        assert isinstance(request, RestartVote)
        count = self._count(request.to, request.restart)
        stage, is_news = count.votes.stage, False
        count.votes.others = [other.votes for other in self._open_counts(request.restart) if other is not count]
        count.votes.record(request.sender, request.vote, request.seq, clock())
        if count.votes.stage != stage:
            count.wake()
            if count.votes.timing is not None and count.votes.decision is not None:
                self._end_other_counts(request.restart, count.votes.decision)
        is_waiting = request.vote.state in (VoteState.ENDING, VoteState.READY) and count.votes.decision is None
        if request.hold_s and is_waiting and not count.votes.must_confirm(request.sender):
            with contextlib.suppress(asyncio.TimeoutError):
                is_news = await asyncio.wait_for(count.changed.wait(), min(request.hold_s, votes.HOLD_S))
        if count.votes.timing is None and count.votes.decision is None:
            return None
        if request.restart <= self._allowed and not _allows_restart(count.votes.decision):
            return None  # Another count has allowed the restart, and the voter must get it from there.
        reply = count.votes.reply_to(request.sender)
        return replace(reply, again=True) if is_news else reply

    def _count(self, leader_id: str, restart: int) -> _Count:
        if (leader_id, restart) not in self._counts:
            if len(self._counts) >= _MAX_COUNTS:
                del self._counts[next(iter(self._counts))]
            self._counts[leader_id, restart] = _Count()
        return self._counts[leader_id, restart]

    async def agree(self, voter: Voter) -> NextStep | None:
        """Vote until there is a decision, and return it. Return None if the job trains again without one."""
        answered_at, all_ready = clock(), False
        leaders: list[Leader] = []
        while True:
            vote, leaders, began = voter.vote(), _with_earlier(voter.leaders(), leaders), clock()
            timing = votes.timing(leaders[0].size if leaders else 1, voter.node_lost_s)
            replies = await self._send(voter, vote, leaders, timing)
            if vote.state == VoteState.TRAINING:
                return None
            if clock() - began >= timing.silence_s:
                # This node was frozen, and the job may have been started elsewhere since that answer. So ask again.
                replies, answered_at = [], clock()
            for leader, reply in replies:
                if reply.decision is not None and _may_follow(reply.decision, leader is leaders[0]):
                    voter.agreed_with, voter.asked = leader, leaders
                    self._end_other_counts(voter.restart, reply.decision)
                    return reply.decision
                voter.is_awaited |= reply.is_awaited
                all_ready |= reply.all_ready
            if vote.state == VoteState.LEAVING:
                return vote.step
            wait_s = timing.silence_s * (_PATIENCE if all_ready else 1)
            if vote.state != VoteState.READY or any(leader is leaders[0] for leader, _ in replies):
                answered_at = clock()
            elif clock() - answered_at >= wait_s:
                return combine([vote.step, _without_a_leader(leaders, wait_s)])
            if not any(reply.again for _, reply in replies):
                left_s = began + _pause_s(timing, leaders, bool(replies), began) - clock()
                await until(lambda vote=vote: voter.vote() != vote, left_s, _poll_s(vote, timing))  # type: ignore[misc]

    def _end_other_counts(self, restart: int, decision: NextStep) -> None:
        """Give a decision to exit to the other counts that this node leads. A restart is only noted.

        Each voter must get a restart from the leader that allowed it, because it asks that one in the next vote.
        """
        if _allows_restart(decision):
            self._allowed = max(self._allowed, restart)
            return
        for count in self._open_counts(restart):
            count.votes.decision = decision
            count.wake()

    def _open_counts(self, restart: int) -> list[_Count]:
        """Return the counts on a restart that this node leads, and that have no decision."""
        counts = (count for (_, number), count in self._counts.items() if number == restart)
        return [count for count in counts if count.votes.timing is not None and count.votes.decision is None]

    async def _send(
        self, voter: Voter, vote: Vote, leaders: Sequence[Leader], timing: Timing
    ) -> list[tuple[Leader, VoteReply]]:
        """Send a vote to each leader, and return the answers. Stop waiting at any news, or if the vote changes."""
        calls = {asyncio.ensure_future(self._call(leader, voter.restart, vote, timing)): leader for leader in leaders}
        replies, pending = [], set(calls)
        try:
            while pending:
                _, pending = await asyncio.wait(
                    pending, timeout=_poll_s(vote, timing), return_when=asyncio.FIRST_COMPLETED
                )
                replies = [
                    (leader, reply) for call, leader in calls.items() if call.done() and (reply := call.result())
                ]
                is_decided = any(_may_follow(reply.decision, leader is leaders[0]) for leader, reply in replies)
                if is_decided or any(reply.again for _, reply in replies) or voter.vote() != vote:
                    break
        finally:
            for call in pending:
                call.cancel()
        return replies

    async def _call(self, leader: Leader, restart: int, vote: Vote, timing: Timing) -> VoteReply | None:
        request = RestartVote(leader.id, leader.my_id, "", restart, next(self._seq), vote, timing.hold_s)
        if leader.id != leader.my_id:
            return await self._mesh.call(leader.address, request, VoteReply, timing.hold_s + _NETWORK_S)
        count = self._count(leader.id, restart).votes
        count.lead(leader.voters, timing)
        if count.is_outdated(clock()):
            return VoteReply(exit_because(f"meshdog was frozen on {leader.node} as the nodes agreed on a restart"))
        return await self.serve(request)

    async def tell_the_rest(self) -> None:
        """Wait until the nodes that still vote here have the decision. Call this before the node exits."""
        await until(lambda: all(count.votes.has_told_all(clock()) for count in self._counts.values()), 60)


def _may_follow(decision: NextStep | None, is_of_first_leader: bool) -> bool:
    return decision is not None and (is_of_first_leader or _allows_restart(decision))


def _allows_restart(decision: NextStep | None) -> bool:
    return decision is not None and decision.action == Next.RESTART


def _with_earlier(leaders: Sequence[Leader], earlier: Sequence[Leader]) -> list[Leader]:
    """Return the leaders, followed by those that were asked earlier in this vote.

    One of those may have allowed the restart, and its answer been lost. Once the others have restarted, it is no longer
    found: its check-in belongs to the new run, and the next attempt's verdict may have replaced the one voted on.
    """
    ids = {leader.id for leader in leaders}
    return [*leaders, *(leader for leader in earlier if leader.id not in ids)][:_MAX_LEADERS]


def _poll_s(vote: Vote, timing: Timing) -> float:
    """Return how often to check whether the vote has changed. Once the node is ready, this delays no restart."""
    polls = _POLLS_WHEN_READY if vote.state == VoteState.READY else _POLLS_WHEN_ENDING
    return max(timing.interval_s, votes.HOLD_S) / polls


def _pause_s(timing: Timing, leaders: Sequence[Leader], was_answered: bool, now: float) -> float:
    """Return the time from one vote to the next.

    In a large job, a leader that does not answer may be overloaded. So the nodes spread out, and do not vote faster.
    """
    if was_answered:
        return timing.interval_s
    if timing.hold_s:
        return timing.interval_s / 4
    return timing.interval_s * random.Random(f"{leaders[0].my_id} {now}").uniform(0.5, 1.5)


def _without_a_leader(leaders: Sequence[Leader], waited_s: float) -> NextStep:
    if not leaders:
        return exit_because("not all of its nodes were found")
    node = leaders[0].node
    return exit_because(f"{node} did not agree to a restart within {fmt.duration(waited_s)}", (), [node])
