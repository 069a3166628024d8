"""Registers the processes whose hooks connect to this node's daemon, and ticks them and their jobs."""

import errno
import logging
import math
import os
import random
import time

from collectors import heartbeats, processes
from collectors.processes import Process
from watchdog.common.shm_layout import PROTOCOL
from watchdog.core.fmt import printable
from watchdog.core.mesh.attempts import Assignment
from watchdog.core.mesh.gossip import JobGossip
from watchdog.core.mesh.job_state import JobState
from watchdog.daemon.base.setup_problems import SetupProblems
from watchdog.daemon.config.settings import Settings, end_on, job_settings, wants_ras
from watchdog.daemon.control.claims import Claims, Registration
from watchdog.daemon.control.discovery import Discovery
from watchdog.daemon.control.dormant_jobs import DormantJobs
from watchdog.daemon.control.garbage import Garbage
from watchdog.daemon.control.job_controller import JobController
from watchdog.daemon.control.pools import Pools
from watchdog.daemon.hardware.monitor import HardwareMonitor
from watchdog.daemon.incidents.recorder import Recorder
from watchdog.daemon.job.job_key import JobKey, job_address, job_name
from watchdog.daemon.net.mesh_transport import MeshTransport
from watchdog.daemon.net.unix_messages import Hello
from watchdog.daemon.net.unix_server import Connection
from watchdog.daemon.ranks.events import RankEvents
from watchdog.daemon.ranks.own_cgroup import OwnCgroup
from watchdog.daemon.ranks.rank import Host, Rank

log = logging.getLogger(__name__)
MAX_RANKS_PER_USER = 4096  # Exited ranks count too, until their job is forgotten.
_NO_MEMORY = "this rank is not watched yet: its shared memory did not arrive; raise the daemon's limit on open files"
_FAILED_READ = "no job is ended for that, and a new rank waits to be watched. Check the daemon's limits and /proc"
CANCELLED_FOR_S = 600  # If a job still runs this long after its sidecar was signalled, it was not cancelled.


