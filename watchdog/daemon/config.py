"""Settings: flags, then MESHDOG_* variables, then the TOML file, then defaults."""

import codecs
import contextlib
import difflib
import os
import socket
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from watchdog.core.limits import TIMEOUTS, Limits, variable
from watchdog.core.wire import Address
from watchdog.core.words import printable
from watchdog.daemon.alerts.targets import Target, parse_targets
from watchdog.daemon.paths import default_socket, default_state_dir
from watchdog.daemon.values import HTTP_PORT as HTTP_PORT
from watchdog.daemon.values import MESH_PORT as MESH_PORT
from watchdog.daemon.values import SHORTEST_KEY as SHORTEST_KEY
from watchdog.daemon.values import parse_address as parse_address
from watchdog.daemon.values import (
    parse_key,
    parse_mode,
    parse_node,
    parse_path,
    parse_path_or_off,
    parse_period,
    parse_skew,
    parse_switch,
    parse_timeout,
)
from watchdog.daemon.values import parse_peers as parse_peers
from watchdog.hook.durations import parse_duration

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

SYSTEM_CONFIG = "/etc/meshdog/meshdog.toml"
_MAX_FILE_BYTES = 1 << 20


class ConfigError(Exception):
    """One line that names the setting and the mend."""


@dataclass(frozen=True)
class Settings:
    node: str = field(default_factory=socket.gethostname)
    bind: Address | None = None  # Loopback without a key, and every address with one.
    peers: tuple[Address, ...] = ()
    http: Address | None = ("127.0.0.1", HTTP_PORT)
    socket: str = field(default_factory=default_socket)
    state_dir: str = field(default_factory=default_state_dir)
    key_file: str | None = None
    mode: str = "enforce"
    limits: Limits = field(default_factory=Limits)
    nvml: bool = True
    kernel_log: str | None = "/dev/kmsg"
    infiniband: str | None = "/sys/class/infiniband"
    collect_interval: float = 2
    collect_timeout: float = 10
    nccl_ras: bool = False
    key: str | None = field(default=None, repr=False)
    ports: tuple[int, ...] = ()  # A sidecar takes the first that is free, and looks for its peers on all.
    webhooks: tuple[Target, ...] = ()
    commands: tuple[Target, ...] = ()

    @property
    def keyed(self) -> bool:
        return bool(self.key_file or self.key)


_JOB_SETTINGS: dict[str, Callable[[object], Any]] = {
    "mode": parse_mode,
    "max_step_skew": parse_skew,
    "nccl_ras": parse_switch,
    **{f"timeouts.{name}": parse_duration if name == "grace" else parse_timeout for name in TIMEOUTS},
}
_SETTINGS: dict[str, Callable[[object], Any]] = {
    "node": parse_node,
    "bind": parse_address,
    "peers": parse_peers,
    "http": lambda value: None if value == "off" else parse_address(value, HTTP_PORT),
    "socket": parse_path,
    "state_dir": parse_path,
    "key_file": parse_path,
    "nvml": parse_switch,
    "kernel_log": parse_path_or_off,
    "infiniband": parse_path_or_off,
    "collect_interval": parse_period,
    "collect_timeout": parse_period,
    **_JOB_SETTINGS,
}
_PORTLESS: dict[str, Callable[[object], Any]] = {
    "bind": lambda value: parse_address(value, 0),
    "peers": lambda value: parse_peers(value, 0),
}
_VARIABLES = {
    variable(name.partition(".")[2]) if "." in name else f"MESHDOG_{name.upper()}": name for name in _SETTINGS
}
_TABLES = ("webhooks", "commands")  # Only a file can give these.
_OTHER_VARIABLES = ("MESHDOG_CONFIG", "MESHDOG_JOB", "MESHDOG_DISABLE", "MESHDOG_KEY", "MESHDOG_TERMINATION_LOG")


def read_file(setting: str, path: str) -> bytes:
    """As UTF-8 with no byte order mark, whichever editor saved it."""
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        mend = "make it with `meshdog keygen`, or correct" if setting == "key_file" else "correct"
        raise ConfigError(f"{setting}: cannot read {path}: {error.strerror}; {mend} the path or its mode") from None
    if len(data) > _MAX_FILE_BYTES:
        raise ConfigError(f"{setting}: {path} is larger than 1 MiB; name the right file")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace").encode()
    return data.removeprefix(codecs.BOM_UTF8)


