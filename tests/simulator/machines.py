"""A simulated machine, its daemon with the production `JobController` inside, and a stand-in for `Rank`."""

import asyncio
import errno
import random
from collections import Counter
from types import SimpleNamespace

from msgspec.structs import replace

from simulator.loops import Loop
from simulator.network import KEYS, MeshTransport
from watchdog.core.checks.readings import RankReadings
from watchdog.core.mesh import packets, wire
from watchdog.core.mesh.attempts import Assignment
from watchdog.core.mesh.gossip import JobGossip
from watchdog.core.mesh.job_state import JobState
from watchdog.core.processes import rank_assignment
from watchdog.core.processes.exit_status import exit_of
from watchdog.core.processes.rank_assignment import Candidate
from watchdog.core.progress.rank_timers import RankTimers
from watchdog.core.samples import Collective, Group, ProcessState, Snapshot, Usage
from watchdog.daemon.config.settings import Settings
from watchdog.daemon.control import routing
from watchdog.daemon.control.job_controller import JobController
from watchdog.daemon.control.tick_interval import TICK_S, next_tick_s
from watchdog.daemon.hardware.monitor import HardwareMonitor
from watchdog.daemon.incidents.recorder import Recorder
from watchdog.daemon.job.job_key import JobKey
from watchdog.daemon.ranks.peer_ranks import RankConnection
from watchdog.daemon.ranks.rank import Host

_STACK = tuple((f"/env/lib/site-packages/library/module_{n * 7919 % 101}.py", n * 37, f"call_{n}") for n in range(24))
_HUNG_STACK = (("data.py", 88, "__getitem__"), *_STACK[:8])
_HOOK_ANSWERS_S = 0.02
_ROUNDING_S = 1e-9  # Of a daemon's clock. A rank's start must never seem earlier than it was.
NO_GPUS = HardwareMonitor(Settings())


class ProcessTree:
    """Stands in for a rank's process tree, which here is always up to date."""

    def __init__(self, process):
        self.descendants = process.children

    def refresh(self):
        pass

    def adopt_orphans(self, is_forked_from_head):
        pass


class Rank:
    """Stands in for the daemon's `Rank`, and for its `HookSession` too."""

    stderr_fd = new_identity = shares_memory = snapshot = None
    uid, lacks_threads = 0, True
    is_only_observed = times_steps = wants_ras = may_be_needed = observe = False
    gpus = SimpleNamespace(uuids=())
    identity = SimpleNamespace(slurm_job="", restarts_left=False, store_file="", reason_wait_s=0, is_ray_worker=False)

    def __init__(self, process, daemon):
        now = daemon.loop.time()
        self.hook, self.alive = self, True
        self.process, self.daemon, self.limits = process, daemon, process.launch.spec.limits
        self.assignment = Assignment(process.slot, now - (daemon.timeline.now - process.started_at) + _ROUNDING_S)
        self.timers, self.readings = RankTimers(now), RankReadings()
        self.exit = self.error = self.abort = None
        self.has_beaten = self.was_signalled = self.is_assigned = self.was_worker = False
        self.tree, self.ancestors = ProcessTree(process), process.ancestors
        self._answered_at, self._has_stacks = now, False
        self.end_on, self._sender = process.end_on, None if daemon.machine.is_released else process.hook
        if self._sender is not None:
            self._sender.connect(self)

    @property
    def has_pidfd(self):
        return self.alive

    @property
    def has_failed(self):
        return self.error is not None or self.abort is not None

    def read_heartbeat(self):
        return self.process.heartbeat(ticks=int(self.daemon.loop.time() * 10))

    def write_cells(self, first, *values):
        self.process.trainer.write_cells(first, values)

    def sample(self, now):
        if self.alive:
            self.has_beaten |= self.timers.read_heartbeat(self.read_heartbeat(), now)
            if self.process.working:
                self.timers.record_usage(Usage(cpu_s=now), self.limits, now)

    def catch_up(self):
        process = self.process
        if (self.alive, self.error, self.abort) != (process.status is None, process.error, process.abort):
            self.sample(now := self.daemon.loop.time())
            self.exit = None if process.status is None else exit_of(process.status, self.timers.heartbeat)
            self.alive, self.error, self.abort = self.exit is None, process.error, process.abort
            self.timers.restart(now)

    def candidate(self):
        fields = {"alive": self.alive, "is_rank": self.is_assigned, "was_worker": self.was_worker}
        return Candidate(self.process, self.ancestors, has_beaten=bool(self.timers.heartbeat.beats), **fields)

    def report(self, now):
        report = self.timers.report(self.assignment.rank, now)
        issued = report.beats // self.process.launch.sync_every + report.waiting
        last = Collective(issued, "all_reduce", 1 << 20, report.waiting, site=_STACK[2:8])
        groups = (Group("0", (), (last,)),) if report.quiet_s > 0.5 or self.error else None
        marks = tuple((report.beats - n, report.beats - n, report.beats - n) for n in range(4))
        snapshot = Snapshot(_HUNG_STACK if self.process.hung else _STACK, report.waiting, groups, marks=marks)
        state, responsive = self.process.state(), self.alive and not self.process.stopped
        return replace(
            report,
            node=self.daemon.machine.name,
            pid=state.pid,
            responsive=responsive,
            debugger=self.process.debugger,
            process=state if self.alive else None,
            snapshot=snapshot if responsive else None,
            error=self.error,
            abort=self.abort,
            exit=self.exit,
            alive=self.alive,
            from_earlier_attempt=self.assignment.origin is not None,
        )

    def complete_usage(self, now):
        pass

    def request_snapshot(self, collectives, threads=False, is_quick=False):
        self._answered_at = self.daemon.loop.time() + _HOOK_ANSWERS_S
        if self._sender is not None:
            self._sender.send()

    @property
    def has_open_request(self):
        return self.daemon.loop.time() < self._answered_at

    def owes_reason(self):
        return False

    async def take_stacks(self, by_signal, timeout_s):
        if by_signal and self.alive and (self.process.stopped or self.process.children):
            self.daemon.signal_for_stacks(self)
            self.was_signalled = self._has_stacks = True
        await asyncio.sleep(_HOOK_ANSWERS_S)

    def with_stacks(self, report):
        if not self._has_stacks or report.process is None:
            return report
        stack = _HUNG_STACK if self.process.hung else _STACK
        workers = tuple(
            ProcessState(5000 + number, "sleeping", stack=stack) for number in range(len(self.process.children))
        )
        return replace(report, process=replace(report.process, stack=stack), workers=workers)

    def mark_condemned(self):
        self.was_signalled = True
        self.daemon.record_condemned(self)

    def send(self, **message):
        pass


