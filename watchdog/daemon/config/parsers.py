"""One setting's value, as a flag, a variable or the TOML file gives it. Each raises ValueError with the mend."""

import math
import os

from watchdog.common.durations import parse_duration, unquote
from watchdog.core.mesh.wire import Address

MESH_PORT, HTTP_PORT = 7947, 9847
SHORTEST_KEY = 16
_ON, _OFF = ("on", "true", "yes", "1"), ("off", "false", "no", "0")


def _word(value: object) -> str:
    return unquote(str(value)).strip().lower()


def parse_address(value: object, default_port: int = MESH_PORT) -> Address:
    text = unquote(value).strip() if isinstance(value, str) else ""
    if text.startswith("[") and "]" in text:
        host, _, port = text[1:].partition("]")
        port = port.removeprefix(":")
    else:
        host, _, port = text.partition(":") if text.count(":") == 1 else (text, "", "")
    host_is_sane = len(host) < 254 and all(char.isascii() and (char.isalnum() or char in ".-_:%") for char in host)
    port_is_sane = not port or (port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 65536)
    is_only_a_port = host.isdigit() and host != "0"
    if not (text and host_is_sane and port_is_sane) or is_only_a_port:
        raise ValueError(f"{value!r} is not an address; write HOST:PORT, such as 127.0.0.1:{default_port or MESH_PORT}")
    return host or "0.0.0.0", int(port or default_port)


def parse_http(value: object) -> Address | None:
    """Return the address, or None for off. `on`, and a port alone, stay on loopback."""
    if (word := _word(value)) in _OFF:
        return None
    if word in _ON:
        return "127.0.0.1", HTTP_PORT
    return parse_address(f"127.0.0.1:{word}" if word.isdigit() else value, HTTP_PORT)


def parse_peers(value: object, default_port: int = MESH_PORT) -> tuple[Address, ...]:
    items = unquote(value).replace(",", " ").split() if isinstance(value, str) else value
    if not isinstance(items, (list, tuple)):
        raise ValueError(f'{value!r} is not a list; write ["HOST:PORT", ...]')
    return tuple(parse_address(item, default_port) for item in items)


def _text(value: object) -> str:
    if not isinstance(value, str) or not unquote(value).strip() or not value.isprintable():
        raise ValueError(f"{value!r} is not usable; write printable text in quotes")
    return unquote(value)


def parse_node(value: object) -> str:
    if len(_text(value).encode()) > 64:
        raise ValueError("the name is too long; use at most 64 bytes")
    return _text(value)


def parse_path(value: object) -> str:
    return os.path.abspath(os.path.expanduser(_text(value)))


def parse_path_or_switch(value: object, usual_path: str) -> str | None:
    """Return the path, which for `on` is the usual one, or None for off."""
    if (word := _word(value)) in _OFF:
        return None
    return usual_path if word in _ON else parse_path(value)


def parse_switch(value: object) -> bool:
    if (word := _word(value)) not in (*_ON, *_OFF):
        raise ValueError(f"{value!r} is neither on nor off; write one of those")
    return word in _ON


def parse_period(value: object) -> float:
    if not 0.1 <= (seconds := parse_duration(value)) <= 3600:
        raise ValueError(f"{value!r} is out of range; write a time from 100ms to 1h")
    return seconds


def parse_key(value: object) -> str:
    if len(key := str(value).strip()) < SHORTEST_KEY or not key.isprintable():
        raise ValueError(f"it is not one line of {SHORTEST_KEY} characters or more; make one with `meshdog keygen`")
    return key


def parse_mode(value: object) -> str:
    if (mode := _word(value)) not in ("enforce", "observe"):
        raise ValueError(f"{value!r} is not a mode; write enforce or observe")
    return mode


def parse_timeout(value: object) -> float:
    if (seconds := parse_duration(value)) == 0:
        raise ValueError("0 would end every job; write a longer time, or off")
    return seconds


def parse_skew(value: object) -> float:
    text = _word(value)
    if text != "off" and not (text.isascii() and text.isdigit() and len(text) < 19):
        raise ValueError(f"{value!r} is not a number of steps; write a whole number, or off")
    return math.inf if text == "off" else int(text)
