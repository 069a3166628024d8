"""The daemon's incidents. Memory serves at once, and the disk follows, so a bad disk delays no kill."""

import asyncio
import errno
import logging
import os
from collections import Counter
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from watchdog.daemon import incidents
from watchdog.daemon.background import in_thread, spawn, until
from watchdog.daemon.config import ConfigError
from watchdog.daemon.incidents import Incident
from watchdog.daemon.paths import incident_folder

log = logging.getLogger(__name__)
KEPT = 1000  # Of verdicts, and as many of warnings, so that warnings never push a verdict out.
_RETRY_S = 2


class Store:
    def __init__(self, state_dir: str, kept: int = KEPT) -> None:
        self.counts: Counter[tuple[str, str]] = Counter()
        self.failing = False
        self.added: set[str] = set()  # Those that it holds and did not find on the disk.
        self.listeners: list[Callable[[Incident], None]] = []  # Told of each incident, and of each change to it.
        self._folder, self._kept = incident_folder(state_dir), kept
        self._unsaved: dict[str, Incident] = {}
        self._expired: list[str] = []
        self._saving: asyncio.Task[None] | None = None
        self._index: dict[str, Incident] = {}
        try:
            os.makedirs(self._folder, 0o700, exist_ok=True)
            if not os.access(self._folder, os.W_OK):
                raise PermissionError(errno.EACCES, "Permission denied")
            self._index = {each.id: each for each in incidents.read_all(self._folder)}
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise ConfigError(
                    f"state_dir: cannot use {self._folder}: {error.strerror}; choose another with --state-dir"
                ) from None

    @property
    def unsaved(self) -> int:
        return len(self._unsaved)

    def all(self) -> list[Incident]:
        return sorted(self._index.values(), key=lambda each: each.time)

    async def whole(self, incident: Incident) -> Incident:
        """With its evidence."""
        unsaved = self._unsaved.get(incident.id)
        return unsaved or await in_thread(partial(incidents.read_one, self._folder, incident.id)) or incident

    def put(self, incident: Incident) -> None:
        for alias in incident.aliases:
            self._drop(alias)
        self._index[incident.id] = replace(incident, evidence=None)
        self._unsaved[incident.id] = incident
        self.added.add(incident.id)
        alike = [each for each in self.all() if (each.action == "warned") == (incident.action == "warned")]
        while len(alike) > self._kept:  # From whoever has the most, so that nobody can flush out another's.
            uid = Counter(each.uid for each in alike).most_common(1)[0][0]
            self._drop(alike.pop(next(index for index, each in enumerate(alike) if each.uid == uid)).id)
        if self._saving is None or self._saving.done():
            self._saving = spawn(self._save())
        for listener in self.listeners:
            try:
                listener(incident)
            except Exception:  # A kill may be waiting for this call.
                log.exception("internal error")

    def _drop(self, incident_id: str) -> None:
        self._unsaved.pop(incident_id, None)
        self.added.discard(incident_id)
        if self._index.pop(incident_id, None) is not None:
            self._expired.append(incident_id)

    async def _save(self) -> None:
        while self._unsaved or self._expired:
            if not self._unsaved:  # Old files go only once the new ones are safe.
                if (expired := self._expired.pop()) not in self._index:
                    await in_thread(partial(incidents.remove, self._folder, expired))
                continue
            incident = next(iter(self._unsaved.values()))
            try:
                await in_thread(partial(incidents.write, self._folder, incident))
            except OSError as error:
                if not self.failing:
                    log.error("cannot save incidents in %s: %s; keeping them in memory", self._folder, error)
                self.failing = True
                await asyncio.sleep(_RETRY_S)
                continue
            self.failing = False
            if self._unsaved.get(incident.id) is incident:
                del self._unsaved[incident.id]

    async def flush(self, timeout_s: float) -> None:
        await until(lambda: self._saving is None or self._saving.done(), timeout_s)
