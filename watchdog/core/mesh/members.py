"""One node's table of a job's other nodes, and the rumours that keep such tables alike."""

import itertools
import math
import zlib
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from watchdog.core.mesh.wire import BUCKETS, Address, Member, MemberState, Spans
from watchdog.core.verdicts import Finding, Trait

MAX_MEMBERS = 8192
_MAX_RUMOURS = 64
_RETELLINGS_PER_DOUBLING = 2
_AGREEMENTS_TO_STOP = 4
_WORD = 2**32


def overlap(ours: Spans, theirs: Spans) -> bool:
    return any(low <= top and bottom <= high for low, high in ours for bottom, top in theirs)


def numbers(slots: Spans) -> Iterable[int]:
    return itertools.chain.from_iterable(range(low, high + 1) for low, high in slots)


class SenderOrder(Struct, frozen=True, omit_defaults=True):
    """The order in which nodes take on what only one of them should do."""

    position: int = 0
    others: tuple[Address, ...] = ()


class Members:
    """The totals count present members, this node included, and are kept up so that no message costs a scan."""

    def __init__(self, me: Member) -> None:
        self.me = me
        self.by_id: dict[str, Member] = {}
        self.doubted_at: dict[str, float] = {}  # Every member that does not stand as alive.
        self.refused = 0
        self.buckets, self.digest = [0] * BUCKETS, 0  # Sums over ids and incarnations.
        self.rank_count = self.nodes_with_ranks = self.running = 0
        self.position = 0  # Members with slots whose id is lower than ours.
        self._observers: set[str] = set()
        self._broadcasts: dict[str, int] = {}
        self._agreements = 0
        self._count(me, 1)

    @property
    def observed(self) -> bool:
        """A node that only observes still counts while it is away, until another holds its slots."""
        cards = (self.by_id[each] for each in self._observers)
        return self.me.observe or any(card.present or not self._is_replaced(card) for card in cards)

    def _is_replaced(self, card: Member) -> bool:
        return any(each.present for each in self.sharing_ranks_with(card))

    def sharing_ranks_with(self, card: Member) -> list[Member]:
        everyone = (self.me, *self.by_id.values())
        return [each for each in everyone if each.id != card.id and overlap(card.ranks, each.ranks)]

    def present(self) -> list[Member]:
        return [card for card in self.by_id.values() if card.present]

    def line(self) -> SenderOrder:
        """The absent come last, and are asked in case they are back."""
        cards = sorted(self.by_id.values(), key=lambda card: (card.state, card.id))
        ahead = sum(card.state is MemberState.ALIVE and card.id < self.me.id for card in cards)
        return SenderOrder(
            ahead, tuple(dict.fromkeys(card.address for card in cards if card.state is not MemberState.LEFT))
        )

    def were_cancelled(self, finding: Finding) -> bool:
        """Whether this node, or all that it blames, had been signalled to end. With no culprit, any node counts."""
        signalled = {card.node for card in self.by_id.values() if card.cancelled and not self._is_replaced(card)}
        blamed = {culprit.node for culprit in finding.culprits}
        explained = self.me.cancelled or (bool(signalled) and blamed <= signalled)
        return explained and not finding.kind.has(Trait.NOT_CANCELLED)

    def describe_me(self, **changes: object) -> None:
        self._count(self.me, -1)
        self.me = replace(self.me, incarnation=self.me.incarnation + 1, **changes)
        self._count(self.me, 1)

    def learn(self, card: Member, now: float, rebroadcast: bool = True) -> bool:
        """Whether it was news. A later incarnation wins, and within one the worse standing."""
        if card.id == self.me.id:
            accused = card.incarnation >= self.me.incarnation and card.state > self.me.state
            if accused:
                self.describe_me()
            return accused
        known = self.by_id.get(card.id)
        if known is None:
            if not card.present or not self._make_room():
                return False
        elif (card.incarnation, card.state) <= (known.incarnation, known.state):
            return False
        else:
            self._count(known, -1)
            if card.address != known.address:
                card = replace(card, address=known.address)
        self.by_id[card.id] = card
        self._count(card, 1)
        if card.state is MemberState.ALIVE:
            self.doubted_at.pop(card.id, None)
        else:
            self.doubted_at.setdefault(card.id, now)
        if card.observe and card.ranks:
            self._observers.add(card.id)
        else:
            self._observers.discard(card.id)
        if rebroadcast:
            self.rebroadcast(card.id)
        return True

    def _make_room(self) -> bool:
        if len(self.by_id) >= MAX_MEMBERS:
            gone = next((each for each in self.doubted_at if not self.by_id[each].present), None)
            if gone is None:
                self.refused += 1
                return False
            self._forget(gone)
        return True

    def forget_replaced(self, doubted_before: float) -> None:
        """One that is away is remembered for as long as nobody else has its slots, to name it in a report."""
        old = (self.by_id[each] for each, at in self.doubted_at.items() if at < doubted_before)
        for card in list(itertools.islice((card for card in old if not card.present), _MAX_RUMOURS)):
            if not card.ranks or self._is_replaced(card):
                self._forget(card.id)

    def _forget(self, member: str) -> None:
        del self.by_id[member], self.doubted_at[member]
        self._observers.discard(member)
        self._broadcasts.pop(member, None)

    def _count(self, card: Member, sign: int) -> None:
        if not card.present:
            return
        mark = zlib.crc32(card.id.encode())
        term = sign * mark * (2 * card.incarnation + 1)
        self.buckets[mark % BUCKETS] = (self.buckets[mark % BUCKETS] + term) % _WORD
        self.digest = (self.digest + term) % _WORD
        self.running += sign * card.running
        if card.ranks:
            self.nodes_with_ranks += sign
            self.position += sign * (card.id < self.me.id)
            for low, high in card.ranks:
                self.rank_count += sign * (high - low + 1)

    def differing_from(self, buckets: tuple[int, ...]) -> tuple[Member, ...]:
        differs = [ours != theirs for ours, theirs in zip(self.buckets, buckets, strict=True)]
        return tuple(card for card in self.by_id.values() if differs[zlib.crc32(card.id.encode()) % BUCKETS])

    def compare_digest(self, theirs: int) -> bool:
        """Whether the tables agree. When several in a row do, what the digest covers is no longer news."""
        self._agreements = self._agreements + 1 if theirs == self.digest else 0
        if self._agreements >= _AGREEMENTS_TO_STOP and self._broadcasts:
            self._broadcasts = {each: left for each, left in self._broadcasts.items() if each in self.doubted_at}
        return bool(self._agreements)

    def rebroadcast(self, member: str) -> None:
        self._agreements = 0
        self._broadcasts.pop(member, None)
        self._broadcasts[member] = _RETELLINGS_PER_DOUBLING * math.ceil(math.log2(len(self.by_id) + 1))
        if len(self._broadcasts) > _MAX_RUMOURS:
            del self._broadcasts[next(iter(self._broadcasts))]

    def broadcasts(self, count: int) -> list[Member]:
        """The newest, each of which is told a number of times that grows with the job's size."""
        chosen = list(itertools.islice(reversed(self._broadcasts), count))
        for member in chosen:
            self._broadcasts[member] -= 1
            if not self._broadcasts[member]:
                del self._broadcasts[member]
        return [self.by_id[member] for member in chosen]
