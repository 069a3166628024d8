"""Settings: flags, then MESHDOG_* variables, then the TOML file, then defaults."""

import codecs
import os
import socket
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from watchdog.common.durations import parse_duration, unquote
from watchdog.core.fmt import printable
from watchdog.core.limits import TIMEOUTS, Limits, variable
from watchdog.core.mesh.wire import Address
from watchdog.daemon.base.errors import ConfigError
from watchdog.daemon.config import fallbacks
from watchdog.daemon.config.alert_targets import AlertTarget, parse_targets, unknown_keys
from watchdog.daemon.config.fallbacks import Fallback
from watchdog.daemon.config.parsers import HTTP_PORT as HTTP_PORT
from watchdog.daemon.config.parsers import MESH_PORT as MESH_PORT
from watchdog.daemon.config.parsers import SHORTEST_KEY as SHORTEST_KEY
from watchdog.daemon.config.parsers import parse_address as parse_address
from watchdog.daemon.config.parsers import (
    parse_http,
    parse_key,
    parse_mode,
    parse_node,
    parse_path,
    parse_path_or_switch,
    parse_period,
    parse_skew,
    parse_switch,
    parse_timeout,
)
from watchdog.daemon.config.parsers import parse_peers as parse_peers
from watchdog.daemon.config.paths import default_socket, default_state_dir

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

SYSTEM_CONFIG = "/etc/meshdog/meshdog.toml"
_MAX_FILE_BYTES = 1 << 20
_KERNEL_LOG, _INFINIBAND = "/dev/kmsg", "/sys/class/infiniband"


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
    kernel_log: str | None = _KERNEL_LOG
    infiniband: str | None = _INFINIBAND
    collect_interval: float = 2
    collect_timeout: float = 10
    nccl_ras: bool = False
    key: str | None = field(default=None, repr=False)
    ports: tuple[int, ...] = ()  # A sidecar takes the first that is free, and looks for its peers on all.
    webhooks: tuple[AlertTarget, ...] = ()
    commands: tuple[AlertTarget, ...] = ()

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
    "http": parse_http,
    "socket": parse_path,
    "state_dir": parse_path,
    "key_file": parse_path,
    "nvml": parse_switch,
    "kernel_log": lambda value: parse_path_or_switch(value, _KERNEL_LOG),
    "infiniband": lambda value: parse_path_or_switch(value, _INFINIBAND),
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
        fix = "make it with `meshdog keygen`, or correct" if setting == "key_file" else "correct"
        raise ConfigError(f"{setting}: cannot read {path}: {error.strerror}; {fix} the path or its mode") from None
    if len(data) > _MAX_FILE_BYTES:
        raise ConfigError(f"{setting}: {path} is larger than 1 MiB; name the right file")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace").encode()
    return data.removeprefix(codecs.BOM_UTF8)