class Registry:
    """The node's registered processes and their jobs."""

    def __init__(
        self,
        settings: Settings,
        mesh: MeshTransport,
        recorder: Recorder,
        hardware: HardwareMonitor,
        problems: SetupProblems,
    ) -> None:
        self.jobs: dict[JobKey, JobController] = {}
        self._settings, self._mesh, self._recorder, self._problems = settings, mesh, recorder, problems
        self.host = host = Host(settings.node, hardware, RankEvents(self._handle_event))
        host.read_memory = OwnCgroup().read
        self._discovery = Discovery(settings, mesh, problems)
        self.internal_errors = 0
        self.failing_since: dict[JobController, float] = {}  # When each job's ticks began to raise errors.
        self._cancelled_until = -math.inf
        self._entries: dict[Process, Registration] = {}
        self._claims = Claims(self._entries, host)
        self._pools, self._dormant, self.garbage = Pools(host), DormantJobs(), Garbage()
        # If a rank adopts orphans, a sidecar becomes its child, and must not be killed as one of its workers.
        host.rank_processes.update(filter(None, [processes.find(os.getpid())]))

    @property
    def has_processes(self) -> bool:
        return any(entry.rank.alive for entry in self._entries.values())

    def register(self, connection: Connection, hello: Hello) -> None:
        """Handle a hook's first message: start watching its process, or send it the reason why not."""
        fds = connection.take_fds()
        try:
            if problem := _refusal(connection, hello) or self._too_many_ranks(connection):
                connection.send(type="notice", text=f"this rank is not watched: {problem}")
                connection.on_message = lambda line: None
            elif len(fds) != 3 or not all(heartbeats.is_memory_file(fd) for fd in fds[:2]):
                connection.send(type="notice", text=_NO_MEMORY)
                connection.close()  # The hook tries again.
            else:
                self._assign_and_tick(self._admit(connection, hello, fds))
        except ProcessLookupError:
            connection.close()
        except OSError as error:
            self._report_failed_read(error)
            connection.close()
        finally:
            for fd in fds:
                os.close(fd)

    def _admit(self, connection: Connection, hello: Hello, fds: list[int]) -> Registration:
        """Register a new process, or reconnect a known one. Remove from `fds` the descriptors that are kept."""
        process = _sender(connection, hello, fds[0])
        if (entry := self._entries.get(process)) is not None and entry.rank.alive and entry.rank.hook.owns(fds[0]):
            if not entry.rank.has_failed:  # A rank that has failed stays in the job in which it failed.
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
        self._assign_and_tick(entry := self._add(rank))
        return entry.job

    def _report_failed_read(self, error: OSError) -> None:
        self._problems.report("ranks", f"cannot read a rank's process: {error.strerror}; {_FAILED_READ}")

    def _too_many_ranks(self, connection: Connection) -> str | None:
        if len(self._entries) < MAX_RANKS_PER_USER:
            return None
        ranks = (entry.rank for entry in self._entries.values())
        others = sum(rank.uid == connection.uid and rank.process.pid != connection.pid for rank in ranks)
        return f"its user has {MAX_RANKS_PER_USER} others on this node" if others >= MAX_RANKS_PER_USER else None

    def _handle_event(self, process: Process) -> None:
        """Apply a rank's crash, abort, new identity or exit, and let its job react at once."""
        if (entry := self._entries.get(process)) is not None:
            hook = entry.rank.hook
            hook.identity, hook.new_identity = hook.new_identity or hook.identity, None
            entry.rank.catch_up()
            self._assign_and_tick(entry)

    def catch_up(self) -> None:
        """Check every process for a failure or an exit now, without waiting for its event."""
        for process in self._entries:
            self.host.events.put(process)
        self.host.events.drain()

    def _assign_and_tick(self, entry: Registration) -> None:
        try:
            self._assign(entry)
        except OSError as error:  # The next tick tries again.
            self._report_failed_read(error)
        if entry.job is not None:
            self._tick_job(entry.job)

    def mark_cancelled(self) -> None:
        """Record that the sidecar has been signalled to end, so that verdicts are marked cancelled and page nobody."""
        self._cancelled_until = time.monotonic() + CANCELLED_FOR_S
        self.tick()

    def tick(self) -> None:
        """Run one pass over every process and every job that is not dormant, and forget those that are over."""
        self.host.events.drain()
        now = time.monotonic()
        self.host.processes.expire()
        self.host.sockets.expire()
        self._dormant.begin_tick(self.jobs.values(), self.failing_since, now)
        self._discovery.pause_dormant()
        entries = [entry for entry in self._entries.values() if entry.job is None or not entry.job.is_dormant]
        for entry in entries:
            try:
                self._tick_entry(entry, now)
            except OSError as error:
                self._report_failed_read(error)
            except Exception:  # A bug with one process must not stop the others being watched.
                self.internal_errors += 1
                log.exception("internal error; pid %d is no longer watched", entry.rank.process.pid)
                self._forget(entry)
        self._claims.find_parents([entry for entry in entries if entry.rank.process in self._entries], now)
        self.garbage.tick(len(self.jobs))
        self._pools.tick(self.jobs.values(), now)
        for key, job in [(key, job) for key, job in self.jobs.items() if not job.is_dormant]:
            job.gossip.set_cancelled(now < self._cancelled_until, now)
            self._tick_job(job)
            if over := job.is_over(now):
                del self.jobs[key]
                self.failing_since.pop(job, None)
                self._discovery.stop(job)
                self._dormant.remove(job)
                job.leave()
                self.garbage.add(job)
            for rank in list(job.ranks.values()) if over else job.drop_exited():
                if (released := self._entries.get(rank.process)) is not None and released.rank is rank:
                    self._forget(released)

    def _tick_job(self, job: JobController) -> None:
        try:
            job.tick()
        except Exception:  # A bug with one job must not stop the others being watched.
            self.internal_errors += 1
            if job not in self.failing_since:
                log.exception("internal error in job %s", job.name)
            self.failing_since.setdefault(job, time.monotonic())
            self._problems.report(job, f"job {job.name} is not judged: an internal error repeats; see the log")
        else:
            if self.failing_since.pop(job, None) is not None:
                self._problems.clear(job)

    def _tick_entry(self, entry: Registration, now: float) -> None:
        if entry.job is None:
            entry.rank.sample(now)
        if entry.job is None or entry.identity != entry.rank.hook.identity:
            self._assign(entry)
        if entry.rank.has_lost_its_hook() or (entry.job is None and not entry.rank.alive):
            self._forget(entry)

    def _forget(self, entry: Registration) -> None:
        self._claims.drop(entry)
        self._entries.pop(entry.rank.process, None)
        entry.rank.close()

    def _assign(self, entry: Registration) -> None:
        """Assign a process the rank that it claims, unless a relative or another run has that rank."""
        rank = entry.rank
        has_begun_to_beat = entry.job is None and not entry.had_beaten and rank.timers.heartbeat.beats
        is_condemned = entry.job is not None and rank.assignment.condemned
        if (entry.identity != rank.hook.identity or has_begun_to_beat) and not is_condemned:
            try:
                self._apply_settings(rank)
                self._claims.update(entry)
            except OSError:
                if rank.has_failed or not rank.alive:  # Its failure must not end a job that it may have left.
                    self._claims.unassign(entry)
                raise
        if entry.job is None and entry.claim is not None and self._claims.wins(entry):
            key, number = entry.claim
            job = self.jobs.get(key) or self._new_job(key, rank)
            rank.assignment = Assignment(number, rank.assignment.started_at)
            name = "" if rank.hook.identity.name else job_name(rank.hook.identity, rank.process)
            if job.assign(rank, name):
                entry.job = job
                self._discovery.resume(job)
                self.host.rank_processes.add(rank.process)
                self._claims.unassign_launchers(rank)
            else:
                problem = f"not watched while another process is rank {number} of job {job.name}"
                rank.hook.warn_once(f"{problem}; give each run its own MESHDOG_JOB")

    def configure(self, settings: Settings) -> None:
        self._settings = settings
        for entry in self._entries.values():
            self._apply_settings(entry.rank)
        for job in self.jobs.values():
            job.update_settings()
        self._discovery.configure(settings)

    def _apply_settings(self, rank: Rank) -> None:
        rank.limits, rank.observe, warnings = job_settings(self._settings, rank.hook.identity.settings)
        rank.wants_ras = wants_ras(self._settings, rank.hook.identity.settings)
        rank.end_on = end_on(self._settings, rank.hook.identity.settings)
        for warning in warnings:
            rank.hook.warn_once(warning)

    def _new_job(self, key: JobKey, rank: Rank) -> JobController:
        restarts = self.host.restarts
        state = JobState(key.world_size, self.host.node, random.SystemRandom(), restarts.allowed, restarts.used + 1)
        identity = rank.hook.identity
        address = job_address(identity, rank.process)
        name = job_name(identity, rank.process) or address
        gossip = JobGossip(key.label, state, time.monotonic())
        scheduler_job = printable(identity.scheduler_job or identity.scheduler, 200)
        job = JobController(key, name, gossip, self.host, self._mesh, self._recorder, rank.limits, scheduler_job)
        job.address, job.array_task = address, printable(identity.array_task, 200)
        self._discovery.start(job, identity.peers)
        self.jobs[key] = job
        log.info("watching job %s of uid %d, with world size %d", name, key.uid, key.world_size)
        return job


