"""Every process that has registered on this node, and which of them holds which rank of which job."""

import logging
import math
import os
import random
import time
from dataclasses import dataclass

from collectors import heartbeats, processes
from collectors.processes import Process
from watchdog.core.attempts import Holder
from watchdog.core.gossip import JobGossip
from watchdog.core.limits import MAX_WORLD_SIZE
from watchdog.core.words import printable
from watchdog.daemon.config import Settings, job_settings, wants_ras
from watchdog.daemon.context import Alerter, JobContext
from watchdog.daemon.discovery import Discovery
from watchdog.daemon.job import Job
from watchdog.daemon.local import Connection
from watchdog.daemon.mesh import Mesh
from watchdog.daemon.messages import Hello, Identity
from watchdog.daemon.rank import Host, Rank
from watchdog.daemon.rendezvous import JobKey, job_key, job_name
from watchdog.daemon.store import Store
from watchdog.hook.record import PROTOCOL

log = logging.getLogger(__name__)
MAX_RANKS_PER_USER = 4096  # The dead count too, until their job is forgotten.
_CANCELLED_FOR_S = 600  # A job that runs on for longer has taken the signal for something else.


@dataclass
class Entry:
    rank: Rank
    identity: Identity | None = None  # As last acted on.
    claim: tuple[JobKey, int] | None = None
    job: Job | None = None


