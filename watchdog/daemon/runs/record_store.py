"""Writes run records in the background, so that a slow or full disk delays nothing."""

import asyncio
import contextlib
import copy
import logging
import os
from functools import partial

import msgspec

from watchdog.core.runs.record import RunRecord
from watchdog.daemon.base.files import write_stored
from watchdog.daemon.base.low_priority import give_way
from watchdog.daemon.base.tasks import in_thread, spawn, until
from watchdog.daemon.config.paths import runs_folder, sidecars_folder
from watchdog.daemon.runs import record_files

log = logging.getLogger(__name__)
_RETRY_S = 5


class RecordStore:
    """One daemon's folder of records."""

    def __init__(self, state_dir: str) -> None:
        self._state_dir, self._folder = state_dir, runs_folder(state_dir)
        self._unsaved: dict[str, RunRecord | None] = {}  # By file name. None means that the file is to be removed.
        self._saving: asyncio.Task[None] | None = None
        self._has_new_files = self._is_failing = False

    def put(self, record: RunRecord, old_name: str) -> str:
        """Save a record soon, as it then is, and return its file name. `old_name` is its last one, if it had any."""
        name = record_files.file_name(record)
        self._save_soon(name, record)
        if name != old_name:
            self._has_new_files = True
            self.remove(old_name)
        return name

    def remove(self, name: str) -> None:
        if name:
            self._save_soon(name, None)

    def _save_soon(self, name: str, record: RunRecord | None) -> None:
        self._unsaved[name] = record
        if len(self._unsaved) > record_files.KEPT:
            del self._unsaved[next(iter(self._unsaved))]
        if self._saving is None or self._saving.done():
            self._saving = spawn(self._save())

    async def _save(self) -> None:
        while self._unsaved:
            due, self._unsaved = self._unsaved, {}
            files = {name: msgspec.json.encode(record) + b"\n" if record else None for name, record in due.items()}
            prune, self._has_new_files = self._has_new_files, False
            try:
                await in_thread(partial(self._write, files, prune))
                self._is_failing = False
            except OSError as error:
                if not self._is_failing:
                    log.warning("cannot save the records of runs in %s: %s; trying again", self._folder, error)
                self._unsaved, self._is_failing, self._has_new_files = due | self._unsaved, True, True
                await asyncio.sleep(_RETRY_S)

    def _write(self, files: dict[str, bytes | None], prune: bool) -> None:
        """Write first, so that a record with a new name is never missing. Nothing is synced: it is only a record."""
        for name, data in files.items():
            if data:
                write_stored(os.path.join(self._folder, name), data, sync=False)
        for name in (name for name, data in files.items() if not data):
            record_files.remove(self._folder, name)
        if prune:
            record_files.remove_oldest(self._folder)

    @property
    def is_saved(self) -> bool:
        return self._saving is None or self._saving.done()

    async def flush(self, timeout_s: float) -> None:
        await until(lambda: self.is_saved or self._is_failing, timeout_s)

    async def read(self, prefix: str, other_nodes: bool) -> list[RunRecord]:
        """Return the records whose file names start with `prefix`.

        With `other_nodes`, a sidecar adds those of the nodes that share its home folder, on which the job may have run.
        """

        def read() -> list[RunRecord]:
            root = os.path.dirname(os.path.dirname(self._state_dir))
            if other_nodes and os.path.dirname(self._state_dir) == sidecars_folder(root):
                with contextlib.suppress(OSError):
                    return record_files.read_all(record_files.folders_in(root), prefix)
            return record_files.read_all([self._folder], prefix)

        unsaved = []
        for record in [record for name, record in self._unsaved.items() if record and name.startswith(prefix)]:
            await give_way()
            unsaved.append(copy.deepcopy(record))  # It may still change, and a thread will read the result.
        return [*unsaved, *await in_thread(read)]
