"""While no thread can be started, the daemon logs no traceback. Afterwards it does the work that it had to postpone."""

import asyncio
import contextlib
import os
import pwd
import select
import socket
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
from harness.dispatchers import Node, incident, on_a_loop, start_nodes, wait, wait_for_outcomes
from harness.dispatchers import receiver_with_short_waits as receiver_with_short_waits
from harness.processes import free_port
from harness.receivers import toml

from watchdog.core.startup.launcher_table import Launcher
from watchdog.daemon.api.commands import Commands
from watchdog.daemon.base import tasks
from watchdog.daemon.base.sd_notify import SystemdNotifier
from watchdog.daemon.base.setup_problems import SetupProblems
from watchdog.daemon.base.tasks import compute, in_thread
from watchdog.daemon.config.reload import Reloader
from watchdog.daemon.config.settings import Settings
from watchdog.daemon.incidents.store import Store
from watchdog.daemon.metrics.jobs import OwnerNames
from watchdog.daemon.net.mesh_transport import MeshTransport
from watchdog.daemon.net.unix_messages import CliRequest
from watchdog.daemon.ranks import stderr_writer
from watchdog.daemon.ranks.hook_session import HookSession
from watchdog.sidecar.launch_spec import Launch
from watchdog.sidecar.launcher_checkin import CheckInClient


@contextlib.contextmanager
def no_threads():
    """Make every start of a thread fail. Yields the mock of `Thread.start`."""
    refusal = RuntimeError("can't start new thread")
    with (
        mock.patch.object(tasks, "_spare", mock.MagicMock(**{"pop.side_effect": IndexError})),
        mock.patch.object(threading.Thread, "start", side_effect=refusal) as start,
    ):
        yield start


@pytest.fixture(autouse=True)
def no_traceback(caplog):
    yield
    assert [record.getMessage() for record in caplog.get_records("call") if record.exc_info] == []


@on_a_loop
async def test_the_future_raises_an_os_error():
    with no_threads(), pytest.raises(OSError, match="thread"):
        await in_thread(print)


@on_a_loop
async def test_a_computation_runs_on_the_loop_only_while_there_is_no_thread_for_it():
    with no_threads():
        assert await compute(threading.current_thread) is threading.current_thread()
    assert await compute(threading.current_thread) is not threading.current_thread()


@on_a_loop
async def test_a_notice_leaks_no_descriptor(tmp_path, caplog):
    with open(tmp_path / "stderr", "ab") as file, no_threads():
        before = len(os.listdir("/proc/self/fd"))
        await stderr_writer.write([SimpleNamespace(uid=0, hook=SimpleNamespace(stderr_fd=file.fileno()))], "verdict\n")
        await wait(lambda: caplog.text)
        assert len(os.listdir("/proc/self/fd")) <= before


@on_a_loop
async def test_a_ranks_stderr_is_closed_later():
    reader, writer = socket.socketpair()
    with reader:
        with no_threads() as start:
            HookSession.close_stderr(SimpleNamespace(stderr_fd=writer.detach()))
            await wait(lambda: start.called)
        await wait(lambda: select.select([reader], [], [], 0)[0])
        assert reader.recv(1) == b""


@pytest.mark.parametrize(
    "fault",
    [no_threads, lambda: mock.patch("pwd.getpwuid", side_effect=KeyError)],
    ids=["no thread", "the user database cannot be read"],
)
@on_a_loop
async def test_a_later_scrape_has_the_name_of_a_jobs_owner(fault):
    names, uid = OwnerNames(), os.getuid()
    with fault() as failed:
        assert names.get(uid) == ""
        await wait(lambda: failed.called)
        assert names.get(uid) == ""
    await wait(lambda: names.get(uid) == pwd.getpwuid(uid).pw_name)


@on_a_loop
async def test_a_reload_says_why_it_failed():
    problems = SetupProblems()
    reloader = Reloader(Settings(), lambda new: None, problems, SystemdNotifier({}))
    with no_threads():
        await reloader.reload(Settings)
    assert not reloader.succeeded
    assert problems.current == ["not reloaded, so the old settings stay: no thread can be started; reload again"]


@on_a_loop
async def test_explain_says_why_it_failed_and_works_later(tmp_path):
    store, stored = Store(str(tmp_path)), incident()
    store.put(stored)
    await store.flush(30)
    commands, command = Commands(None, None, store, SetupProblems(), None), CliRequest("explain", stored.id)
    with no_threads():
        assert "no thread can be started" in (await commands.run(command, 0))["error"]
    assert (await commands.run(command, 0))["result"]["id"] == stored.id


@on_a_loop
async def test_an_alert_is_posted_later_and_its_command_runs_once(tmp_path, receiver):
    command = toml("commands", name="note", run=["sh", "-c", f"echo ran >> {tmp_path}/runs"])
    (node,) = await start_nodes(tmp_path, receiver.hook("json") + command)
    with no_threads():
        node.dispatch(incident())
        await wait(lambda: len(node.dispatcher.outbox.retries) + node.count("failed") == 2)
    await wait_for_outcomes([node], 2)
    assert (node.count("delivered"), len(receiver.alerts()), (tmp_path / "runs").read_text()) == (2, 1, "ran\n")


@on_a_loop
async def test_the_alerts_of_an_earlier_daemon_are_taken_over_later(tmp_path, receiver):
    receiver.answer("json", 503)
    (earlier,) = await start_nodes(tmp_path, receiver.hook("json"))
    earlier.dispatch(incident())
    await wait(lambda: earlier.dispatcher.outbox.retries)
    await earlier.stop()
    with no_threads() as start:
        later = await Node(tmp_path, earlier.name).start(receiver.hook("json"))
        await wait(lambda: start.called)
    receiver.answer("json", 200)
    await wait(lambda: later.count("delivered") == 1)


@on_a_loop
async def test_a_sidecar_finds_the_others_later():
    mesh, me = MeshTransport(("127.0.0.1", free_port()), [b"k" * 16], True, SetupProblems()), Launcher("id", "node0", 1)
    client = CheckInClient(Launch("job", "label", max_launchers=2), [("localhost", mesh.address[1])], mesh, lambda: me)
    await mesh.start(client.serve)
    with contextlib.closing(mesh):
        with no_threads():
            assert await client.report() is None
        await asyncio.sleep(0)
        assert await client.report() is not None
