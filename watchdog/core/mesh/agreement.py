"""How a node decides, from a peer's gossip, whether the two are in the same attempt and share its verdict.

Nodes of different launches can meet: a frozen node wakes up after it was replaced, a daemon restarts and forgets
everything, or a packet arrives late. If they took each other for one attempt, the failure of a leftover process would
end a healthy job. Their clocks are not synchronised, so messages carry ages, which the receiver turns into its own
times. Read `attempts` first: it defines attempt, random id, closed, carried over, origin and isolate.

Terms:
- A *request* is a message with `wants_answer`, and an *answer* is one with `echo`. An answer is *prompt* if it arrives
  within `_PROMPT_S` of our request, which proves that it is not an old packet.
- A sender is *foreign* if its attempt's random id is unknown here. At first, that is true of every peer.
- A node's *duplicates* are the other nodes that have live processes for any of its ranks.
- A sender's *predecessors* are the other members, this node included, that have or had any of its ranks.
- A foreign sender is *replaced* if its processes are older than ours or gone, and another node has its ranks.

Invariants:
1. A foreign sender's attempt and verdict are adopted only from a prompt answer, and never if the sender is replaced.
   The exception is a verdict whose random id is known here, which always applies.
2. The time at which a peer's attempt closed is measured back from when we sent our request. Delay can only make it
   seem earlier, so that fewer processes count as part of that attempt.
3. While the ranks here make progress and have no verdict, this node does not adopt the attempt of a sender whose
   processes are gone or have an origin, except through a verdict that applies here. A node with ranks never adopts
   an open attempt from a sender that has had no process in it.
4. The `detect_` methods condemn nothing. They only open an attempt, or give processes an origin.
5. Replies do not go on for ever: an answer never triggers a request, nor the verdict that its sender was last sent.

Known exceptions, in which a process is wrongly taken for part of the current attempt, so that its failure ends it:
- A node freezes, its daemon is also restarted, and it wakes up before the ranks that replace its own have registered.
- A rank is left over from an attempt that never trained, and its daemon reports it before the next attempt has trained.
- A launch puts ranks on other nodes than before, gets SIGTERM before its first step, and is relaunched within seconds.
- A rank of a running job is started a second time on another node, with the same rendezvous.
"""

import math

from watchdog.core.fmt import spans
from watchdog.core.mesh.attempts import Attempts, LocalAttempt
from watchdog.core.mesh.members import Members, overlap
from watchdog.core.mesh.peer_history import PeerHistory
from watchdog.core.mesh.wire import Gossip, Member
from watchdog.core.verdicts import Verdict

_OFFER_TO_ALL_S = 30  # A past attempt's verdict is offered to every peer for this long, to reach those that missed it.
_PROMPT_S = 3  # Far longer than a round trip. A later answer may describe an attempt that has since ended.


def _is_prompt_answer(message: Gossip, now: float) -> bool:
    return message.echo is not None and now - message.echo < _PROMPT_S


