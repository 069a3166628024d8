"""A machine, its daemon with the production `Job` inside, and a stand-in for the daemon's reading of a process."""

import asyncio
import random
from collections import Counter
from types import SimpleNamespace

from msgspec.structs import replace

from simulator.loops import Loop
from simulator.network import KEYS, Mesh
from watchdog.core import wire
from watchdog.core.attempts import Holder
from watchdog.core.gossip import JobGossip
from watchdog.core.samples import Collective, Group, Heartbeat, ProcessState, Snapshot, Usage
from watchdog.core.timers import RankTimers
from watchdog.daemon import routing
from watchdog.daemon.config import Settings
from watchdog.daemon.context import JobContext
from watchdog.daemon.hardware import Monitor
from watchdog.daemon.job import Job
from watchdog.daemon.rendezvous import JobKey
from watchdog.daemon.tempo import TICK_S, next_tick_s

_STACK = tuple((f"/env/lib/site-packages/library/module_{n * 7919 % 101}.py", n * 37, f"call_{n}") for n in range(24))
_HUNG_STACK = (("data.py", 88, "__getitem__"), *_STACK[:8])
_HOOK_ANSWERS_S = 0.02
_NO_GPUS = Monitor(Settings())


class Rank:
    stderr_fd = abort = None
    observe = wants_ras = False
    tenancy = SimpleNamespace(uuids=())

    def __init__(self, process, daemon):
        now = daemon.loop.time()
        self.process, self.daemon, self.limits = process, daemon, process.launch.spec.limits
        self.holder = Holder(process.slot, now - (daemon.timeline.now - process.started_at))
        self.timers = RankTimers(now)
        self.exit = self.error = None
        self.has_beaten = self.disturbed = False
        self._answered_at = now

    @property
    def alive(self):
        return self.exit is None

    tells_its_exit = alive

    def sample(self, now):
        process, launch = self.process, self.process.launch
        if self.alive:
            waits = not process.holds_up and self.daemon.timeline.now - launch.stepped_at > launch.step_s
            heartbeat = Heartbeat(
                launch.steps,
                launch.steps,
                ticks=int(now * 10),
                collective_changes=process.pauses,
                waiting=waits and launch.steps > 0,
                phase_changes=process.phase_changes,
                phase=process.phase,
            )
            self.has_beaten |= self.timers.hear(heartbeat, now)
            if process.working:
                self.timers.use(Usage(cpu_s=now), self.limits, now)

    def catch_up(self):
        if (self.exit, self.error) != (self.process.exit, self.process.error):
            self.sample(now := self.daemon.loop.time())
            self.exit, self.error = self.process.exit, self.process.error
            self.timers.restart(now)

    def report(self, now):
        report = self.timers.report(self.holder.slot, now)
        last = Collective(report.beats + report.waiting, "all_reduce", 1 << 20, report.waiting, site=_STACK[2:8])
        groups = (Group("0", (), (last,)),) if report.quiet_s > 0.5 or self.error else None
        marks = tuple((report.beats - n, report.beats - n, report.beats - n) for n in range(4))
        snapshot = Snapshot(_HUNG_STACK if self.process.hung else _STACK, report.waiting, groups, marks=marks)
        pid = 4000 + self.holder.slot
        return replace(
            report,
            node=self.daemon.machine.name,
            pid=pid,
            responsive=self.alive,
            process=ProcessState(pid, "sleeping", "futex_wait", "python") if self.alive else None,
            snapshot=snapshot if self.alive else None,
            error=self.error,
            exit=self.exit,
            alive=self.alive,
            carried=self.holder.origin is not None,
        )

    def ask(self, collectives):
        self._answered_at = self.daemon.loop.time() + _HOOK_ANSWERS_S

    def has_answered(self):
        return self.daemon.loop.time() >= self._answered_at

    def owes_reason(self):
        return False

    def has_snapshot(self):
        return False

    async def take_stacks(self, by_signal, timeout_s):
        await asyncio.sleep(_HOOK_ANSWERS_S)

    def with_stacks(self, report):
        return report

    def mark_condemned(self):
        self.disturbed = True

    def say(self, **message):
        pass


async def end_ranks(ranks, host, restart):
    """In place of the staged kill."""
    await asyncio.sleep(0.01)
    for rank in ranks:
        if rank.daemon.running:
            rank.daemon.kill(rank)
    return []


class Daemon:
    def __init__(self, machine, world):
        self.machine, self.timeline, self._world = machine, world.timeline, world
        self._rng = random.Random(world.rng.random())
        self.loop = Loop(world.timeline, self._rng.uniform(0, 1e6))
        self.running, self.serving = True, 0
        self.jobs, self.ranks = {}, {}
        self.dropped, self.counts, self.incidents = Counter(), Counter(), {}
        self._mesh = Mesh(self, world.network)
        self.loop.call_later(self._rng.uniform(0, TICK_S), self._tick)
        for process in machine.processes:
            self.loop.call_later(self._rng.uniform(0, 0.3), self.notice, process)

    def put(self, incident):
        for alias in incident.aliases:
            self.incidents.pop(alias, None)
        self.incidents[incident.id] = incident

    def _tick(self):
        if self.running:
            for spec, job in list(self.jobs.items()):
                job.tick()
                if job.is_over(self.loop.time()):
                    del self.jobs[spec]
                    job.leave()
                job.release()
            self.loop.call_later(next_tick_s(self.jobs.values(), self.loop.time()), self._tick)

    def notice(self, process):
        spec, rank = process.launch.spec, self.ranks.get(process)
        if not self.running or (rank is None and (process.exit or not process.registered)):
            return
        if rank is None:
            rank = Rank(process, self)
            rank.sample(self.loop.time())
            if not (self.jobs.get(spec) or self._new_job(spec)).seat(rank):
                self.loop.call_later(TICK_S, self.notice, process)
                return
            self.ranks[process] = rank
        rank.catch_up()
        if spec in self.jobs:
            self.jobs[spec].tick()

    def _new_job(self, spec):
        gossip = JobGossip(spec.label, spec.world_size, self.machine.name, self._rng, self.loop.time())
        gossip.seeds, gossip.hosts = [each for each in spec.seeds if each != self.machine.address], (spec.host,)
        key, host = (
            JobKey(0, spec.label, spec.host, spec.world_size),
            SimpleNamespace(node=self.machine.name, hardware=_NO_GPUS),
        )
        job = self.jobs[spec] = Job(JobContext(key, spec.label, gossip, host, self._mesh, self, spec.limits))
        job.host_names.add(spec.host)
        return job

    def hear(self, packet, source):
        try:
            if self.running:
                routing.deliver(self.jobs.values(), wire.unseal(packet, wire.Gossip, KEYS), source)
        except wire.Refused as refusal:
            self.dropped[str(refusal)] += 1

    async def answer(self, request):
        return await routing.answer(self.jobs.values(), request) if self.running else None

    def kill(self, rank):
        job = self.jobs[rank.process.launch.spec]
        round = next(each for each in job.endings if each.holders.get(rank.holder.slot) is rank.holder)
        rank.process.ended_by = (self, round)
        if rank.process.exit is None:
            self._world.signalled(rank.process, round.verdict)
        rank.process.end(-15)

    def say_goodbye(self):
        for job in self.jobs.values():
            job.leave()
        self.machine.kill_daemon(self)


class Machine:
    def __init__(self, number, world):
        self.name, self.address = f"gpu-{number:04}", (f"10.1.{number // 250}.{number % 250 + 1}", 7947)
        self.processes, self.frozen, self.daemon = [], False, None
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
