"""Where alerts go: the config's [[webhooks]] and [[commands]]. No error quotes a URL or a secret."""

import base64
import difflib
import hashlib
import math
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from watchdog.common.durations import parse_duration
from watchdog.core.verdicts import SEVERITIES, Kind

FORMATS = ("json", "slack", "pagerduty", "alertmanager", "teams", "discord")
_PLACES = ("once", "culprits", "everywhere")
_PAGERDUTY = "https://events.pagerduty.com/v2/enqueue"
_MAX_TARGETS = 32
_KINDS = tuple(kind.value for kind in Kind)


@dataclass(frozen=True, kw_only=True)
class AlertTarget:
    name: str = ""
    entry: str = ""  # Its place in the config, which stays when a webhook's address is corrected.
    kinds: tuple[str, ...] = _KINDS
    severities: tuple[str, ...] = ("critical", "warning", "info")

    @property
    def id(self) -> str:
        """Alike on all nodes that send to the same place, and no help in finding that place."""
        raise NotImplementedError

    def takes(self, kind: str, severity: str) -> bool:
        """Return whether it wants such an alert. With no filter it also takes the kinds of later releases."""
        return (kind in self.kinds or self.kinds == _KINDS) and severity in self.severities


@dataclass(frozen=True, kw_only=True)
class Webhook(AlertTarget):
    url: str = field(repr=False)
    format: str = "json"
    secret: tuple[bytes, ...] = field(default=(), repr=False)
    routing_key: str = field(default="", repr=False)
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    details: bool = True
    group_for: float = 600

    @property
    def id(self) -> str:
        return _digest(self.format, self.url, self.routing_key, *map(repr, self.headers))


@dataclass(frozen=True, kw_only=True)
class Command(AlertTarget):
    run: tuple[str, ...] = field(repr=False)
    timeout: float = 30
    where: str = "once"

    @property
    def id(self) -> str:
        return _digest(*self.run)


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:12]


