"""The gossip protocol for one job on one node. Pass in messages and the time, and send what is left in `outbox`."""

import math
from collections.abc import Iterable

from msgspec.structs import replace

from watchdog.core.fmt import spans
from watchdog.core.limits import Limits
from watchdog.core.mesh.agreement import Agreement
from watchdog.core.mesh.attempts import LocalAttempt
from watchdog.core.mesh.directives import PAUSE
from watchdog.core.mesh.failure_detector import FailureDetector
from watchdog.core.mesh.indirect_probes import IndirectProbes
from watchdog.core.mesh.job_state import JobState
from watchdog.core.mesh.members import overlap
from watchdog.core.mesh.peer_history import PeerHistory
from watchdog.core.mesh.wire import MAX_SPANS, Address, Directive, Gossip, Member, MemberState, Refused, fit
from watchdog.core.samples import Activity
from watchdog.core.verdicts import Cause, Finding, Verdict

_FANOUT = 6
_FIRST_FANOUT = 64  # For what many nodes may say at once: every rank can raise the same exception.
_RUMOURS_PER_MESSAGE = 6
_GREETINGS_PER_ROUND = 4  # To the likeliest seeds, and as many to others.
_MAX_HOST_NAMES = 6
_FORGET_AFTER_S = 600
_OWN_STALL_S, _DEAF_S = 1.0, 0.05
_COMPARE_EVERY_S = (0.5, 60.0)


