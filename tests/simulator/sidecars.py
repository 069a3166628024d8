"""`meshdog run` on a simulated machine: the production sidecar, around a simulated supervisor and command."""

import asyncio
import contextlib
import json
import signal
from types import SimpleNamespace
from unittest import mock

from simulator.machines import NO_GPUS, Daemon
from watchdog.core.mesh.job_state import JobState
from watchdog.daemon.config.settings import Settings
from watchdog.daemon.ranks.rank import Host
from watchdog.sidecar.child_command import ChildCommand
from watchdog.sidecar.command_runs import CommandRuns
from watchdog.sidecar.signals import SignalHold

SILENT_S = 30  # After the command's exit, the supervisor kills a sidecar that is silent for this long.
_POLL_S = 0.1


class Command(ChildCommand):
    """The production `ChildCommand`, with simulated processes in place of /proc. It is never busy."""

    def __init__(self, pid, supervisor, excluded, registry):
        super().__init__(0, supervisor, excluded, registry)
        self._processes = supervisor.processes
        self.process = self._processes[0]

    def _living(self):
        return [process for process in self._processes if process.status is None]

    def launchers(self, now):
        return {self.process: True} if self.process.children and self.process.status is None else {}

    def idle_s(self, limit_s, now):
        return now - self._active_at


class Sidecar(Daemon):
    """Stands in for a sidecar's `Daemon` and its registry, around the real `CommandRuns`."""

    def __init__(self, supervisor, world, history):
        super().__init__(supervisor.machine, world)
        self.name, self.registry, self.limits = self.machine.name, self, supervisor.limits
        self.host = Host(self.name, NO_GPUS, None, SimpleNamespace(expire=lambda: None), restarts=history)
        self.handlers, self.command_handlers = {}, {}
        self.alerts = SimpleNamespace(election=SimpleNamespace(add_late_peer=lambda address: asyncio.sleep(0)))
        self.runs = SimpleNamespace(begin_command=lambda: None, record_launch_failure=lambda incident: None)
        self.reader = asyncio.StreamReader(loop=self.loop)
        self._supervisor, self._is_cancelled = supervisor, False
        self.loop.create_task(self._serve())

    async def _serve(self):
        supervisor = self._supervisor
        settings = Settings(limits=self.limits)
        runs = CommandRuns(
            self, settings, supervisor.launch, supervisor, self.reader, supervisor.receive, preloads=False
        )
        await runs.run()
        self.loop.call_soon(self.shut_down)
        self.loop.call_soon(supervisor.lose_sidecar)

    def _new_state(self, spec):
        restarts = self.host.restarts
        return JobState(spec.world_size, self.name, self._rng, restarts.allowed, restarts.used + 1), self.host

    def _new_job(self, spec):
        job = super()._new_job(spec)
        job.gossip.set_cancelled(self._is_cancelled, self.loop.time())
        return job

    async def answer(self, request):
        if self.running and (handler := self.handlers.get(type(request))):
            return await handler(request)
        return await super().answer(request)

    def record_condemned(self, rank):
        """Do nothing. A sidecar also condemns ranks for another node's launcher, with no verdict on their attempt."""

    def catch_up(self):
        for process in list(self.ranks):
            self.notice(process)

    def mark_cancelled(self):
        self._is_cancelled = True
        for job in self.jobs.values():
            job.gossip.set_cancelled(True, self.loop.time())


