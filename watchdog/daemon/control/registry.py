"""Every process that has registered on this node, and which of them holds which rank of which job."""

import errno
import logging
import math
import os
import random
import time
from dataclasses import dataclass

from collectors import heartbeats, processes
from collectors.processes import Process
from watchdog.common.shm_layout import PROTOCOL
from watchdog.core.fmt import printable
from watchdog.core.limits import MAX_WORLD_SIZE
from watchdog.core.mesh.attempts import Assignment
from watchdog.core.mesh.gossip import JobGossip
from watchdog.core.mesh.job_state import JobState
from watchdog.core.processes import rank_assignment
from watchdog.core.processes.rank_assignment import Candidate
from watchdog.daemon.base.setup_problems import SetupProblems
from watchdog.daemon.config.settings import Settings, job_settings, wants_ras
from watchdog.daemon.control.discovery import Discovery
from watchdog.daemon.control.job_controller import JobController
from watchdog.daemon.control.pools import Pools
from watchdog.daemon.hardware.monitor import HardwareMonitor
from watchdog.daemon.incidents.recorder import Recorder
from watchdog.daemon.job.job_key import JobKey, job_key, job_name
from watchdog.daemon.net.mesh_transport import MeshTransport
from watchdog.daemon.net.unix_messages import Hello, Identity
from watchdog.daemon.net.unix_server import Connection
from watchdog.daemon.ranks.events import RankEvents
from watchdog.daemon.ranks.rank import Host, Rank

log = logging.getLogger(__name__)
MAX_RANKS_PER_USER = 4096  # The dead count too, until their job is forgotten.
_NO_MEMORY = "this rank is not watched yet: its shared memory did not arrive; raise the daemon's limit on open files"
_FAILED_READ = "no job is ended for that, and a new rank waits to be watched. Check the daemon's limits and /proc"
_CANCELLED_FOR_S = 600  # A job that runs on for longer has taken the signal for something else.


@dataclass
class Registration:
    rank: Rank
    identity: Identity | None = None  # As last acted on.
    claim: tuple[JobKey, int] | None = None
    job: JobController | None = None
    had_beaten: bool = False  # When its claim was last worked out.
    was_launcher: bool = False
    was_helper: bool = False