class Roster:
    def __init__(self, settings: Settings, mesh: Mesh, store: Store, discovery: Discovery, host: Host) -> None:
        self.alert: Alerter = lambda incident, line: None
        self.jobs: dict[JobKey, Job] = {}
        self._settings, self._mesh, self._store, self._discovery = settings, mesh, store, discovery
        self.host = host
        self._cancelled_until = -math.inf
        self._entries: dict[Process, Entry] = {}
        # A sidecar is a rank's descendant if that rank adopts orphans.
        host.seated.update(filter(None, [processes.find(os.getpid())]))

    @property
    def has_processes(self) -> bool:
        return any(entry.rank.alive for entry in self._entries.values())

    def register(self, connection: Connection, hello: Hello) -> None:
        fds = connection.take_fds()
        if problem := _problem(connection, hello, fds) or self._crowding(connection):
            connection.send(type="notice", text=f"this rank is not watched: {problem}")
            connection.on_line = lambda line: None
            for fd in fds:
                os.close(fd)
            return
        process = processes.find(connection.pid)
        if process is None or (process.is_alive() and not _is_the_sender(process, connection.uid, hello, fds[0])):
            # It is gone already, and its pid may be another's. This stands for it and matches no process.
            process = Process(connection.pid, -1)
        if (entry := self._entries.get(process)) is not None and entry.rank.alive and entry.rank.owns(fds[0]):
            entry.rank.identity = hello.identity
            for fd in fds:
                os.close(fd)
        else:
            if entry is not None:
                self._forget(entry)
            entry = self._entries[process] = Entry(Rank(process, connection.uid, hello, fds, self.host))
        entry.rank.attach(connection)
        entry.rank.on_change = lambda: self._changed(entry)
        entry.rank.sample(time.monotonic())
        self._changed(entry)

    def _crowding(self, connection: Connection) -> str | None:
        ranks = (entry.rank for entry in self._entries.values())
        others = sum(rank.uid == connection.uid and rank.process.pid != connection.pid for rank in ranks)
        return f"its user has {MAX_RANKS_PER_USER} others on this node" if others >= MAX_RANKS_PER_USER else None

    def _changed(self, entry: Entry) -> None:
        self._place(entry)
        if entry.job is not None:
            entry.job.tick()

    def note_cancelled(self) -> None:
        """The sidecar was signalled to end, so whatever becomes of its jobs now is nobody's fault."""
        self._cancelled_until = time.monotonic() + _CANCELLED_FOR_S
        self.tick()

    def tick(self) -> None:
        now = time.monotonic()
        self.host.processes.expire()
        self.host.sockets.expire()
        for entry in list(self._entries.values()):
            try:
                self._tend(entry, now)
            except Exception:  # One process must not take the others' watchdog with it.
                log.exception("internal error; pid %d is no longer watched", entry.rank.process.pid)
                self._forget(entry)
        for key, job in list(self.jobs.items()):
            try:
                job.gossip.note_cancelled(now < self._cancelled_until, now)
                job.tick()
            except Exception:  # One job must not take the others' watchdog with it.
                log.exception("internal error in job %s", job.context.name)
            if over := job.is_over(now):
                del self.jobs[key]
                job.leave()
            for rank in list(job.context.ranks.values()) if over else job.release():
                if (released := self._entries.get(rank.process)) is not None and released.rank is rank:
                    self._forget(released)

    def _tend(self, entry: Entry, now: float) -> None:
        if entry.job is None:
            entry.rank.sample(now)
            self._place(entry)
        if entry.rank.has_lost_its_hook() or (entry.job is None and not entry.rank.alive):
            self._forget(entry)

    def _forget(self, entry: Entry) -> None:
        self._unseat(entry)
        self._entries.pop(entry.rank.process, None)
        entry.rank.close()

    def _unseat(self, entry: Entry) -> None:
        if entry.job is not None:
            entry.job.withdraw(entry.rank)
            self.host.seated.discard(entry.rank.process)
            entry.job = None

    def _elders(self, rank: Rank) -> list[Entry]:
        return [self._entries[each] for each in rank.ancestors if each in self._entries]

    def _place(self, entry: Entry) -> None:
        rank = entry.rank
        if entry.identity != rank.identity and not (entry.job and rank.holder.condemned):
            self._identify(entry)
        if entry.job is None and entry.claim is not None and self._deserves_seat(entry):
            key, slot = entry.claim
            job = self.jobs.get(key) or self._new_job(key, rank)
            rank.holder = Holder(slot, rank.holder.started_at)
            if job.seat(rank):
                entry.job = job
                self.host.seated.add(rank.process)
                for elder in self._elders(rank):
                    if _is_only_a_parent(elder.rank):
                        self._unseat(elder)
                        elder.rank.is_launcher = True
            else:
                rank.warn_once(
                    f"not watched while another process is rank {slot} of job {job.context.name};"
                    " give each run its own MESHDOG_JOB"
                )

    def configure(self, settings: Settings) -> None:
        self._settings = settings
        for entry in self._entries.values():
            self._apply_settings(entry.rank)
        for job in self.jobs.values():
            job.context.update_settings()

    def _apply_settings(self, rank: Rank) -> None:
        rank.limits, rank.observe, warnings = job_settings(self._settings, rank.identity.settings)
        rank.wants_ras = wants_ras(self._settings, rank.identity.settings)
        for warning in warnings:
            rank.warn_once(warning)

    def _identify(self, entry: Entry) -> None:
        rank, identity = entry.rank, entry.rank.identity
        entry.identity = identity
        self._apply_settings(rank)
        elders = [elder for elder in self._elders(rank) if elder.rank.uid == rank.uid]
        if identity.world_size > MAX_WORLD_SIZE:
            rank.warn_once(f"this rank is not watched: its world size is over {MAX_WORLD_SIZE}; correct WORLD_SIZE")
            claim = None
        elif identity.world_size == 1 and elders:
            claim = elders[0].claim  # A helper that a watched process started.
        else:
            claim = (job_key(identity, rank.process, rank.uid), (identity.rank or 0) % identity.world_size)
        if claim != entry.claim:
            self._unseat(entry)
            entry.claim = claim
        elif entry.job is not None:
            entry.job.context.update_settings()

    def _deserves_seat(self, entry: Entry) -> bool:
        """Loader workers inherit RANK. Of relatives with one claim, the rank is the eldest that beats."""
        rank = entry.rank
        beats = rank.timers.heartbeat.beats
        if rank.is_launcher and _is_only_a_parent(rank):
            return False
        for other in list(self._entries.values()):
            if other is entry or other.claim != entry.claim:
                continue
            its_beats = other.rank.timers.heartbeat.beats
            if other.rank.process in rank.ancestors:
                if its_beats or not beats or not other.rank.alive:
                    rank.is_helper = True
                    return False
                self._unseat(other)
            elif rank.process in other.rank.ancestors and other.job is not None:
                if its_beats and not beats:
                    return False
                self._unseat(other)
        return not rank.is_helper or any(elder.rank.alive for elder in self._elders(rank))

    def _new_job(self, key: JobKey, rank: Rank) -> Job:
        gossip = JobGossip(key.label, key.world_size, self.host.node, random.SystemRandom(), time.monotonic())
        name = job_name(rank.identity, rank.process)
        context = JobContext(key, name, gossip, self.host, self._mesh, self._store, rank.limits, self.alert)
        context.scheduler_job = printable(rank.identity.scheduler_job or rank.identity.scheduler, 200)
        job = self.jobs[key] = Job(context)
        self._discovery.introduce(job, rank.identity.peers)
        log.info("watching job %s of uid %d, with world size %d", name, key.uid, key.world_size)
        return job


def _is_only_a_parent(rank: Rank) -> bool:
    return rank.identity.world_size == 1 and not rank.timers.heartbeat.beats


def _problem(connection: Connection, hello: Hello, fds: list[int]) -> str | None:
    if hello.protocol != PROTOCOL:
        return f"its hook speaks protocol {hello.protocol} and the daemon {PROTOCOL}; install one version of meshdog"
    if os.geteuid() not in (0, connection.uid):
        return "the daemon belongs to another user; start your own"
    if connection.pid <= 0:
        return "the daemon cannot see its pid namespace; run the daemon on the host, or share the namespace"
    if len(fds) != 3 or not all(heartbeats.is_memory_file(fd) for fd in fds[:2]):
        return "its shared memory did not arrive; raise the daemon's limit on open files"
    return None


def _is_the_sender(process: Process, uid: int, hello: Hello, memory_fd: int) -> bool:
    return process.belongs_to(uid) and process.holds(hello.memory_fd, os.fstat(memory_fd)) is not False
