"""The rule for waits that provably cannot end: groups created differently, mismatched collectives, and cycles."""

from collections import defaultdict
from collections.abc import Hashable, Mapping

from msgspec.structs import replace

from watchdog.core import fmt, mismatches
from watchdog.core.grouping import group_by
from watchdog.core.rules import causes
from watchdog.core.rules.advice import how_to_allow
from watchdog.core.rules.rank_notes import unfinished_exception
from watchdog.core.rules.suspects import minority, only_one
from watchdog.core.samples import Group, RankReport
from watchdog.core.states import JobStatus
from watchdog.core.verdicts import Budget, Decision, Finding, Kind, blame
from watchdog.core.view import View
from watchdog.core.wait_graph import Graph, quiet_s
from watchdog.core.waits import Wait, groups_of, identity, of_group, title

_MAX_NOTES = 4


def judge_deadlock(view: View, graph: Graph) -> Decision | None:
    """Detect ranks whose reports prove that their wait cannot end. That is a `desync` after the `deadlock` timeout.

    `find_deadlock` lists the proofs. With no culprit, the timeout is up to twice as long while others make progress.
    """
    if (found := find_deadlock(view, graph)) is None:
        return None
    waiters, finding = found
    used_s = quiet_s(view, waiters)
    # Ranks that have only just blocked have not reported their collectives yet, and may break the tie.
    if not finding.culprits:
        used_s = max(used_s / 2, view.gap_s)
    budget = Budget("deadlock", view.limits.deadlock, used_s)
    finding = replace(finding, advice=f"{finding.advice} {how_to_allow(budget, view)}")
    return Decision(JobStatus.DEADLOCKED, finding.headline, finding, budget)


def find_deadlock(view: View, graph: Graph) -> tuple[frozenset[int], Finding] | None:
    """Return the ranks that can never continue, and the finding that says why."""
    return _created_differently(view, graph) or _mismatch(view, graph) or _cycle(view, graph)


def _created_differently(view: View, graph: Graph) -> tuple[frozenset[int], Finding] | None:
    """Find ranks that wait for each other because they created different groups, or created them in another order.

    torch names a group by how many were created before it, so once a rank skips one, its names never match again.
    """
    for wait in graph.waits:
        absent = view.among(wait.unknown & graph.waiting)
        others = [r for r in absent if _can_never_join(r, wait, view, graph) or _blocks_on_creators(r, wait, graph)]
        if not others:
            continue
        members = view.among(graph.waiting)
        behind = _held_up_in_creation(view, graph)
        culprits = _minority_by_groups_created(view.among(graph.waiting - behind), wait.group.name)
        theirs = _named(others[0], wait.group.name)
        notes = [
            f"for {fmt.ranks(wait.waiters)}, {title(wait.group)} has {_members(view, wait.group)};"
            f" for rank {others[0].rank} "
            + (f"the group of that number has {_members(view, theirs)}" if theirs else "there is no such group"),
            graph.describe(view),
        ]
        advice = "Every rank must call new_group() for every group, in the same order, even if it is no member."
        finding = _desync(culprits, members, "ranks have created their process groups differently", notes, advice)
        return wait.waiters | {rank.rank for rank in others}, finding
    return None


def _held_up_in_creation(view: View, graph: Graph) -> set[int]:
    """Return the ranks that have created fewer groups than others only because they are stuck creating one.

    The ranks that are further ahead agree on that group's members, so the stuck ranks may have skipped nothing.
    """
    waiting = view.among(graph.waiting)
    most, by_group = max(map(_created, waiting)), defaultdict(list)
    for rank in waiting:
        for group in groups_of(rank):
            by_group[group.name].append(rank)
    held_up: set[int] = set()
    for wait in graph.waits:
        if not wait.group.creating or (created := _created(view.ranks[min(wait.waiters)])) >= most:
            continue
        name, members = wait.group.name, wait.group.members
        involved = [*by_group[name], *view.among(graph.waiting.intersection(members or graph.waiting))]
        if all(_named(rank, name) == Group(name, members) for rank in involved if _created(rank) > created):
            held_up |= wait.waiters
    return held_up


def _minority_by_groups_created(members: list[RankReport], name: str) -> list[RankReport]:
    """Return the minority by number of groups created, or in a tie those that created fewest.

    If all have created equally many, return the minority by the members of the group `name`.
    """
    counts = set(map(_created, members))
    if len(counts) == 1:
        return minority(members, lambda rank: _named(rank, name))
    return minority(members, _created) or [rank for rank in members if _created(rank) == min(counts)]


def _created(rank: RankReport) -> int:
    """Return how many process groups the rank has created."""
    return rank.snapshot.groups_created if rank.snapshot is not None else 0


def _named(rank: RankReport, name: str) -> Group | None:
    """Return the rank's group of this name, with only the fields that all ranks should agree on."""
    return next((Group(name, group.members) for group in groups_of(rank) if group.name == name), None)


def _can_never_join(rank: RankReport, wait: Wait, view: View, graph: Graph) -> bool:
    """Return whether the rank has given the name of this wait's group to another group."""
    group, waiters_created = wait.group, _created(view.ranks[min(wait.waiters)])
    if (own := _named(rank, group.name)) is not None:
        return identity(own) != identity(group)
    number = group.name.partition(":")[0]
    # The rank may have done its part and then destroyed the group. So nothing is proved while the job has a root to
    # wait for, or if the rank has created as many groups as the waiters.
    if graph.roots or not groups_of(rank) or any(other.name.partition(":")[0] == number for other in groups_of(rank)):
        return False
    is_creating = any(function == "new_group" for _, _, function in rank.stack)
    is_counted = number.isdecimal() and len(number) < 10  # Other names are hashes.
    return is_counted and _created(rank) != waiters_created and _created(rank) - is_creating > int(number) > 0


