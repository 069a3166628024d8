"""The sidecar's side of each run of the command: following the supervisor, and telling it to restart or to exit."""

import asyncio
import contextlib
import json
import math
import os
import signal
from collections.abc import Callable, Sequence
from functools import partial

from msgspec.structs import replace

from collectors.families import ProcessTable
from collectors.processes import Process, find
from watchdog.common import shm_layout, stderr, termination_message
from watchdog.common.reaped_statuses import ReapedStatuses
from watchdog.common.stderr import print_notice
from watchdog.core import fmt
from watchdog.core.failures import Next
from watchdog.core.incident import Incident
from watchdog.core.mesh.wire import Address, RestartVote
from watchdog.core.retries.decision import exit_because, with_next_step
from watchdog.core.startup.launch import Launch
from watchdog.daemon.actions.kill import retry_on_os_error
from watchdog.daemon.base.tasks import clock, spawn, until
from watchdog.daemon.config.settings import Settings
from watchdog.daemon.control.tick_interval import TICK_S
from watchdog.daemon.main import Daemon
from watchdog.daemon.net.mesh_transport import MeshTransport
from watchdog.daemon.restarts.voting import Leader, Voting
from watchdog.sidecar.child_command import ChildCommand
from watchdog.sidecar.command_verdicts import CommandVerdicts
from watchdog.sidecar.held_signals import HeldSignals
from watchdog.sidecar.launcher_monitor import LauncherMonitor
from watchdog.sidecar.restarter import Restarter
from watchdog.sidecar.startup_monitor import StartupMonitor

_KEEPALIVE_S = 0.1  # The supervisor looks for signals at each one, and a signal must forestall a restart.
_STATUSES_S = 2  # Between two readings of the pipe for exit statuses, which holds 8,192 of them.


