"""Parsers for the values of settings.

Each takes a value from a flag, a variable or the TOML file. If it is invalid, the ValueError says what to write.
A parser never quotes a value that is meant to be a URL or a secret, because errors are logged.
"""

import base64
import math
import os
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from watchdog.common.durations import parse_duration, unquote
from watchdog.core.mesh.wire import Address
from watchdog.core.verdicts import CHECK_KINDS

Parser = Callable[[object], Any]
MESH_PORT, HTTP_PORT = 7947, 9847
SHORTEST_KEY = 16
_ON, _OFF = ("on", "true", "yes", "1"), ("off", "false", "no", "0")


def _word(value: object) -> str:
    return unquote(str(value)).strip().lower()


def _text(value: object) -> str:
    if not isinstance(value, str) or not unquote(value).strip() or not value.isprintable():
        raise ValueError(f"{value!r} is not usable; write printable text in quotes")
    return unquote(value)


def _quote_if_short(value: object) -> str:
    """Return the value for an error message, or "it" if the value could be a URL or a secret under the wrong key."""
    return repr(value) if re.fullmatch(r"[\w ,-]{0,24}", str(value)) else "it"


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def parse_switch(value: object, quote: Callable[[object], str] = repr) -> bool:
    if (word := _word(value)) not in (*_ON, *_OFF):
        raise ValueError(f"{quote(value)} is neither on nor off; write one of those")
    return word in _ON


def one_of(*choices: str) -> Parser:
    """Return a parser for one of these words."""

    def parse(value: object) -> str:
        if (word := _word(value)) not in choices:
            raise ValueError(f"{_quote_if_short(word)} is not known; write one of {', '.join(choices)}")
        return word

    return parse


def some_of(*choices: str) -> Parser:
    """Return a parser for one of these words, or a list of them."""

    def parse(value: object) -> tuple[str, ...]:
        if value == []:
            raise ValueError("an empty list lets nothing through; name some, or remove the line")
        return tuple(map(one_of(*choices), as_list(value)))

    return parse


def parse_end_on(value: object) -> tuple[str, ...]:
    """Parse a list of kinds of warning, or a text with commas or spaces between them. "off" or "none" means none."""
    words = [word for item in as_list(value) for word in re.findall(r"""[^][\s,;|'"]+""", _word(item))]
    if len(words) == 1 and words[0] in (*_OFF, "none"):
        return ()
    kinds = {kind.replace("_", ""): kind for kind in CHECK_KINDS}  # People also write same-data and non-finite.
    for word in words:
        if re.sub("[-_]", "", word) not in kinds:
            fix = f"write any of {', '.join(CHECK_KINDS)}, or only off"
            raise ValueError(f"{_quote_if_short(word)} is not a warning that can end a job; {fix}")
    return tuple(dict.fromkeys(kinds[re.sub("[-_]", "", word)] for word in words))


def parse_mode(value: object) -> str:
    if (mode := _word(value)) not in ("enforce", "observe"):
        raise ValueError(f"{value!r} is not a mode; write enforce or observe")
    return mode


def parse_address(value: object, default_port: int = MESH_PORT) -> Address:
    """Parse HOST, HOST:PORT, :PORT or [IPV6]:PORT. With no host, it means every IPv4 address."""
    text = unquote(value).strip() if isinstance(value, str) else ""
    if text.startswith("[") and "]" in text:
        host, _, port = text[1:].partition("]")
        port = port.removeprefix(":")
    else:
        host, _, port = text.partition(":") if text.count(":") == 1 else (text, "", "")
    is_valid_host = re.fullmatch(r"[A-Za-z0-9._:%-]{0,253}", host)
    is_valid_port = re.fullmatch(r"[0-9]{0,5}", port) and int(port or 0) < 65536
    is_only_a_port = host.isdigit() and host != "0"
    if not (text and is_valid_host and is_valid_port) or is_only_a_port:
        raise ValueError(f"{value!r} is not an address; write HOST:PORT, such as 127.0.0.1:{default_port or MESH_PORT}")
    return host or "0.0.0.0", int(port or default_port)


def parse_http(value: object) -> Address | None:
    """Return the address, or None for off. `on`, or a port alone, means loopback."""
    if (word := _word(value)) in _OFF:
        return None
    if word in _ON:
        return "127.0.0.1", HTTP_PORT
    return parse_address(f"127.0.0.1:{word}" if word.isdigit() else value, HTTP_PORT)


def parse_peers(value: object, default_port: int = MESH_PORT) -> tuple[Address, ...]:
    """Parse a list of addresses, or one text in which commas or spaces separate them."""
    items = unquote(value).replace(",", " ").split() if isinstance(value, str) else value
    if not isinstance(items, (list, tuple)):
        raise ValueError(f'{value!r} is not a list; write ["HOST:PORT", ...]')
    return tuple(parse_address(item, default_port) for item in items)


