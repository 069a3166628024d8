"""The sidecar's two entry points, `serve_run` and `serve_ranks`. Each runs a daemon for as long as its job runs."""

import asyncio
import contextlib
import dataclasses
import fcntl
import glob
import json
import logging
import math
import os
import signal
import socket
import time
from collections.abc import AsyncIterator, Coroutine, Mapping
from typing import Any

from collectors import processes
from watchdog.common import sockets
from watchdog.common.stderr import print_notice
from watchdog.core.retries.history import RestartHistory
from watchdog.daemon.base.errors import ConfigError
from watchdog.daemon.base.tasks import clock, spawn, until
from watchdog.daemon.config.paths import incident_folder
from watchdog.daemon.config.settings import Settings, load_settings
from watchdog.daemon.main import Daemon, allow_many_files
from watchdog.daemon.net.unix_server import UnixServer
from watchdog.daemon.restarts import history_file
from watchdog.sidecar import shutdown
from watchdog.sidecar.command_runs import CommandRuns
from watchdog.sidecar.inheritance import fill_closed_streams
from watchdog.sidecar.job_output import JobOutputHandler
from watchdog.sidecar.launch_spec import read_launch
from watchdog.sidecar.settings import own_copy_folder, sidecar_settings, spare_state_dir
from watchdog.sidecar.signals import ENDING_SIGNALS, FORWARDED_SIGNALS
from watchdog.sidecar.summary import print_summary

_FIRST_RANK_S = 60  # Longer than the rank that started this sidecar waits for it to be ready.
_NEXT_RANK_S = 10  # How long to stay after the last rank has exited, in case its launcher starts more.
_STALE_S = 86400  # Far longer than any sidecar takes between creating its lock file and locking it.
_POLL_S = 0.5  # How often to check whether all ranks have exited. Slow, because the job may run for weeks.
_ALERTS_S = 20  # The wait for alerts at exit. Slurm and Kubernetes leave 30 s between SIGTERM and SIGKILL.


def _serve(main: Coroutine[Any, Any, None]) -> None:
    # A scheduler may send these signals to all of a job's processes, but they are meant for the trainer.
    for number in FORWARDED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    fill_closed_streams()
    logging.basicConfig(format="meshdog: %(message)s", level=logging.ERROR, handlers=[JobOutputHandler()])
    allow_many_files()
    try:
        asyncio.run(main)
    except (ConfigError, OSError) as error:
        print_notice(str(error))


def _remove_stale_sockets() -> None:
    """Remove the sockets and lock files of sidecars that were killed before they could clean up."""
    for lock in glob.glob(f"{sockets.private_folder()}/run-*.sock.lock"):
        with contextlib.suppress(OSError), open(lock) as file:
            if time.time() - os.fstat(file.fileno()).st_mtime > _STALE_S:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                for path in glob.glob(f"{lock.removesuffix('.lock')}*"):
                    os.unlink(path)


@contextlib.asynccontextmanager
async def _running(settings: Settings) -> AsyncIterator[Daemon]:
    """Run a daemon for the length of the block. Afterwards, write any unsaved incidents to `spare_state_dir`."""
    _remove_stale_sockets()
    with contextlib.closing(UnixServer(settings.socket)) as local:
        node, stop = Daemon(settings, local), asyncio.Event()
        node.alerts_wait_s, node.store.copy_folder = _ALERTS_S, own_copy_folder(settings)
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
                print_notice(f"the evidence is in {incident_folder(spare_dir)}, which a reboot may empty")


def serve_run(channel_fd: int) -> None:
    """Run the sidecar of `meshdog run`. `channel_fd` is a socket to the supervisor, which carries lines of JSON."""
    _serve(_watch_command(socket.socket(fileno=channel_fd)))


async def _watch_command(channel: socket.socket) -> None:
    supervisor = processes.find(os.getppid())
    channel.set_inheritable(False)
    reader, writer = await asyncio.open_unix_connection(sock=channel, limit=1 << 20)

    def send(**message: object) -> None:
        if not writer.is_closing():
            writer.write(json.dumps(message).encode() + b"\n")

    request, began = json.loads(await reader.readline()), clock()
    launch = read_launch(request["command"], os.environ)
    if launch.warning:
        print_notice(launch.warning)
    settings = sidecar_settings(request["flags"], launch.is_local, print_notice, launch.port)
    path = settings.socket or f"{sockets.private_folder()}/run-{os.urandom(6).hex()}.sock"
    settings = dataclasses.replace(settings, socket=path)
    async with _running(settings) as node:
        node.registry.host.time_limit_at = began + request["flags"].get("time_limit_s", math.inf)
        node.registry.host.restarts = _restart_history(request["flags"])
        if supervisor is None:
            send(socket=path)
            return
        runs = CommandRuns(node, settings, launch, supervisor, reader, send, bool(request["flags"].get("preload")))
        runs.take_statuses(request["statuses_fd"])
        send(socket=path)
        await runs.run()
    runs.close()
    _print_incident_paths(node, settings)
    print_summary(node.runs, settings.state_dir)
    with contextlib.suppress(OSError):
        os.unlink(f"{path}.lock")


def _restart_history(flags: Mapping[str, Any]) -> RestartHistory:
    """Return the restarts that are allowed, with the verdicts from before the job was last requeued."""
    if not (allowed := flags.get("restarts", 0)) or not history_file.was_requeued(os.environ):
        return RestartHistory(allowed)
    state_dir = load_settings(flags, os.environ, lambda warning: None).state_dir
    runs = history_file.read_runs(state_dir, os.environ, print_notice)
    return RestartHistory(allowed, verdicts=[verdict for run in runs for verdict in run])


def _print_incident_paths(node: Daemon, settings: Settings) -> None:
    for incident in (stored for stored in node.store.all() if stored.id in node.store.added and not stored.is_warning):
        if node.store.unsaved:
            print_notice(f"the evidence could not be saved in {settings.state_dir}")
            return
        print_notice(f"the evidence is in {incident_folder(settings.state_dir)}/{incident.id}.json")


def serve_ranks(path: str) -> None:
    """Run the sidecar of `init(daemon=True)` on the socket at `path`, until a little after the last rank has exited."""
    _serve(_watch_ranks(path))


async def _cancel_on_signal(node: Daemon, signalled: asyncio.Event) -> None:
    await signalled.wait()
    node.registry.mark_cancelled()


async def _wait_for_rank(node: Daemon, signalled: asyncio.Event, timeout_s: float) -> bool:
    """Wait for a rank to register or for a signal, and return whether either happened."""
    if not await until(lambda: node.registry.has_processes or signalled.is_set(), timeout_s):
        await node.alerts.deliver_all(_ALERTS_S)  # Before the daemon stops, because a rank may register meanwhile.
    return node.registry.has_processes or signalled.is_set()


async def _watch_ranks(path: str) -> None:
    settings = dataclasses.replace(sidecar_settings({}, False, print_notice), socket=path)
    signalled = asyncio.Event()
    for number in ENDING_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    async with _running(settings) as node:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Release the first rank's stderr, so that its reader gets EOF.
        timeout_s = _FIRST_RANK_S
        spawn(_cancel_on_signal(node, signalled))
        while await _wait_for_rank(node, signalled, timeout_s):
            await until(lambda: not node.registry.has_processes, float("inf"), _POLL_S)
            await shutdown.drain(node, lambda: signalled.is_set() or node.registry.has_processes)
            timeout_s = _NEXT_RANK_S
            if signalled.is_set() and not node.registry.has_processes:
                break
