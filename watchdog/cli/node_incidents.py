"""Gathers the incidents for `meshdog nodes`, from daemons and from state folders."""

import os
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from watchdog.cli.client import Failure, ask, ask_daemons, fetch, usual_state_dirs
from watchdog.common.stderr import print_line
from watchdog.core.incident import Incident
from watchdog.core.verdicts import Kind
from watchdog.daemon.config.paths import incident_folder, sidecars_folder
from watchdog.daemon.incidents import incident_files


class Gathered(NamedTuple):
    incidents: list[Incident]  # It may hold several nodes' copies of one incident.
    nodes: list[str]  # The nodes on which a sidecar has run.


def gather(socket_path: str | None, host: str | None, state_dir: str | None) -> Gathered:
    """Read the source that is named, and raise Failure if it cannot be read.

    If none is named, read this user's state folders and ask every daemon. There may be none of either.
    """
    if host:
        return Gathered(parse_incidents(fetch(host, "incidents")), [])
    if state_dir is not None:
        try:
            os.listdir(state_dir)
        except OSError as error:
            raise Failure(f"--state-dir: cannot read {state_dir}: {error.strerror}; use the daemon's folder") from None
        return _read_stored([state_dir])
    if socket_path:
        return Gathered(parse_incidents(ask(socket_path, "incidents")), [])
    stored = _read_stored(usual_state_dirs())
    return Gathered([*_ask_every_daemon(), *stored.incidents], stored.nodes)


def parse_incidents(answer: Any) -> list[Incident]:
    """Return the incidents in a daemon's answer, and warn of any that cannot be read."""
    if not isinstance(answer, list):
        raise Failure("the answer is not a list of incidents; check that it comes from a meshdog daemon")
    incidents = []
    for fields in answer:
        try:
            incidents.append(msgspec.convert(fields, Incident))
        except msgspec.ValidationError as error:
            print_line(f"skipped an incident that the daemon sent: {error}; use the same release as the daemon")
    return incidents


def _ask_every_daemon() -> list[Incident]:
    try:
        answers = list(ask_daemons(None, "incidents"))
    except Failure:  # There is no daemon, as is usual on a login node.
        return []
    incidents = []
    for answer in answers:
        if isinstance(answer, Failure):
            answer.show()
        else:
            incidents += parse_incidents(answer)
    return incidents


def _names_in(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        print_line(f"skipped {folder}: {error.strerror}; any evidence in it is not counted")
        return []


def _read_stored(state_dirs: Iterable[str]) -> Gathered:
    copies: dict[str, list[tuple[str, str]]] = defaultdict(list)  # By id, the node and the folder of each copy.
    nodes: list[str] = []
    for state_dir in state_dirs:
        sidecars = {node: f"{sidecars_folder(state_dir)}/{node}" for node in _names_in(sidecars_folder(state_dir))}
        nodes += sidecars
        for node, path in {"": state_dir, **sidecars}.items():
            for name in _names_in(folder := incident_folder(path)):
                if name.endswith(".json"):
                    copies[name.removesuffix(".json")].append((node, folder))
    return Gathered([incident for name, places in copies.items() for incident in _read_copies(name, places)], nodes)


def _read_copies(incident_id: str, places: list[tuple[str, str]]) -> list[Incident]:
    """Return one copy of an incident. For a lost node, add that node's own copy, which differs after a split."""
    if (first := _first_readable(incident_id, (folder for _, folder in places))) is None:
        return []
    lost = set(first.blamed_nodes) - {first.node} if first.kind == Kind.NODE_LOST else set()
    other_side = _first_readable(incident_id, (folder for node, folder in places if node in lost))
    return [first, other_side] if other_side else [first]


def _first_readable(incident_id: str, folders: Iterable[str]) -> Incident | None:
    for folder in folders:
        if incident := incident_files.read_one(folder, incident_id):
            return msgspec.structs.replace(incident, evidence=None)
    return None
