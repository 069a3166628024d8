"""Sends a command to a daemon, or reads the incidents that a daemon has stored on disk."""

import contextlib
import glob
import json
import os
import socket
from collections.abc import Iterator
from typing import Any

import click

from watchdog.common import sockets
from watchdog.common.durations import parse_duration, unquote
from watchdog.common.stderr import print_notice
from watchdog.daemon.config.paths import default_state_dir, incident_folder, sidecars_folder

_TIMEOUT_S = 10  # Leaves time for a roll call, but does not hang for long on a frozen daemon.


class Failure(click.ClickException):
    """An error for the user. click prints it on stderr, and exits with status 1."""

    def show(self, file: object = None) -> None:
        print_notice(self.message)


def parse_seconds(flag: str, text: str) -> float:
    """Return the seconds in a flag's duration, or raise a Failure that names the flag."""
    try:
        return parse_duration(text)
    except ValueError as error:
        raise Failure(f"{flag}: {error}") from None


def _sidecar_sockets() -> list[str]:
    """Return the sockets of this user's sidecars, or an empty list if their folder is not private."""
    with contextlib.suppress(OSError):
        if sockets.is_private(sockets.user_folder()):
            return sorted(glob.glob(f"{sockets.user_folder()}/run-*.sock"))
    return []


def ask_daemons(socket_path: str | None, name: str, **arguments: object) -> Iterator[Any]:
    """Send a command to each daemon in turn, and yield its result or a Failure. Raise Failure if there is no daemon.

    The daemons are the one at `socket_path` or MESHDOG_SOCKET, or else the node's daemon and this user's sidecars.
    """
    named, found = socket_path or unquote(os.environ.get("MESHDOG_SOCKET", "")), False
    for path in [named] if named else [None, *_sidecar_sockets()]:
        try:
            if (connection := sockets.connect(path, _TIMEOUT_S) if path else sockets.find_daemon(_TIMEOUT_S)) is None:
                continue
            address = os.fsdecode(connection.getpeername())
            answer = _ask(connection, name, arguments)
            if name in ("save", "drain") and isinstance(answer, dict):
                answer["socket"] = path or address  # The result must be fetched from this same daemon.
        except (OSError, ValueError) as error:
            answer = Failure(f"the daemon gave no answer ({error}); check that it is not frozen, and read its log")
        found = True
        yield answer
    if not found:
        where = named or f"{sockets.user_socket()} or {sockets.SYSTEM_SOCKET}"
        raise Failure(f"no daemon at {where}; start `meshdog daemon`, or name its socket with --socket")


def _ask(connection: socket.socket, name: str, arguments: dict[str, object]) -> Any:
    """Send a command on a connection, and return the daemon's result, or its error as a Failure."""
    command = json.dumps({"type": "command", "name": name, **arguments}).encode()
    answer = json.loads(sockets.exchange(connection, command, _TIMEOUT_S))
    if "result" not in answer:
        return Failure(answer.get("error") or answer.get("text") or "the daemon refused; read its log")
    return answer["result"]


def ask(socket_path: str | None, name: str, **arguments: object) -> Any:
    """Return the result from the first daemon that accepts a command. If none does, raise the first Failure."""
    if name in ("pause", "resume", "kill", "save") and not socket_path and _sidecar_sockets():
        from watchdog.core.states import JobStatus

        # Check here that the name is unique, because a daemon cannot know that another has a job of the same name.
        jobs = [job for job in read_status()["jobs"] if arguments["target"] in (None, job["job"], job["id"])]
        if len(live := [job for job in jobs if job["state"] not in (JobStatus.ENDED, JobStatus.FINISHED)]) > 1:
            names = ", ".join(f"{job['job']} ({job['id']})" for job in live)
            raise Failure(f"several jobs match: {names}; name one, or give its id")
    failures = []
    for answer in ask_daemons(socket_path, name, **arguments):
        if not isinstance(answer, Failure):
            return answer
        failures.append(answer)
    raise failures[0]


