"""Finds the verdicts of one run of a Slurm job, in the user's state folders and in the node's service."""

import contextlib
import glob
import os
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from watchdog.cli.client import Failure, ask
from watchdog.cli.node_incidents import parse_incidents
from watchdog.common import sockets
from watchdog.core.incident import Incident
from watchdog.core.states import Action
from watchdog.daemon.config.paths import incident_folder, sidecars_folder
from watchdog.daemon.incidents import incident_files

_CLOCKS_DIFFER_S = 3600  # A file's time comes from the file server's clock.


class RunVerdicts:
    """The verdicts that ended an attempt of one Slurm job. A file is read again only if it has changed."""

    def __init__(self, job_id: str, state_dir: str, node: str) -> None:
        self._job_id, self._node = job_id, node
        self._roots = [sidecars_folder(state_dir), sidecars_folder(f"{sockets.user_folder()}/state")]
        if os.path.lexists(sockets.user_folder()) and not sockets.is_private(sockets.user_folder()):
            self._roots.pop()  # Another user could have written it.
        self._own = [incident_folder(path) for path in (*(f"{root}/{node}" for root in self._roots), state_dir)]
        self._read: dict[str, tuple[tuple[int, int], Incident | None]] = {}

    def stored_here(self, since: float) -> list[Incident]:
        """Return the verdicts that this node has stored, oldest first. This is cheap enough to poll."""
        return self._select(self._stored(self._own, since), since)

    def all(self, since: float) -> list[Incident]:
        """Return every node's verdicts, oldest first. Of several copies, return this node's."""
        own = self._select([*self._stored(self._own, since), *_from_service()], since)
        folders = [folder for root in self._roots for folder in glob.glob(incident_folder(f"{glob.escape(root)}/*"))]
        others = list(self._stored(sorted(set(folders) - set(self._own)), since))
        if own:  # A node that was cut off from this one does not know how the job went on.
            others = [incident for incident in others if self._node not in incident.next_step.silent_nodes]
        return self._select([*own, *others], since)

    def _select(self, incidents: Iterable[Incident], since: float) -> list[Incident]:
        """Return this run's verdicts. Of those that share an id or an alias, keep the first."""
        found: list[Incident] = []
        seen: set[str] = set()
        for incident in incidents:
            ids = {incident.id, *incident.aliases}
            if (incident.scheduler_job, incident.action) == (self._job_id, Action.KILLED) and incident.time >= since:
                found += [] if ids & seen else [incident]
                seen |= ids
        return sorted(found, key=lambda incident: incident.time)

    def _stored(self, folders: Iterable[str], since: float) -> Iterator[Incident]:
        for folder in folders:
            for path in glob.glob(f"{glob.escape(folder)}/*.json"):
                with contextlib.suppress(OSError):  # It has been removed since.
                    if (stat := os.stat(path)).st_mtime < since - _CLOCKS_DIFFER_S:
                        continue
                    version = stat.st_ino, stat.st_mtime_ns
                    if path not in self._read or self._read[path][0] != version:
                        incident = incident_files.read_one(folder, os.path.basename(path).removesuffix(".json"))
                        self._read[path] = version, incident and replace(incident, evidence=None)
                    if (incident := self._read[path][1]) is not None:
                        yield incident


def _from_service() -> list[Incident]:
    """Return this user's incidents from the node's service, if it has one. Anybody's ranks may claim our job's id."""
    for path in sockets.daemon_paths():
        if (connection := sockets.connect(path)) is None:
            continue
        connection.close()
        try:
            return [incident for incident in parse_incidents(ask(path, "incidents")) if incident.uid == os.geteuid()]
        except Failure as failure:
            failure.show()
    return []
