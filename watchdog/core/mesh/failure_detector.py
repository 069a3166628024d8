"""The failure detector: SWIM's probes and suspicions, with Lifeguard's doubt of the observer.

Only a node whose own probes go unanswered throughout a suspicion declares a member lost. Where any node's timer
may do so, a lossy network loses members whenever a refutation travels slower than its accusation.
"""

import math
import random
from dataclasses import dataclass, field

from msgspec.structs import replace

from watchdog.core.mesh.members import Members
from watchdog.core.mesh.wire import Member, MemberState

PROBE_INTERVAL_S = 0.3
_RETRY_S = 0.2
_DIRECT_TRIES = 3
_HELPERS = 3
_SUSPECT_AFTER_S = 1.4
_SUSPICION_S = 2.0  # For each tenfold of the job's size, once others have confirmed it.
_UNCONFIRMED_FACTOR = 3
_CONFIRMATIONS = 2
_MAX_PROBES = 8
_MAX_AWARENESS = 4
_UNHURRIED_NODE_LOST_S = 12  # With a shorter `node_lost`, every wait here shrinks in proportion.


@dataclass(frozen=True)
class Ping:
    to: str
    about: str = ""  # Ask `to` to probe this member for us.
    repeated: bool = False


@dataclass
class _Probe:
    began: float
    next_at: float
    tries: int = 0
    suspected_at: float | None = None
    confirmers: set[str] = field(default_factory=set)


class FailureDetector:
    def __init__(self, members: Members, rng: random.Random, now: float) -> None:
        self.awareness = 0  # Lifeguard's local health: the more this node doubts itself, the slower it accuses.
        self._members, self._rng = members, rng
        self._probes: dict[str, _Probe] = {}
        self._rota: list[str] = []
        self._rota_drawn_from = 0
        self._probe_at = self._heard_at = now

    @property
    def is_uneasy(self) -> bool:
        return any(probe.tries > 1 for probe in self._probes.values())

    def hasten(self, now: float) -> None:
        self._probe_at = now

    def probe(self, member: str, now: float) -> bool:
        """Whether a probe has begun."""
        card = self._members.by_id.get(member)
        if card is None or not card.present or member in self._probes or len(self._probes) >= _MAX_PROBES:
            return False
        self._probes[member] = _Probe(now, now)
        return True

    def heard(self, member: str, now: float) -> None:
        self._heard_at = now
        if self._probes.pop(member, None) is not None:
            self.awareness = max(self.awareness - 1, 0)

    def doubt_self(self) -> None:
        self.awareness = min(self.awareness + 1, _MAX_AWARENESS)

    def stood_still(self) -> None:
        self._probes.clear()
        self.doubt_self()

    def note_accusation(self, card: Member) -> None:
        probe = self._probes.get(card.id)
        if probe is not None and card.accuser != self._members.me.id and len(probe.confirmers) < _CONFIRMATIONS:
            probe.confirmers.add(card.accuser)

    def tick(self, node_lost_s: float, now: float) -> list[Ping]:
        errands = []
        if now >= self._probe_at:
            self._probe_at = now + PROBE_INTERVAL_S * 0.95  # Or a tick that comes a little early is a tick lost.
            if (member := self._next_in_rota()) and not self.probe(member, now) and member not in self._probes:
                errands.append(Ping(member))
        pace = min(1, node_lost_s / _UNHURRIED_NODE_LOST_S)
        for member, probe in list(self._probes.items()):
            card = self._members.by_id.get(member)
            if card is None or not card.present:
                del self._probes[member]
            elif now >= probe.next_at:
                probe.next_at = now + _RETRY_S * 0.95 * pace
                self._accuse(card, probe, pace, node_lost_s, now)
                errands += self._try(member, probe)
        return errands

    def _next_in_rota(self) -> str | None:
        cards = self._members.by_id
        # One drawn up while the job was still forming would send every node to the same few.
        if not self._rota or len(cards) > self._rota_drawn_from * 1.1:
            self._rota_drawn_from = len(cards)
            self._rota = [card.id for card in self._members.present()]
            self._rng.shuffle(self._rota)
        while self._rota:
            if (card := cards.get(self._rota.pop())) is not None and card.present:
                return card.id
        return None

    def _try(self, member: str, probe: _Probe) -> list[Ping]:
        probe.tries += 1
        errands = [Ping(member, repeated=probe.tries > 1)]
        if probe.tries > _DIRECT_TRIES:
            errands += [Ping(helper, about=member) for helper in self.sample(_HELPERS) if helper != member]
        return errands

    def sample(self, count: int) -> list[str]:
        """Members that stand as alive, at random."""
        cards, doubted = self._members.by_id, self._members.doubted_at
        pool = self._rota if len(self._rota) > 16 * count else list(cards)
        drawn = self._rng.sample(pool, min(len(pool), count + min(len(doubted), 8 * count)))
        return [member for member in drawn if member in cards and member not in doubted][:count]

    def _accuse(self, card: Member, probe: _Probe, pace: float, node_lost_s: float, now: float) -> None:
        if probe.suspected_at is None:
            patience_s = min(_SUSPECT_AFTER_S * pace * (1 + self.awareness), node_lost_s / 4)
            if probe.tries > _DIRECT_TRIES and now - probe.began >= patience_s:
                probe.suspected_at = now
                if self._heard_at < probe.began:  # Nobody at all was heard, so the fault may well be here.
                    self.doubt_self()
                self._declare(card, MemberState.SUSPECT, now)
        elif card.state is MemberState.ALIVE:  # It has refuted us, by way of others.
            del self._probes[card.id]
        elif now - probe.suspected_at >= min(self._suspicion_s(probe) * pace, node_lost_s / 2):
            self._declare(card, MemberState.LOST, now)

    def _suspicion_s(self, probe: _Probe) -> float:
        others = len(self._members.by_id) - 1
        shortest_s = _SUSPICION_S * max(1, math.log10(others + 2))
        expected = min(_CONFIRMATIONS, others)
        confirmed = min(1, math.log(len(probe.confirmers) + 1) / math.log(expected + 1)) if expected else 1
        return shortest_s * (_UNCONFIRMED_FACTOR - (_UNCONFIRMED_FACTOR - 1) * confirmed)

    def _declare(self, card: Member, state: MemberState, now: float) -> None:
        accusation = replace(card, state=state, accuser=self._members.me.id)
        if not self._members.learn(accusation, now):  # Another was first, and ours confirms it.
            self._members.by_id[card.id] = accusation
            self._members.rebroadcast(card.id)
