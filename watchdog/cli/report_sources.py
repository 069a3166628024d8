"""Finds a job's records and incidents for `meshdog report`: in every daemon, and in the stored files.

No one source has them all. A running daemon's are the newest, and a requeued job's may be in other nodes' folders.
"""

import contextlib
import os
from collections.abc import Iterable

import msgspec

from watchdog.cli.client import Failure, NoDaemon, ask, ask_daemons, usual_state_dirs
from watchdog.cli.views import Json
from watchdog.common import sockets
from watchdog.core.runs import lineage
from watchdog.core.runs.record import FORMAT, RunRecord
from watchdog.daemon.config.paths import incident_folder
from watchdog.daemon.incidents import incident_files
from watchdog.daemon.runs import record_files


class Sources:
    """The state folder or the daemon that is named, or else this user's folders and every daemon."""

    def __init__(self, socket_path: str | None, state_dir: str | None) -> None:
        self._socket, self._asks_daemons = socket_path, state_dir is None
        self._state_dirs = [] if socket_path and state_dir is None else _state_dirs(state_dir)

    def find_job(self, name: str | None) -> list[RunRecord]:
        """Return a record of each attempt of the latest job with this name or id. Raises Failure if there is none."""
        answered, failures = self._ask_for_records(name)
        try:
            stored = record_files.read_all(
                folder for path in self._state_dirs for folder in record_files.folders_in(path)
            )
        except OSError as error:
            raise Failure(f"cannot read {error.filename}: {error.strerror}; run this as the folder's owner") from None
        if found := lineage.find_job([*answered, *stored], name):
            for failure in failures:
                failure.show()
            return found
        if failures:
            raise failures[0]
        if name is not None:
            raise Failure(
                f"no record of a job {name!r} of yours; give its name, its scheduler's id or an incident's id"
            )
        where = f" in {self._state_dirs[0]}" if self._state_dirs else ""
        raise Failure(f"no job of yours has been recorded{where}; run one with `meshdog run`, or give its --state-dir")

    def _ask_for_records(self, name: str | None) -> tuple[list[RunRecord], list[Failure]]:
        try:
            replies = list(ask_daemons(self._socket, "runs", target=name)) if self._asks_daemons else []
        except NoDaemon:  # As is usual once a job has ended.
            if self._socket:
                raise
            return [], []
        records, failures = [], []
        for reply in replies:
            try:
                records += _parse(reply)
            except Failure as failure:
                failures.append(failure)
        return records, failures

    def incidents(self, ids: Iterable[str]) -> list[Json]:
        """Return those of these incidents that are still kept, with their evidence, oldest first."""
        missing, found = set(ids), {}
        for folder in (folder for path in self._state_dirs for folder in record_files.folders_in(path)):
            folder = incident_folder(os.path.dirname(folder))
            for name in missing.intersection(_stored_ids(folder) if missing else ()):
                if (incident := incident_files.read_one(folder, name)) is not None:
                    found[incident.id] = incident.to_dict(evidence=True)
                    missing.remove(name)
        for name in missing if self._asks_daemons else ():
            with contextlib.suppress(Failure):
                answer = ask(self._socket, "explain", target=name)
                found[answer["id"]] = answer
        return sorted(msgspec.json.decode(msgspec.json.encode(list(found.values()))), key=lambda fields: fields["time"])


def _state_dirs(named: str | None) -> list[str]:
    if named is not None:
        try:
            os.listdir(named)
        except OSError as error:
            raise Failure(f"--state-dir: cannot read {named}: {error.strerror}; use the daemon's folder") from None
        return [named]
    own, spare = usual_state_dirs()
    with contextlib.suppress(OSError):
        if sockets.is_private(sockets.user_folder()):  # Otherwise another user could have written it.
            return [own, spare]
    return [own]


def _stored_ids(folder: str) -> list[str]:
    try:
        return [name.removesuffix(".json") for name in os.listdir(folder)]
    except OSError:
        return []


def _parse(reply: object) -> list[RunRecord]:
    """Return the records in a daemon's reply. Raises Failure."""
    if isinstance(reply, Failure):
        if "has no command" in reply.message:
            raise Failure("a daemon is of a release that keeps no records of runs; upgrade and restart it")
        raise reply
    try:
        records = msgspec.convert(reply, list[RunRecord])
    except msgspec.ValidationError as error:
        raise Failure(f"cannot read the daemon's records: {error}; use the same release as the daemon") from None
    if any(record.format > FORMAT for record in records):
        raise Failure("the daemon's records are of a later format; use the same release as the daemon")
    return records
