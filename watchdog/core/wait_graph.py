"""The wait-for graph: which ranks wait, and which ranks the job waits for.

A short timeout needs positive evidence. So a rank waits only while its training thread stands still, and where the
waits explain nothing, the work of a rank that only probably waits counts in the job's favour.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

from watchdog.core import fmt
from watchdog.core.samples import Call, RankReport
from watchdog.core.view import View
from watchdog.core.waits import Wait, find_waits, groups_of, pending_in

ROOTED = ("broadcast", "reduce", "gather", "scatter", "_broadcast_oop", "_reduce_oop")  # Some ranks finish early.
_MAX_DESCRIBED = 3


@dataclass(frozen=True)
class Graph:
    waits: list[Wait]
    waiting: frozenset[int]
    blind: frozenset[int]  # Waiting for an unknown peer: in gloo's send or recv, or with no recorder.
    roots: frozenset[int]  # Awaited, and waiting for nobody. With no wait in sight, everybody.
    probable: frozenset[int] = frozenset()  # Waiters that might instead be at work in one long native call.
    may_work: frozenset[int] = frozenset()  # Those of them whose work counts, since no other rank explains the stall.
    stuck_gpus: dict[int, str] = field(default_factory=dict)  # Roots that have everything queued, and the evidence.

    @cached_property
    def missing(self) -> frozenset[int]:
        """Ranks that are seen not to have issued what another rank waits in."""
        return frozenset().union(*(wait.missing for wait in self.waits))

    def counts_work_of(self, number: int) -> bool:
        """Return whether that rank's work excuses the job. A waiter may spin, so of it only traffic counts."""
        if number in self.waiting:
            return number in self.may_work
        return number in self.roots or self._counts_all_work

    @cached_property
    def _counts_all_work(self) -> bool:
        """Only collectives are sure to show who holds a job up. A pipeline's stages may also wait on files.

        Where only ranks that have exited are awaited, the others may be saving before they exit too.
        """
        gone = frozenset().union(*(wait.gone for wait in self.waits))
        return self.roots <= self.stuck_gpus.keys() | gone or any(not wait.issued for wait in self.waits)

    def describe(self, view: View) -> str:
        """What the waiting ranks wait in, the waits for a root first."""
        places: list[tuple[frozenset[int], str]] = []
        told = set(self.roots)
        for wait in sorted(self.waits, key=lambda wait: (self.roots.isdisjoint(wait.awaited), -len(wait.waiters))):
            if len(places) < _MAX_DESCRIBED and (waiters := wait.waiters - told):
                places.append((waiters, wait.name))
                told |= waiters
        by_call: dict[str, set[int]] = defaultdict(set)
        for rank in view.among(self.blind):
            by_call[rank.stack[0][2] if rank.stack else "a collective"].add(rank.rank)
        places += [(frozenset(numbers), call) for call, numbers in sorted(by_call.items())[:_MAX_DESCRIBED]]
        return "; ".join(
            f"{fmt.ranks(numbers)} {'has' if len(numbers) == 1 else 'have'} waited"
            f" {fmt.duration(quiet_s(view, numbers))} in {name}"
            for numbers, name in places
        )


def quiet_s(view: View, numbers: frozenset[int]) -> float:
    return min(rank.quiet_s for rank in view.among(numbers))


def build_graph(view: View) -> Graph:
    blocked = {rank.rank for rank in view.ranks.values() if _is_blocked(view, rank)}
    waits = find_waits(view, blocked)
    seen = frozenset().union(*(wait.waiters for wait in waits))
    blind = frozenset(
        rank.rank for rank in view.live if rank.rank in blocked and rank.rank not in seen and _seems_to_wait(rank)
    )
    waiting = seen | blind | _waiting_with_the_gil(view, waits)
    confirmed = frozenset().union(*(wait.waiters for wait in waits if wait.confirmed))
    probable = frozenset(rank.rank for rank in view.among(waiting) if not _surely_waits(rank, rank.rank in confirmed))
    everybody = frozenset(range(view.world_size))
    awaited = frozenset().union(*(wait.awaited for wait in waits)) if waits and not blind else everybody
    roots = awaited - waiting
    if any(number not in view.ranks or view.ranks[number].exit is None for number in roots):
        return Graph(waits, waiting, blind, roots, probable)
    if stuck := _stuck_gpus(view, waits):
        return Graph(waits, waiting, blind, roots | stuck.keys(), probable, stuck_gpus=stuck)
    may_work = probable if roots else probable & awaited
    # A rank that waits for its GPU spins. One that sleeps has merely left something pending, such as an irecv.
    asleep = {
        rank.rank
        for rank in view.among(may_work & awaited)
        if rank.call == Call.OTHER and uses_nccl(rank) and not _works(view, rank)
    }
    if asleep:
        return Graph(waits, waiting - asleep, blind, roots | asleep, probable - asleep)
    return Graph(waits, waiting, blind, roots, probable, may_work)


def uses_nccl(rank: RankReport) -> bool:
    return any(group.on_gpu for group in groups_of(rank))


def _lately_s(view: View, rank: RankReport) -> float:
    """How far back a sign of life still describes a quiet rank."""
    return min(rank.quiet_s, view.limits.stall) / 2


def _works(view: View, rank: RankReport) -> bool:
    return rank.work_age_s < _lately_s(view, rank)


def _is_blocked(view: View, rank: RankReport) -> bool:
    """Return whether its training thread could be waiting. An older hook does not say, so then it could."""
    if rank.still_s is None or rank.error is not None:
        return True
    if rank.still_s < _lately_s(view, rank):
        return False
    return rank.call != Call.OTHER or uses_nccl(rank) or not _works(view, rank)  # gloo's waiters do not spin.


def _seems_to_wait(rank: RankReport) -> bool:
    if not rank.responsive or rank.stopped:
        return False
    if rank.snapshot is None or rank.snapshot.groups is None:
        return rank.waiting
    if rank.call == Call.SYNCHRONIZE:  # As behind a collective in a CUDA graph, which nothing records.
        return uses_nccl(rank) and rank.gpu_spins
    return rank.snapshot.communicating or (rank.call == Call.WAIT and bool(rank.snapshot.groups))


def _surely_waits(rank: RankReport, has_pending: bool) -> bool:
    if not rank.responsive and rank.error is None:
        return False
    if rank.still_s is None or rank.error is not None or rank.call == Call.COMMUNICATION:
        return True
    return has_pending and rank.call in Call.WAITING


def _waiting_with_the_gil(view: View, waits: list[Wait]) -> frozenset[int]:
    """Some calls wait for the GPU with the GIL held. Return the ranks whose last counts are a waiter's."""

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
    """Return the ranks whose GPU has not started, or not finished, a collective that every member has issued."""
    stuck: dict[int, str] = {}
    for wait in waits:
        if not wait.group.on_gpu or not wait.issued or wait.awaited:
            continue
        started = frozenset(number for number, each in wait.issued.items() if each.started) | wait.finished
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
    """Return whether its GPU is seen to have started nothing that is pending, and so is still at its own work."""
    groups = groups_of(rank)
    started = [collective.started for group in groups for collective in pending_in(group)]
    started += [transfer.started for group in groups for transfer in group.transfers]
    return bool(started) and all(each is False for each in started)


def _have(numbers: frozenset[int]) -> str:
    return f"{fmt.ranks(numbers)} {'has' if len(numbers) == 1 else 'have'}"
