"""One job's gossip on one node. Feed it messages and the time; drain `outbox` and `news`."""

import math
import random
from collections.abc import Iterable

from msgspec.structs import replace

from watchdog.core.fmt import spans
from watchdog.core.limits import Limits
from watchdog.core.mesh.agreement import Agreement
from watchdog.core.mesh.attempts import Attempts, Holder, Round
from watchdog.core.mesh.failure_detector import Detector
from watchdog.core.mesh.indirect_probes import Relays
from watchdog.core.mesh.members import Members, overlap
from watchdog.core.mesh.peer_history import Links
from watchdog.core.mesh.wire import MAX_SPANS, Address, Card, Gossip, Refused, Standing, fit
from watchdog.core.samples import Activity, Pulse
from watchdog.core.verdicts import Cause, Finding, Kind, Verdict

_FANOUT = 6
_FIRST_FANOUT = 64  # For what many nodes may say at once: every rank can raise the same exception.
_RUMOURS_PER_MESSAGE = 6
_GREETINGS_PER_ROUND = 4  # To the likeliest seeds, and as many to others.
_MAX_HOST_NAMES = 6
_PAUSE_STEP = 1 << 22  # More than the seconds of the longest pause.
_FORGET_AFTER_S = 600
_OWN_STALL_S, _DEAF_S = 1.0, 0.05
_COMPARE_EVERY_S = (0.5, 60.0)


