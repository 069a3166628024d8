"""The wait-for graph: which ranks wait, and which ranks the job waits for.

A short timeout needs positive evidence. So a rank counts as waiting only while its training thread runs no Python. And
if no other rank explains the stall, the work of a rank that only probably waits keeps the job alive.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

from watchdog.core import fmt
from watchdog.core.samples import Call, RankReport
from watchdog.core.view import View
from watchdog.core.waits import Wait, find_waits, groups_of, pending_in

# Collectives with one source or one destination, which some members can finish before the others.
ROOTED = ("broadcast", "reduce", "gather", "scatter", "_broadcast_oop", "_reduce_oop")
_MAX_DESCRIBED = 3  # How many waits a message lists.


@dataclass(frozen=True)
class Graph:
    """Which ranks wait, and which ranks they wait for. Every set holds rank numbers."""

    waits: list[Wait]
    waiting: frozenset[int]  # All ranks that wait, surely or probably.
    blind: frozenset[int]  # Ranks that wait for an unknown rank: in gloo's send or recv, or with no Flight Recorder.
    # Ranks that are waited for, and wait for nobody. If some rank is `blind`, or no wait is visible, all ranks that
    # do not wait.
    roots: frozenset[int]
    probable: frozenset[int] = frozenset()  # Waiters that might instead be working in one long native call.
    # Probable waiters whose work counts, because no other rank explains the stall.
    may_work: frozenset[int] = frozenset()
    # Roots that have issued everything but whose GPU is behind, each with the evidence as text.
    stuck_gpus: dict[int, str] = field(default_factory=dict)

    @cached_property
    def missing(self) -> frozenset[int]:
        """The ranks that are known not to have issued an operation that another rank waits in."""
        return frozenset().union(*(wait.missing for wait in self.waits))

    def counts_work_of(self, number: int) -> bool:
        """Return whether this rank's work keeps the job alive. A waiter's usually does not, since it may just spin."""
        if number in self.waiting:
            return number in self.may_work
        return number in self.roots or self._counts_all_work

    @cached_property
    def _counts_all_work(self) -> bool:
        """Whether work by any rank that does not wait keeps the job alive. Usually only work by a root does.

        This is true in two cases:
        - Some wait is not in a collective. That suggests a pipeline, whose stages may also wait for each other in ways
          that we cannot see, such as through files.
        - Every root has a stuck GPU or has exited. After an exit, the others may be saving a checkpoint.
        """
        gone = frozenset().union(*(wait.gone for wait in self.waits))
        return self.roots <= self.stuck_gpus.keys() | gone or any(not wait.issued for wait in self.waits)

    def describe(self, view: View) -> str:
        """Return a line that says what the waiting ranks wait in. Waits for a root come first."""
        places: list[tuple[frozenset[int], str]] = []
        described = set(self.roots)
        for wait in sorted(self.waits, key=lambda wait: (self.roots.isdisjoint(wait.awaited), -len(wait.waiters))):
            if len(places) < _MAX_DESCRIBED and (waiters := wait.waiters - described):
                places.append((waiters, wait.name))
                described |= waiters
        by_call: dict[str, set[int]] = defaultdict(set)
        for rank in view.among(self.blind):
            by_call[rank.stack[0][2] if rank.stack else "a collective"].add(rank.rank)
        places += [(frozenset(numbers), call) for call, numbers in sorted(by_call.items())[:_MAX_DESCRIBED]]
        parts = (f"{_have(ranks)} waited {fmt.duration(quiet_s(view, ranks))} in {name}" for ranks, name in places)
        return "; ".join(parts)


def quiet_s(view: View, numbers: frozenset[int]) -> float:
    """Return the time since any of these ranks made progress."""
    return min(rank.quiet_s for rank in view.among(numbers))


def build_graph(view: View) -> Graph:
    """Return the job's wait-for graph."""
    blocked = {rank.rank for rank in view.ranks.values() if _is_blocked(view, rank)}
    waits = find_waits(view, blocked)
    seen = frozenset().union(*(wait.waiters for wait in waits))
    unexplained = blocked - seen
    blind = frozenset(rank.rank for rank in view.live if rank.rank in unexplained and _seems_to_wait(rank))
    waiting = seen | blind | _waiting_with_the_gil(view, waits)
    confirmed = frozenset().union(*(wait.waiters for wait in waits if wait.confirmed))
    probable = frozenset(rank.rank for rank in view.among(waiting) if not _surely_waits(rank, rank.rank in confirmed))
    everybody = frozenset(range(view.world_size))
    awaited = frozenset().union(*(wait.awaited for wait in waits)) if waits and not blind else everybody
    roots = awaited - waiting
    if any(number not in view.ranks or view.ranks[number].exit is None for number in roots):
        return Graph(waits, waiting, blind, roots, probable)
    # There is no root, or every root has exited. So look among the waiters for the rank that holds the job up.
    if stuck := _stuck_gpus(view, waits):
        return Graph(waits, waiting, blind, roots | stuck.keys(), probable, stuck_gpus=stuck)
    may_work = probable if roots else probable & awaited
    # A rank that waits for its GPU spins. A rank that sleeps has only left something pending, such as an irecv, so it
    # is a root.
    asleep = {
        rank.rank
        for rank in view.among(may_work & awaited)
        if rank.call == Call.OTHER and uses_nccl(rank) and not _has_worked_recently(view, rank)
    }
    if asleep:
        return Graph(waits, waiting - asleep, blind, roots | asleep, probable - asleep)
    return Graph(waits, waiting, blind, roots, probable, may_work)


