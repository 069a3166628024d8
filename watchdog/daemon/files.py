"""Private files that are replaced whole or not at all."""

import contextlib
import os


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
