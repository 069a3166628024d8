"""Mesh keys: one a line. The first signs, and all of them verify."""

import asyncio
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
from watchdog.daemon.base.setup_problems import SetupProblems
from watchdog.daemon.base.tasks import in_thread
from watchdog.daemon.config.parsers import SHORTEST_KEY
from watchdog.daemon.config.settings import Settings, read_file

log = logging.getLogger(__name__)
_MAX_KEYS = 16
_REREAD_S = 1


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
        raise ConfigError(
            f"key_file: {path} holds no key, or one under {SHORTEST_KEY} characters; make one with `meshdog keygen`"
        )
    if len(keys) > _MAX_KEYS:
        raise ConfigError(f"key_file: {path} holds over {_MAX_KEYS} keys; remove the old ones, or name the right file")
    return keys


def read_keys(path: str) -> list[bytes]:
    keys = _parse_keys(path)
    if os.stat(path).st_mode & stat.S_IROTH:
        log.warning("key_file: every user can read %s, and with it end any job; run chmod 600 on it", path)
    return keys


async def follow_keys(
    path: str, keys: list[bytes], adopt: Callable[[list[bytes]], None], problems: SetupProblems
) -> None:
    """Adopt what the file holds whenever that changes. While it is missing or bad, the keys stay as they are."""
    if not os.path.isfile(path):
        return  # A pipe can be read only once.
    while True:
        await asyncio.sleep(_REREAD_S)
        try:
            found = await in_thread(partial(_parse_keys, path))
        except (ConfigError, OSError) as error:
            problems.note("key_file", f"{error}. The keys read before stay in use")
            continue
        problems.clear("key_file")
        if found != keys:
            adopt(keys := found)
            log.info("key_file: now using the %d key(s) in %s", len(keys), path)


def private_folder() -> str:
    try:
        return sockets.private_folder()
    except PermissionError as error:
        raise ConfigError(f"{error}; remove it, or give --socket and --key-file") from None


def keys_of(settings: Settings) -> list[bytes]:
    if settings.key_file:
        return read_keys(settings.key_file)
    return [settings.key.encode()] if settings.key else local_keys()


def home_key_file() -> str:
    """Made on first use. On a shared home every node may try at once, and one wins."""
    folder = os.path.join(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "meshdog")
    path = os.path.join(folder, "mesh.key")
    try:
        if not os.path.exists(path):
            os.makedirs(folder, 0o700, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                write_key(path)
            os.listdir(folder)  # Or NFS may go on believing that the file is missing.
    except OSError as error:
        raise ConfigError(
            f"key_file: cannot make {path}: {error.strerror}; set MESHDOG_KEY, or give --key-file"
        ) from None
    return path


def local_keys() -> list[bytes]:
    """With no key given, one user's daemons on one machine share this one, so other users cannot pose as them."""
    try:
        path = f"{private_folder()}/loopback.key"
        with contextlib.suppress(FileExistsError):
            write_key(path)
    except OSError as error:
        raise ConfigError(
            f"key_file: cannot make a key in {sockets.user_folder()}: {error.strerror}; give one"
        ) from None
    return read_keys(path)
