"""Which of several related processes is a rank. Children inherit RANK, so the variables alone do not say."""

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
    was_launcher: bool = False  # It has given way to a rank that it started.
    was_helper: bool = False  # It has been refused in favour of an ancestor.


@dataclass(frozen=True)
class Choice:
    is_rank: bool
    is_helper: bool = False
    displaces: tuple[Hashable, ...] = ()  # Relatives that are no longer the rank.


def works_for(child: Candidate, ancestor: Candidate) -> bool:
    """Return whether a process claims its nearest watched ancestor's rank, and not one of its own.

    Once the child of a job's only rank beats, it is a job of its own, such as a trial of a sweep.
    """
    return child.world_size == 1 and not (ancestor.world_size == 1 and child.has_beaten)


def is_only_a_launcher(process: Candidate) -> bool:
    """Return whether a process that has started a rank stops being one itself."""
    return process.world_size == 1 and not process.has_beaten


def choose(process: Candidate, rivals: Iterable[Candidate], has_live_ancestor: bool) -> Choice:
    """Decide whether a process gets the rank that `rivals` claim too. Among relatives, the eldest that beats does."""
    if process.was_launcher and is_only_a_launcher(process):
        return Choice(False)
    displaced = []
    for rival in rivals:
        if rival.process in process.ancestors:
            if rival.has_beaten or not process.has_beaten or not rival.alive:
                return Choice(False, is_helper=True)
            displaced.append(rival.process)
        elif process.process in rival.ancestors and rival.is_rank:
            if rival.has_beaten and not process.has_beaten:
                return Choice(False)
            displaced.append(rival.process)
    if process.was_helper and not has_live_ancestor:
        return Choice(False)  # An orphaned loader worker is no rank.
    return Choice(True, displaces=tuple(displaced))


def keeps_its_parent_waiting(child: RankReport, is_rank: bool, may_be_a_trial: bool, limits: Limits) -> bool:
    """Return whether a live child excuses the idling of the ranks that started it.

    A child that is no rank does so only in a phase, or as a trial that has called nothing but `init()`.
    """
    if is_rank:
        is_active = min(child.idle_s, child.outside_age_s) < limits.stall / 2 and child.quiet_s < limits.busy
        return is_active or not child.between_tasks
    if child.phase is not None:
        return child.quiet_s < (child.phase.budget_s or limits.busy)
    is_starting = may_be_a_trial and not (child.beats or child.finished or child.between_tasks)
    return is_starting and child.quiet_s < limits.startup


def parents(jobs: Mapping[P, object], children: Iterable[tuple[Sequence[P], object]]) -> set[P]:
    """Return the ranks that have a child outside their job, given each rank's job and each child's ancestors and job.

    Under Lightning, rank 0 starts the other ranks of its own job, and is a rank like them.
    """
    return {elder for ancestors, job in children for elder in ancestors if jobs.get(elder, job) != job}


def is_pool_idle(others: Iterable[RankReport], unwatched_idle_s: float, limits: Limits) -> bool:
    """Return whether a pool has no task left but those that hang, given its other ranks and its other processes."""
    least_s = limits.stall / 2  # So that it is known by the time that the worker's own `stall` has passed.
    return unwatched_idle_s >= least_s and all(
        rank.may_idle and min(rank.idle_s, rank.outside_age_s) >= least_s and not (rank.phase or rank.debugger)
        for rank in others
        if rank.alive
    )
