"""Who waits in which collective or transfer, and for whom, from what each rank says of its process groups."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

from watchdog.core import fmt
from watchdog.core.samples import Call, Collective, Group, RankReport
from watchdog.core.view import View

_MAX_WAITS_PER_GROUP = 4
_NOBODY: frozenset[int] = frozenset()

Members = dict[int, Group]  # One group, as each member that answered describes it.


@dataclass(frozen=True)
class Wait:
    """Ranks that wait in one collective, in a send or a receive, or for a new group's members."""

    name: str
    group: Group
    waiters: frozenset[int]
    missing: frozenset[int] = _NOBODY  # Members that have not come this far.
    unknown: frozenset[int] = _NOBODY  # Members that are frozen, unseen, or too busy to say.
    gone: frozenset[int] = _NOBODY
    finished: frozenset[int] = _NOBODY  # Members that have finished this collective.
    issued: dict[int, Collective] = field(default_factory=dict)  # What each member issued here, finished or not.
    confirmed: bool = True  # False where no reading shows that the operation is still pending.

    @property
    def awaited(self) -> frozenset[int]:
        # One that has exited may have done its part first, so it counts only if nobody else does.
        return self.missing | self.unknown or self.gone


def groups_of(rank: RankReport) -> tuple[Group, ...]:
    # The snapshot that came with a rank's failure stays true. A frozen rank's is never believed.
    believed = rank.error is not None or (rank.alive and rank.responsive and not rank.stopped)
    return (rank.snapshot.groups or ()) if believed and rank.snapshot is not None else ()


def find_waits(view: View, blocked: Collection[int]) -> list[Wait]:
    """Return the waits of the `blocked` ranks. What any other rank has pending is no wait."""
    groups: dict[tuple[object, ...], Members] = defaultdict(dict)
    for rank in view.ranks.values():
        for group in groups_of(rank):
            groups[identity(group)][rank.rank] = group
    waits: list[Wait] = []
    for members in groups.values():
        for find in (_in_creation, _in_collectives, _by_counts, _in_transfers):
            waits += find(view, members, blocked)
    return waits


def identity(group: Group) -> tuple[object, ...]:
    """Groups with no member in common may share a name. Hashing all members would be slow in a large job."""
    return group.name, len(group.members), group.members[:2], group.members[-1:]


def title(group: Group) -> str:
    return f"group {fmt.printable(group.description or group.name, 80)}"


def of_group(group: Group) -> str:
    return "" if group.name.partition(":")[0] == "0" else f" of {title(group)}"


def _is_believed(collective: Collective) -> bool:
    """An older hook gives no type, and misreads coalesced operations."""
    return bool(collective.dtype) or not collective.operation.endswith(("coalesced", "_oop"))


def _finished(group: Group) -> int:
    newest = next((each.seq for each in reversed(group.collectives) if not each.pending), 0)
    return max(group.finished, newest)


def pending_in(group: Group) -> list[Collective]:
    """An entry is pending only if no later one has finished."""
    if not group.collectives or not group.collectives[-1].pending:
        return []
    finished = _finished(group)
    return [each for each in group.collectives if each.pending and each.seq > finished and _is_believed(each)]


def _reached(group: Group) -> int:
    return group.collectives[-1].seq if group.collectives else group.issued or 0


def _with_silent(view: View, wait: Wait, silent: set[int]) -> Wait:
    gone = frozenset(rank.rank for rank in view.among(silent) if not rank.alive or rank.exit is not None)
    return replace(wait, unknown=frozenset(silent) - gone, gone=gone)


def _silent(view: View, members: Members) -> set[int]:
    return set(next(iter(members.values())).members or range(view.world_size)) - members.keys()


def _in_creation(view: View, members: Members, blocked: Collection[int]) -> Iterator[Wait]:
    if waiters := frozenset(number for number, group in members.items() if group.creating and number in blocked):
        group = members[min(waiters)]
        yield _with_silent(view, Wait(f"the creation of {title(group)}", group, waiters), _silent(view, members))


def _in_collectives(view: View, members: Members, blocked: Collection[int]) -> Iterator[Wait]:
    """Each rank waits in its oldest pending collective."""
    oldest: dict[int, set[int]] = defaultdict(set)
    for number, group in members.items():
        if number in blocked and (pending := pending_in(group)):
            oldest[pending[0].seq].add(number)
    for seq, waiters in sorted(oldest.items())[:_MAX_WAITS_PER_GROUP]:
        issued = {
            number: each
            for number, group in members.items()
            for each in group.collectives
            if each.seq == seq and _is_believed(each)
        }
        group = members[min(waiters)]
        wait = Wait(
            f"{issued[min(waiters)].operation} #{seq}{of_group(group)}",
            group,
            frozenset(waiters),
            missing=frozenset(number for number, its in members.items() if _reached(its) < seq),
            finished=frozenset(number for number, its in members.items() if _finished(its) >= seq),
            issued=issued,
        )
        yield _with_silent(view, wait, _silent(view, members))


def _by_counts(view: View, members: Members, blocked: Collection[int]) -> Iterator[Wait]:
    """With no entry to show it, a rank probably waits if it has issued a collective that a peer has not."""
    counts = {number: group.issued for number, group in members.items() if group.issued is not None}
    unexplained = {
        number
        for number, count in counts.items()
        if number in blocked and count > _finished(members[number]) and not pending_in(members[number])
    }
    if not unexplained:
        return
    lowest = min(counts.values())
    frozen = frozenset(rank.rank for rank in view.among(_silent(view, members)) if rank.alive and rank.exit is None)
    waiters = frozenset(n for n in unexplained if counts[n] > lowest or (frozen and view.ranks[n].call in Call.WAITING))
    if waiters:
        group, highest = members[min(waiters)], max(counts[number] for number in waiters)
        missing = frozenset(number for number, count in counts.items() if count < highest)
        name = f"collective #{min(lowest + 1, highest)}{of_group(group)}"
        yield Wait(name, group, waiters, missing, frozen, confirmed=False)


def _in_transfers(view: View, members: Members, blocked: Collection[int]) -> Iterator[Wait]:
    for number, group in members.items():
        for transfer in group.transfers if number in blocked else ():
            if not transfer.confirmed and view.ranks[number].call not in Call.WAITING:
                continue
            name, peer = fmt.transfer(transfer) + of_group(group), frozenset([transfer.peer])
            wait = Wait(name, group, frozenset([number]), confirmed=transfer.confirmed)
            yield replace(wait, missing=peer) if transfer.peer in members else _with_silent(view, wait, set(peer))