class Supervisor:
    """Stands in for the process of `meshdog run`. `start(supervisor)` starts the command, and returns its processes."""

    def __init__(self, world, machine, launch, limits, history, start):
        self.machine, self.launch, self.limits, self._world, self._start = machine, launch, limits, world, start
        self.runs, self.processes = 0, []
        self.status = self.exited_at = None
        self.was_interrupted = self.was_terminated = False
        self._refuses_restart = False
        self._outcome = self._heard_at = None  # `_heard_at` is None while the command runs.
        machine.processes.clear()
        self.sidecar = machine.daemon = Sidecar(self, world, history)
        world.daemons.append(self.sidecar)
        self._start_command()

    @property
    def has_sidecar(self):
        return self.sidecar.running

    @property
    def is_stuck(self):
        return any(process.is_stuck for process in self.processes)

    def _send(self, **message):
        self.sidecar.loop.call_soon(self.sidecar.reader.feed_data, json.dumps(message).encode() + b"\n")

    def _start_command(self):
        self.processes, self._heard_at = self._start(self), None
        self._hold = SignalHold()
        self.runs += 1
        self._send(command=self.runs)

    def when_awake(self, action):
        if self.machine.frozen:
            self._world.timeline.after(_POLL_S, self.when_awake, action)
        elif self.status is None:
            action()

    def reap(self):
        """Handle the exit of the command."""
        self._heard_at = self._world.timeline.now
        self._send(status=self.processes[0].status)
        self._wait_for_sidecar(self.runs)

    def _wait_for_sidecar(self, run):
        now = self._world.timeline.now
        if run != self.runs or self.status is not None:
            return
        if not self.has_sidecar or now - self._heard_at > SILENT_S:
            self.exit()
        else:
            self._world.timeline.after(_POLL_S, self.when_awake, lambda: self._wait_for_sidecar(run))

    def receive(self, **message):
        if self._heard_at is not None:
            self._heard_at = self._world.timeline.now
        self._outcome = message.get("outcome", self._outcome)
        self._hold.update(message)
        if message.get("restart") and self._refuses_restart:
            self._send(command=None)
        elif message.get("restart"):
            self._start_command()

    def lose_sidecar(self):
        self.machine.kill_daemon(self.sidecar)
        self._hold.update({"release": True})

    def press_ctrl_c(self):
        self.was_interrupted = self._refuses_restart = True
        self._pass_on(signal.SIGINT)

    def receive_signal(self, number):
        """Handle SIGTERM, or SIGUSR1. The command ignores a SIGUSR1 that is passed on."""
        is_running, was_holding = self._heard_at is None, self._hold.is_holding
        may_hold = is_running or (was_holding and number == signal.SIGTERM)
        self.was_terminated |= number == signal.SIGTERM
        self._refuses_restart |= number == signal.SIGTERM and not is_running
        if may_hold and (message := self._hold.receive(number, self._world.timeline.now)) is not None:
            self._send(**message)
            if not was_holding:
                self._pass_on_when_due()
        elif number == signal.SIGTERM:
            self._pass_on(number)

    def _pass_on_when_due(self):
        if self._heard_at is not None or not self._hold.is_holding:
            return
        if self._hold.take_due(self._world.timeline.now):
            self._pass_on(signal.SIGTERM)
        else:
            self._world.timeline.after(_POLL_S, self.when_awake, self._pass_on_when_due)

    def _pass_on(self, number):
        self._send(signalled=number)
        for process in self.processes:
            process.end(-number)

    def exit(self):
        self.lose_sidecar()
        status = self.processes[0].status
        self.status = self._outcome or (status if status >= 0 else 128 - status)
        self.exited_at = self._world.timeline.now
        self._world.log(f"{self.machine.name} exits with {self.status}")

    def kill(self):
        """End everything on the node, as a scheduler does."""
        self.lose_sidecar()
        self.status, self.exited_at = 128 + signal.SIGKILL, self._world.timeline.now
        for process in self.processes:
            process.is_stuck = False
            process.end(-signal.SIGKILL)


@contextlib.contextmanager
def simulated_commands(world):
    """Keep the production sidecar away from this machine's processes, files, resolver and random numbers."""

    async def resolve(host, uid):
        return [host]

    stand_ins = {
        "watchdog.sidecar.command_runs.ChildCommand": Command,
        "watchdog.sidecar.command_runs.ProcessTable": lambda: SimpleNamespace(children=lambda parent: ()),
        "watchdog.sidecar.child_command.ProcessTree": lambda *_: None,
        "watchdog.sidecar.launcher_checkin.resolve": resolve,
        "watchdog.common.termination_message.write_for_kubernetes": lambda reason: None,
        "watchdog.common.stderr.write": lambda lines: world.log(lines.strip().splitlines()[0]),
        "watchdog.common.stderr.strftime": lambda format: "",  # A seed must give the same log each time.
        "secrets.token_hex": lambda size: world.rng.randbytes(size).hex(),
    }
    with contextlib.ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(mock.patch(name, stand_in))
        yield
