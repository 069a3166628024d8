"""Which rank of which job each registered process claims to be, and which process wins a rank that several claim."""

from collections.abc import Mapping
from dataclasses import dataclass

from collectors.processes import Process
from watchdog.core.limits import MAX_WORLD_SIZE
from watchdog.core.processes import rank_assignment
from watchdog.core.processes.rank_assignment import Candidate
from watchdog.daemon.control.job_controller import JobController
from watchdog.daemon.job.job_key import JobKey, job_key
from watchdog.daemon.net.unix_messages import RankIdentity
from watchdog.daemon.ranks.rank import Host, Rank

_TOO_LARGE = f"this rank is not watched: its world size is over {MAX_WORLD_SIZE}; correct WORLD_SIZE"
Claim = tuple[JobKey, int]  # A job, and a rank number in it.


@dataclass
class Registration:
    """One registered process, and the rank that it claims or has been assigned."""

    rank: Rank
    identity: RankIdentity | None = None  # The hook's identity when `claim` was last worked out.
    claim: Claim | None = None
    job: JobController | None = None  # Set while the process is assigned the rank that it claims.
    had_beaten: bool = False  # The process had sent a beat when `claim` was last worked out.
    was_launcher: bool = False  # The process stopped being a rank because it started one.
    was_worker: bool = False  # The process was once refused its rank because an ancestor claimed that rank.


class Claims:
    """The claims of the node's registered processes. A child inherits RANK, so several may claim one rank."""

    def __init__(self, entries: Mapping[Process, Registration], host: Host) -> None:
        self._entries, self._host = entries, host
        self._claimants: dict[Claim | None, dict[Process, Registration]] = {}

    def drop(self, entry: Registration) -> None:
        self.unassign(entry)
        self._set(entry, None)

    def unassign_launchers(self, rank: Rank) -> None:
        """Take their ranks from those ancestors of this rank that have only launched it."""
        for ancestor in self._registered_ancestors(rank):
            if rank_assignment.is_only_a_launcher(_candidate(ancestor)):
                self.unassign(ancestor)
                ancestor.was_launcher = True

    def _set(self, entry: Registration, claim: Claim | None) -> None:
        if entry.claim is not None:
            del self._claimants[entry.claim][entry.rank.process]
            if not self._claimants[entry.claim]:
                del self._claimants[entry.claim]
        entry.claim = claim
        if claim is not None:
            self._claimants.setdefault(claim, {})[entry.rank.process] = entry

    def unassign(self, entry: Registration) -> None:
        if entry.job is not None:
            entry.job.withdraw(entry.rank)
            self._host.rank_processes.discard(entry.rank.process)
            entry.job = None

    def _registered_ancestors(self, rank: Rank) -> list[Registration]:
        return [self._entries[process] for process in rank.ancestors if process in self._entries]

    def update(self, entry: Registration) -> None:
        """Work out which rank of which job a process claims, from its identity and its ancestors."""
        rank, identity = entry.rank, entry.rank.hook.identity
        ancestors = [ancestor for ancestor in self._registered_ancestors(rank) if ancestor.rank.uid == rank.uid]
        if identity.world_size > MAX_WORLD_SIZE:
            rank.hook.warn_once(_TOO_LARGE)
            claim = None
        elif ancestors and rank_assignment.works_for(_candidate(entry), _candidate(ancestors[0])):
            claim = ancestors[0].claim
        else:
            claim = (job_key(identity, rank.process, rank.uid), (identity.rank or 0) % identity.world_size)
        is_alone = claim is not None and claim[0].world_size == 1
        other_ranks = (ancestor.rank for ancestor in ancestors if ancestor.claim != claim)
        trainers = (other.process for other in other_ranks if other.timers.heartbeat.beats)
        rank.parent = next(trainers, None) if is_alone else None
        entry.identity, entry.had_beaten = identity, bool(rank.timers.heartbeat.beats)
        if claim != entry.claim:
            self.unassign(entry)
            self._set(entry, claim)
            entry.was_worker &= bool(ancestors) and claim == ancestors[0].claim
        elif entry.job is not None:
            entry.job.update_settings()

    def wins(self, entry: Registration) -> bool:
        """Return whether this process gets its rank, which its ancestors and descendants may claim too.

        Unassign any of those that it displaces.
        """
        rivals = [other for other in self._claimants[entry.claim].values() if other is not entry]
        has_live_ancestor = any(ancestor.rank.alive for ancestor in self._registered_ancestors(entry.rank))
        choice = rank_assignment.choose(_candidate(entry), map(_candidate, rivals), has_live_ancestor)
        entry.was_worker |= choice.is_worker
        for other in [rival for rival in rivals if rival.rank.process in choice.displaces]:
            self.unassign(other)
        return choice.is_rank

    def find_parents(self, entries: list[Registration], now: float) -> None:
        """Mark the ranks that have started another job's ranks, since they may idle while those run."""
        live = [entry for entry in entries if entry.rank.alive]
        jobs = {entry.rank.process: entry.job for entry in live if entry.job is not None}
        children = [entry for entry in live if not jobs.keys().isdisjoint(entry.rank.ancestors)]
        awaited = ((child.rank.ancestors, child.job) for child in children if _is_awaited(child, now))
        found = rank_assignment.parents(jobs, awaited)
        for process in jobs:
            self._entries[process].rank.timers.set_parent(process in found, now)


def _is_awaited(child: Registration, now: float) -> bool:
    """Return whether this child gives the ranks that started it a reason to be idle."""
    rank = child.rank
    is_alone = child.claim is not None and child.claim[0].world_size == 1
    may_be_a_trial = is_alone and not rank.timers.heartbeat.phase_changes
    report = rank.timers.report(0, now)
    return rank_assignment.keeps_its_parent_waiting(report, child.job is not None, may_be_a_trial, rank.limits)


def _candidate(entry: Registration) -> Candidate:
    rank = entry.rank
    return Candidate(
        rank.process,
        tuple(rank.ancestors),
        rank.hook.identity.world_size,
        has_beaten=bool(rank.timers.heartbeat.beats),
        alive=rank.alive,
        is_rank=entry.job is not None,
        was_launcher=entry.was_launcher,
        was_worker=entry.was_worker,
    )
