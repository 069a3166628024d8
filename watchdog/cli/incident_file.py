"""Reads the incidents in a file that somebody has saved or sent, for `meshdog explain FILE`."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator
from typing import Annotated, Any, TypeVar

import msgspec

from watchdog.cli.client import Failure
from watchdog.core import unknown_values
from watchdog.core.incident import Incident
from watchdog.core.report.evidence import Evidence
from watchdog.daemon.incidents.incident_files import FORMAT

T = TypeVar("T")
MAX_BYTES = 64 << 20
_HOW = "save one with `meshdog explain ID --json > FILE.json`"
_LAST_TIME = 2**37  # A later one has no date that Python can show.
_STARTS_JSON = re.compile(r'^[ \t]*(?=\{\s*"|\[\s*[{\]])', re.M)
_COLOURS = re.compile(r"\x1b\[[\d;?]*[a-zA-Z]")
# The keys under which meshdog puts incidents or alerts: in the daemon's routes, in webhooks, and in unsent alerts.
_CONTAINERS = ("result", "incidents", "incident", "data", "payload", "custom_details", "parcels", "alert")


class _JobStacks(msgspec.Struct):
    job: str
    id: str
    evidence: Evidence


class Stacks(msgspec.Struct):
    """What `meshdog stacks --json` prints."""

    jobs: Annotated[list[_JobStacks], msgspec.Meta(min_length=1)]


def is_file_name(argument: str) -> bool:
    """Return whether `explain`'s argument names a file, and not an incident."""
    if re.fullmatch(r"[0-9a-f]+", argument):
        return False
    return argument == "-" or "/" in argument or "." in argument or os.path.exists(argument)


def name_of(path: str) -> str:
    return "stdin" if path == "-" else path


def read(path: str) -> list[Incident] | Stacks:
    """Return the file's incidents, oldest first, or else its stacks. `-` is stdin. Raises Failure if it has neither."""
    name = name_of(path)
    try:
        documents = list(_documents(_read_text(path, name)))
        found = {incident.id: incident for incident in map(_incident, _records(documents))}
        if not found and documents:
            with contextlib.suppress(ValueError):
                return _decode(documents[0], Stacks)
    except (json.JSONDecodeError, RecursionError) as error:
        raise Failure(f"{name} is not valid JSON, and may have been cut short: {error}; {_HOW}") from None
    except ValueError as error:
        raise Failure(f"cannot read the incident in {name}: {error}") from None
    if not found:
        raise Failure(f"{name} {_what_else(documents)}; {_HOW}")
    return sorted(found.values(), key=lambda incident: incident.time)


def _read_text(path: str, name: str) -> str:
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            data = file.read(MAX_BYTES + 1)
    except IsADirectoryError:
        raise Failure(f"{name} is a folder; name a file, or read a state folder with --state-dir") from None
    except OSError as error:
        raise Failure(f"cannot read {name}: {error.strerror}; give an incident's file, or its id") from None
    if len(data) > MAX_BYTES:
        raise Failure(f"{name} is over {MAX_BYTES >> 20} MiB, which is too large for an incident; {_HOW}")
    # Windows' editors add a byte order mark, and PowerShell's `>` writes UTF-16.
    return _COLOURS.sub("", data.decode(json.detect_encoding(data), "replace"))


def _documents(text: str) -> Iterator[Any]:
    """Yield each JSON document that begins a line. The rest may be a prompt, a code fence or meshdog's own remarks."""
    position, decoder = 0, json.JSONDecoder()
    while start := _STARTS_JSON.search(text, position):
        document, position = decoder.raw_decode(text, start.end())
        yield document


def _records(value: Any) -> Iterator[dict[str, Any]]:
    """Yield the incidents and alerts in a document."""
    if isinstance(value, list):
        for item in value:
            yield from _records(item)
    elif isinstance(value, dict) and {"id", "kind"} <= value.keys():
        yield value
    elif isinstance(value, dict):
        yield from _records([value[key] for key in _CONTAINERS if key in value])


def _incident(fields: dict[str, Any]) -> Incident:
    """Return a record as an incident. An alert, or a row of the status page, has only some of the keys."""
    if isinstance(version := fields.get("format"), int) and version > FORMAT:
        raise ValueError(f"format {version} is from a later meshdog; upgrade this one to read it")
    defaults = {"format": FORMAT, "job": "", "advice": fields.get("next_action", "")}
    incident = _decode(defaults | fields, Incident)
    if not 0 <= incident.time < _LAST_TIME:
        raise ValueError(f"its time, {incident.time}, is not a Unix time; {_HOW}")
    return incident


def _decode(value: Any, kind: type[T]) -> T:
    try:
        return unknown_values.decode(msgspec.json, json.dumps(value, ensure_ascii=False).encode(errors="replace"), kind)
    except msgspec.DecodeError as error:
        raise ValueError(f"{error}; {_HOW}") from None


def _what_else(documents: list[Any]) -> str:
    """Say what a file with no incident is, as far as that can be told."""
    if not documents:
        return "has no JSON in it (the text that `meshdog explain` prints cannot be read back)"
    keys = documents[0].keys() if isinstance(documents[0], dict) else ()
    if "wall_s" in keys:
        return "is a report, which has only its incidents' ids"
    return "is the state of running jobs, and has no incident" if "jobs" in keys else "has no incident in it"
