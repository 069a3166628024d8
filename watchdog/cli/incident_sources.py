"""Finds incidents for `meshdog incidents` and `meshdog explain`: in every daemon, and in the stored files.

No one source has them all. A sidecar exits with its job, and does not learn of other sidecars' later incidents.
"""

import glob
import os
from typing import Any

import msgspec

from watchdog.cli.client import Failure, NoDaemon, ask, ask_daemons, merge_incidents, usual_state_dirs
from watchdog.cli.views import Json
from watchdog.core.incident import Incident
from watchdog.daemon.config.paths import incident_folder, sidecars_folder
from watchdog.daemon.incidents import incident_files

Stored = dict[str, tuple[Incident, str]]  # By id: an incident without its evidence, and the folder that has it.


def list_incidents(socket_path: str | None, state_dir: str | None) -> list[Json]:
    """Return the incidents of the source that is named, or else of all sources, oldest first."""
    if socket_path and state_dir is None:
        return list(ask(socket_path, "incidents"))
    stored, answers = _gather(state_dir, "incidents", None)
    on_disk = [incident.to_dict() for incident, _ in stored.values()]
    return merge_incidents([*on_disk, *(incident for answer in answers for incident in answer)])


def find_incident(socket_path: str | None, state_dir: str | None, wanted: str | None) -> Json:
    """Return the incident whose id begins with `wanted`, or else the latest, with its evidence."""
    if socket_path and state_dir is None:
        return dict(ask(socket_path, "explain", target=wanted))
    stored, answers = _gather(state_dir, "explain", wanted)
    on_disk = [incident.to_dict() for incident, _ in stored.values()]
    known: dict[str, Json] = {fields["id"]: fields for fields in merge_incidents([*on_disk, *answers])}
    found = incident_files.find([_parse(fields) for fields in known.values()], wanted)
    if "evidence" in known[found.id]:  # It is a daemon's answer.
        return known[found.id]
    return (incident_files.read_one(stored[found.id][1], found.id) or found).to_dict(evidence=True)


def _parse(fields: Json) -> Incident:
    try:
        return msgspec.convert(fields | {"evidence": None}, Incident)
    except msgspec.ValidationError as error:
        raise Failure(f"cannot read the daemon's incident: {error}; use the same release as the daemon") from None


def _gather(state_dir: str | None, command: str, target: str | None) -> tuple[Stored, list[Any]]:
    """Return the stored incidents and the daemons' answers. Raise Failure if there is no source at all."""
    if state_dir is not None:
        return _read_stored([state_dir]), []
    state_dirs = [path for path in usual_state_dirs() if os.path.isdir(incident_folder(path)) or _sidecar_folders(path)]
    try:
        replies = list(ask_daemons(None, command, target=target))
    except NoDaemon:  # There is no daemon, as is usual once a job has ended.
        if not state_dirs:
            raise Failure(
                f"no incident is stored in {usual_state_dirs()[0]}, and no daemon answers; "
                "run this on one of the job's nodes, or give the job's --state-dir"
            ) from None
        replies = []
    answers = [reply for reply in replies if not isinstance(reply, Failure)]
    failures = [reply for reply in replies if isinstance(reply, Failure)]
    for failure in failures:
        if not failure.message.startswith(incident_files.NOT_FOUND):
            if incident_files.AMBIGUOUS in failure.message or not (answers or state_dirs):
                raise failure
            failure.show()
    # A node's daemon has all that it has stored.
    needs_files = not answers or any(map(_sidecar_folders, state_dirs))
    return _read_stored(state_dirs) if needs_files else {}, answers


def _sidecar_folders(state_dir: str) -> list[str]:
    """Return the incident folders of the sidecars that have used this state folder."""
    return sorted(glob.glob(incident_folder(f"{glob.escape(sidecars_folder(state_dir))}/*")))


def _read_stored(state_dirs: list[str]) -> Stored:
    """Read these state folders. If several hold an incident, use the first."""
    try:
        folders = [incident_folder(path) for path in state_dirs if "incidents" in os.listdir(path)]
        folders += [folder for path in state_dirs for folder in _sidecar_folders(path)]
        return {item.id: (item, folder) for folder in reversed(folders) for item in incident_files.read_all(folder)}
    except OSError as error:
        raise Failure(f"--state-dir: cannot read {error.filename}: {error.strerror}; use the daemon's folder") from None