class JobGossip:
    """Keeps one node's `JobState` in agreement with its peers', by SWIM-style gossip. It does no I/O itself."""

    def __init__(self, job: str, state: JobState, now: float) -> None:
        self.job, self.state = job, state
        self._members, self._attempts = state.members, state.attempts
        self.peers = PeerHistory()
        self.detector = FailureDetector(state.members, state.rng, now)
        self.hosts: tuple[str, ...] = ()
        self.seeds: list[Address] = []
        self.outbox: list[tuple[Address, Gossip]] = []
        self.compare_with: Member | None = None  # Its table differs: fetch its cards and pass them to `compared`.
        self.node_lost_s = Limits().node_lost
        self._agreement = Agreement(state.attempts, state.members, self.peers)
        self._relays = IndirectProbes()
        self._seq = 0
        self._ticked_at = self._deaf_until = self._seek_at = self._seeking_since = self._tidy_at = now
        self._compare_at, self._compare_every_s = now, _COMPARE_EVERY_S[0]

    @property
    def is_replaced(self) -> bool:
        """Ranks here were carried over, and another node has theirs in the same slots."""
        carried = any(assignment.origin for assignment in self._attempts.current.living())
        return carried and bool(self._agreement.rivals(self._members.me))

    def name_for(self, member: str, attempt: LocalAttempt) -> str:
        """Of an attempt's names, one that the member is likely to know."""
        link = self.peers.get(member)
        return link.nonce if link is not None and link.nonce in attempt.names else attempt.id.nonce

    def greet(self, now: float) -> None:
        """Something has changed here that the others should soon hear of."""
        self._seek_at = self._seeking_since = now
        self.detector.hasten(now)

    def tick(self, now: float) -> None:
        if now - self._ticked_at > _OWN_STALL_S:
            self._deaf_until = now + _DEAF_S
            self.detector.stood_still()
        self._ticked_at = now
        self._describe_self()
        for errand in self.detector.tick(self.node_lost_s, now):
            self._send(errand.to, now, wants_answer=not errand.about, about=errand.about, named=errand.repeated)
        if now >= self._seek_at:
            self._seek(now)
        if now >= self._tidy_at:
            self._tidy_at = now + _FORGET_AFTER_S / 10
            self._members.forget_replaced(now - _FORGET_AFTER_S)

    def _describe_self(self) -> None:
        current, me = self._attempts.current, self._members.me
        slots, running = spans(current.assignments)[:MAX_SPANS], bool(current.living())
        if (slots, running, self.state.observes_here) != (me.ranks, me.running, me.observe):
            self._members.describe_me(ranks=slots, running=running, observe=self.state.observes_here)

    def _seek(self, now: float) -> None:
        """While slots are unaccounted for, try the seeds, and the members that are away."""
        if not self.state.incomplete:
            return
        away = [each for each in self._members.doubted_at if not self._members.by_id[each].present]
        self._seek_at = now + min(0.2 + (now - self._seeking_since) / 20, 1 if away else 5)
        likeliest, rest = self.seeds[:_GREETINGS_PER_ROUND], self.seeds[_GREETINGS_PER_ROUND:]
        for address in (*likeliest, *self.state.rng.sample(rest, min(len(rest), _GREETINGS_PER_ROUND))):
            self.outbox.append((address, fit(self._message("", now, wants_answer=True, hosts=self.hosts))))
        for member in self.state.rng.sample(away, min(len(away), 2)):
            self._send(member, now, wants_answer=True, named=True)

    def introduce_to(self, address: Address, now: float) -> None:
        self.outbox.append((address, fit(self._message("", now))))

    def issue(self, finding: Finding, about: LocalAttempt, now: float, stay: bool = False) -> None:
        """Issue a verdict against an attempt and send it to the peers, unless the attempt has a better one."""
        if attempt := self._attempts.condemn(self.state.verdict_for(finding, about, stay), now):
            few = finding.cause < Cause.INFERRED and len(self._members.by_id) > _FIRST_FANOUT
            self._spread(attempt, self.detector.sample(_FIRST_FANOUT) if few else self._members.by_id, now)

    def give(self, kind: str, seconds: float, now: float, payload: str = "") -> None:
        """Give a directive, and send it to every peer at once. Zero seconds ends the one of that kind."""
        self.state.directives.give(kind, seconds, now, payload)
        for member in self._members.by_id:
            self._send(member, now)

    def note_cancelled(self, cancelled: bool, now: float) -> None:
        if cancelled != self._members.me.cancelled:
            self._members.describe_me(cancelled=cancelled)
            for member in self.detector.sample(_FIRST_FANOUT):
                self._send(member, now)

    def leave(self, now: float) -> None:
        """Say goodbye, so that nobody takes the silence for a lost node."""
        self._describe_self()
        self._members.describe_me(state=MemberState.LEFT)
        members = list(self._members.by_id)
        for member in self.state.rng.sample(members, min(len(members), _FIRST_FANOUT)) * 3:
            self._send(member, now)

    def compared(self, source: Member, cards: Iterable[Member], now: float) -> None:
        learnt = sum(self._members.learn(card.as_told_by(source.address), now, rebroadcast=False) for card in cards)
        soonest, latest = _COMPARE_EVERY_S
        self._compare_every_s = soonest if learnt > _RUMOURS_PER_MESSAGE else min(self._compare_every_s * 2, latest)
        self._compare_at = now + self._compare_every_s

    def receive(self, message: Gossip, address: Address, now: float) -> None:
        """Raises Refused for a message that is a replay, or may be one."""
        sender = message.sender.id
        # What queued up while this daemon stood still would pass for fresh.
        if sender == self.state.member_id or now - self._ticked_at > _OWN_STALL_S or now < self._deaf_until:
            return
        if message.to != self.state.member_id:
            self._invite(message, address, now)
        elif not self._is_another_run(message):
            latest = self.peers.admit(message, now)
            self.hosts = tuple(dict.fromkeys(self.hosts + message.hosts))[:_MAX_HOST_NAMES]
            self._agreement.notice_successor(message, now)
            refuted = self._hear_of_members(message, address, latest, now)
            if sender in self._members.by_id:
                self._hear_of_job(message, refuted, now)

    def _invite(self, message: Gossip, address: Address, now: float) -> None:
        """It does not know our id, so it could be a recording. It earns our id, and has no other effect."""
        self.peers.admit_greeting(message)
        if message.wants_answer and not self._is_another_run(message):
            # It has to know us by a name that it can match, if we call the rendezvous host `localhost`.
            hosts = tuple(dict.fromkeys(self.hosts + message.hosts))[:_MAX_HOST_NAMES]
            invitation = self._message(message.sender.id, now, hosts=hosts, is_challenge=True, instead_of=message.to)
            self.outbox.append((address, fit(invitation)))
        if message.to:
            raise Refused("stale")

    def _is_another_run(self, message: Gossip) -> bool:
        """Two runs that look alike, since both have a live process in one slot."""
        current, card = self._attempts.current, message.sender
        if message.closed or not card.running or card.id in self._members.by_id or current.verdict:
            return False
        return overlap(card.ranks, spans(assignment.rank for assignment in current.living()))

    def _hear_of_members(self, message: Gossip, address: Address, latest: bool, now: float) -> bool:
        """Returns whether we were accused, and have refuted it."""
        members, sender, incarnation = self._members, message.sender.id, self._members.me.incarnation
        if (known := members.by_id.get(sender)) is None or message.sender.incarnation > known.incarnation:
            members.learn(replace(message.sender, address=address), now)
        if latest and (known := members.by_id.get(sender)) is not None and known.address != address:
            members.by_id[sender] = replace(known, address=address)
        for rumour in message.broadcasts:
            members.learn(rumour.as_told_by(address), now)
            if rumour.state is MemberState.SUSPECT:
                self.detector.note_accusation(rumour)
        if (earlier := members.by_id.get(message.instead_of)) is not None and earlier.address == address:
            members.learn(replace(earlier, state=MemberState.LEFT), now)
        self.detector.heard(sender, now)
        if message.indirect_ack:
            self.detector.heard(message.indirect_ack, now)
        self._relay(message, now)
        differs = message.echo is not None and not members.compare_digest(message.digest)
        if differs and now >= self._compare_at and sender in members.by_id:
            self._compare_at, self.compare_with = math.inf, members.by_id[sender]
        if members.me.incarnation != incarnation:
            self.detector.doubt_self()
        return members.me.incarnation != incarnation

    def _relay(self, message: Gossip, now: float) -> None:
        """Indirect probes: probe a member for the asker, and tell the asker once that member is heard."""
        sender = message.sender.id
        for asker in self._relays.heard(sender, now):
            self._send(asker, now, indirect_ack=sender)
        if message.about in self._members.by_id and self._relays.begin(sender, message.about, now):
            self._send(message.about, now, wants_answer=True)

    def _hear_of_job(self, message: Gossip, refuted: bool, now: float) -> None:
        sender = message.sender.id
        if message.is_challenge:  # Its attempt counts only once it has had a look at us.
            self._send(sender, now, wants_answer=True, named=True)
            return
        self.state.beats = max(self.state.beats, message.beats)
        for directive in (Directive(PAUSE, *message.pause), *message.directives):
            self.state.directives.merge(directive, now)
        self._agreement.notice_own_leftovers(message, now)
        self._agreement.notice_replacement(message, now)
        if attempt := self._agreement.absorb(message, self.state.status.activity is Activity.MOVING, now):
            self._spread(attempt, [each for each in self.detector.sample(_FANOUT) if each != sender], now)
        if message.sender.state is MemberState.LEFT:
            return
        asks = self._agreement.must_ask(message, now)
        offer = self._agreement.offer(message, now)
        if message.wants_answer or asks or offer or refuted or sender in self._members.doubted_at:
            self._send(sender, now, wants_answer=asks, asker=message if message.wants_answer else None, verdict=offer)

    def _spread(self, attempt: LocalAttempt, members: Iterable[str], now: float) -> None:
        self.state.new_verdicts.append(attempt)
        for member in members:
            self._send(member, now, verdict=attempt.verdict)

    def _send(
        self,
        member: str,
        now: float,
        wants_answer: bool = False,
        asker: Gossip | None = None,
        verdict: Verdict | None = None,
        about: str = "",
        indirect_ack: str = "",
        named: bool = False,
    ) -> None:
        """`named` lets a daemon that has restarted tell which job is meant."""
        cards = self._members.by_id
        if member not in cards:
            return
        # A member that is doubted is told so first, so that it can refute at once.
        concerned = [member] * (member in self._members.doubted_at)
        concerned += [each for each in (about, indirect_ack) if each in cards]
        if asker is not None:
            concerned += [rival.id for rival in self._agreement.rivals_to_name(asker, now)[:2] if rival.id in cards]
        message = self._message(
            member,
            now,
            wants_answer=wants_answer,
            echo=asker.sent if asker else None,
            closed_s=self._agreement.closed_s(asker, now) if asker else None,
            broadcasts=(*(cards[each] for each in concerned), *self._members.broadcasts(_RUMOURS_PER_MESSAGE)),
            verdict=verdict,
            about=about,
            indirect_ack=indirect_ack,
            hosts=self.hosts if named else (),
        )
        self.outbox.append((cards[member].address, fit(message)))

    def _message(self, to: str, now: float, **fields: object) -> Gossip:
        current, latest = self._attempts.current, self._agreement.latest
        living = current.living()
        directives = self.state.directives.to_send(now)
        pause = directives.pop(PAUSE, None)  # It has a field of its own, which earlier releases read.
        self._seq += 1
        return Gossip(
            job=self.job,
            sender=self._members.me,
            to=to,
            seq=self._seq,
            sent=now,
            attempt=current.id,
            age_s=now - min((assignment.started_at for assignment in living), default=now),
            beats=self.state.beats,
            trained=self.state.trained or current.advanced,
            advanced=current.advanced,
            digest=self._members.digest,
            status=self.state.status,
            closed=current.closed_at is not None,
            verdict_tag=latest.verdict.tag if latest and latest.verdict else "",
            origin=next((assignment.origin.id.nonce for assignment in living if assignment.origin), ""),
            pause=(pause.serial, pause.left_s) if pause else (0, 0),
            directives=tuple(directives.values()),
            **fields,  # type: ignore[arg-type]
        )