class JobGossip:
    def __init__(self, job: str, world_size: int, node: str, rng: random.Random, now: float) -> None:
        self.job, self.world_size, self.rng = job, world_size, rng
        self.id = f"{rng.getrandbits(64):016x}"
        self.attempts = Attempts(self.new_name)
        self.members, self.links = Members(Card(self.id, 0, node)), Links()
        self.detector = Detector(self.members, rng, now)
        self.hosts: tuple[str, ...] = ()
        self.seeds: list[Address] = []
        self.outbox: list[tuple[Address, Gossip]] = []
        self.news: list[Round] = []
        self.compare_with: Card | None = None  # Its table differs: fetch its cards and pass them to `compared`.
        self.beats = 0  # Job-wide, merged by maximum: each rise says that some rank has beaten.
        self.paused_until = -math.inf
        self.observes_here = self.trained = False
        self.pulse = Pulse()
        self.node_lost_s = Limits().node_lost
        self._agreement = Agreement(self.attempts, self.members, self.links)
        self._relays = Relays()
        self._pause_serial = self._seq = 0
        self._ticked_at = self._deaf_until = self._seek_at = self._seeking_since = self._tidy_at = now
        self._compare_at, self._compare_every_s = now, _COMPARE_EVERY_S[0]

    @property
    def observe(self) -> bool:
        return self.observes_here or self.members.observed

    @property
    def others_alive(self) -> bool:
        return self.members.running > self.members.me.running

    @property
    def incomplete(self) -> bool:
        return self.members.slots_held < self.world_size

    @property
    def is_ousted(self) -> bool:
        """Ranks here were carried over, and another node has theirs in the same slots."""
        carried = any(holder.origin for holder in self.attempts.current.living())
        return carried and bool(self._agreement.rivals(self.members.me))

    def new_name(self) -> str:
        return f"{self.rng.getrandbits(40):010x}"

    def name_for(self, member: str, round: Round) -> str:
        """Of an attempt's names, one that the member is likely to know."""
        link = self.links.get(member)
        return link.nonce if link is not None and link.nonce in round.names else round.attempt.nonce

    def seat(self, holder: Holder, now: float) -> Round | None:
        slot, me = spans([holder.slot]), self.members.me
        held_elsewhere = any(card.node != me.node and overlap(slot, card.slots) for card in self.members.cards.values())
        return self.attempts.seat(holder, now, held_elsewhere)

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
            self.members.forget_replaced(now - _FORGET_AFTER_S)

    def _describe_self(self) -> None:
        current, me = self.attempts.current, self.members.me
        slots, running = spans(current.holders)[:MAX_SPANS], bool(current.living())
        if (slots, running, self.observes_here) != (me.slots, me.running, me.observe):
            self.members.describe_me(slots=slots, running=running, observe=self.observes_here)

    def _seek(self, now: float) -> None:
        """While slots are unaccounted for, try the seeds, and the members that are away."""
        if not self.incomplete:
            return
        away = [each for each in self.members.doubted_at if not self.members.cards[each].present]
        self._seek_at = now + min(0.2 + (now - self._seeking_since) / 20, 1 if away else 5)
        likeliest, rest = self.seeds[:_GREETINGS_PER_ROUND], self.seeds[_GREETINGS_PER_ROUND:]
        for address in (*likeliest, *self.rng.sample(rest, min(len(rest), _GREETINGS_PER_ROUND))):
            self.outbox.append((address, fit(self._message("", now, wants_answer=True, hosts=self.hosts))))
        for member in self.rng.sample(away, min(len(away), 2)):
            self._send(member, now, wants_answer=True, named=True)

    def introduce_to(self, address: Address, now: float) -> None:
        self.outbox.append((address, fit(self._message("", now))))

    def issue(self, finding: Finding, about: Round, now: float, stay: bool = False) -> None:
        observe = self.observe and finding.kind is not Kind.MANUAL
        finding = replace(finding, cancelled=True) if self.members.were_cancelled(finding) else finding
        verdict = Verdict(about.attempt, self.id, finding, observe, stay)
        if round := self.attempts.condemn(verdict, now):
            few = finding.cause < Cause.INFERRED and len(self.members.cards) > _FIRST_FANOUT
            self._spread(round, self.detector.sample(_FIRST_FANOUT) if few else self.members.cards, now)

    def pause(self, seconds: float, now: float) -> None:
        """Zero seconds ends a pause."""
        # Of two that are given apart from each other, the longer wins.
        self._pause_serial = (self._pause_serial // _PAUSE_STEP + 1) * _PAUSE_STEP + math.ceil(seconds)
        self.paused_until = now + seconds
        for member in self.members.cards:
            self._send(member, now)

    def note_cancelled(self, cancelled: bool, now: float) -> None:
        if cancelled != self.members.me.cancelled:
            self.members.describe_me(cancelled=cancelled)
            for member in self.detector.sample(_FIRST_FANOUT):
                self._send(member, now)

    def leave(self, now: float) -> None:
        """Say goodbye, so that nobody takes the silence for a lost node."""
        self._describe_self()
        self.members.describe_me(standing=Standing.LEFT)
        members = list(self.members.cards)
        for member in self.rng.sample(members, min(len(members), _FIRST_FANOUT)) * 3:
            self._send(member, now)

    def compared(self, source: Card, cards: Iterable[Card], now: float) -> None:
        learnt = sum(self.members.learn(card.as_told_by(source.address), now, retell=False) for card in cards)
        soonest, latest = _COMPARE_EVERY_S
        self._compare_every_s = soonest if learnt > _RUMOURS_PER_MESSAGE else min(self._compare_every_s * 2, latest)
        self._compare_at = now + self._compare_every_s

    def receive(self, message: Gossip, address: Address, now: float) -> None:
        """Raises Refused for a message that is a replay, or may be one."""
        sender = message.card.id
        # What queued up while this daemon stood still would pass for fresh.
        if sender == self.id or now - self._ticked_at > _OWN_STALL_S or now < self._deaf_until:
            return
        if message.to != self.id:
            self._invite(message, address, now)
        elif not self._is_another_run(message):
            latest = self.links.admit(message, now)
            self.hosts = tuple(dict.fromkeys(self.hosts + message.hosts))[:_MAX_HOST_NAMES]
            self._agreement.notice_successor(message, now)
            refuted = self._hear_of_members(message, address, latest, now)
            if sender in self.members.cards:
                self._hear_of_job(message, refuted, now)

    def _invite(self, message: Gossip, address: Address, now: float) -> None:
        """It does not know our id, so it could be a recording. It earns our id, and has no other effect."""
        self.links.admit_greeting(message)
        if message.wants_answer and not self._is_another_run(message):
            # It has to know us by a name that it can match, if we call the rendezvous host `localhost`.
            hosts = tuple(dict.fromkeys(self.hosts + message.hosts))[:_MAX_HOST_NAMES]
            invitation = self._message(message.card.id, now, hosts=hosts, invites=True, instead_of=message.to)
            self.outbox.append((address, fit(invitation)))
        if message.to:
            raise Refused("stale")

    def _is_another_run(self, message: Gossip) -> bool:
        """Two runs that look alike, since both have a live process in one slot."""
        current, card = self.attempts.current, message.card
        if message.closed or not card.running or card.id in self.members.cards or current.verdict:
            return False
        return overlap(card.slots, spans(holder.slot for holder in current.living()))

    def _hear_of_members(self, message: Gossip, address: Address, latest: bool, now: float) -> bool:
        """Returns whether we were accused, and have refuted it."""
        members, sender, incarnation = self.members, message.card.id, self.members.me.incarnation
        if (known := members.cards.get(sender)) is None or message.card.incarnation > known.incarnation:
            members.learn(replace(message.card, address=address), now)
        if latest and (known := members.cards.get(sender)) is not None and known.address != address:
            members.cards[sender] = replace(known, address=address)
        for rumour in message.rumours:
            members.learn(rumour.as_told_by(address), now)
            if rumour.standing is Standing.SUSPECT:
                self.detector.note_accusation(rumour)
        if (earlier := members.cards.get(message.instead_of)) is not None and earlier.address == address:
            members.learn(replace(earlier, standing=Standing.LEFT), now)
        self.detector.heard(sender, now)
        if message.vouches:
            self.detector.heard(message.vouches, now)
        self._relay(message, now)
        differs = message.echo is not None and not members.compare_digest(message.digest)
        if differs and now >= self._compare_at and sender in members.cards:
            self._compare_at, self.compare_with = math.inf, members.cards[sender]
        if members.me.incarnation != incarnation:
            self.detector.doubt_self()
        return members.me.incarnation != incarnation

    def _relay(self, message: Gossip, now: float) -> None:
        """Indirect probes: probe a member for the asker, and tell the asker once that member is heard."""
        sender = message.card.id
        for asker in self._relays.heard(sender, now):
            self._send(asker, now, vouches=sender)
        if message.about in self.members.cards and self._relays.begin(sender, message.about, now):
            self._send(message.about, now, wants_answer=True)

    def _hear_of_job(self, message: Gossip, refuted: bool, now: float) -> None:
        sender = message.card.id
        if message.invites:  # Its attempt counts only once it has had a look at us.
            self._send(sender, now, wants_answer=True, named=True)
            return
        self.beats = max(self.beats, message.beats)
        if message.pause[0] > self._pause_serial:
            self._pause_serial = message.pause[0]
            self.paused_until = now + message.pause[1] if message.pause[1] else min(self.paused_until, now)
        self._agreement.notice_own_leftovers(message, now)
        self._agreement.notice_replacement(message, now)
        if round := self._agreement.absorb(message, self.pulse.activity is Activity.MOVING, now):
            self._spread(round, [each for each in self.detector.sample(_FANOUT) if each != sender], now)
        if message.card.standing is Standing.LEFT:
            return
        asks = self._agreement.must_ask(message, now)
        offer = self._agreement.offer(message, now)
        if message.wants_answer or asks or offer or refuted or sender in self.members.doubted_at:
            self._send(sender, now, wants_answer=asks, asker=message if message.wants_answer else None, verdict=offer)

    def _spread(self, round: Round, members: Iterable[str], now: float) -> None:
        self.news.append(round)
        for member in members:
            self._send(member, now, verdict=round.verdict)

    def _send(
        self,
        member: str,
        now: float,
        wants_answer: bool = False,
        asker: Gossip | None = None,
        verdict: Verdict | None = None,
        about: str = "",
        vouches: str = "",
        named: bool = False,
    ) -> None:
        """`named` lets a daemon that has restarted tell which job is meant."""
        cards = self.members.cards
        if member not in cards:
            return
        # A member that is doubted is told so first, so that it can refute at once.
        concerned = [member] * (member in self.members.doubted_at)
        concerned += [each for each in (about, vouches) if each in cards]
        if asker is not None:
            concerned += [rival.id for rival in self._agreement.rivals_to_name(asker, now)[:2] if rival.id in cards]
        message = self._message(
            member,
            now,
            wants_answer=wants_answer,
            echo=asker.sent if asker else None,
            closed_s=self._agreement.closed_s(asker, now) if asker else None,
            rumours=(*(cards[each] for each in concerned), *self.members.rumours(_RUMOURS_PER_MESSAGE)),
            verdict=verdict,
            about=about,
            vouches=vouches,
            hosts=self.hosts if named else (),
        )
        self.outbox.append((cards[member].address, fit(message)))

    def _message(self, to: str, now: float, **fields: object) -> Gossip:
        current, latest = self.attempts.current, self._agreement.latest
        living = current.living()
        self._seq += 1
        return Gossip(
            job=self.job,
            card=self.members.me,
            to=to,
            seq=self._seq,
            sent=now,
            attempt=current.attempt,
            age_s=now - min((holder.started_at for holder in living), default=now),
            beats=self.beats,
            trained=self.trained or current.advanced,
            advanced=current.advanced,
            digest=self.members.digest,
            pulse=self.pulse,
            closed=current.closed_at is not None,
            knows=latest.verdict.tag if latest and latest.verdict else "",
            origin=next((holder.origin.attempt.nonce for holder in living if holder.origin), ""),
            pause=(self._pause_serial, max(0.0, self.paused_until - now)) if self._pause_serial else (0, 0),
            **fields,  # type: ignore[arg-type]
        )