def _from_file(path: str) -> dict[str, object]:
    """Return the file's keys and values. A key in a table is named as in `timeouts.stall`."""
    try:
        document = tomllib.loads(read_file("config", path).decode())
    except UnicodeDecodeError:
        raise ConfigError(f"config: {path} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        fix = 'correct it, and put text and durations in quotes, as in stall = "2m"'
        raise ConfigError(f"config: {path} is not TOML: {error}; {fix}") from None
    found: dict[str, object] = {}
    for name, value in document.items():
        if isinstance(value, dict) and name not in (*_SETTINGS, *_TABLES):
            found |= {f"{name}.{key}": inner for key, inner in value.items()}
        else:
            found[name] = value
    return found


class _Reader:
    """Reads settings, from the source that counts least to the one that counts most.

    With `on_error` a wrong one is reported and gets its fallback. Without, it raises ConfigError.
    """

    def __init__(
        self, parsers: Mapping[str, Callable[[object], Any]], limits: Limits, on_error: Callable[[str], None] | None
    ) -> None:
        self.values: dict[str, Any] = {}
        self.limits = limits
        self._parsers, self._on_error = parsers, on_error

    def read(self, name: str, source: str, value: object) -> None:
        try:
            parsed = parse_key(value) if name == "key" else self._parsers[name](value)
        except ValueError as error:
            self.reject(f"{source}: {error}", fallbacks.for_wrong_value(name), "Ignoring it.")
            return
        if (limit := name.removeprefix("timeouts.")) in Limits.__struct_fields__:
            self.limits = replace(self.limits, **{limit: parsed})
        else:
            self.values[name] = parsed
        if name == "key":
            self.values["key_file"] = None  # The variable outranks the file's key_file.

    def read_keys_of_file(self, path: str, found: Mapping[str, object]) -> None:
        for name, value in found.items():
            if name in _SETTINGS:
                self.read(name, f"{name} in {path}", value)
        # These come last, so that a right key beside a misspelt one does not undo its fallback.
        for name, value in found.items():
            if name in _TABLES:
                self._read_targets(name, path, value)
            elif name not in _SETTINGS:
                problem = f"no such setting; {fallbacks.suggest(name, [*_SETTINGS, *_TABLES])}"
                if name == "timeouts":
                    problem = 'not a table; write [timeouts], then lines such as stall = "2m"'
                self.reject(f"{name} in {path}: {problem}", fallbacks.for_unknown_name(name, value), "Ignoring it.")

    def _read_targets(self, table: str, path: str, value: object) -> None:
        def leave_out(problem: str) -> None:
            self.reject(f"{table} in {path}: {problem}", None, "Leaving it out.")

        others = [target for name in _TABLES for target in self.values.get(name, ())]
        try:
            self.values[table] = parse_targets(table, value, os.path.abspath(path), others, leave_out)
        except ValueError as error:
            leave_out(str(error))
        for name, written in unknown_keys(table, value).items():
            fallback = fallbacks.for_unknown_name(name, written)
            if fallback is not None and fallback.raised != TIMEOUTS:  # A bare `timeout` here is the target's own.
                self.reject(f"{name[:24]} in {path}: it is under [[{table}]]; move it up", fallback)

    def read_variables(self, env: Mapping[str, str]) -> None:
        for source, name in _VARIABLES.items():
            if name in self._parsers and env.get(source):
                self.read(name, source, env[source])

    def reject(self, problem: str, fallback: Fallback | None, otherwise: str = "") -> None:
        if self._on_error is None:
            raise ConfigError(problem) from None
        self._on_error(_with_sentence(problem, fallback.describe() if fallback else otherwise))
        self.fall_back(fallback)

    def fall_back(self, fallback: Fallback | None) -> None:
        if fallback is None:
            return
        if fallback.observe:
            self.values["mode"] = "observe"
        for name in fallback.raised:
            if fallback.least_of(name) > getattr(self.limits, "external_s" if name == "external" else name):
                self.limits = replace(self.limits, **{name: fallback.least_of(name)})


def _with_sentence(problem: str, sentence: str) -> str:
    return f"{problem}{'' if problem.endswith(('.', '?')) else '.'} {sentence}"


def load_settings(
    flags: Mapping[str, object], env: Mapping[str, str], on_error: Callable[[str], None] | None = None
) -> Settings:
    """Return the settings, or raise ConfigError for the first that is wrong.

    With `on_error` they are a sidecar's: a wrong one is reported and gets its fallback, and an address needs no port.
    """
    path = unquote(str(flags.get("config") or env.get("MESHDOG_CONFIG") or ""))
    if not path and on_error is None and os.geteuid() == 0 and os.path.exists(SYSTEM_CONFIG):
        path = SYSTEM_CONFIG
    reader = _Reader(_SETTINGS if on_error is None else _SETTINGS | _PORTLESS, Limits(), on_error)
    found, unreadable = {}, ""
    try:
        found = _from_file(path) if path else {}
    except ConfigError as error:
        unreadable = str(error)
    reader.read_keys_of_file(path, found)
    if env.get("MESHDOG_KEY"):
        reader.read("key", "MESHDOG_KEY", env["MESHDOG_KEY"])
    reader.read_variables(env)
    for warning, fallback in _unknown_variables(env):
        reader.fall_back(fallback)
        if fallback is not None and on_error is not None:
            on_error(warning)
    for name, value in flags.items():
        if name in _SETTINGS and value not in (None, ()):
            reader.read(name, "--peer" if name == "peers" else f"--{name.replace('_', '-')}", value)
    if unreadable:  # It outranks even --mode, since the file may have had longer timeouts.
        reader.reject(unreadable, Fallback(observe=True))
    return Settings(**reader.values, limits=reader.limits)


def _unknown_variables(env: Mapping[str, str]) -> list[tuple[str, Fallback | None]]:
    known, found = [*_VARIABLES, *_OTHER_VARIABLES], []
    for name, value in env.items():
        if name.startswith("MESHDOG_") and name not in known:
            warning = f"{printable(name)}: no such setting; {fallbacks.suggest(name, known)}"
            fallback = fallbacks.for_unknown_name(name, value) if value else None
            found.append((_with_sentence(warning, fallback.describe()) if fallback else warning, fallback))
    return found


def unknown_variables(env: Mapping[str, str]) -> list[str]:
    """Return a warning for each MESHDOG_* variable that is no setting."""
    return [warning for warning, _ in _unknown_variables(env)]


def job_settings(settings: Settings, env: Mapping[str, str]) -> tuple[Limits, bool, list[str]]:
    """Return a job's limits, whether it is only observed, and a warning for each of its variables that is wrong."""
    warnings: list[str] = []
    reader = _Reader(_JOB_SETTINGS, settings.limits, warnings.append)
    reader.read_variables(env)
    for warning, fallback in _unknown_variables(env):
        reader.fall_back(fallback)
        warnings.append(warning)
    return reader.limits, "observe" in (settings.mode, reader.values.get("mode")), warnings


def wants_ras(settings: Settings, env: Mapping[str, str]) -> bool:
    try:
        return parse_switch(env.get("MESHDOG_NCCL_RAS"))
    except ValueError:
        return settings.nccl_ras
