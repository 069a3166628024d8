"""The sidecar's process: a node daemon that lives as long as its job does."""

import asyncio
import contextlib
import dataclasses
import fcntl
import glob
import json
import logging
import os
import signal
import socket
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from functools import partial
from typing import Any

from collectors import processes
from collectors.families import ProcessTable
from watchdog.common import shm_layout, sockets, termination_message
from watchdog.common.stderr import say
from watchdog.daemon.actions.kill import once_readable
from watchdog.daemon.base.errors import ConfigError
from watchdog.daemon.base.tasks import clock, spawn, until
from watchdog.daemon.config.paths import incident_folder
from watchdog.daemon.config.settings import Settings
from watchdog.daemon.control.tick_interval import TICK_S
from watchdog.daemon.main import Daemon, allow_many_files
from watchdog.daemon.net.unix_server import UnixServer
from watchdog.sidecar import shutdown
from watchdog.sidecar.child_command import ChildCommand
from watchdog.sidecar.inheritance import fill_closed_streams
from watchdog.sidecar.launch_spec import read_launch
from watchdog.sidecar.launcher_monitor import LauncherMonitor
from watchdog.sidecar.settings import sidecar_settings, spare_state_dir
from watchdog.sidecar.signals import ENDING, PASSED_ON

_FIRST_RANK_S, _NEXT_RANK_S = 60, 10
_STALE_S = 86400
_LOOK_S = 0.5  # For the end of a job that may run for weeks.
_ALERTS_S = 20  # Within the 30 s that Slurm and Kubernetes leave between SIGTERM and SIGKILL.


def _serve(main: Coroutine[Any, Any, None]) -> None:
    # What a scheduler sends to all of a job's processes is meant for the trainer.
    for number in PASSED_ON:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    fill_closed_streams()
    logging.basicConfig(format="meshdog: %(message)s", level=logging.ERROR)
    allow_many_files()
    try:
        asyncio.run(main)
    except (ConfigError, OSError) as error:
        say(str(error))


def _sweep() -> None:
    """What sidecars left behind when a scheduler killed them."""
    for lock in glob.glob(f"{sockets.private_folder()}/run-*.sock.lock"):
        with contextlib.suppress(OSError), open(lock) as file:
            if time.time() - os.fstat(file.fileno()).st_mtime > _STALE_S:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                for path in glob.glob(f"{lock.removesuffix('.lock')}*"):
                    os.unlink(path)


@contextlib.asynccontextmanager
async def _running(settings: Settings) -> AsyncIterator[Daemon]:
    _sweep()
    with contextlib.closing(UnixServer(settings.socket)) as local:
        node, stop = Daemon(settings, local), asyncio.Event()
        node.alerts_patience_s = _ALERTS_S
        running = asyncio.ensure_future(node.run(stop))
        try:
            await until(lambda: node.is_ready or running.done(), float("inf"))
            if running.done():
                running.result()
            yield node
        finally:
            stop.set()
            await asyncio.wait([running])
            if node.store.unsaved and await node.store.save_elsewhere(spare_dir := spare_state_dir(settings)):
                say(f"the evidence is in {incident_folder(spare_dir)}, which a reboot may empty")


def serve_run(channel_fd: int) -> None:
    """For `meshdog run`, whose supervisor is at the other end."""
    _serve(_for_command(socket.socket(fileno=channel_fd)))


async def _for_command(channel: socket.socket) -> None:
    supervisor = processes.find(os.getppid())
    channel.set_inheritable(False)
    reader, writer = await asyncio.open_unix_connection(sock=channel, limit=1 << 20)

    def tell(**message: object) -> None:
        if not writer.is_closing():
            writer.write(json.dumps(message).encode() + b"\n")

    order = json.loads(await reader.readline())
    launch = read_launch(order["command"], os.environ)
    if launch.warning:
        say(launch.warning)
    settings = sidecar_settings(order["flags"], launch.is_local, say, launch.port)
    path = settings.socket or f"{sockets.private_folder()}/run-{os.urandom(6).hex()}.sock"
    settings = dataclasses.replace(settings, socket=path)
    async with _running(settings) as node:
        spared = set(ProcessTable().children(supervisor)) if supervisor else set()  # The command is not there yet.
        tell(socket=path)
        if supervisor is None or not (line := await reader.readline()):
            return
        command = ChildCommand(json.loads(line)["command"], supervisor, spared, clock())
        custody = LauncherMonitor(node, settings, launch, command)
        following = spawn(_follow(reader, command, node, tell))
        await custody.run()
        if (outcome := custody.outcome) is not None:
            tell(outcome=shm_layout.EXIT_RETRY if outcome.finding.restart else shm_layout.EXIT_FINAL)
            termination_message.leave_for_kubernetes(outcome.reason)
    following.cancel()
    _say_where(node, settings)
    with contextlib.suppress(OSError):
        os.unlink(f"{path}.lock")


async def _follow(reader: asyncio.StreamReader, command: ChildCommand, node: Daemon, tell: Callable[..., None]) -> None:
    spawn(_reassure(command, tell))
    with contextlib.suppress(ConnectionError):
        while line := await reader.readline():
            message = json.loads(line)
            if "signalled" in message:
                command.signalled = True
                node.registry.note_cancelled()
                node.alerts.is_abandoned = command.status is not None and message["signalled"] == signal.SIGINT
                for rank in shutdown.live_ranks(node) if command.status is not None else ():
                    # They have no launcher left to pass it on.
                    spawn(once_readable(partial(rank.process.send, message["signalled"])))
            if "status" in message:
                command.note_status(message["status"])
    # The supervisor was killed, and the command runs on.
    while command.process is not None and await once_readable(command.process.is_alive):
        await asyncio.sleep(TICK_S)
    command.note_status(0)


async def _reassure(command: ChildCommand, tell: Callable[..., None]) -> None:
    while True:
        await asyncio.sleep(1)
        if command.status is not None:
            tell()


def _say_where(node: Daemon, settings: Settings) -> None:
    for incident in (each for each in node.store.all() if each.id in node.store.added and not each.is_warning):
        if node.store.unsaved:
            say(f"the evidence could not be saved in {settings.state_dir}")
            return
        say(f"the evidence is in {incident_folder(settings.state_dir)}/{incident.id}.json")


def serve_ranks(path: str) -> None:
    """For `init(daemon=True)`. It leaves a little after the last rank, in case its launcher starts more."""
    _serve(_for_ranks(path))


async def _note_cancelled(node: Daemon, signalled: asyncio.Event) -> None:
    await signalled.wait()
    node.registry.note_cancelled()


async def _is_wanted(node: Daemon, signalled: asyncio.Event, patience_s: float) -> bool:
    if not await until(lambda: node.registry.has_processes or signalled.is_set(), patience_s):
        await node.alerts.deliver_all(_ALERTS_S)  # While it still watches, since a rank may come meanwhile.
    return node.registry.has_processes or signalled.is_set()


async def _for_ranks(path: str) -> None:
    settings = dataclasses.replace(sidecar_settings({}, False, say), socket=path)
    signalled = asyncio.Event()
    for number in ENDING:
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    async with _running(settings) as node:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Whoever reads the first rank's stderr must see it end.
        patience_s = _FIRST_RANK_S
        spawn(_note_cancelled(node, signalled))
        while await _is_wanted(node, signalled, patience_s):
            await until(lambda: not node.registry.has_processes, float("inf"), _LOOK_S)
            await shutdown.drain(node, lambda: signalled.is_set() or node.registry.has_processes)
            patience_s = _NEXT_RANK_S
            if signalled.is_set() and not node.registry.has_processes:
                break
