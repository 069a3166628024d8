"""While no thread can be started, the daemon logs no traceback. Afterwards it does the work that it had to put off."""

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
from harness.dispatchers import Site, concluded, incident, on_a_loop, sites, wait
from harness.dispatchers import receiver_for_desks as receiver_for_desks
from harness.processes import free_port
from harness.receivers import toml

from watchdog.core.startup.launcher_table import Launcher
from watchdog.daemon.api.commands import Commands
from watchdog.daemon.base import tasks
from watchdog.daemon.base.sd_notify import SystemdNotifier
from watchdog.daemon.base.setup_problems import SetupProblems
from watchdog.daemon.base.tasks import in_thread
from watchdog.daemon.config.reload import Reloader
from watchdog.daemon.config.settings import Settings
from watchdog.daemon.incidents.store import Store
from watchdog.daemon.metrics.jobs import OwnerNames
from watchdog.daemon.net.mesh_transport import MeshTransport
from watchdog.daemon.net.unix_messages import Command
from watchdog.daemon.ranks import stderr_writer
from watchdog.daemon.ranks.hook_session import HookSession
from watchdog.sidecar.launch_spec import Launch
from watchdog.sidecar.launcher_checkin import CheckInClient


@contextlib.contextmanager
def no_threads():
    """Yields the mock that refuses to start one."""
    refusal = RuntimeError("can't start new thread")
    with (
        mock.patch.object(tasks, "_spare", mock.Mock(**{"pop.side_effect": IndexError})),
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
async def test_a_notice_leaks_no_descriptor(tmp_path, caplog):
    with open(tmp_path / "stderr", "ab") as file, no_threads():
        before = len(os.listdir("/proc/self/fd"))
        await stderr_writer.tell([SimpleNamespace(uid=0, hook=SimpleNamespace(stderr_fd=file.fileno()))], "verdict\n")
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
    troubles = SetupProblems()
    reloader = Reloader(Settings(), lambda new: None, troubles, SystemdNotifier({}))
    with no_threads():
        await reloader.reload(Settings)
    assert not reloader.succeeded
    assert troubles.current == ["not reloaded, so the old settings stay: no thread can be started; reload again"]


@on_a_loop
async def test_explain_says_why_it_failed_and_works_later(tmp_path):
    store, stored = Store(str(tmp_path)), incident()
    store.put(stored)
    await store.flush(30)
    control, command = Commands(None, None, store, SetupProblems()), Command("explain", stored.id)
    with no_threads():
        assert "no thread can be started" in (await control.run(command, 0))["error"]
    assert (await control.run(command, 0))["result"]["id"] == stored.id


@on_a_loop
async def test_an_alert_is_posted_later_and_its_command_runs_once(tmp_path, receiver):
    command = toml("commands", name="note", run=["sh", "-c", f"echo ran >> {tmp_path}/runs"])
    (site,) = await sites(tmp_path, receiver.hook("json") + command)
    with no_threads():
        site.tell(incident())
        await wait(lambda: len(site.desk.outbox.retries) + site.count("failed") == 2)
    await concluded([site], 2)
    assert (site.count("delivered"), len(receiver.alerts()), (tmp_path / "runs").read_text()) == (2, 1, "ran\n")


@on_a_loop
async def test_the_alerts_of_an_earlier_daemon_are_taken_over_later(tmp_path, receiver):
    receiver.answer("json", 503)
    (earlier,) = await sites(tmp_path, receiver.hook("json"))
    earlier.tell(incident())
    await wait(lambda: earlier.desk.outbox.retries)
    await earlier.stop()
    with no_threads() as start:
        later = await Site(tmp_path, earlier.name).start(receiver.hook("json"))
        await wait(lambda: start.called)
    receiver.answer("json", 200)
    await wait(lambda: later.count("delivered") == 1)


@on_a_loop
async def test_a_sidecar_finds_the_others_later():
    mesh, me = MeshTransport(("127.0.0.1", free_port()), [b"k" * 16], True, SetupProblems()), Launcher("id", "node0", 1)
    muster = CheckInClient(Launch("job", "label", most=2), [("localhost", mesh.address[1])], mesh, lambda: me)
    await mesh.start(muster.serve)
    with contextlib.closing(mesh):
        with no_threads():
            assert await muster.report() is None
        await asyncio.sleep(0)
        assert await muster.report() is not None