def uses_nccl(rank: RankReport) -> bool:
    return any(group.on_gpu for group in groups_of(rank))


def _recent_s(view: View, rank: RankReport) -> float:
    """Return how recently a quiet rank must have worked or run Python to count as still doing so."""
    return min(rank.quiet_s, view.limits.stall) / 2


def _has_worked_recently(view: View, rank: RankReport) -> bool:
    return rank.work_age_s < _recent_s(view, rank)


def _is_blocked(view: View, rank: RankReport) -> bool:
    """Return whether the rank's training thread could be waiting. Assume so if the hook reports no `still_s`."""
    if rank.still_s is None or rank.error is not None:
        return True
    if rank.still_s < _recent_s(view, rank):
        return False
    # gloo's waiters do not spin, so on gloo a rank that works outside a known call is not waiting.
    return rank.call != Call.OTHER or uses_nccl(rank) or not _has_worked_recently(view, rank)


def _seems_to_wait(rank: RankReport) -> bool:
    """Return whether the rank seems to wait for other ranks, although it has no visible pending operation."""
    if not rank.responsive or rank.stopped:
        return False
    if rank.snapshot is None or rank.snapshot.groups is None:
        return rank.waiting
    if rank.call == Call.SYNCHRONIZE:  # It may wait for a collective in a CUDA graph, which is not recorded.
        return uses_nccl(rank) and rank.gpu_spins
    return rank.snapshot.communicating or (rank.call == Call.WAIT and bool(rank.snapshot.groups))


def _surely_waits(rank: RankReport, has_pending: bool) -> bool:
    """Return whether a waiter is known to wait, and so cannot be working in one long native call."""
    if not rank.responsive and rank.error is None:
        return False
    if rank.still_s is None or rank.error is not None or rank.call == Call.COMMUNICATION:
        return True
    return has_pending and rank.call in Call.WAITING


def _waiting_with_the_gil(view: View, waits: list[Wait]) -> frozenset[int]:
    """Return the unresponsive ranks that seem to wait, because their last counts match those of a waiter.

    Some calls wait for the GPU with the GIL held, and the hook cannot report the rank's groups then.
    """

    def counts(numbers: frozenset[int]) -> set[int]:
        return {rank.counters.enqueued for rank in view.among(numbers) if rank.counters is not None}

    found: set[int] = set()
    for wait in waits:
        if wait.group.on_gpu and wait.missing and wait.unknown:
            ahead = counts(wait.waiters) - counts(wait.missing)
            silent = (rank for rank in view.among(wait.unknown) if not rank.responsive and not rank.stopped)
            found |= {r.rank for r in silent if r.counters and r.counters.pending and r.counters.enqueued in ahead}
    return frozenset(found)


def _stuck_gpus(view: View, waits: list[Wait]) -> dict[int, str]:
    """Return the ranks whose GPU is behind the others in a collective that all have issued, with the evidence."""
    stuck: dict[int, str] = {}
    for wait in waits:
        if not wait.group.on_gpu or not wait.issued or wait.awaited:
            continue
        started = frozenset(number for number, call in wait.issued.items() if call.started) | wait.finished
        is_rooted = wait.issued[min(wait.waiters)].operation in ROOTED
        not_started = f"has not started {wait.name}, although {_have(started)}"
        not_finished = f"has not finished {wait.name}, although {_have(wait.finished)}"
        for number in wait.waiters if started else ():
            if wait.issued[number].started is False:
                if runs_no_collective(view.ranks[number]):
                    stuck[number] = not_started
            elif wait.finished and not is_rooted:
                stuck.setdefault(number, not_finished)
    return stuck


def runs_no_collective(rank: RankReport) -> bool:
    """Return whether the rank's GPU is known to have started no pending operation, and so runs its own kernels."""
    groups = groups_of(rank)
    started = [collective.started for group in groups for collective in pending_in(group)]
    started += [transfer.started for group in groups for transfer in group.transfers]
    return bool(started) and all(has_started is False for has_started in started)


def _have(numbers: frozenset[int]) -> str:
    """Return text such as "rank 1 has" or "ranks 1-2 have"."""
    return f"{fmt.ranks(numbers)} {'has' if len(numbers) == 1 else 'have'}"
