"""The sidecar's side of each run of the command: following the supervisor, and telling it to restart or to exit."""

import asyncio
import contextlib
import json
import signal
from collections.abc import Callable

from msgspec.structs import replace

from collectors.families import ProcessTable
from collectors.processes import Process
from watchdog.common import shm_layout, termination_message
from watchdog.common.stderr import print_notice
from watchdog.core.failures import Next
from watchdog.core.mesh.wire import RestartVote
from watchdog.core.retries.decision import exit_because
from watchdog.core.startup.launch import Launch
from watchdog.daemon.actions.kill import retry_on_os_error
from watchdog.daemon.base.tasks import clock, spawn
from watchdog.daemon.config.settings import Settings
from watchdog.daemon.control.tick_interval import TICK_S
from watchdog.daemon.main import Daemon
from watchdog.daemon.restarts.voting import Leader, Voting
from watchdog.sidecar.child_command import ChildCommand
from watchdog.sidecar.held_signals import HeldSignals
from watchdog.sidecar.launcher_monitor import LauncherMonitor
from watchdog.sidecar.restarter import Restarter

_KEEPALIVE_S = 0.1  # The supervisor looks for signals at each one, and a signal must forestall a restart.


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
    ) -> None:
        self._node, self._settings, self._launch = node, settings, launch
        self._supervisor, self._reader, self._send = supervisor, reader, send
        self._excluded = set(ProcessTable().children(supervisor))  # These are no part of the command.
        self._voting = Voting(node.mesh)
        self._tasks: list[asyncio.Task[None]] = []
        node.handlers[RestartVote] = self._voting.serve

    async def run(self) -> None:
        """Return when the command has ended for the last time, and the supervisor has its exit status."""
        history, pid = self._node.registry.host.restarts, await self._next_command()
        leader: Leader | None = None
        while pid is not None:
            command, monitor = self._watch(pid)
            restarter = Restarter(self._node, self._voting, monitor, command, leader)
            step, leader = await restarter.run(), restarter.leader
            if step is None or monitor.incident is None or monitor.outcome is None:
                if monitor.was_preempted_alone:
                    self._send(outcome=shm_layout.EXIT_RETRY)
                return
            pid = None
            if step.action == Next.RESTART:
                self.close()
                await asyncio.wait(self._tasks)  # Only one task at a time can read from the supervisor.
                print_notice(f"restarting job {monitor.incident.job} (restart {history.used + 1})")
                self._send(restart=True)
                if (pid := await self._next_command()) is None:
                    step = exit_because(f"it was told to stop on {self._node.name}")
            monitor.record_next_step(step)
            if pid is None:
                self._send(outcome=shm_layout.EXIT_FINAL if step.forbids_retry else shm_layout.EXIT_RETRY)
                termination_message.write_for_kubernetes(monitor.outcome.reason)
            else:
                history.add(monitor.incident)
                history.used += 1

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

    def _watch(self, pid: int) -> tuple[ChildCommand, LauncherMonitor]:
        node, launch = self._node, self._launch
        if restart := node.registry.host.restarts.used:  # The launchers of each run check in afresh.
            launch = replace(launch, label=f"{launch.label}-{restart}")
        command = ChildCommand(pid, self._supervisor, self._excluded, clock())
        monitor = LauncherMonitor(node, self._settings, launch, command)
        held = HeldSignals(node, self._send, command)
        self._tasks = [spawn(self._follow_supervisor(command, held)), spawn(self._send_keepalives(command))]
        return command, monitor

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
