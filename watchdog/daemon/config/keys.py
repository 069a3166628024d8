"""Mesh keys. A key file has one key on each line: the first signs messages, and any of them verifies one."""

import contextlib
import logging
import os
import secrets
import stat
from collections.abc import Callable
from functools import partial

from watchdog.common import sockets
from watchdog.daemon.base.errors import ConfigError
from watchdog.daemon.base.files import write_atomically
from watchdog.daemon.base.routine_timers import rest
from watchdog.daemon.base.setup_problems import SetupProblems
from watchdog.daemon.base.tasks import in_thread
from watchdog.daemon.config.parsers import SHORTEST_KEY
from watchdog.daemon.config.settings import Settings, read_file

log = logging.getLogger(__name__)
_MAX_KEYS = 16
_REREAD_S = 1  # The file is small, and a changed key should take effect on all nodes at about the same time.


def new_key() -> str:
    return secrets.token_hex(32) + "\n"


def write_key(path: str) -> None:
    """Write a new key file. Raises FileExistsError if there is one already."""
    write_atomically(path, new_key().encode(), replace=False)


def _parse_keys(path: str) -> list[bytes]:
    data = read_file("key_file", path)
    try:
        lines = [line.strip() for line in data.decode().splitlines()]
        keys = [line.encode() for line in lines if line and not line.startswith("#")]
    except UnicodeDecodeError:
        keys = [data]  # Raw random bytes.
    if not keys or min(map(len, keys)) < SHORTEST_KEY:
        fix = "make one with `meshdog keygen`"
        raise ConfigError(f"key_file: {path} holds no key, or one under {SHORTEST_KEY} characters; {fix}")
    if len(keys) > _MAX_KEYS:
        raise ConfigError(f"key_file: {path} holds over {_MAX_KEYS} keys; remove the old ones, or name the right file")
    return keys


def read_keys(path: str) -> list[bytes]:
    """Return the keys in a file, and warn if every user can read it. Raises ConfigError."""
    keys = _parse_keys(path)
    if os.stat(path).st_mode & stat.S_IROTH:
        log.warning("key_file: every user can read %s, and with it end any job; run chmod 600 on it", path)
    return keys


async def watch_key_file(
    path: str, keys: list[bytes], adopt: Callable[[list[bytes]], None], problems: SetupProblems
) -> None:
    """Call `adopt` whenever the keys in the file change. While the file is missing or invalid, keep the old keys."""
    if not os.path.isfile(path):
        return  # A pipe can be read only once.
    while True:
        await rest(_REREAD_S)
        try:
            found = await in_thread(partial(_parse_keys, path))
        except (ConfigError, OSError) as error:
            problems.report("key_file", f"{error}. The keys read before stay in use")
            continue
        problems.clear("key_file")
        if found != keys:
            adopt(keys := found)
            log.info("key_file: now using the %d key(s) in %s", len(keys), path)


def private_folder() -> str:
    """Make and return this user's runtime folder. Raises ConfigError if it is not private."""
    try:
        return sockets.private_folder()
    except PermissionError as error:
        raise ConfigError(f"{error}; remove it, or give --socket and --key-file") from None


def load_keys(settings: Settings) -> list[bytes]:
    """Return the keys from `key_file`, or else from MESHDOG_KEY, or else this user's loopback key."""
    if settings.key_file:
        return read_keys(settings.key_file)
    return [settings.key.encode()] if settings.key else _loopback_keys()


def home_key_file() -> str:
    """Return the path of the key in the user's home folder, and make the key if it is missing.

    If nodes share the home folder, all may try at once. One succeeds, and the others use its key.
    """
    folder = os.path.join(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "meshdog")
    path = os.path.join(folder, "mesh.key")
    try:
        if not os.path.exists(path):
            os.makedirs(folder, 0o700, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                write_key(path)
            os.listdir(folder)  # This refreshes the NFS client's cache, which may still list the file as missing.
    except OSError as error:
        fix = "set MESHDOG_KEY, or give --key-file"
        raise ConfigError(f"key_file: cannot make {path}: {error.strerror}; {fix}") from None
    return path


def _loopback_keys() -> list[bytes]:
    """Return the key that one user's daemons on this machine share if none is given, so no other user can join."""
    try:
        path = f"{private_folder()}/loopback.key"
        with contextlib.suppress(FileExistsError):
            write_key(path)
    except OSError as error:
        folder = sockets.user_folder()
        raise ConfigError(f"key_file: cannot make a key in {folder}: {error.strerror}; give one") from None
    return read_keys(path)
