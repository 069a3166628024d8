"""How two nodes that meet come to agree on the attempt and its verdict."""

import math

from watchdog.core.fmt import spans
from watchdog.core.mesh.attempts import Attempts, LocalAttempt
from watchdog.core.mesh.members import Members, overlap
from watchdog.core.mesh.peer_history import PeerHistory
from watchdog.core.mesh.wire import Gossip, Member
from watchdog.core.verdicts import Verdict

_OFFERED_FOR_S = 30  # After the next attempt has opened, a verdict is still offered to everybody for this long.
_PROMPT_S = 3


def _is_prompt_answer(message: Gossip, now: float) -> bool:
    return message.echo is not None and now - message.echo < _PROMPT_S


class Agreement:
    def __init__(self, attempts: Attempts, members: Members, links: PeerHistory) -> None:
        self._attempts, self._members, self._links = attempts, members, links
        self._opened: LocalAttempt | None = None  # For successors. Later ones join it.

    @property
    def latest(self) -> LocalAttempt | None:
        return next((each for each in reversed(self._attempts.history) if each.verdict), None)

    def notice_successor(self, message: Gossip, now: float) -> None:
        """New processes in slots that had other holders open the next attempt, whichever daemon reports them."""
        current = self._attempts.current
        if not self.is_stranger(message) or message.attempt.number > current.id.number:
            return
        elders = [assignment for assignment in current.living() if not assignment.not_seen_to_step]
        if (
            elders
            and current is not self._opened
            and message.sender.running
            and not message.closed
            and not message.origin
            and current.closed_at is None
        ):
            sign = max((sign for sign, _ in self._predecessors(message)), default=math.inf)
            if min(assignment.started_at for assignment in elders) < sign < now - message.age_s:
                self._opened = self._attempts.open(current.id.number + 1)
                for assignment in elders:
                    assignment.origin = assignment.origin or (current if assignment.started_at < sign else None)

    def notice_own_leftovers(self, message: Gossip, now: float) -> None:
        """A restarted daemon's ranks may be of an earlier attempt: others hold their slots, or have yet to train."""
        current = self._attempts.current
        unproven = [assignment for assignment in current.living() if assignment.not_seen_to_step]
        if not unproven or current.verdict or not message.sender.running:
            return
        younger = now - message.age_s > max(assignment.started_at for assignment in unproven)
        if (younger and not message.trained) or self.rivals(self._members.me):
            self._attempts.set_aside(unproven)

    def notice_replacement(self, message: Gossip, now: float) -> None:
        """Set our ranks aside if a younger attempt has trained without them, with another node in their slots.

        It trained without them if we first hear of it now, or were frozen while it was launched.
        """
        current, launched_at = self._attempts.current, now - message.age_s
        ours = [assignment for assignment in current.living() if assignment.origin is None]
        # The sender's age means nothing once its ranks have gone, or in a packet that may be old.
        trains = message.advanced and message.sender.running and not message.closed and not message.origin
        if not ours or current.verdict or not trains or not _is_prompt_answer(message, now):
            return
        missed_it = self.is_stranger(message)
        if not any(assignment.stepped_at for assignment in ours):
            # Ranks that never beat may belong to a job that trains, and its name can change.
            missed_it = (missed_it and not current.advanced) or self._attempts.was_frozen_at(launched_at)
        younger = launched_at > max(assignment.stepped_at or assignment.started_at for assignment in ours)
        if missed_it and younger and self.rivals(self._members.me):
            self._attempts.set_aside(ours)

    def rivals_to_name(self, asker: Gossip, now: float) -> list[Member]:
        """Return the nodes in the asker's slots, if it needs them to tell whether its ranks belong to this attempt."""
        if asker.trained:
            needs_them = self.is_stranger(asker)
        else:
            needs_them = self._attempts.current.advanced and self._is_older(asker, now)
        return self.rivals(asker.sender) if needs_them else []

    def rivals(self, card: Member) -> list[Member]:
        """Other nodes that have live ranks in its slots."""
        sharing = self._members.sharing_ranks_with(card)
        return [each for each in sharing if each.present and each.running and each.node != card.node]

    def is_stranger(self, message: Gossip) -> bool:
        return self._attempts.named(message.attempt.nonce) is None

    def _is_older(self, message: Gossip, now: float) -> bool:
        """Return whether the sender's ranks began before all of ours, or have gone."""
        has_none = not message.sender.running or not message.age_s  # The card is renewed only at its next tick.
        return has_none or all(
            now - message.age_s < assignment.started_at for assignment in self._attempts.current.living()
        )

    def _is_outsider(self, message: Gossip, now: float) -> bool:
        """Return whether the sender's attempt cannot be ours: its ranks are older, and others have its slots."""
        if not self.is_stranger(message):
            return False
        current, card = self._attempts.current, message.sender
        living = current.living()
        older = self._is_older(message, now)
        if message.trained:
            return bool(living) and older and not message.origin and bool(self.rivals(card))
        we_trained = current.advanced or any(assignment.not_seen_to_step for assignment in living)
        sharing = self._members.sharing_ranks_with(card) if older and we_trained else ()
        return any(other.node != card.node for other in sharing)

    def closed_s(self, asker: Gossip, now: float) -> float | None:
        """A process of the asker's belongs to our closed attempt only if it is older than this."""
        if (closed_at := self._attempts.current.closed_at) is None or not self.is_stranger(asker):
            return None if closed_at is None else now - closed_at
        signs = [sign if same_node else -math.inf for sign, same_node in self._predecessors(asker)]
        return now - min(closed_at, max(signs, default=math.inf))

    def _predecessors(self, message: Gossip) -> list[tuple[float, bool]]:
        """For each earlier holder of the sender's slots: when its ranks last lived, and if it was on that node."""
        assignments = self._attempts.current.assignments.values()
        # A process that existed at our ranks' first step, or when they registered, is not their replacement.
        unheard = (
            max((assignment.stepped_at or assignment.registered_at for assignment in assignments), default=-math.inf)
            + 1e-3
        )
        if assignments and all(assignment.not_seen_to_step for assignment in assignments):
            unheard = math.inf  # This daemon has restarted too, and has only hearsay of who came before.
        ours = spans(slot for attempt in self._attempts.history[-2:] for slot in attempt.assignments)
        found = [(unheard, False)] * overlap(ours, message.sender.ranks)
        for card in self._members.sharing_ranks_with(message.sender):
            if card is not self._members.me:
                link = self._links.get(card.id)
                found.append(
                    (max(link.ran_at, unheard) if link and link.ran_at else unheard, card.node == message.sender.node)
                )
        return found

    def absorb(self, message: Gossip, moving: bool, now: float) -> LocalAttempt | None:
        """Returns the round for which the message's verdict is news, if any."""
        attempts, verdict, news = self._attempts, message.verdict, None
        # Measured from our own question, so a late answer makes the closing seem earlier: the safe side.
        closed_after = None if message.echo is None or message.closed_s is None else message.echo - message.closed_s
        # Only a prompt answer is known to be of today, and only an answer names our rivals.
        if self._is_outsider(message, now) or (self.is_stranger(message) and not _is_prompt_answer(message, now)):
            return attempts.condemn(verdict, now) if verdict is not None else None
        if verdict is not None:
            about_theirs = verdict.attempt.number == message.attempt.number
            news = attempts.condemn(verdict, now, closed_after if about_theirs else None)
            if about_theirs and (attempt := attempts.named(verdict.attempt.nonce)):
                attempts.also_named(attempt, message.attempt.nonce)
        # A job that trains does not change attempts for leftovers: the change could reach only part of it.
        if not moving or attempts.current.verdict or (message.sender.running and not message.origin):
            attempts.meet(message.attempt, message.closed, closed_after)
        attempts.current.advanced |= message.advanced and message.attempt.nonce in attempts.current.names
        return news

    def must_ask(self, message: Gossip, now: float) -> bool:
        """Whether we need an answer from the sender, to know if its attempt is ours."""
        current = self._attempts.current
        return (
            message.echo is None
            and self.is_stranger(message)
            and message.attempt.number >= current.id.number
            and (bool(current.assignments) or not message.closed)
            and not self._is_outsider(message, now)
        )

    def offer(self, message: Gossip, now: float) -> Verdict | None:
        """Return a verdict to send in reply: to every question that shows it missing, but to only one answer.

        A node that the verdict does not concern goes on lacking it, and the two would reply to each other for ever.
        """
        link = self._links.get(message.sender.id)
        if link is None or not (message.wants_answer or message.echo is not None):
            return None
        verdict = self._lacked(message, now)
        if verdict is None or (verdict.tag == link.offered and not message.wants_answer):
            return None
        link.offered = verdict.tag
        return verdict

    def _lacked(self, message: Gossip, now: float) -> Verdict | None:
        names = (message.attempt.nonce, message.origin, Verdict.nonce_in(message.verdict_tag))
        latest = self.latest
        for attempt in reversed(self._attempts.history):
            if attempt.verdict is None or attempt.verdict.tag == message.verdict_tag:
                continue
            recent = attempt is self._attempts.current or now - (attempt.closed_at or now) < _OFFERED_FOR_S
            if (attempt is latest and recent) or not attempt.names.isdisjoint(names):
                return attempt.verdict
        return None
