"""How a command reaches a daemon, or the incidents that one has stored."""

import contextlib
import glob
import json
import os
import socket
from collections.abc import Iterator
from typing import Any

import click

from watchdog.common import sockets
from watchdog.common.durations import unquote

_TIMEOUT_S = 10


class Failure(click.ClickException):
    def show(self, file: object = None) -> None:
        from watchdog.common.stderr import say

        say(self.message)


class NoDaemon(Failure):
    pass


def _sidecars() -> list[str]:
    with contextlib.suppress(OSError):
        if sockets.is_private(sockets.user_folder()):
            return sorted(glob.glob(f"{sockets.user_folder()}/run-*.sock"))
    return []


def ask_each(socket_path: str | None, name: str, **arguments: object) -> Iterator[Any]:
    """Of the daemon that is named, or else of the node's and then of this user's sidecars. A refusal is a Failure."""
    path, found = socket_path or unquote(os.environ.get("MESHDOG_SOCKET", "")), False
    for place in [path] if path else [None, *_sidecars()]:
        try:
            if (connection := sockets.connect(place, _TIMEOUT_S) if place else sockets.find_daemon(_TIMEOUT_S)) is None:
                continue
            answer = _ask(connection, name, arguments)
        except (OSError, ValueError) as error:
            answer = Failure(f"the daemon gave no answer ({error}); see whether it is stopped, and read its log")
        found = True
        yield answer
    if not found:
        where = path or f"{sockets.user_socket()} or {sockets.SYSTEM_SOCKET}"
        raise NoDaemon(f"no daemon at {where}; start `meshdog daemon`, or name its socket with --socket")


def _ask(connection: socket.socket, name: str, arguments: dict[str, object]) -> Any:
    """Return the daemon's result, or its refusal as a Failure."""
    command = json.dumps({"type": "command", "name": name, **arguments}).encode()
    answer = json.loads(sockets.exchange(connection, command, _TIMEOUT_S))
    if "result" not in answer:
        return Failure(answer.get("error") or answer.get("text") or "the daemon refused; read its log")
    return answer["result"]


def ask(socket_path: str | None, name: str, **arguments: object) -> Any:
    if name in ("pause", "resume", "kill") and not socket_path and _sidecars():
        # No one daemon can know that another has a job of that name too.
        jobs = [job for job in ask_status(None)["jobs"] if arguments["target"] in (None, job["job"], job["id"])]
        if len(live := [job for job in jobs if job["state"] not in ("ended", "finished")]) > 1:
            names = ", ".join(f"{job['job']} ({job['id']})" for job in live)
            raise Failure(f"several jobs match: {names}; name one, or give its id")
    failures = []
    for answer in ask_each(socket_path, name, **arguments):
        if not isinstance(answer, Failure):
            return answer
        failures.append(answer)
    raise failures[0]


def ask_status(socket_path: str | None) -> Any:
    answers = list(ask_each(socket_path, "status"))
    if not (found := [each for each in answers if not isinstance(each, Failure)]):
        raise answers[0]
    return found[0] | {"jobs": list({job["id"]: job for each in found for job in each["jobs"]}.values())}


def read_status(socket_path: str | None, host: str | None) -> Any:
    return fetch(host, "status") if host else ask_status(socket_path)


def fetch(host: str, name: str) -> Any:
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


def ask_or_read(socket_path: str | None, state_dir: str | None, name: str, target: str | None = None) -> Any:
    """`incidents` or `explain`: from the daemon, and from the disk for sidecars, or when no daemon runs."""
    from watchdog.daemon.config.paths import default_state_dir, incident_folder

    if state_dir is not None:
        return _read([state_dir], name, target)
    if socket_path:
        return ask(socket_path, name, target=target)
    homes = [unquote(os.environ.get("MESHDOG_STATE_DIR", "")) or default_state_dir(), f"{sockets.user_folder()}/state"]
    stored = [each for each in homes if os.path.isdir(incident_folder(each)) or _sidecars_folders(each)]
    try:
        answer = ask(None, name, target=target)
    except Failure:
        if not stored:
            raise
        return _read(stored, name, target)
    if name == "explain" or not any(map(_sidecars_folders, stored)):
        return answer
    return sorted(
        {each["id"]: each for each in (*_read(stored, name, None), *answer)}.values(), key=lambda e: e["time"]
    )


def _sidecars_folders(state_dir: str) -> list[str]:
    from watchdog.daemon.config.paths import incident_folder, sidecars_folder

    return sorted(glob.glob(incident_folder(f"{glob.escape(sidecars_folder(state_dir))}/*")))


def _read(state_dirs: list[str], name: str, target: str | None) -> Any:
    from watchdog.daemon.base.errors import RequestError
    from watchdog.daemon.config.paths import incident_folder
    from watchdog.daemon.incidents import incident_files

    try:
        folders = [incident_folder(each) for each in state_dirs if "incidents" in os.listdir(each)]
        folders += [folder for each in state_dirs for folder in _sidecars_folders(each)]
        places = {each.id: (each, folder) for folder in reversed(folders) for each in incident_files.read_all(folder)}
        stored = sorted((each for each, _ in places.values()), key=lambda each: each.time)
        if name == "incidents":
            return [each.shown() for each in stored]
        found = incident_files.find(stored, target)
    except OSError as error:
        raise Failure(f"--state-dir: cannot read {error.filename}: {error.strerror}; name the daemon's own") from None
    except RequestError as error:
        raise Failure(str(error)) from None
    return (incident_files.read_one(places[found.id][1], found.id) or found).shown(evidence=True)