def _blocks_on_creators(rank: RankReport, creation: Wait, graph: Graph) -> bool:
    """Return whether the rank blocks in a collective that waits for ranks which are waiting for it in `creation`."""
    held_in = (wait for wait in graph.waits if rank.rank in wait.waiters and rank.rank in wait.issued)
    blocked_in = (wait for wait in held_in if wait.issued[rank.rank].blocking)
    return creation.group.creating and any(wait.missing & creation.waiters for wait in blocked_in)


def _members(view: View, group: Group) -> str:
    return fmt.ranks(group.members or range(view.world_size))


def _mismatch(view: View, graph: Graph) -> tuple[frozenset[int], Finding] | None:
    """Find a collective for which the members issued different operations, sizes or types."""
    for wait in graph.waits:
        if len(set((signatures := mismatches.signatures(wait.issued)).values())) > 1:
            return wait.waiters, _disagreement(view, wait, signatures)
    return None


def called_from_different_places(view: View, graph: Graph) -> Finding | None:
    """Return an unsure `desync` if all members wait in one collective, but called it from different places.

    That is legal, and proves nothing. So use it only to explain a stall whose timeout has run out.
    """
    for wait in graph.waits:
        places = {number: mismatches.call_site(call) for number, call in wait.issued.items()}
        known = all(call.site or call.in_backward for call in wait.issued.values())
        if known and not wait.awaited and len(set(places.values())) > 1:
            return replace(_disagreement(view, wait, places), sure=False)
    return None


def _disagreement(view: View, wait: Wait, traits: Mapping[int, Hashable]) -> Finding:
    """Return the `desync` for a collective whose members differ in `traits`.

    Blame the only rank that is handling an exception, or else the minority.
    """
    members = view.among(wait.issued)
    sides = group_by(sorted(traits), lambda number: traits[number])
    culprits = only_one(members, lambda rank: rank.in_flight) or minority(members, lambda rank: traits[rank.rank])
    guessed = [] if culprits else _left_the_loop(members, wait)
    notes = [mismatches.describe(numbers, wait.issued[numbers[0]]) for numbers in sorted(sides.values(), key=len)]
    operations = " against ".join(sorted({mismatches.operation(call) for call in wait.issued.values()}))
    problem = f"collective #{wait.issued[min(wait.waiters)].seq}{of_group(wait.group)} differs between ranks"
    advice = mismatches.advice(wait.issued, members)
    finding = _desync(culprits or guessed, members, f"{problem} ({operations})", notes[:_MAX_NOTES], advice)
    return causes.with_mismatch(replace(finding, sure=not guessed), members, [c.site for c in wait.issued.values()])


def _left_the_loop(members: list[RankReport], wait: Wait) -> list[RankReport]:
    """Return the only rank that is at a barrier while another is inside a step of DDP. This breaks a tie."""
    in_ddp = any(map(mismatches.is_in_ddp, wait.issued.values()))
    return only_one(members, lambda rank: in_ddp and "barrier" in wait.issued[rank.rank].operation)


def _cycle(view: View, graph: Graph) -> tuple[frozenset[int], Finding] | None:
    """Find collectives in different groups that each wait for a rank which is blocked in the next one."""
    waits = [wait for wait in graph.waits if wait.issued]
    blocked = [frozenset(n for n in wait.waiters if wait.issued[n].blocking) for wait in waits]
    held_in = {number: index for index, numbers in enumerate(blocked) for number in numbers}
    edges = {index: {held_in[n] for n in wait.missing if n in held_in} for index, wait in enumerate(waits)}
    # Repeatedly drop the waits that have no edge in or no edge out. That leaves the cycle, without the waits that only
    # lead into it.
    cycle = set(edges)
    while (kept := {i for i in cycle if edges[i] & cycle} & set().union(*(edges[i] for i in cycle))) != cycle:
        cycle = kept
    if not cycle:
        return None
    involved = frozenset().union(*(blocked[index] for index in cycle))
    members = view.among(involved)
    notes = [
        f"the cycle: {fmt.ranks(blocked[index])} in {wait.name} for {fmt.ranks(wait.missing & involved)},"
        f" in {fmt.stack(wait.issued[min(blocked[index])].site)}"
        for index, wait in enumerate(waits)
        if index in cycle
    ]
    culprits = minority(members, lambda rank: held_in[rank.rank])
    problem = "ranks wait for each other in a cycle across process groups"
    advice = "Use process groups in the same order on every rank."
    return involved, _desync(culprits, members, problem, notes[:_MAX_NOTES], advice)


def _desync(
    culprits: list[RankReport], members: list[RankReport], problem: str, notes: list[str], advice: str
) -> Finding:
    """Return a `desync` finding. If there are no culprits, all the members are suspects."""
    if len(culprits) == 1:
        problem = f"{fmt.who(culprits[0])} is out of step {fmt.at_step(culprits[0])}; {problem}"
    elif culprits:
        problem = f"{fmt.ranks(rank.rank for rank in culprits)} are out of step; {problem}"
    exceptions = [line for rank in members for line in unfinished_exception(rank)][:2]
    suspects = () if culprits else tuple(rank.rank for rank in members)
    finding = Finding(Kind.DESYNC, problem, blame(*culprits), suspects, notes=(*exceptions, *notes), advice=advice)
    return causes.with_mismatch(finding, members)
