"""Sends a command to one daemon, or to the node's daemon and the user's sidecars."""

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
from watchdog.common.stderr import print_line
from watchdog.daemon.config.paths import default_state_dir

_TIMEOUT_S = 10  # Leaves time for a roll call, but does not hang for long on a frozen daemon.


class Failure(click.ClickException):
    """An error for the user. click prints it on stderr, and exits with status 1."""

    def show(self, file: object = None) -> None:
        print_line(self.message)


class NoDaemon(Failure):
    """No daemon listens at any of the sockets that were tried."""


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
    if found:
        return
    if named:
        raise NoDaemon(f"no daemon at {named}; start `meshdog daemon`, or name its socket with --socket")
    raise NoDaemon(
        f"you have no `meshdog run` on this node, and there is no daemon at {sockets.user_socket()} or "
        f"{sockets.SYSTEM_SOCKET}; run this on one of the job's nodes, or name a daemon's socket with --socket"
    )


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
        target, jobs = arguments["target"], read_status()["jobs"]
        jobs = [job for job in jobs if target in (None, job["job"], job.get("job_address"), job["id"])]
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


def merge_incidents(incidents: list[Any]) -> list[Any]:
    """Return one copy of each incident, oldest first: a closed copy if there is one, and otherwise the last."""
    by_id = {fields["id"]: fields for fields in sorted(incidents, key=_is_closed)}
    former_ids = {alias for fields in incidents for alias in fields.get("aliases", ())}
    kept = [fields for fields in by_id.values() if fields["id"] not in former_ids or fields.get("aliases")]
    return sorted(kept, key=lambda fields: fields["time"])


def _is_closed(incident: Any) -> bool:
    return bool(incident.get("closed") or incident["resolved"])
