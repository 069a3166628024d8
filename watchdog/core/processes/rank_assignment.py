"""Which of several related processes is a rank. Children inherit RANK, so the variables alone cannot decide."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from watchdog.core.limits import Limits
from watchdog.core.samples import RankReport

P = TypeVar("P")


@dataclass(frozen=True)
class Candidate:
    """A process whose hook has registered."""

    process: Hashable
    ancestors: tuple[Hashable, ...] = ()  # The parent first.
    world_size: int = 1
    has_beaten: bool = False
    alive: bool = True
    is_rank: bool = False
    was_launcher: bool = False  # The process lost its rank because it started another rank.
    was_worker: bool = False  # The process was once refused a rank because an ancestor claimed that rank.


@dataclass(frozen=True)
class Choice:
    """Whether a process is assigned to the rank that it claims."""

    is_rank: bool
    is_worker: bool = False  # The process is a worker, such as a data loader's: an ancestor keeps the rank.
    displaces: tuple[Hashable, ...] = ()  # Relatives that are no longer the rank.


def works_for(child: Candidate, ancestor: Candidate) -> bool:
    """Return whether `child` should claim the rank of `ancestor`, its nearest watched one, and not a rank of its own.

    If the ancestor is its job's only rank and the child has beaten, the child is a separate job, such as a trial.
    """
    return child.world_size == 1 and not (ancestor.world_size == 1 and child.has_beaten)


def is_only_a_launcher(process: Candidate) -> bool:
    """Return whether a process that has started a rank is only a launcher, and so loses its own rank."""
    return process.world_size == 1 and not process.has_beaten


def choose(process: Candidate, rivals: Iterable[Candidate], has_live_ancestor: bool) -> Choice:
    """Decide if a process gets a rank that `rivals` also claim. An ancestor wins, unless only the descendant beats."""
    if process.was_launcher and is_only_a_launcher(process):
        return Choice(False)
    displaced = []
    for rival in rivals:
        if rival.process in process.ancestors:
            if rival.has_beaten or not process.has_beaten or not rival.alive:
                return Choice(False, is_worker=True)
            displaced.append(rival.process)
        elif process.process in rival.ancestors and rival.is_rank:
            if rival.has_beaten and not process.has_beaten:
                return Choice(False)
            displaced.append(rival.process)
    if process.was_worker and not has_live_ancestor:
        return Choice(False)  # A data loader's worker does not become the rank when it is orphaned.
    return Choice(True, displaces=tuple(displaced))


def keeps_its_parent_waiting(child: RankReport, is_rank: bool, may_be_a_trial: bool, limits: Limits) -> bool:
    """Return whether the ranks that started a live child may be idle because they are waiting for it.

    A child that is not a rank counts only while it is in a phase, or may be a trial that has only called `init()`.
    """
    if is_rank:
        is_active = min(child.idle_s, child.outside_age_s) < limits.stall / 2 and child.quiet_s < limits.busy
        return is_active or not child.between_tasks
    if child.phase is not None:
        return child.quiet_s < child.phase.timeout_s(limits.busy)
    is_starting = may_be_a_trial and not (child.beats or child.finished or child.between_tasks)
    return is_starting and child.quiet_s < limits.startup


def parents(jobs: Mapping[P, object], children: Iterable[tuple[Sequence[P], object]]) -> set[P]:
    """Return the ranks that have a descendant outside their own job.

    `jobs` maps each rank to its job, and `children` has each descendant's ancestors and job. Descendants in the same
    job do not count: under Lightning, rank 0 starts the other ranks, and trains as they do.
    """
    return {ancestor for ancestors, job in children for ancestor in ancestors if jobs.get(ancestor, job) != job}


def is_pool_idle(others: Iterable[RankReport], non_ranks_idle_s: float, limits: Limits) -> bool:
    """Return whether all the rest of a worker's pool is idle: its other ranks, and its processes that are not ranks."""
    least_s = limits.stall / 2  # Half, so that the answer is known before the worker's `stall` timeout has passed.
    return non_ranks_idle_s >= least_s and all(
        rank.may_idle and min(rank.idle_s, rank.outside_age_s) >= least_s and not (rank.phase or rank.debugger)
        for rank in others
        if rank.alive
    )
