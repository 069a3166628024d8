"""The daemon: it creates the parts, connects them, opens the sockets and ticks."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
import time
from collections.abc import Awaitable, Callable
from functools import partial

from watchdog.core.fmt import address_text
from watchdog.core.mesh.wire import Address, LeaseRequest, Request
from watchdog.core.processes.coming_verdict import may_get_verdict
from watchdog.daemon.alerts.dispatcher import Dispatcher
from watchdog.daemon.api.commands import Commands
from watchdog.daemon.base.routine_timers import end_rests_before
from watchdog.daemon.base.sd_notify import SystemdNotifier
from watchdog.daemon.base.setup_problems import SetupProblems
from watchdog.daemon.base.tasks import may_fail, spawn, until
from watchdog.daemon.config.keys import load_keys, watch_key_file
from watchdog.daemon.config.reload import Reloader
from watchdog.daemon.config.settings import Settings
from watchdog.daemon.control import routing
from watchdog.daemon.control.hardware_warnings import HardwareWarnings
from watchdog.daemon.control.registry import Registry
from watchdog.daemon.control.saved_ranks import RankSaver
from watchdog.daemon.control.tick_interval import TICK_S, next_tick_s
from watchdog.daemon.control.verdict_log import VerdictLog
from watchdog.daemon.hardware.monitor import HardwareMonitor
from watchdog.daemon.incidents.recorder import Recorder
from watchdog.daemon.incidents.store import Store
from watchdog.daemon.job import startup_checks
from watchdog.daemon.metrics.stall_time import StallTime
from watchdog.daemon.net.mesh_transport import MeshTransport
from watchdog.daemon.net.unix_messages import AnyMessage, CliRequest, Hello
from watchdog.daemon.net.unix_server import Connection, UnixServer
from watchdog.daemon.runs.run_log import RunLog

log = logging.getLogger(__name__)
_UNHEALTHY_AFTER_S = 5  # /healthz fails after this long with no complete tick, which is many ticks even under load.
_SAVE_S = 1  # For the last save of the ranks at shutdown. A slow disk must not hold up a restart.
# At shutdown, for a kill that is under way: the default `grace` timeout, and the check after SIGKILL.
_FINISH_S = 15
# A daemon that may never be started again stops waiting this long after the signal. Kubernetes sends SIGKILL after
# 30 s by default, and closing takes a few more if a webhook or the disk hangs.
_LAST_STOP_S = 20
_LATE_KILL_S = 3  # Beyond that, for a kill that began during the wait.
_VERDICT_S = 8  # Of that, for a verdict on ranks that have failed: the default `deadlock` timeout, and a roll call.
_AFTER_LEAVING_S = 5  # Of that, for the alerts that stopping itself causes. Nothing is watched meanwhile.


class Daemon:
    """One node's daemon, as a service or as a sidecar."""

    def __init__(self, settings: Settings, local: UnixServer, notifier: SystemdNotifier | None = None) -> None:
        self._settings, self._notifier = settings, notifier or SystemdNotifier({})
        self.alerts_wait_s = 0.0  # How long a shutdown waits for unsent alerts. A service sends them at its next start.
        self.is_last_run = False  # No systemd will start it again, and its state folder may be deleted, as in a pod.
        self.name, self.limits, self.is_ready = settings.node, settings.limits, False
        # The handlers of the mesh requests that name no job.
        self.handlers: dict[type[Request], Callable[[Request], Awaitable[object]]] = {}
        # For a sidecar: the handlers of its own commands, and a function to call at every tick.
        self.command_handlers: dict[str, Callable[[CliRequest, int], Awaitable[object]]] = {}  # With the pid.
        self.on_tick: Callable[[], None] = lambda: None
        self._problems = SetupProblems()
        self.mesh = MeshTransport(settings.bind, load_keys(settings), settings.keyed, self._problems, settings.ports)
        self.store = Store(settings.state_dir)
        self._hardware = HardwareMonitor(settings)
        self.alerts = Dispatcher(settings.state_dir, self.mesh, self.store.all)
        self.handlers[LeaseRequest] = self.alerts.election.serve
        self.recorder = Recorder(self.store, self.alerts.dispatch)
        self.registry = Registry(settings, self.mesh, self.recorder, self._hardware, self._problems)
        self._hardware_warnings = HardwareWarnings(self.registry.host, self.recorder)
        self.reloader = Reloader(settings, self._configure, self._problems, self._notifier)
        self._stall_time = StallTime()
        self.runs = RunLog(settings.state_dir)
        self._commands = Commands(self.registry.host, self.registry, self.store, self._problems, self.runs)
        self._local = local
        self.rank_saver: RankSaver | None = None  # A sidecar has none, since it is never started again.
        self._ticked_at = time.monotonic()

    async def run(self, stop: asyncio.Event) -> None:
        """Serve until `stop` is set, then finish any kill and leave every job's mesh."""
        settings = self._settings
        async with contextlib.AsyncExitStack() as stack:
            http = "off" if settings.http is None else address_text(await self._serve_http(settings.http, stack))
            jobs = self.registry.jobs.values()
            self.mesh.on_gossip = partial(routing.deliver, jobs)
            self.mesh.on_other_key = self._on_other_key
            await self.mesh.start(self._answer)
            if settings.key_file is not None:
                adopt = partial(setattr, self.mesh, "keys")
                stack.callback(spawn(watch_key_file(settings.key_file, self.mesh.keys, adopt, self._problems)).cancel)
            stack.callback(self.mesh.close)
            stack.push_async_callback(self._hardware.close)
            stack.callback(spawn(self._hardware.run()).cancel)
            stack.callback(spawn(self.store.follow_inherited(settings.node)).cancel)
            self.alerts.configure((*settings.webhooks, *settings.commands))
            stack.push_async_callback(self.alerts.close)
            gc.freeze()  # All that exists by now stays for good, and would add 30 ms to each full collection.
            if self.rank_saver is not None:
                self.rank_saver.restore()
                stack.callback(spawn(self.rank_saver.keep_saving()).cancel)
            self._local.start(self._on_first_message)
            listening = f"socket {settings.socket}, mesh {address_text(self.mesh.address)}, http {http}"
            log.info("node %s is ready: mode %s, %s", settings.node, settings.mode, listening)
            self._ticker: asyncio.Handle = asyncio.get_running_loop().call_soon(self._tick)
            self.is_ready = True
            self._notifier.send("READY=1")
            await stop.wait()
            self._notifier.send("STOPPING=1")
            deadline, verdict_log = time.monotonic() + _LAST_STOP_S, VerdictLog(self.store, settings.socket)
            if self.is_last_run:
                await self._report_before_leaving(verdict_log, deadline)
            await self._finish_kills(deadline)
            self._ticker.cancel()
            if self.rank_saver is not None:
                await asyncio.wait([spawn(self.rank_saver.save())], timeout=_SAVE_S)
            for job in jobs:
                job.leave()
            self._hardware_warnings.resolve_all()
            self.mesh.on_gossip = lambda message, address: None  # Ticks have stopped, so accept no more verdicts.
            await asyncio.gather(self.store.flush(2), self.runs.close())
            if self.alerts_wait_s:
                await self.alerts.deliver_all(self.alerts_wait_s)
            elif self.is_last_run:
                await verdict_log.print_new()
                await self.alerts.deliver_all(_AFTER_LEAVING_S, min(_AFTER_LEAVING_S, deadline - time.monotonic()))

    async def _finish_kills(self, deadline: float) -> None:
        jobs, wait_s = self.registry.jobs.values(), min(_FINISH_S, max(_LATE_KILL_S, deadline - time.monotonic()))
        await until(lambda: not any(job.is_ending for job in jobs), wait_s)

    async def _report_before_leaving(self, verdict_log: VerdictLog, deadline: float) -> None:
        """Wait for the verdicts of jobs that have just failed, print them, and deliver the alerts.

        The daemon still ticks meanwhile, so a job that runs on is watched, and its other nodes get true reports.
        """
        self.alerts.stop_awaiting_old_alerts()
        jobs, stopped_at = self.registry.jobs.values(), time.monotonic()

        def has_all_verdicts() -> bool:
            unjudged = (job for job in jobs if job.current.verdict is None and not job.live_ranks)
            is_coming = any(may_get_verdict(job.report(job.current).ranks, job.state.others_alive) for job in unjudged)
            is_gathering = any(ending.is_gathering for job in jobs for ending in job.endings.values())
            # Without pidfds, only the next tick sees that a rank has exited.
            return (self._ticked_at > stopped_at or not jobs) and not (is_coming or is_gathering)

        with may_fail("wait for a verdict"):
            await until(lambda: self.alerts.is_wait_cancelled or has_all_verdicts(), _VERDICT_S)
        await verdict_log.print_new()
        left_s = deadline - time.monotonic()
        await self.alerts.deliver_all(left_s, left_s)

    async def _serve_http(self, address: Address, stack: contextlib.AsyncExitStack) -> Address:
        """Start the HTTP server. Import it only now: that is half of the start-up time, and few sidecars need it."""
        from watchdog.daemon.api.http_routes import HttpRoutes
        from watchdog.daemon.metrics.node import build_scrapes

        parts = self.registry, self.mesh, self.store, self._stall_time, self.reloader, self.runs, self.alerts.outbox
        web = HttpRoutes(self._commands, build_scrapes(*parts).scrape, self._is_healthy)
        stack.push_async_callback(web.close)
        return await web.start(address)

    def _configure(self, settings: Settings) -> None:
        self.registry.configure(settings)
        self.alerts.configure((*settings.webhooks, *settings.commands))

    def _tick(self) -> None:
        rest_s, jobs = TICK_S, self.registry.jobs.values()
        try:
            self.registry.tick()
            self._hardware_warnings.update(jobs, time.monotonic())
            self._stall_time.update(jobs, now := time.monotonic())
            self.runs.update(jobs, now)
            self._ticked_at, rest_s = now, next_tick_s(jobs, now)
            self._notifier.on_tick(len(jobs), now)
            self.on_tick()
            self.reloader.renew_problem()
            for name, text in self.alerts.outbox.problems.items():
                self._problems.report(("alerts", name), text)
        except Exception:
            self.registry.internal_errors += 1
            log.exception("internal error")
        self._ticker = timer = asyncio.get_running_loop().call_later(rest_s, self._tick)
        end_rests_before(timer.when())

    async def _answer(self, request: Request) -> object:
        handler = self.handlers.get(type(request)) or partial(routing.answer, self.registry.jobs.values())
        return await handler(request)

    def _on_other_key(self, packet: bytes, address: Address) -> None:
        for job in self.registry.jobs.values():
            startup_checks.handle_other_key(job, packet, address)

    def _is_healthy(self) -> bool:
        """Return whether the loop is ticking, and no job's ticks keep failing."""
        last_good_at = min([self._ticked_at, *self.registry.failing_since.values()])
        return time.monotonic() - last_good_at < _UNHEALTHY_AFTER_S

    def _on_first_message(self, connection: Connection, message: AnyMessage) -> None:
        if isinstance(message, Hello):
            self.registry.register(connection, message)
        elif isinstance(message, CliRequest):
            connection.on_message = lambda message: None
            spawn(self._answer_command(connection, message))
        else:
            connection.close()

    async def _answer_command(self, connection: Connection, command: CliRequest) -> None:
        with contextlib.closing(connection):
            if (handler := self.command_handlers.get(command.name)) is not None:
                await connection.answer({"result": await handler(command, connection.pid)})
            else:
                await connection.answer(await self._commands.run(command, connection.uid))


