"""Reading the settings again: what takes effect, and which problems the daemon still reports."""

import asyncio
from unittest import mock

from harness.dispatchers import on_a_loop, wait

from watchdog.daemon.base.errors import ConfigError
from watchdog.daemon.base.sd_notify import SystemdNotifier
from watchdog.daemon.base.setup_problems import SetupProblems
from watchdog.daemon.config.reload import Reloader
from watchdog.daemon.config.settings import Settings
from watchdog.daemon.control.discovery import Discovery
from watchdog.daemon.job.job_key import JobKey


@on_a_loop
async def test_a_good_reload_clears_the_old_problem_although_it_is_renewed_while_the_file_is_read():
    settings, problems = Settings(), SetupProblems()
    reloader = Reloader(settings, lambda new: None, problems, SystemdNotifier({}))

    def bad():
        raise ConfigError("a typo")

    await reloader.reload(bad)
    assert problems.current == ["not reloaded, so the old settings stay: a typo"]
    reloading = asyncio.create_task(reloader.reload(lambda: settings))
    await asyncio.sleep(0)  # It now waits for the thread that reads.
    reloader.renew_problem()
    await reloading
    assert problems.current == []


@on_a_loop
async def test_new_peers_are_adopted_although_this_nodes_addresses_cannot_be_read():
    mesh, job = mock.Mock(ports=(), address=("127.0.0.1", 1)), mock.MagicMock()
    job.key = JobKey(0, "label", "localhost", 2)
    discovery = Discovery(Settings(), mesh, SetupProblems())
    with mock.patch.multiple(
        "watchdog.daemon.control.discovery",
        resolve=mock.AsyncMock(return_value=["127.0.0.1"]),
        keep_diagnosing=mock.AsyncMock(),
        keep_comparing=mock.AsyncMock(),
    ):
        discovery.start(job, ())
        with mock.patch("psutil.net_if_addrs", side_effect=OSError):
            discovery.configure(Settings(peers=(("127.0.0.1", 2),)))
            await wait(lambda: ("127.0.0.1", 2) in job.gossip.seeds)