class Registry:
    def __init__(
        self,
        settings: Settings,
        mesh: MeshTransport,
        recorder: Recorder,
        discovery: Discovery,
        hardware: HardwareMonitor,
        problems: SetupProblems,
    ) -> None:
        self.jobs: dict[JobKey, JobController] = {}
        self._settings, self._mesh, self._recorder, self._discovery = settings, mesh, recorder, discovery
        self.host = host = Host(settings.node, hardware, RankEvents(self._handle_event))
        self._problems = problems
        self.internal_errors = 0
        self.failing_since: dict[JobController, float] = {}  # The jobs whose every tick has raised, since that time.
        self._cancelled_until = -math.inf
        self._entries: dict[Process, Registration] = {}
        self._pools = Pools(host)
        # A sidecar is a rank's descendant if that rank adopts orphans.
        host.rank_processes.update(filter(None, [processes.find(os.getpid())]))

    @property
    def has_processes(self) -> bool:
        return any(entry.rank.alive for entry in self._entries.values())

    def register(self, connection: Connection, hello: Hello) -> None:
        fds = connection.take_fds()
        try:
            if problem := _problem(connection, hello) or self._crowding(connection):
                connection.send(type="notice", text=f"this rank is not watched: {problem}")
                connection.on_line = lambda line: None
            elif len(fds) != 3 or not all(heartbeats.is_memory_file(fd) for fd in fds[:2]):
                connection.send(type="notice", text=_NO_MEMORY)
                connection.close()  # The hook tries again.
            else:
                self._changed(self._admit(connection, hello, fds))
        except ProcessLookupError:
            connection.close()
        except OSError as error:
            self._note_failed_read(error)
            connection.close()
        finally:
            for fd in fds:
                os.close(fd)

    def _admit(self, connection: Connection, hello: Hello, fds: list[int]) -> Registration:
        """The descriptors that the rank keeps are taken out of `fds`."""
        process = _sender(connection, hello, fds[0])
        if (entry := self._entries.get(process)) is not None and entry.rank.alive and entry.rank.hook.owns(fds[0]):
            entry.rank.hook.identity = hello.identity
            if entry.rank.hook.stderr_fd is None:
                entry.rank.hook.stderr_fd = fds.pop()
        else:
            entry = self._add(Rank(process, connection.uid, hello, fds, self.host, connection.open_pidfd))
            fds.clear()
        entry.rank.hook.attach(connection)
        entry.rank.sample(time.monotonic())
        return entry

    def _add(self, rank: Rank) -> Registration:
        if (earlier := self._entries.get(rank.process)) is not None:
            self._forget(earlier)
        entry = self._entries[rank.process] = Registration(rank)
        return entry

    def adopt(self, rank: Rank) -> JobController | None:
        """Watch a rank that an earlier run of the daemon knew, and return its job."""
        self._changed(entry := self._add(rank))
        return entry.job

    def _note_failed_read(self, error: OSError) -> None:
        self._problems.note("ranks", f"cannot read a rank's process: {error.strerror}; {_FAILED_READ}")

    def _crowding(self, connection: Connection) -> str | None:
        ranks = (entry.rank for entry in self._entries.values())
        others = sum(rank.uid == connection.uid and rank.process.pid != connection.pid for rank in ranks)
        return f"its user has {MAX_RANKS_PER_USER} others on this node" if others >= MAX_RANKS_PER_USER else None

    def _handle_event(self, process: Process) -> None:
        """Apply a rank's crash, abort, new identity or exit, and let its job react at once."""
        if (entry := self._entries.get(process)) is not None:
            entry.rank.catch_up()
            self._changed(entry)

    def _changed(self, entry: Registration) -> None:
        try:
            self._place(entry)
        except OSError as error:  # The next tick tries again.
            self._note_failed_read(error)
        if entry.job is not None:
            self._tick_job(entry.job)

    def note_cancelled(self) -> None:
        """The sidecar was signalled to end, so whatever becomes of its jobs now is nobody's fault."""
        self._cancelled_until = time.monotonic() + _CANCELLED_FOR_S
        self.tick()

    def tick(self) -> None:
        self.host.events.drain()
        now = time.monotonic()
        self.host.processes.expire()
        self.host.sockets.expire()
        for entry in list(self._entries.values()):
            try:
                self._tend(entry, now)
            except OSError as error:
                self._note_failed_read(error)
            except Exception:  # One process must not take the others' watchdog with it.
                self.internal_errors += 1
                log.exception("internal error; pid %d is no longer watched", entry.rank.process.pid)
                self._forget(entry)
        self._find_parents(now)
        self._pools.tick(self.jobs.values(), now)
        for key, job in list(self.jobs.items()):
            job.gossip.note_cancelled(now < self._cancelled_until, now)
            self._tick_job(job)
            if over := job.is_over(now):
                del self.jobs[key]
                self.failing_since.pop(job, None)
                job.leave()
            for rank in list(job.ranks.values()) if over else job.release():
                if (released := self._entries.get(rank.process)) is not None and released.rank is rank:
                    self._forget(released)

    def _tick_job(self, job: JobController) -> None:
        try:
            job.tick()
        except Exception:  # One job must not take the others' watchdog with it.
            self.internal_errors += 1
            if job not in self.failing_since:
                log.exception("internal error in job %s", job.name)
            self.failing_since.setdefault(job, time.monotonic())
            self._problems.note(job, f"job {job.name} is not judged: an internal error repeats; see the log")
        else:
            if self.failing_since.pop(job, None) is not None:
                self._problems.clear(job)

    def _find_parents(self, now: float) -> None:
        live = [entry for entry in self._entries.values() if entry.rank.alive]
        jobs = {entry.rank.process: entry.job for entry in live if entry.job is not None}
        children = [entry for entry in live if not jobs.keys().isdisjoint(entry.rank.ancestors)]
        found = rank_assignment.parents(jobs, ((e.rank.ancestors, e.job) for e in children if _is_awaited(e, now)))
        for process in jobs:
            self._entries[process].rank.timers.note_parent(process in found, now)

    def _tend(self, entry: Registration, now: float) -> None:
        if entry.job is None:
            entry.rank.sample(now)
        if entry.job is None or entry.identity != entry.rank.hook.identity:
            self._place(entry)
        if entry.rank.has_lost_its_hook() or (entry.job is None and not entry.rank.alive):
            self._forget(entry)

    def _forget(self, entry: Registration) -> None:
        self._unseat(entry)
        self._entries.pop(entry.rank.process, None)
        entry.rank.close()

    def _unseat(self, entry: Registration) -> None:
        if entry.job is not None:
            entry.job.withdraw(entry.rank)
            self.host.rank_processes.discard(entry.rank.process)
            entry.job = None

    def _elders(self, rank: Rank) -> list[Registration]:
        return [self._entries[each] for each in rank.ancestors if each in self._entries]

    def _place(self, entry: Registration) -> None:
        rank = entry.rank
        has_begun_to_beat = entry.job is None and not entry.had_beaten and rank.timers.heartbeat.beats
        if (entry.identity != rank.hook.identity or has_begun_to_beat) and not (
            entry.job and rank.assignment.condemned
        ):
            self._identify(entry)
        if entry.job is None and entry.claim is not None and self._deserves_seat(entry):
            key, slot = entry.claim
            job = self.jobs.get(key) or self._new_job(key, rank)
            rank.assignment = Assignment(slot, rank.assignment.started_at)
            if job.assign(rank):
                entry.job = job
                self.host.rank_processes.add(rank.process)
                for elder in self._elders(rank):
                    if rank_assignment.is_only_a_launcher(_candidate(elder)):
                        self._unseat(elder)
                        elder.was_launcher = True
            else:
                rank.hook.warn_once(
                    f"not watched while another process is rank {slot} of job {job.name};"
                    " give each run its own MESHDOG_JOB"
                )

    def configure(self, settings: Settings) -> None:
        self._settings = settings
        for entry in self._entries.values():
            self._apply_settings(entry.rank)
        for job in self.jobs.values():
            job.update_settings()

    def _apply_settings(self, rank: Rank) -> None:
        rank.limits, rank.observe, warnings = job_settings(self._settings, rank.hook.identity.settings)
        rank.wants_ras = wants_ras(self._settings, rank.hook.identity.settings)
        for warning in warnings:
            rank.hook.warn_once(warning)

    def _identify(self, entry: Registration) -> None:
        rank, identity = entry.rank, entry.rank.hook.identity
        self._apply_settings(rank)
        elders = [elder for elder in self._elders(rank) if elder.rank.uid == rank.uid]
        if identity.world_size > MAX_WORLD_SIZE:
            rank.hook.warn_once(
                f"this rank is not watched: its world size is over {MAX_WORLD_SIZE}; correct WORLD_SIZE"
            )
            claim = None
        elif elders and rank_assignment.works_for(_candidate(entry), _candidate(elders[0])):
            claim = elders[0].claim
        else:
            claim = (job_key(identity, rank.process, rank.uid), (identity.rank or 0) % identity.world_size)
        is_alone = claim is not None and claim[0].world_size == 1
        trainers = (
            elder.rank.process for elder in elders if elder.rank.timers.heartbeat.beats and elder.claim != claim
        )
        rank.parent = next(trainers, None) if is_alone else None
        entry.identity, entry.had_beaten = identity, bool(rank.timers.heartbeat.beats)
        if claim != entry.claim:
            self._unseat(entry)
            entry.claim = claim
            entry.was_helper &= bool(elders) and claim == elders[0].claim
        elif entry.job is not None:
            entry.job.update_settings()

    def _deserves_seat(self, entry: Registration) -> bool:
        rivals = (other for other in self._entries.values() if other is not entry and other.claim == entry.claim)
        has_live_ancestor = any(elder.rank.alive for elder in self._elders(entry.rank))
        choice = rank_assignment.choose(_candidate(entry), map(_candidate, rivals), has_live_ancestor)
        entry.was_helper |= choice.is_helper
        for other in [each for process, each in self._entries.items() if process in choice.displaces]:
            self._unseat(other)
        return choice.is_rank

    def _new_job(self, key: JobKey, rank: Rank) -> JobController:
        state = JobState(key.world_size, self.host.node, random.SystemRandom())
        name, identity = job_name(rank.hook.identity, rank.process), rank.hook.identity
        job = JobController(
            key, name, JobGossip(key.label, state, time.monotonic()), self.host, self._mesh, self._recorder
        )
        job.limits, job.scheduler_job = rank.limits, printable(identity.scheduler_job or identity.scheduler, 200)
        self._discovery.introduce(job, identity.peers)
        self.jobs[key] = job
        log.info("watching job %s of uid %d, with world size %d", name, key.uid, key.world_size)
        return job