def connections(ranks):
    """Stand in for `peer_ranks.connections`. If its launch uses TCP, a rank is connected to both its neighbours."""
    found = []
    for process in (rank.process for rank in ranks if rank.process.launch.uses_tcp):
        launch = process.launch
        for peer in launch.processes:
            if (peer.slot - process.slot) % launch.spec.world_size in (1, launch.spec.world_size - 1):
                closed_s = None if peer.closed_at is None else launch.timeline.now - peer.closed_at
                found.append(RankConnection(peer.machine.address[0], closed_s))
    return found


class Daemon:
    """Stands in for the daemon's main loop, registry and incident store, around real `JobController`s."""

    def __init__(self, machine, world):
        self.machine, self.timeline, self._world = machine, world.timeline, world
        self._rng = random.Random(world.rng.random())
        self.loop = Loop(world.timeline, self._rng.uniform(0, 1e6))
        self.running, self.serving = True, 0
        self.jobs, self.ranks = {}, {}
        self.dropped, self.counts, self.incidents = Counter(), Counter(), {}
        self.recorder = Recorder(self, lambda incident, senders: None)
        self.mesh = MeshTransport(self, world.network)
        self.on_tick = lambda: None
        self.loop.call_later(self._rng.uniform(0, TICK_S), self._tick)
        for process in machine.processes:
            self.loop.call_later(self._rng.uniform(0, 0.3), self.notice, process)

    def put(self, incident):
        for alias in incident.aliases:
            self.incidents.pop(alias, None)
        self.incidents[incident.id] = incident
        self._world.recorded(incident)

    def _tick(self):
        if self.running:
            for spec, job in list(self.jobs.items()):
                job.tick()
                if job.is_over(self.loop.time()):
                    del self.jobs[spec]
                    job.leave()
                job.drop_exited()
            self.on_tick()
            self.loop.call_later(next_tick_s(self.jobs.values(), self.loop.time()), self._tick)

    def notice(self, process):
        """Handle a process's registration, failure or exit, as `Registry` does."""
        spec, rank = process.launch.spec, self.ranks.get(process)
        if not self.running or (rank is None and (process.status is not None or not process.registered)):
            return
        if rank is None:
            rank = self.ranks[process] = Rank(process, self)
        if not rank.is_assigned:
            rank.sample(self.loop.time())
            if process.status is not None or not self._is_the_rank(rank):
                return
            rank.is_assigned = (self.jobs.get(spec) or self._new_job(spec)).assign(rank)
            if not rank.is_assigned:
                self.loop.call_later(TICK_S, self.notice, process)
                return
        rank.catch_up()
        if spec in self.jobs:
            self.jobs[spec].tick()

    def _is_the_rank(self, rank):
        process = rank.process
        rivals = [self.ranks[other] for other in (*process.ancestors, *process.children) if other in self.ranks]
        has_live_ancestor = any(rival.alive and rival.process in process.ancestors for rival in rivals)
        choice = rank_assignment.choose(rank.candidate(), [rival.candidate() for rival in rivals], has_live_ancestor)
        rank.was_worker |= choice.is_worker
        for rival in rivals:
            if rival.process in choice.displaces and rival.is_assigned:
                self.jobs[process.launch.spec].withdraw(rival)
                rival.is_assigned = False
                self.loop.call_later(TICK_S, self.notice, rival.process)
        if not (choice.is_rank or choice.is_worker):
            self.loop.call_later(TICK_S, self.notice, process)
        return choice.is_rank

    def read_proc(self):
        if self.mesh.is_short:
            raise OSError(errno.EMFILE, "Too many open files")

    def _new_state(self, spec):
        """Return the `JobState` and the `Host` for a new job."""
        host = Host(self.machine.name, NO_GPUS, events=None, processes=SimpleNamespace(expire=lambda: None))
        return JobState(spec.world_size, self.machine.name, self._rng), host

    def _new_job(self, spec):
        state, host = self._new_state(spec)
        state.members.me = replace(state.members.me, relays=not self.machine.is_released)
        gossip = JobGossip(spec.label, state, self.loop.time())
        gossip.seeds, gossip.hosts = [seed for seed in spec.seeds if seed != self.machine.address], (spec.host,)
        key = JobKey(0, spec.label, spec.host, spec.world_size)
        job = self.jobs[spec] = JobController(key, spec.label, gossip, host, self.mesh, self.recorder, spec.limits)
        job.host_names.add(spec.host)
        return job

    def receive(self, packet, source):
        try:
            if self.running:
                routing.deliver(self.jobs.values(), packets.unseal(packet, wire.Gossip, KEYS), source)
        except wire.Refused as refusal:
            self.dropped[str(refusal)] += 1

    async def answer(self, request):
        return await routing.answer(self.jobs.values(), request) if self.running else None

    def record_condemned(self, rank):
        job = self.jobs[rank.process.launch.spec]
        attempt = next(ended for ended in job.endings if ended.assignments.get(rank.assignment.rank) is rank.assignment)
        rank.process.ended_by = (self, attempt)
        self._world.condemned(rank.process, attempt.verdict)

    def signal_for_stacks(self, rank):
        rank.process.stopped = False
        self._world.signalled_for_stacks(rank.process)

    def shut_down(self):
        for job in self.jobs.values():
            job.leave()
        self.machine.kill_daemon(self)


class Machine:
    """One node, with its processes and its daemon, if one is running."""

    def __init__(self, number, world):
        self.name, self.address = f"gpu-{number:04}", (f"10.1.{number // 250}.{number % 250 + 1}", 7947)
        self.processes, self.frozen, self.daemon = [], False, None
        self.is_released = False  # Its daemon is of the last release, which knows nothing of readings.
        self._world = world
        world.network.machines[self.address] = self
        self.start_daemon()

    def start_daemon(self):
        if self.daemon is None:
            self.daemon = Daemon(self, self._world)
            self._world.daemons.append(self.daemon)
            if self.frozen:
                self.daemon.loop.freeze()

    def kill_daemon(self, only=None):
        if self.daemon is not None and only in (None, self.daemon):
            self.daemon.running = False
            self.daemon.loop.cancel_all()
            self.daemon = None

    def notice(self, process):
        if self.daemon is not None:
            self.daemon.loop.call_soon(self.daemon.notice, process)

    def freeze(self):
        self.frozen = True
        if self.daemon is not None:
            self.daemon.loop.freeze()

    def thaw(self):
        self.frozen = False
        if self.daemon is not None:
            self.daemon.loop.thaw()
