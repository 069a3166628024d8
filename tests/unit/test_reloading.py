"""What the daemon still complains of after it has read its settings again."""

import asyncio

from harness.desks import on_a_loop

from watchdog.daemon.config import ConfigError, Settings
from watchdog.daemon.reloading import Reloader
from watchdog.daemon.systemd import Notifier
from watchdog.daemon.troubles import Troubles


@on_a_loop
async def test_a_good_reload_ends_the_complaint_although_a_reminder_comes_while_the_file_is_read():
    settings, troubles = Settings(), Troubles()
    reloader = Reloader(settings, lambda new: None, troubles, Notifier({}))

    def bad():
        raise ConfigError("a typo")

    await reloader.reload(bad)
    assert troubles.current == ["not reloaded, so the old settings stay: a typo"]
    reloading = asyncio.create_task(reloader.reload(lambda: settings))
    await asyncio.sleep(0)  # It now waits for the thread that reads.
    reloader.remind()
    await reloading
    assert troubles.current == []