class Agreement:
    """Updates one job's `Attempts` from the messages of peers, and chooses what to send back."""

    def __init__(self, attempts: Attempts, members: Members, peers: PeerHistory) -> None:
        self._attempts, self._members, self._peers = attempts, members, peers
        self._opened_for_relaunch: LocalAttempt | None = None  # The attempt that `detect_relaunch` last opened.

    @property
    def last_condemned(self) -> LocalAttempt | None:
        """Return the latest attempt that has a verdict."""
        return next((attempt for attempt in reversed(self._attempts.history) if attempt.verdict), None)

    def detect_relaunch(self, message: Gossip, now: float) -> None:
        """Open the next attempt if the sender's processes replace ones that ran alongside ours.

        A new daemon has no history and calls its attempt number 1, so this node has to notice the relaunch for it.
        """
        current = self._attempts.current
        if not self._is_foreign(message) or message.attempt.number > current.id.number:
            return  # We know its attempt, or it has counted the relaunch itself and `merge` will follow it.
        # Processes that began under an earlier daemon are left to `detect_leftovers`.
        ours = [assignment for assignment in current.living() if not assignment.found_training]
        # A relaunch stops ranks that were training, and a stray duplicate does not. One step since the sender's start
        # does not count as going on, because it may have been seen a tick late.
        second_last_steps = [process.last_two_steps_at[0] for process in ours if process.steps and not process.origin]
        have_stopped = bool(second_last_steps) and max(second_last_steps) < now - message.age_s
        # The sender's origin may be a mistake: nodes of one launch that start far apart can seem to be two launches.
        may_be_new_launch = message.has_live_ranks and not message.closed and (have_stopped or not message.origin)
        # The other nodes of the same relaunch join the attempt that was opened for the first.
        is_forming = current is self._opened_for_relaunch and not have_stopped
        if ours and may_be_new_launch and not is_forming and current.closed_at is None:
            last_alive_at = max((alive_at for alive_at, _ in self._predecessors(message)), default=math.inf)
            # One of ours started while a predecessor still ran, and all of the sender's started after that.
            if min(assignment.started_at for assignment in ours) < last_alive_at < now - message.age_s:
                self._opened_for_relaunch = self._attempts.open(current.id.number + 1)
                # A process that started while a predecessor ran belongs to the old launch, even if it never stepped.
                for process in ours:
                    process.origin = process.origin or (current if process.started_at < last_alive_at else None)

    def detect_leftovers(self, message: Gossip, now: float) -> None:
        """Isolate the processes that a restarted daemon found, if they seem to be left over from an earlier launch."""
        current = self._attempts.current
        found = [assignment for assignment in current.living() if assignment.found_training]
        if not found or current.verdict or not message.has_live_ranks:
            return
        sender_is_younger = now - message.age_s > max(assignment.started_at for assignment in found)
        # Ours have trained, so younger ranks that have not are a later launch. Or another node runs our ranks by now.
        if (sender_is_younger and not message.trained) or self.duplicates_of(self._members.me):
            self._attempts.isolate(found)

    def detect_replacement(self, message: Gossip, now: float) -> None:
        """Isolate our processes if a later launch has trained without them, with their ranks on another node.

        This is for a node that froze, was replaced, and has now woken up.
        """
        current, launched_at = self._attempts.current, now - message.age_s
        ours = [assignment for assignment in current.living() if assignment.origin is None]
        # The sender's `age_s` gives its launch time only while its ranks run, and only in a packet that is fresh.
        sender_trains = message.advanced and message.has_live_ranks and not message.closed and not message.origin
        if not ours or current.verdict or not sender_trains or not _is_prompt_answer(message, now):
            return
        missed_launch = self._is_foreign(message)
        if not any(assignment.stepped_at for assignment in ours):
            # A rank that never beats may be a real part of the job, whose peers seem foreign because they have adopted
            # a duplicate's lower random id. So require that we never saw the job train, or were frozen at its launch.
            missed_launch = (missed_launch and not current.advanced) or self._attempts.was_frozen_at(launched_at)
        sender_is_younger = launched_at > max(assignment.stepped_at or assignment.started_at for assignment in ours)
        if missed_launch and sender_is_younger and self.duplicates_of(self._members.me):
            self._attempts.isolate(ours)

    def duplicates_to_send(self, request: Gossip, now: float) -> list[Member]:
        """Return the sender's duplicates if it may have been replaced, since it needs them to find that out."""
        if request.trained:
            may_be_replaced = self._is_foreign(request)
        else:  # The sender may have frozen before its first step. If it is younger than us, it is an extra process.
            may_be_replaced = self._attempts.current.advanced and self._is_older(request, now)
        return self.duplicates_of(request.sender) if may_be_replaced else []

    def duplicates_of(self, member: Member) -> list[Member]:
        """Return the members on other nodes that have live processes and share a rank with this one."""
        sharing = self._members.sharing_ranks_with(member)
        return [other for other in sharing if other.present and other.running and other.node != member.node]

    def _is_foreign(self, message: Gossip) -> bool:
        return self._attempts.find(message.attempt.random_id) is None

    def _is_older(self, message: Gossip, now: float) -> bool:
        """Return whether the sender's oldest process started before all of ours, or it has none left."""
        living = self._attempts.current.living()
        return not message.has_live_ranks or all(now - message.age_s < ours.started_at for ours in living)

    def _is_replaced(self, message: Gossip, now: float) -> bool:
        """Return whether the sender is a replaced node, whose attempt cannot be ours under another random id."""
        if not self._is_foreign(message):
            return False
        current, sender = self._attempts.current, message.sender
        living, is_older = current.living(), self._is_older(message, now)
        if message.trained:  # A sender with an origin has already left its old attempt, perhaps for ours.
            return bool(living) and is_older and not message.origin and bool(self.duplicates_of(sender))
        # The sender froze before its first step, and our launch has trained with its ranks on another node.
        we_trained = current.advanced or any(assignment.found_training for assignment in living)
        sharing = self._members.sharing_ranks_with(sender) if is_older and we_trained else ()
        return any(other.node != sender.node for other in sharing)

    def closed_s(self, request: Gossip, now: float) -> float | None:
        """Return how old the sender's processes must be to belong to our closed attempt, if that is known."""
        if (closed_at := self._attempts.current.closed_at) is None or not self._is_foreign(request):
            return None if closed_at is None else now - closed_at
        # A node that was replaced, or has no ranks, may learn of its attempt's end long after the relaunch. It cannot
        # date that, so the sender waits for another node's answer.
        if all(process.origin for process in self._attempts.current.assignments.values()):
            return None
        # If its ranks ran on another node, it is a replacement however early it started. If they ran on the same node,
        # its daemon has restarted, and they are the same processes only if the earlier daemon can have seen them.
        predecessors = self._predecessors(request, only_proven=True)
        cutoffs = [alive_at if same_node else -math.inf for alive_at, same_node in predecessors]
        return now - min(closed_at, max(cutoffs, default=math.inf))

    def _predecessors(self, message: Gossip, only_proven: bool = False) -> list[tuple[float, bool]]:
        """Return, for each predecessor, when it last counts as having run and whether it was on the sender's node.

        `only_proven` leaves out packets that may be old, and foreign predecessors, which may be of a later launch.
        """
        ours = self._attempts.current.assignments.values()
        # A predecessor counts as having run at least until our ranks first stepped, or else registered. A process that
        # existed by then is a duplicate in our own launch, and not a replacement.
        floor = max((process.stepped_at or process.registered_at for process in ours), default=-math.inf) + 1e-3
        if ours and all(process.found_training for process in ours):
            floor = math.inf  # This daemon has restarted too, so it cannot know when a predecessor stopped.
        our_ranks = spans(rank for attempt in self._attempts.history[-2:] for rank in attempt.assignments)
        found = [(floor, False)] if overlap(our_ranks, message.sender.ranks) else []
        for member in self._members.sharing_ranks_with(message.sender):
            if member is not self._members.me:
                peer = self._peers.get(member.id)
                ran_at = peer.ran_at if peer else None
                if peer and only_proven:
                    ran_at = peer.ran_after if self._attempts.find(peer.attempt_random_id) else None
                alive_at = max(ran_at, floor) if ran_at else floor
                found.append((alive_at, member.node == message.sender.node))
        return found

    def merge(self, message: Gossip, moving: bool, now: float) -> LocalAttempt | None:
        """Adopt the sender's attempt and verdict where that is safe. Return the attempt that got a new verdict, if any.

        `moving` says that the ranks on this node are making progress.
        """
        attempts, verdict, condemned = self._attempts, message.verdict, None
        # Invariant 2: `echo` is when we sent our request, by our own clock.
        closed_after = None if message.echo is None or message.closed_s is None else message.echo - message.closed_s
        # Invariant 1. An old packet could tie a new launch to a condemned attempt, and only an answer lists our
        # duplicates. Without `closed_after`, `condemn` ignores a verdict whose random id is unknown.
        if self._is_replaced(message, now) or (self._is_foreign(message) and not _is_prompt_answer(message, now)):
            return attempts.condemn(verdict, now) if verdict is not None else None
        if verdict is not None:
            # `closed_s` is about the sender's current attempt, and the verdict may be about an earlier one.
            is_senders_attempt = verdict.attempt.number == message.attempt.number
            condemned = attempts.condemn(verdict, now, closed_after if is_senders_attempt else None)
            if is_senders_attempt and (attempt := attempts.find(verdict.attempt.random_id)):
                attempts.add_random_id(attempt, message.attempt.random_id)  # The issuer may have used another one.
        # Invariant 3. A woken node's new attempt could otherwise reach only part of a job that is training.
        may_follow = not moving or attempts.current.verdict or (message.has_live_ranks and not message.origin)
        if may_follow and not self._is_open_with_no_ranks(message):
            attempts.merge(message.attempt, message.closed, closed_after)
        attempts.current.advanced |= message.advanced and message.attempt.random_id in attempts.current.random_ids
        return condemned

    def _is_open_with_no_ranks(self, message: Gossip) -> bool:
        """Return whether the sender's attempt is open and has had no process there, while this node has ranks.

        A replaced node counts more attempts than the others if they have had new daemons since. To follow it would
        leave our attempt behind, with any verdict that has yet to reach some node. And with no process, it cannot tell
        that its attempt has ended. A real attempt comes from the nodes that run it.
        """
        we_have_ranks = bool(self._members.me.ranks or self._attempts.current.assignments)
        return we_have_ranks and not (message.has_live_ranks or message.closed)

    def must_ask(self, message: Gossip, now: float) -> bool:
        """Return whether to send a request, because only a prompt answer can show if the sender's attempt is ours."""
        current = self._attempts.current
        return (
            message.echo is None
            and self._is_foreign(message)
            and message.attempt.number >= current.id.number  # A sender that is behind will ask us.
            and (bool(current.assignments) or not message.closed)  # With no processes, we cannot be in a closed one.
            and not self._is_replaced(message, now)  # A daemon of an earlier release would reply without end.
        )

    def verdict_to_send(self, message: Gossip, now: float) -> Verdict | None:
        """Return a verdict that the sender lacks, if its message is a request or an answer.

        In reply to an answer, never repeat the verdict that the sender was last sent. A node to which a verdict does
        not apply goes on lacking it, so the two nodes would otherwise reply to each other for ever.
        """
        peer = self._peers.get(message.sender.id)
        if peer is None or not (message.wants_answer or message.echo is not None):
            return None
        verdict = self._missing_verdict(message, now)
        if verdict is None or (verdict.tag == peer.sent_verdict_tag and not message.wants_answer):
            return None
        peer.sent_verdict_tag = verdict.tag
        return verdict

    def _missing_verdict(self, message: Gossip, now: float) -> Verdict | None:
        """Return a verdict that the sender lacks: our latest if recent, or one on an attempt that the sender knows."""
        their_ids = (message.attempt.random_id, message.origin, Verdict.random_id_in(message.verdict_tag))
        latest = self.last_condemned
        for attempt in reversed(self._attempts.history):
            if attempt.verdict is None or attempt.verdict.tag == message.verdict_tag:
                continue
            is_recent = attempt is self._attempts.current or now - (attempt.closed_at or now) < _OFFER_TO_ALL_S
            if (attempt is latest and is_recent) or not attempt.random_ids.isdisjoint(their_ids):
                return attempt.verdict
        return None