def _name(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[\w.-]{1,64}", value):
        raise ValueError("it is not a short word; use up to 64 letters, digits, dots and dashes")
    return value


def _one_of(choices: tuple[str, ...]) -> Callable[[object], str]:
    def read(value: object) -> str:
        if (word := str(value).strip().lower()) not in choices:
            quoted = repr(word) if re.fullmatch(r"[\w ,-]{0,24}", word) else "it"
            raise ValueError(f"{quoted} is not known; write one of {', '.join(choices)}")
        return word

    return read


def _some_of(choices: tuple[str, ...]) -> Callable[[object], tuple[str, ...]]:
    def read(value: object) -> tuple[str, ...]:
        if not (items := value if isinstance(value, list) else [value]):
            raise ValueError("an empty list lets nothing through; name some, or remove the line")
        return tuple(map(_one_of(choices), items))

    return read


def _url(value: object) -> str:
    url = value.strip() if isinstance(value, str) else ""
    try:
        parts = urlsplit(url)
        (parts.hostname or "").encode("idna")
        sane = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        sane = False
    if not sane or not re.fullmatch(r"[!-~]+", url):
        raise ValueError("it is not a URL; write http:// or https://, a host and a path, in ASCII with no spaces")
    return url


def _secret(value: object) -> tuple[bytes, ...]:
    texts = [str(each).strip().removeprefix("whsec_") for each in (value if isinstance(value, list) else [value])]
    try:
        keys = tuple(base64.b64decode(text + "=" * (-len(text) % 4), validate=True) for text in texts)
    except ValueError:
        keys = ()
    if not keys or not all(24 <= len(key) <= 64 for key in keys):
        raise ValueError("it is not whsec_ and 24 to 64 bytes in base64; make them with `openssl rand -base64 32`")
    return keys


def _routing_key(value: object) -> str:
    if not re.fullmatch(r"[!-~]{32}", key := str(value).strip()):
        raise ValueError("it is not 32 characters; copy the integration key of an Events API v2 integration")
    return key


def _headers(value: object) -> tuple[tuple[str, str], ...]:
    if not isinstance(value, dict) or not all(
        re.fullmatch(r"[A-Za-z0-9_-]+", name) and isinstance(text, str) and re.fullmatch(r"[ -~]*", text)
        for name, text in value.items()
    ):
        raise ValueError('it is not a table of one-line ASCII texts; write { Authorization = "Bearer ..." }')
    return tuple(value.items())


def _switch(value: object) -> bool:
    return _one_of(("true", "false", "on", "off"))(value) in ("true", "on")


def _window(value: object) -> float:
    if not math.isinf(seconds := parse_duration(value)) and seconds > 6 * 3600:
        raise ValueError(f"{value!r} is too long; write a time up to 6h, or off")
    return 0 if math.isinf(seconds) else seconds


def _time_limit(value: object) -> float:
    if not 0 < (seconds := parse_duration(value)) <= 3600:
        raise ValueError(f"{value!r} is out of range; write a time above 0 and up to 1h")
    return seconds


def _arguments(value: object) -> tuple[str, ...]:
    if (
        not isinstance(value, list)
        or not value
        or not all(isinstance(each, str) and "\0" not in each for each in value)
    ):
        raise ValueError('it is not a list of words; write ["/path/to/program", "argument"], since no shell reads it')
    if not value[0]:
        raise ValueError("its first word is empty; name a program")
    return (os.path.expanduser(value[0]), *value[1:])


Readers = dict[str, Callable[[object], Any]]
_FILTERS: Readers = {"name": _name, "kinds": _some_of(_KINDS), "severities": _some_of(SEVERITIES)}
_WEBHOOK: Readers = _FILTERS | {
    "url": _url,
    "format": _one_of(FORMATS),
    "secret": _secret,
    "routing_key": _routing_key,
    "headers": _headers,
    "details": _switch,
    "group_for": _window,
}
_COMMAND: Readers = _FILTERS | {"run": _arguments, "timeout": _time_limit, "where": _one_of(_PLACES)}


def _fields(entry: dict[str, object], readers: Readers) -> dict[str, Any]:
    fields = {}
    for key, value in entry.items():
        if key not in readers:
            close = difflib.get_close_matches(key, readers, n=1)
            fix = f"did you mean {close[0]}?" if close else "remove it, or move it above the first [table]"
            raise ValueError(f"{key[:24]}: no such setting; {fix}")
        try:
            fields[key] = readers[key](value)
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None
    return fields


def _webhook(fields: dict[str, Any]) -> Webhook:
    format = fields.get("format", "json")
    for key, owner in (("secret", "json"), ("routing_key", "pagerduty")):
        if key in fields and format != owner:
            raise ValueError(f'{key}: it is only for format = "{owner}"; remove it, or change the format')
    if format == "pagerduty":
        if "routing_key" not in fields:
            raise ValueError("routing_key is missing; give the integration key of an Events API v2 integration")
        # Any event may ring a phone, whatever its severity.
        fields = {"url": _PAGERDUTY} | ({} if "kinds" in fields else {"severities": ("critical",)}) | fields
    if "url" not in fields:
        raise ValueError('url is missing; write url = "https://..."')
    return Webhook(**fields)


def _command(fields: dict[str, Any]) -> Command:
    if "run" not in fields:
        raise ValueError('run is missing; write run = ["/path/to/program"]')
    return Command(**fields)


def _entries(table: str, value: object) -> list[dict[str, object]]:
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise ValueError(f"not a list of tables; begin each with [[{table}]], in double brackets")
    if len(value) > _MAX_TARGETS:
        raise ValueError(f"there are over {_MAX_TARGETS}; remove some")
    return value


def unknown_keys(table: str, value: object) -> dict[str, object]:
    """Return the keys that do not belong in this table's entries. A line at the end of a file lands in the last."""
    known = _WEBHOOK if table == "webhooks" else _COMMAND
    entries = [entry for entry in (value if isinstance(value, list) else [value]) if isinstance(entry, dict)]
    return {key: written for entry in entries for key, written in entry.items() if key not in known}


def parse_targets(
    table: str, value: object, config: str, others: Iterable[AlertTarget], on_error: Callable[[str], None]
) -> tuple[AlertTarget, ...]:
    """Return the targets in the table `webhooks` or `commands`. Raises ValueError if it is no list of tables.

    A wrong entry is reported and left out whole: without its filter or `details = false`, it would do more than asked.
    """
    readers, build = (_WEBHOOK, _webhook) if table == "webhooks" else (_COMMAND, _command)
    found: list[AlertTarget] = []
    taken = {each.name for each in others}
    for number, entry in enumerate(entries := _entries(table, value), 1):
        try:
            fields = _fields(entry, readers)
            stem = fields.get("format", "json") if table == "webhooks" else "command"
            name = fields.get("name") or (f"{stem}-{number}" if stem in taken else stem)
            # A default name passes to the next entry when one is removed.
            place = (config, name, stem, "" if "name" in fields else str(len(entries)), *fields.get("run", ()))
            target = build(fields | {"name": name, "entry": _digest(*place)})
            if target.name in taken:
                raise ValueError(f"name: another is called {target.name}; give each its own")
        except ValueError as error:
            on_error(f"number {number}: {error}")
            continue
        taken.add(target.name)
        found.append(target)
    return tuple(found)
