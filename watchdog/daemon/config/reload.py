"""Reloading the settings on SIGHUP."""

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
_READ_TIMEOUT_S = 10  # The file is small, so a longer read means that its file system hangs.


class Reloader:
    """Reads the settings again and applies those that need no restart. If any is invalid, nothing changes."""

    def __init__(
        self, settings: Settings, apply: Callable[[Settings], None], problems: SetupProblems, notifier: SystemdNotifier
    ) -> None:
        self._settings, self._apply, self._problems, self._notifier = settings, apply, problems, notifier
        self._problem, self.succeeded = "", True
        self._lock = asyncio.Lock()

    async def reload(self, read: Callable[[], Settings]) -> None:
        async with self._lock:
            self._notifier.send("RELOADING=1")
            try:
                self._adopt(await asyncio.wait_for(in_thread(read), _READ_TIMEOUT_S))
            except (ConfigError, asyncio.TimeoutError) as error:
                self._fail(str(error) or "config: reading it hangs; check its file system")
            except NoThread as error:
                self._fail(f"{error.strerror}; reload again")
            finally:
                self._notifier.send("READY=1")
            self._problems.clear("reload")  # Not earlier: a tick during the read would report the old problem again.
            self.renew_problem()

    def _fail(self, why: str) -> None:
        self._problem, self.succeeded = f"not reloaded, so the old settings stay: {why}", False

    def _adopt(self, new: Settings) -> None:
        self._settings = dataclasses.replace(self._settings, **{name: getattr(new, name) for name in RELOADABLE})
        self._apply(self._settings)
        unapplied = [name for name, value in vars(new).items() if value != getattr(self._settings, name)]
        self._problem = f"{', '.join(unapplied)}: changed, but only a restart applies that" if unapplied else ""
        self.succeeded = True
        log.info("reloaded the settings: mode %s", new.mode)

    def renew_problem(self) -> None:
        """Report the last reload's problem again, if it had one, so that `status` keeps showing it."""
        if self._problem:
            self._problems.report("reload", self._problem)