def parse_node(value: object) -> str:
    if len(_text(value).encode()) > 64:
        raise ValueError("the name is too long; use at most 64 bytes")
    return _text(value)


def parse_path(value: object) -> str:
    return os.path.abspath(os.path.expanduser(_text(value)))


def path_or_switch(usual_path: str) -> Parser:
    """Return a parser for a path, `on` (which gives `usual_path`) or `off` (which gives None)."""

    def parse(value: object) -> str | None:
        if (word := _word(value)) in _OFF:
            return None
        return usual_path if word in _ON else parse_path(value)

    return parse


def parse_key(value: object) -> str:
    if len(key := str(value).strip()) < SHORTEST_KEY or not key.isprintable():
        raise ValueError(f"it is not one line of {SHORTEST_KEY} characters or more; make one with `meshdog keygen`")
    return key


def parse_timeout(value: object) -> float:
    """Return the seconds, or infinity for off."""
    if (seconds := parse_duration(value)) == 0:
        raise ValueError("0 would end every job; write a longer time, or off")
    return seconds


def parse_skew(value: object) -> float:
    """Return the number of steps, or infinity for off."""
    if not re.fullmatch(r"off|[0-9]{1,18}", text := _word(value)):
        raise ValueError(f"{value!r} is not a number of steps; write a whole number, or off")
    return math.inf if text == "off" else int(text)


def parse_period(value: object) -> float:
    if not 0.1 <= (seconds := parse_duration(value)) <= 3600:
        raise ValueError(f"{value!r} is out of range; write a time from 100ms to 1h")
    return seconds


# The parsers below are for [[webhooks]] and [[commands]].


def parse_target_switch(value: object) -> bool:
    return parse_switch(value, _quote_if_short)


def parse_group_window(value: object) -> float:
    """Return the seconds, or 0 for off."""
    if 6 * 3600 < (seconds := parse_duration(value)) < math.inf:
        raise ValueError(f"{value!r} is too long; write a time up to 6h, or off")
    return 0 if math.isinf(seconds) else seconds


def parse_command_timeout(value: object) -> float:
    if not 0 < (seconds := parse_duration(value)) <= 3600:
        raise ValueError(f"{value!r} is out of range; write a time above 0 and up to 1h")
    return seconds


def parse_target_name(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[\w.-]{1,64}", value):
        raise ValueError("it is not a short word; use up to 64 letters, digits, dots and dashes")
    return value


def parse_url(value: object) -> str:
    url = value.strip() if isinstance(value, str) else ""
    try:
        parts = urlsplit(url)
        (parts.hostname or "").encode("idna")  # Raises for a host name with an empty or overlong label.
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not re.fullmatch(r"[!-~]+", url):
        raise ValueError("it is not a URL; write http:// or https://, a host and a path, in ASCII with no spaces")
    return url


def parse_secrets(value: object) -> tuple[bytes, ...]:
    """Return the signing keys in one Standard Webhooks secret (`whsec_` and base64), or in a list of them."""
    texts = [str(secret).strip().removeprefix("whsec_") for secret in as_list(value)]
    try:
        keys = tuple(base64.b64decode(text + "=" * (-len(text) % 4), validate=True) for text in texts)
    except ValueError:
        keys = ()
    if not keys or not all(24 <= len(key) <= 64 for key in keys):
        raise ValueError("it is not whsec_ and 24 to 64 bytes in base64; make them with `openssl rand -base64 32`")
    return keys


def parse_routing_key(value: object) -> str:
    if not re.fullmatch(r"[!-~]{32}", key := str(value).strip()):
        raise ValueError("it is not 32 characters; copy the integration key of an Events API v2 integration")
    return key


def parse_headers(value: object) -> tuple[tuple[str, str], ...]:
    if not isinstance(value, dict) or not all(
        re.fullmatch(r"[A-Za-z0-9_-]+", name) and isinstance(text, str) and re.fullmatch(r"[ -~]*", text)
        for name, text in value.items()
    ):
        raise ValueError('it is not a table of one-line ASCII texts; write { Authorization = "Bearer ..." }')
    return tuple(value.items())


def parse_argv(value: object) -> tuple[str, ...]:
    """Parse a program and its arguments, and expand a `~` in the program's path."""
    if not (value and isinstance(value, list) and all(isinstance(word, str) and "\0" not in word for word in value)):
        raise ValueError('it is not a list of words; write ["/path/to/program", "argument"], since no shell reads it')
    if not value[0]:
        raise ValueError("its first word is empty; name a program")
    return (os.path.expanduser(value[0]), *value[1:])
