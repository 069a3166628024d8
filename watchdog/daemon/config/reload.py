"""Reading the settings again on SIGHUP. Bad ones change nothing."""

import asyncio
import dataclasses
import logging
from collections.abc import Callable

from watchdog.daemon.base.errors import ConfigError
from watchdog.daemon.base.sd_notify import SystemdNotifier
from watchdog.daemon.base.setup_problems import SetupProblems
from watchdog.daemon.base.tasks import NoThread, in_thread
from watchdog.daemon.config.settings import RELOADABLE, Settings

log = logging.getLogger(__name__)
_READ_S = 10


class Reloader:
    def __init__(
        self, settings: Settings, apply: Callable[[Settings], None], problems: SetupProblems, notifier: SystemdNotifier
    ) -> None:
        self._settings, self._apply, self._problems, self._notifier = settings, apply, problems, notifier
        self._trouble, self.succeeded = "", True
        self._one_at_a_time = asyncio.Lock()

    async def reload(self, read: Callable[[], Settings]) -> None:
        async with self._one_at_a_time:
            self._notifier.tell("RELOADING=1")
            try:
                self._adopt(await asyncio.wait_for(in_thread(read), _READ_S))
            except (ConfigError, asyncio.TimeoutError) as error:
                self._fail(str(error) or "config: reading it hangs; check its file system")
            except NoThread as error:
                self._fail(f"{error.strerror}; reload again")
            finally:
                self._notifier.tell("READY=1")
            self._problems.clear("reload")  # Only now, since a reminder may come while the file is read.
            self.remind()

    def _fail(self, why: str) -> None:
        self._trouble, self.succeeded = f"not reloaded, so the old settings stay: {why}", False

    def _adopt(self, new: Settings) -> None:
        self._settings = dataclasses.replace(self._settings, **{name: getattr(new, name) for name in RELOADABLE})
        self._apply(self._settings)
        fixed = [name for name, value in vars(new).items() if value != getattr(self._settings, name)]
        self._trouble = f"{', '.join(fixed)}: changed, but only a restart applies that" if fixed else ""
        self.succeeded = True
        log.info("reloaded the settings: mode %s", new.mode)

    def remind(self) -> None:
        if self._trouble:
            self._problems.note("reload", self._trouble)
