"""Finds which ranks wait in which collective or transfer, and for whom, from their reports on their process groups."""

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

    name: str  # For messages, such as "all_reduce #10".
    group: Group
    waiters: frozenset[int]
    missing: frozenset[int] = _NOBODY  # Members that have not issued the operation yet.
    # Members that did not report this group. They may be stopped, unwatched or holding the GIL.
    unknown: frozenset[int] = _NOBODY
    gone: frozenset[int] = _NOBODY  # Members that have exited.
    finished: frozenset[int] = _NOBODY  # Members that have finished this collective.
    issued: dict[int, Collective] = field(default_factory=dict)  # Each member's call of it, finished or not.
    confirmed: bool = True  # False if no reading shows that the operation is still pending.

    @property
    def awaited(self) -> frozenset[int]:
        """The ranks that the waiters wait for.

        A rank that has exited may have done its part first, so it counts only if no other rank is awaited.
        """
        return self.missing | self.unknown or self.gone


def groups_of(rank: RankReport) -> tuple[Group, ...]:
    """Return the rank's process groups, or none if its snapshot may be out of date.

    The snapshot that was sent with a crash stays true. That of a stopped or unresponsive rank is not trusted.
    """
    is_current = rank.error is not None or (rank.alive and rank.responsive and not rank.stopped)
    return (rank.snapshot.groups or ()) if is_current and rank.snapshot is not None else ()


def find_waits(view: View, blocked: Collection[int]) -> list[Wait]:
    """Return the waits of the `blocked` ranks. Any other rank is not waiting, even if it has something pending."""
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
    """Return a key that is the same for a group on all its members.

    The name is not enough, since groups with no member in common may share one. Only a few members are included,
    because hashing all of them would be slow in a large job.
    """
    return group.name, len(group.members), group.members[:2], group.members[-1:]


def title(group: Group) -> str:
    return f"group {fmt.printable(group.description or group.name, 80)}"


def of_group(group: Group) -> str:
    """Return " of group NAME" for a message, or nothing for the default group."""
    return "" if group.name.partition(":")[0] == "0" else f" of {title(group)}"


def _is_reliable(collective: Collective) -> bool:
    """Return False for a coalesced operation from an older hook, which misreads those. Such a hook gives no type."""
    return bool(collective.dtype) or not collective.operation.endswith(("coalesced", "_oop"))


def _last_finished(group: Group) -> int:
    """Return the highest sequence number that this member is known to have finished."""
    newest = next((call.seq for call in reversed(group.collectives) if not call.pending), 0)
    return max(group.finished, newest)


def pending_in(group: Group) -> list[Collective]:
    """Return this member's pending collectives, oldest first. One counts only if no later one has finished."""
    if not group.collectives or not group.collectives[-1].pending:
        return []
    finished = _last_finished(group)
    return [call for call in group.collectives if call.pending and call.seq > finished and _is_reliable(call)]


def _last_issued(group: Group) -> int:
    return group.collectives[-1].seq if group.collectives else group.issued or 0


def _with_unreported(view: View, wait: Wait, unreported: set[int]) -> Wait:
    """Return the wait with the members that did not report its group, divided into `gone` and `unknown`."""
    gone = frozenset(rank.rank for rank in view.among(unreported) if not rank.alive or rank.exit is not None)
    return replace(wait, unknown=frozenset(unreported) - gone, gone=gone)


def _unreported(view: View, members: Members) -> set[int]:
    """Return the members of the group that did not report it."""
    return set(next(iter(members.values())).members or range(view.world_size)) - members.keys()


def _in_creation(view: View, members: Members, blocked: Collection[int]) -> Iterator[Wait]:
    """Yield the wait of the ranks that are inside the call that creates this group."""
    if waiters := frozenset(number for number, group in members.items() if group.creating and number in blocked):
        group = members[min(waiters)]
        wait = Wait(f"the creation of {title(group)}", group, waiters)
        yield _with_unreported(view, wait, _unreported(view, members))


def _in_collectives(view: View, members: Members, blocked: Collection[int]) -> Iterator[Wait]:
    """Yield the waits in this group's collectives. Each rank waits in its oldest pending one."""
    oldest: dict[int, set[int]] = defaultdict(set)
    for number, group in members.items():
        if number in blocked and (pending := pending_in(group)):
            oldest[pending[0].seq].add(number)
    for seq, waiters in sorted(oldest.items())[:_MAX_WAITS_PER_GROUP]:
        issued = {
            number: call
            for number, group in members.items()
            for call in group.collectives
            if call.seq == seq and _is_reliable(call)
        }
        group = members[min(waiters)]
        wait = Wait(
            f"{issued[min(waiters)].operation} #{seq}{of_group(group)}",
            group,
            frozenset(waiters),
            missing=frozenset(number for number, theirs in members.items() if _last_issued(theirs) < seq),
            finished=frozenset(number for number, theirs in members.items() if _last_finished(theirs) >= seq),
            issued=issued,
        )
        yield _with_unreported(view, wait, _unreported(view, members))


def _by_counts(view: View, members: Members, blocked: Collection[int]) -> Iterator[Wait]:
    """Yield a probable wait from NCCL's counts alone, as when the Flight Recorder is off.

    A rank probably waits if it has issued a collective that another has not. If a live rank has given no count,
    a rank probably waits if it is inside a call that waits.
    """
    counts = {number: group.issued for number, group in members.items() if group.issued is not None}
    unexplained = {
        number
        for number, count in counts.items()
        if number in blocked and count > _last_finished(members[number]) and not pending_in(members[number])
    }
    if not unexplained:
        return
    lowest = min(counts.values())
    frozen = frozenset(rank.rank for rank in view.among(_unreported(view, members)) if rank.alive and rank.exit is None)
    waiters = frozenset(n for n in unexplained if counts[n] > lowest or (frozen and view.ranks[n].call in Call.WAITING))
    if waiters:
        group, highest = members[min(waiters)], max(counts[number] for number in waiters)
        missing = frozenset(number for number, count in counts.items() if count < highest)
        name = f"collective #{min(lowest + 1, highest)}{of_group(group)}"
        yield Wait(name, group, waiters, missing, frozen, confirmed=False)


def _in_transfers(view: View, members: Members, blocked: Collection[int]) -> Iterator[Wait]:
    """Yield the waits in sends and receives. An unconfirmed one counts only if the rank is in a call that waits."""
    for number, group in members.items():
        for transfer in group.transfers if number in blocked else ():
            if not transfer.confirmed and view.ranks[number].call not in Call.WAITING:
                continue
            name, peer = fmt.transfer(transfer) + of_group(group), frozenset([transfer.peer])
            wait = Wait(name, group, frozenset([number]), confirmed=transfer.confirmed)
            yield replace(wait, missing=peer) if transfer.peer in members else _with_unreported(view, wait, set(peer))