def allow_many_files() -> None:
    """Raise the limit on open files as far as allowed, since each rank takes five descriptors."""
    with contextlib.suppress(ValueError, OSError):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


async def serve(settings: Settings, reread: Callable[[], Settings] | None = None) -> None:
    """Run the daemon until SIGTERM or SIGINT. SIGHUP calls `reread`. Raises ConfigError if it cannot start."""
    allow_many_files()
    stop = asyncio.Event()
    is_last_run = not os.environ.get("NOTIFY_SOCKET")
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    signal.signal(signal.SIGHUP, lambda *_: None)  # A SIGHUP during start-up must not end the daemon.
    with contextlib.closing(UnixServer(settings.socket)) as local:
        node = Daemon(settings, local, SystemdNotifier(os.environ))
        node.rank_saver, node.is_last_run = RankSaver(settings.socket, node.registry), is_last_run
        node.registry.garbage.empties_jobs = True

        def on_ctrl_c() -> None:
            node.alerts.is_wait_cancelled = stop.is_set()
            stop.set()

        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, on_ctrl_c)
        reload = partial(node.reloader.reload, reread or (lambda: settings))
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, lambda: spawn(reload()))
        spare_dir = f"{settings.socket}.state"  # Writable, and seldom on the same disk as `state_dir`.
        node.store.restore_from(spare_dir)
        await node.run(stop)
        if node.store.unsaved and await node.store.save_elsewhere(spare_dir):
            log.warning("%d incident(s) are kept in %s until the next start", node.store.unsaved, spare_dir)