def merge_jobs(answers: list[Any]) -> dict[str, Any]:
    """Return the first daemon's result, with the jobs of all daemons. If all have failed, raise the first Failure."""
    if not (found := [answer for answer in answers if not isinstance(answer, Failure)]):
        raise answers[0]
    return {**found[0], "jobs": list({job["id"]: job for answer in found for job in answer["jobs"]}.values())}


def read_status(socket_path: str | None = None, host: str | None = None) -> Any:
    return fetch(host, "status") if host else merge_jobs(list(ask_daemons(socket_path, "status")))


def fetch(host: str, name: str) -> Any:
    """Return the JSON at /api/v1/`name` on a daemon's HTTP port."""
    import http.client

    from watchdog.daemon.config.parsers import HTTP_PORT, parse_address

    try:
        address = parse_address(host.removeprefix("http://").rstrip("/"), HTTP_PORT)
        connection = http.client.HTTPConnection(*address, timeout=_TIMEOUT_S)
        connection.request("GET", f"/api/v1/{name}")
        response = connection.getresponse()
        if response.status != 200:
            raise ValueError(f"HTTP status {response.status}")
        return json.load(response)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise Failure(f"--host: no daemon answers at {host}: {error}; give the daemon's --http address") from None


def usual_state_dirs() -> list[str]:
    """Return this user's state folder, and then the one that sidecars use if they cannot write there."""
    return [unquote(os.environ.get("MESHDOG_STATE_DIR", "")) or default_state_dir(), f"{sockets.user_folder()}/state"]


def read_incidents(socket_path: str | None, state_dir: str | None, name: str, target: str | None = None) -> Any:
    """Return the result of the command `name`, which is `incidents` or `explain`.

    Ask the daemon, unless `state_dir` is given. Also read from disk if no daemon has the answer, or if sidecars have
    stored incidents: a sidecar exits with its job.
    """
    if state_dir is not None:
        return _read_stored([state_dir], name, target)
    if socket_path:
        return ask(socket_path, name, target=target)
    stored = [path for path in usual_state_dirs() if os.path.isdir(incident_folder(path)) or _sidecar_folders(path)]
    try:
        answer = ask(None, name, target=target)
    except Failure:
        if not stored:
            raise
        return _read_stored(stored, name, target)
    if name == "explain" or not any(map(_sidecar_folders, stored)):
        return answer
    return merge_incidents([*_read_stored(stored, name, None), *answer])


def merge_incidents(incidents: list[Any]) -> list[Any]:
    """Return the incidents, oldest first, without duplicates. If several have one id, keep the last."""
    return sorted({incident["id"]: incident for incident in incidents}.values(), key=lambda incident: incident["time"])


def _sidecar_folders(state_dir: str) -> list[str]:
    """Return the incident folders of the sidecars that have used this state folder."""
    return sorted(glob.glob(incident_folder(f"{glob.escape(sidecars_folder(state_dir))}/*")))


def _read_stored(state_dirs: list[str], name: str, target: str | None) -> Any:
    """Answer `incidents` or `explain` from stored files. If several folders hold an incident, use the first."""
    from watchdog.daemon.incidents import incident_files

    try:
        folders = [incident_folder(path) for path in state_dirs if "incidents" in os.listdir(path)]
        folders += [folder for path in state_dirs for folder in _sidecar_folders(path)]
        by_id = {item.id: (item, folder) for folder in reversed(folders) for item in incident_files.read_all(folder)}
        stored = sorted((incident for incident, _ in by_id.values()), key=lambda incident: incident.time)
        if name == "incidents":
            return [incident.to_dict() for incident in stored]
        found = incident_files.find(stored, target)
    except OSError as error:
        raise Failure(f"--state-dir: cannot read {error.filename}: {error.strerror}; use the daemon's folder") from None
    return (incident_files.read_one(by_id[found.id][1], found.id) or found).to_dict(evidence=True)
