"""Writing files atomically, and reading the JSON files of the state folder, which carry a format number."""

import contextlib
import errno
import os
import stat
from typing import TypeVar

import msgspec

from watchdog.core import unknown_values

T = TypeVar("T")


class _Versioned(msgspec.Struct):
    """The one field that every format of a stored file has."""

    format: int


def read_stored(path: str, kind: type[T], latest_format: int) -> T:
    """Decode a stored JSON file, unless its format is too new. Raises OSError, ValueError or DecodeError."""
    with open(path, "rb") as file:
        data = file.read()
    if (version := msgspec.json.decode(data, type=_Versioned).format) > latest_format:
        raise ValueError(f"format {version} is from a later meshdog; upgrade this one to read it")
    return unknown_values.decode(msgspec.json, data, kind)


def write_atomically(path: str, data: bytes, *, replace: bool, mode: int | None = None, sync: bool = True) -> None:
    """Write a file so that a reader never sees part of it. Without `mode`, only its owner can read it.

    Without `replace`, an existing file raises FileExistsError. Without `sync`, a machine crash may lose the new file.
    """
    draft = f"{path}.{os.urandom(4).hex()}.tmp"
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            if mode is not None:
                os.fchmod(file.fileno(), mode)
            file.write(data)
            file.flush()
            if sync:
                os.fsync(file.fileno())
        (os.replace if replace else os.link)(draft, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)


def write_stored(path: str, data: bytes, sync: bool = True) -> None:
    """Write or replace a file of the daemon's state, and make its folder if needed. `sync` flushes both to disk."""
    os.makedirs(folder := os.path.dirname(path), 0o700, exist_ok=True)
    write_atomically(path, data, replace=True, sync=sync)
    if not sync:
        return
    folder_fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(folder_fd)
    finally:
        os.close(folder_fd)


def check_writable(folder: str) -> None:
    """Raise the OSError that making this folder, or a file in it, would give. Nothing is created."""
    while True:  # Go up to the nearest ancestor that exists.
        try:
            is_folder = stat.S_ISDIR(os.stat(folder).st_mode)
            break
        except FileNotFoundError:  # Only a broken link is an error. Another sidecar may just have made the folder.
            if os.path.islink(folder) or not (folder := os.path.dirname(folder)):
                raise
    if is_folder and os.access(folder, os.W_OK | os.X_OK):
        return
    number = errno.EROFS if os.statvfs(folder).f_flag & os.ST_RDONLY else errno.EACCES
    number = number if is_folder else errno.ENOTDIR
    raise OSError(number, os.strerror(number))