def _refusal(connection: Connection, hello: Hello) -> str | None:
    """Return why this daemon cannot watch the process, if it cannot."""
    if hello.protocol != PROTOCOL:
        return f"its hook speaks protocol {hello.protocol} and the daemon {PROTOCOL}; install one version of meshdog"
    if os.geteuid() not in (0, connection.uid):
        return "the daemon belongs to another user; start your own"
    if connection.pid <= 0:
        return "the daemon cannot see its pid namespace; run the daemon on the host, or share the namespace"
    return None


def _sender(connection: Connection, hello: Hello, memory_fd: int) -> Process:
    """Return the process that sent `hello`. Raises ProcessLookupError if the pid is now some other program."""
    process = processes.find(connection.pid)
    if process is None:
        if Process(connection.pid, 0).is_hidden():
            raise PermissionError(errno.EACCES, f"/proc hides pid {connection.pid}")
        return Process(connection.pid, -1)  # It has exited already. A start time of -1 matches no live process.
    is_same_user = process.belongs_to(connection.uid)
    has_hook = is_same_user and process.has_memory_file(hello.memory_fd, os.fstat(memory_fd)) is not False
    # A process that is exiting has neither descriptors nor arguments, and is accepted.
    if not has_hook and any(process.arguments()):
        raise ProcessLookupError("it has closed the hook's files or become another program, or its pid is reused")
    return process