def _from_file(path: str) -> dict[str, object]:
    try:
        document = tomllib.loads(read_file("config", path).decode())
    except UnicodeDecodeError:
        raise ConfigError(f"config: {path} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        mend = 'correct it, and put text and durations in quotes, as in stall = "2m"'
        raise ConfigError(f"config: {path} is not TOML: {error}; {mend}") from None
    timeouts = document.pop("timeouts", {})
    if not isinstance(timeouts, dict):
        raise ConfigError(f'timeouts in {path}: not a table; write [timeouts], then lines such as stall = "2m"')
    found = document | {f"timeouts.{name}": value for name, value in timeouts.items()}
    for name in found.keys() - {*_SETTINGS, *_TABLES}:
        raise ConfigError(f"{name} in {path}: no such setting; {_suggest(name, [*_SETTINGS, *_TABLES])}")
    return found


def _suggest(name: str, known: Iterable[str]) -> str:
    by_last_part = {each.rpartition(".")[2]: each for each in known}
    close = difflib.get_close_matches(name.rpartition(".")[2], by_last_part, n=1)
    if not close:
        return "remove it"
    meant = by_last_part[close[0]]
    return f"did you mean {meant}{', above [timeouts]' if '.' in name and '.' not in meant else ''}?"


def load_settings(
    flags: Mapping[str, object], env: Mapping[str, str], on_error: Callable[[str], None] | None = None
) -> Settings:
    """With `on_error` they are a sidecar's: a wrong one is reported and skipped, and an address needs no port."""
    path = str(flags.get("config") or env.get("MESHDOG_CONFIG") or "")
    if not path and on_error is None and os.geteuid() == 0 and os.path.exists(SYSTEM_CONFIG):
        path = SYSTEM_CONFIG
    readers = _SETTINGS if on_error is None else _SETTINGS | _PORTLESS
    values: dict[str, Any] = {}
    given: list[tuple[str, str, object]] = []
    with _reported(on_error):
        given += [(name, f"{name} in {path}", value) for name, value in (_from_file(path) if path else {}).items()]
    given += [("key", "MESHDOG_KEY", env["MESHDOG_KEY"])] if env.get("MESHDOG_KEY") else []
    given += [(name, source, env[source]) for source, name in _VARIABLES.items() if env.get(source)]
    given += [
        (name, "--peer" if name == "peers" else f"--{name.replace('_', '-')}", value)
        for name, value in flags.items()
        if name in _SETTINGS and value not in (None, ())
    ]
    for name, source, value in given:
        with _reported(on_error):
            try:
                if name in _TABLES:
                    others = (target for table in _TABLES for target in values.get(table, ()))
                    values[name] = parse_targets(name, value, os.path.abspath(path), others)
                else:
                    values[name] = parse_key(value) if name == "key" else readers[name](value)
            except ValueError as error:
                raise ConfigError(f"{source}: {error}") from None
            values |= {"key_file": None} if name == "key" else {}  # The variable outranks the file's key_file.
    limits = _with_limits(Limits(), values)
    return Settings(**{k: v for k, v in values.items() if k in Settings.__dataclass_fields__}, limits=limits)


@contextlib.contextmanager
def _reported(on_error: Callable[[str], None] | None) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        if on_error is None:
            raise
        on_error(f"{error}. Using the default.")


def _with_limits(limits: Limits, values: dict[str, Any]) -> Limits:
    names = {name.rpartition(".")[2]: value for name, value in values.items()}
    return replace(limits, **{name: value for name, value in names.items() if name in Limits.__struct_fields__})


def unknown_variables(env: Iterable[str]) -> list[str]:
    known = [*_VARIABLES, *_OTHER_VARIABLES]
    return [
        f"{printable(name)}: no such setting; {_suggest(name, known)}"
        for name in env
        if name.startswith("MESHDOG_") and name not in known
    ]


def _job_values(env: Mapping[str, str]) -> tuple[dict[str, Any], list[str]]:
    values, warnings = {}, []
    for source, value in env.items():
        name = _VARIABLES.get(source, "")
        try:
            if name in _JOB_SETTINGS and value:
                values[name] = _JOB_SETTINGS[name](value)
        except ValueError as error:
            warnings.append(f"{source}: {error}. Using the daemon's setting.")
    return values, warnings


def job_settings(settings: Settings, env: Mapping[str, str]) -> tuple[Limits, bool, list[str]]:
    """A job's limits, whether it is only observed, and a warning for each of its variables that is wrong."""
    values, warnings = _job_values(env)
    observed = "observe" in (settings.mode, values.get("mode"))
    return _with_limits(settings.limits, values), observed, unknown_variables(env) + warnings


def wants_ras(settings: Settings, env: Mapping[str, str]) -> bool:
    return bool(_job_values(env)[0].get("nccl_ras", settings.nccl_ras))
