"""The names of jobs' owners. The user database may be on the network, so it is read in a thread and cached."""

import asyncio
import time
from collections.abc import Iterable
from functools import partial

from watchdog.daemon.alerts.alert import user_name
from watchdog.daemon.base.tasks import in_thread, may_fail, spawn

_WAIT_S = 0.25  # For a name that is not known yet. A later answer gives it if the database is slower.
_READ_AGAIN_S = 600


class UserNames:
    """Looks up users' names, with at most one lookup under way for each user."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}
        self._lookups: dict[int, tuple[float, asyncio.Task[None]]] = {}

    async def of(self, uids: Iterable[int]) -> dict[int, str]:
        """Return each user's name, or "" where it is not known."""
        wanted, now, started = set(uids), time.monotonic(), []
        for uid in wanted:
            began, lookup = self._lookups.get(uid, (now, None))
            if lookup is None or (lookup.done() and now - began > _READ_AGAIN_S):
                began, lookup = self._lookups[uid] = now, spawn(self._look_up(uid))
            if not lookup.done() and now - began < _WAIT_S:
                started.append(lookup)
        if started:
            await asyncio.wait(started, timeout=_WAIT_S)
        return {uid: self._names.get(uid, "") for uid in wanted}

    async def _look_up(self, uid: int) -> None:
        with may_fail("look up a user's name"):
            self._names[uid] = await in_thread(partial(user_name, uid)) or self._names.get(uid, "")
