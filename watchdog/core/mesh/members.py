"""One node's table of a job's members, and the broadcasts that keep all nodes' tables the same."""

import itertools
import math
import zlib
from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from watchdog.core.mesh.wire import BUCKETS, Address, Member, MemberState, Spans
from watchdog.core.verdicts import Finding, Trait

MAX_MEMBERS = 32768
_MAX_BROADCASTS = 64
_RETRANSMITS_PER_DOUBLING = 2  # A broadcast is sent this many times for each doubling of the number of nodes.
_MATCHES_TO_STOP = 4  # Once this many peers in a row have our digest, alive members are no longer broadcast.
_RANKS_PER_BLOCK = 256  # Members are indexed by the blocks of rank numbers in which they have ranks.
_DIGEST_MODULUS = 2**32


def overlap(ours: Spans, theirs: Spans) -> bool:
    """Return whether two sets of ranks have a rank in common."""
    return any(low <= top and bottom <= high for low, high in ours for bottom, top in theirs)


def ranks_in(ranges: Spans) -> Iterator[int]:
    return (rank for low, high in ranges for rank in range(low, high + 1))


def _blocks_of(ranges: Spans) -> list[int]:
    blocks = (range(low // _RANKS_PER_BLOCK, high // _RANKS_PER_BLOCK + 1) for low, high in ranges)
    return list(dict.fromkeys(itertools.chain.from_iterable(blocks)))


class SenderOrder(Struct, frozen=True, omit_defaults=True):
    """The order in which a job's nodes try to send an alert that only one of them should send."""

    position: int = 0  # How many nodes come before this one.
    others: tuple[Address, ...] = ()


class Members:
    """The member table of one job.

    Its totals cover the present members, this node included. They are updated with each change, so that handling a
    message never needs a scan of the table.
    """

    def __init__(self, me: Member) -> None:
        self.me = me
        self.by_id: dict[str, Member] = {}  # Every member but this node.
        self.not_alive_since: dict[str, float] = {}  # For each member that is suspect, lost or left, oldest first.
        self.refused = 0  # How often a new member was ignored because the table was full.
        self.buckets, self.digest = [0] * BUCKETS, 0  # Checksums of ids and incarnations: by bucket, and in total.
        self.rank_count = self.nodes_with_ranks = self.running = 0
        self.position = 0  # How many members with ranks have a lower id than ours.
        self._observer_ids: set[str] = set()  # Members with ranks that ask for observe mode.
        self._broadcasts: dict[str, int] = {}  # By member id, oldest first: how many more times to send its entry.
        self._digest_matches = 0
        # So that the seed of a large job does not scan its table for each node that joins.
        self._ids_by_block: defaultdict[int, list[str]] = defaultdict(list)
        self._sorted_ids: list[str] | None = None  # None after a member has come or gone.
        self._add_to_totals(me, 1)

    @property
    def observed(self) -> bool:
        """Return whether any member asks for observe mode. An absent one counts until another has its ranks."""
        observers = (self.by_id[member_id] for member_id in self._observer_ids)
        return self.me.observe or any(member.present or not self._is_replaced(member) for member in observers)

    def _is_replaced(self, member: Member) -> bool:
        return any(other.present for other in self.sharing_ranks_with(member))

    def sharing_ranks_with(self, member: Member) -> list[Member]:
        """Return the other members that have any of this member's ranks, including this node and absent members."""
        near_ids = dict.fromkeys(key for block in _blocks_of(member.ranks) for key in self._ids_by_block.get(block, ()))
        near = (self.me, *(self.by_id[key] for key in near_ids))
        return [other for other in near if other.id != member.id and overlap(member.ranks, other.ranks)]

    def present(self) -> list[Member]:
        return [member for member in self.by_id.values() if member.present]

    @property
    def sorted_ids(self) -> list[str]:
        """The ids of every member but this node, in order."""
        if self._sorted_ids is None:
            self._sorted_ids = sorted(self.by_id)
        return self._sorted_ids

    def in_order(self) -> list[Member]:
        """Return every member but this node, in the order of their ids."""
        return [self.by_id[member_id] for member_id in self.sorted_ids]

    def sender_order(self) -> SenderOrder:
        """Return the order for sending alerts. Suspect and lost members come last, in case they are back."""
        members = sorted(self.by_id.values(), key=lambda member: (member.state, member.id))
        ahead = sum(member.state is MemberState.ALIVE and member.id < self.me.id for member in members)
        addresses = (member.address for member in members if member.state is not MemberState.LEFT)
        return SenderOrder(ahead, tuple(dict.fromkeys(addresses)))

    def were_cancelled(self, finding: Finding) -> bool:
        """Return whether a signal to end the job explains the finding.

        It does if this node was signalled, or every node that the finding blames. With no culprit, any node counts.
        """
        if finding.kind.has(Trait.NOT_CANCELLED) or self.me.cancelled:
            return not finding.kind.has(Trait.NOT_CANCELLED)
        blamed = {culprit.node for culprit in finding.culprits}
        asked = (other for other in self.by_id.values() if other.cancelled and (other.node in blamed or not blamed))
        signalled = (other.node for other in asked if not self._is_replaced(other))
        return blamed <= set(signalled) if blamed else next(signalled, None) is not None

    def update_me(self, **changes: object) -> None:
        """Change this node's own entry, and raise its incarnation so that peers accept the change."""
        self._add_to_totals(self.me, -1)
        self.me = replace(self.me, incarnation=self.me.incarnation + 1, **changes)
        self._add_to_totals(self.me, 1)

    def merge(self, member: Member, now: float, broadcast: bool = True) -> bool:
        """Store an entry if it is newer than ours, and return whether it was. Refute one that suspects this node.

        The higher incarnation is newer. Within one incarnation, the worse state is newer.
        """
        if member.id == self.me.id:
            accused = member.incarnation >= self.me.incarnation and member.state > self.me.state
            if accused:
                self.update_me()
            return accused
        known = self.by_id.get(member.id)
        if known is None:
            if not member.present or not self._make_room():
                return False
            self._sorted_ids = None
        elif (member.incarnation, member.state) <= (known.incarnation, known.state):
            return False
        else:
            self._add_to_totals(known, -1)
            if member.address != known.address:  # Only a packet from the member itself changes its address.
                member = replace(member, address=known.address)
        self.by_id[member.id] = member
        if known is None or known.ranks != member.ranks:
            self._index(member.id, known.ranks if known else (), member.ranks)
        self._add_to_totals(member, 1)
        if member.state is MemberState.ALIVE:
            self.not_alive_since.pop(member.id, None)
        else:
            self.not_alive_since.setdefault(member.id, now)
        if member.observe and member.ranks:
            self._observer_ids.add(member.id)
        else:
            self._observer_ids.discard(member.id)
        if broadcast:
            self.queue_broadcast(member.id)
        return True

    def _index(self, member_id: str, old_ranks: Spans, new_ranks: Spans) -> None:
        for block in _blocks_of(old_ranks):
            self._ids_by_block[block].remove(member_id)
        for block in _blocks_of(new_ranks):
            self._ids_by_block[block].append(member_id)

    def absent_ids(self) -> Iterator[str]:
        """Yield the ids of the members that are lost or have left, oldest first."""
        return (member_id for member_id in self.not_alive_since if not self.by_id[member_id].present)

    def _make_room(self) -> bool:
        """Return whether another member fits. If the table is full, forget an absent one."""
        if len(self.by_id) >= MAX_MEMBERS:
            if (absent_id := next(self.absent_ids(), None)) is None:
                self.refused += 1
                return False
            self._forget(absent_id)
        return True

    def forget_replaced(self, before: float) -> None:
        """Forget absent members that fell silent before this time, except those with ranks and no replacement."""
        old = (self.by_id[member_id] for member_id in self.absent_ids() if self.not_alive_since[member_id] < before)
        for member in list(itertools.islice(old, _MAX_BROADCASTS)):  # Only a few at once, so as not to hold the loop.
            if not member.ranks or self._is_replaced(member):
                self._forget(member.id)

    def _forget(self, member_id: str) -> None:
        self._index(member_id, self.by_id[member_id].ranks, ())
        del self.by_id[member_id], self.not_alive_since[member_id]
        self._sorted_ids = None
        self._observer_ids.discard(member_id)
        self._broadcasts.pop(member_id, None)

    def _add_to_totals(self, member: Member, sign: int) -> None:
        """Add a member to the totals and checksums, or with a `sign` of -1 subtract it."""
        if not member.present:
            return
        id_hash = zlib.crc32(member.id.encode())
        term = sign * id_hash * (2 * member.incarnation + 1)
        self.buckets[id_hash % BUCKETS] = (self.buckets[id_hash % BUCKETS] + term) % _DIGEST_MODULUS
        self.digest = (self.digest + term) % _DIGEST_MODULUS
        self.running += sign * member.running
        if member.ranks:
            self.nodes_with_ranks += sign
            self.position += sign * (member.id < self.me.id)
            for low, high in member.ranks:
                self.rank_count += sign * (high - low + 1)

    def differing_from(self, buckets: tuple[int, ...]) -> tuple[Member, ...]:
        """Return the members of every bucket whose checksum differs from a peer's."""
        differs = [ours != theirs for ours, theirs in zip(self.buckets, buckets, strict=True)]
        return tuple(member for member in self.by_id.values() if differs[zlib.crc32(member.id.encode()) % BUCKETS])

    def compare_digest(self, theirs: int) -> bool:
        """Return whether a peer's table matches ours. After several matches, stop broadcasting alive members."""
        self._digest_matches = self._digest_matches + 1 if theirs == self.digest else 0
        if self._digest_matches >= _MATCHES_TO_STOP and self._broadcasts:
            self._broadcasts = {key: left for key, left in self._broadcasts.items() if key in self.not_alive_since}
        return bool(self._digest_matches)

    def queue_broadcast(self, member_id: str) -> None:
        """Add this member's entry to the next few messages. If the queue is full, drop its oldest broadcast."""
        self._digest_matches = 0
        self._broadcasts.pop(member_id, None)
        self._broadcasts[member_id] = _RETRANSMITS_PER_DOUBLING * math.ceil(math.log2(len(self.by_id) + 1))
        if len(self._broadcasts) > _MAX_BROADCASTS:
            del self._broadcasts[next(iter(self._broadcasts))]

    def take_broadcasts(self, count: int) -> list[Member]:
        """Return the newest broadcasts for one message, and count each as sent once more."""
        chosen = list(itertools.islice(reversed(self._broadcasts), count))
        for member_id in chosen:
            self._broadcasts[member_id] -= 1
            if not self._broadcasts[member_id]:
                del self._broadcasts[member_id]
        return [self.by_id[member_id] for member_id in chosen]