class CommandRuns:
    """Watches the first run of the command, and each restart. Create it before the supervisor starts the command."""

    def __init__(
        self,
        node: Daemon,
        settings: Settings,
        launch: Launch,
        supervisor: Process,
        reader: asyncio.StreamReader,
        send: Callable[..., None],
        preloads: bool,
    ) -> None:
        self._node, self._settings, self._launch = node, settings, launch
        self._supervisor, self._reader, self._send = supervisor, reader, send
        self._excluded = set(ProcessTable().children(supervisor))  # These are no part of the command.
        self._preloads = preloads
        self._standby: Process | None = None  # It is excluded until it becomes the command.
        self._voting = Voting(node.mesh)
        self._tasks: list[asyncio.Task[None]] = []
        self._leaders: Sequence[Leader] = ()  # Those of the latest restart. The first allowed it.
        self._place = 0  # This node's number among the job's nodes, in the order of their ranks.
        node.handlers[RestartVote] = self._voting.serve

    def take_statuses(self, pipe: int) -> None:
        """Give the ranks the exit statuses that the supervisor writes to this pipe."""
        os.set_inheritable(pipe, False)
        reaped = self._node.registry.host.reaped = ReapedStatuses(pipe, self._supervisor.pid)
        spawn(_keep_reading(reaped))

    async def run(self) -> None:
        """Return when the command has ended for the last time, and the supervisor has its exit status."""
        pid = await self._next_command()
        stderr.expect_job_output()
        while pid is not None:
            pid = await self._watch(pid)
        stderr.expect_job_output(has_ended=True)

    async def _watch(self, pid: int) -> int | None:
        """Watch one run of the command, and return the pid of the next if there is one."""
        node, settings, history = self._node, self._settings, self._node.registry.host.restarts
        node.runs.begin_command()
        command = ChildCommand(pid, self._supervisor, self._excluded, node.registry)
        node.command_handlers["exception"] = command.record_error
        held = HeldSignals(node, self._send, command)
        self._tasks = [spawn(self._follow_supervisor(command, held)), spawn(self._send_keepalives(command))]
        verdicts = CommandVerdicts(node.registry.host, node.registry.jobs, settings.limits)
        if self._preloads and history.used < history.allowed:
            self._tasks.append(spawn(self._ask_for_standby(verdicts)))
        launch, peers, leaders = self._launch, settings.peers, self._leaders
        if leaders:
            leader = leaders[0]
            launch = launch.restarted(history.used, leader.id, leader.size, self._place)
            verdicts.had_peers = leader.size > 1
            if launch.max_launchers != self._launch.max_launchers:
                peers = (leader.address if leader.id != leader.my_id else _own_address(node.mesh),)
        startup = StartupMonitor(node, settings, launch, peers, command, verdicts)
        monitor = LauncherMonitor(node, command, verdicts, startup, settings.limits.grace)
        restarter = Restarter(self._voting, verdicts, command, launch, startup.leader, leaders, startup.latest_reply)
        step = await restarter.run(monitor.run())
        incident, outcome = verdicts.incident, verdicts.outcome
        if incident is not None and verdicts.ending is None:
            node.runs.record_launch_failure(incident)
        if step is None or incident is None or outcome is None:
            if monitor.was_preempted_alone:
                self._send(outcome=shm_layout.EXIT_RETRY)
            return None
        next_pid = await self._restart(incident.job) if step.action == Next.RESTART else None
        if next_pid is None and step.action == Next.RESTART:
            step = exit_because(f"it was told to stop on {node.name}")
        _record_next_step(with_next_step(incident, replace(step, final=True)), verdicts, startup)
        if next_pid is None:
            self._send(outcome=shm_layout.EXIT_FINAL if step.forbids_retry else shm_layout.EXIT_RETRY)
            termination_message.write_for_kubernetes((verdicts.outcome or outcome).reason)
            return None
        history.add(incident)
        history.used += 1
        self._leaders = restarter.leaders
        if verdicts.ending is not None and verdicts.ending.facts.has_all_ranks:
            me, *others = verdicts.ending.facts.members
            self._place = sum((other.ranks, other.id) < (me.ranks, me.id) for other in others)
        return next_pid

    async def _restart(self, job: str) -> int | None:
        """Ask the supervisor to run the command again. Return its pid, or None if a signal has prevented that."""
        self.close()
        await asyncio.wait(self._tasks)  # Only one task at a time can read from the supervisor.
        for ended in self._node.registry.jobs.values():
            ended.state.attempts.close(clock())  # It has no verdict if it was ended because of a launcher.
        print_notice(f"restarting job {job} (restart {self._node.registry.host.restarts.used + 1})")
        if self._standby is not None:
            self._excluded.discard(self._standby)
            self._node.registry.host.released_at, self._standby = {self._standby: clock()}, None
        self._send(restart=True)
        return await self._next_command()

    async def _ask_for_standby(self, verdicts: CommandVerdicts) -> None:
        """Wait for the first step, so that the standby's imports do not slow the command's own."""
        await until(lambda: verdicts.has_trained, math.inf)
        self._send(trains=True)
        await retry_on_os_error(partial(self._supervisor.send_signal, signal.SIGCHLD))  # It waits only for signals.

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _next_command(self) -> int | None:
        """Return the pid of the command that the supervisor starts, 0 if that failed, or None if it starts none."""
        with contextlib.suppress(ConnectionError):
            while line := await self._reader.readline():
                if "command" in (message := json.loads(line)):
                    pid: int | None = message["command"]
                    return pid
        return None

    async def _follow_supervisor(self, command: ChildCommand, held: HeldSignals) -> None:
        """Apply the supervisor's messages: the signals that it has received, and the command's exit status."""
        node = self._node
        with contextlib.suppress(ConnectionError):
            while line := await self._reader.readline():
                message = json.loads(line)
                if "held" in message:
                    if message["held"] == signal.SIGTERM:
                        command.add_signal(signal.SIGTERM)
                    held.receive(message["held"])
                if "signalled" in message:
                    command.add_signal(number := message["signalled"])
                    node.registry.mark_cancelled()
                    node.alerts.is_wait_cancelled = command.status is not None and number == signal.SIGINT
                    if held.is_holding:
                        await held.give_up()
                    else:
                        held.pass_on(number)
                if message.get("standby"):
                    self._standby = await retry_on_os_error(partial(find, message["standby"]))
                    self._excluded.update(filter(None, [self._standby]))
                if "status" in message:
                    command.set_status(message["status"])
        # The supervisor was killed. The command keeps running, but its exit status can no longer be read.
        command.is_orphaned = True
        while command.process is not None and await retry_on_os_error(command.process.is_alive):
            await asyncio.sleep(TICK_S)
        command.set_status(0)

    async def _send_keepalives(self, command: ChildCommand) -> None:
        """Send empty messages after the command has exited, so that the supervisor keeps waiting."""
        await asyncio.wait([command.ended])
        while True:
            await asyncio.sleep(_KEEPALIVE_S)
            self._send()


async def _keep_reading(reaped: ReapedStatuses) -> None:
    while True:
        await asyncio.sleep(_STATUSES_S)
        reaped.read()


def _own_address(mesh: MeshTransport) -> Address:
    return ("127.0.0.1", mesh.address[1]) if mesh.listens_everywhere else mesh.address


def _record_next_step(incident: Incident, verdicts: CommandVerdicts, startup: StartupMonitor) -> None:
    """Store the incident with its final next step, and print that unless it is what the verdict's message said."""
    step, planned = incident.next_step, verdicts.incident
    if verdicts.ending is not None:
        printed = verdicts.ending.printed_next_step if verdicts.ending.attempt.assignments else ""
        verdicts.ending.set_next_step(step)
    else:
        printed = planned.next_step.text if planned else ""
        startup.store(incident, planned)
    if step.text != printed:
        outlook = fmt.fault_and_next(incident.fault_of, step.text)
        print_notice(f"job {incident.job}, incident {incident.id}. {outlook}")