def _is_awaited(child: Registration, now: float) -> bool:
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
        was_helper=entry.was_helper,
    )


def _problem(connection: Connection, hello: Hello) -> str | None:
    if hello.protocol != PROTOCOL:
        return f"its hook speaks protocol {hello.protocol} and the daemon {PROTOCOL}; install one version of meshdog"
    if os.geteuid() not in (0, connection.uid):
        return "the daemon belongs to another user; start your own"
    if connection.pid <= 0:
        return "the daemon cannot see its pid namespace; run the daemon on the host, or share the namespace"
    return None


def _sender(connection: Connection, hello: Hello, memory_fd: int) -> Process:
    """Return the process that said hello. Raises ProcessLookupError if the one with its pid has no such hook."""
    process = processes.find(connection.pid)
    if process is None:
        if Process(connection.pid, 0).is_hidden():
            raise PermissionError(errno.EACCES, f"/proc hides pid {connection.pid}")
        return Process(connection.pid, -1)  # It has gone already. This stands for it and matches no process.
    holds = process.belongs_to(connection.uid) and process.holds(hello.memory_fd, os.fstat(memory_fd)) is not False
    # One that is exiting has neither descriptors nor arguments.
    if not holds and any(process.arguments()):
        raise ProcessLookupError("it has closed the hook's files or become another program, or its pid is reused")
    return process
