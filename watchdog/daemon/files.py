"""The state folder's files: private, replaced whole or not at all, and each with the number of its format."""

import contextlib
import os
from typing import TypeVar

import msgspec

T = TypeVar("T")


class _Versioned(msgspec.Struct):
    format: int


def read_stored(path: str, kind: type[T], latest_format: int) -> T:
    """Raises OSError, ValueError or DecodeError."""
    with open(path, "rb") as file:
        data = file.read()
    if (version := msgspec.json.decode(data, type=_Versioned).format) > latest_format:
        raise ValueError(f"format {version} is from a later meshdog; upgrade this one to read it")
    return msgspec.json.decode(data, type=kind)


def write_whole(path: str, data: bytes) -> None:
    folder, draft = os.path.dirname(path), f"{path}.{os.urandom(4).hex()}.tmp"
    os.makedirs(folder, 0o700, exist_ok=True)
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW, 0o600)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)
    folder_fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(folder_fd)
    finally:
        os.close(folder_fd)
