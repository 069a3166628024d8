"""Tells the open warnings of a running daemon from those that a dead one left behind.

Sidecars may share a state folder, so a starting daemon cannot just close every warning. Instead a daemon holds a lock
on STATE_DIR/open-warnings/ID.lock while that warning is open, and the kernel frees the lock if the daemon dies.
"""

import contextlib
import fcntl
import os


def lock_path(incident_path: str) -> str:
    """Return the path of the lock file that goes with an incident's file."""
    folder, name = os.path.split(incident_path)
    return os.path.join(os.path.dirname(folder), "open-warnings", f"{name.removesuffix('.json')}.lock")


def is_held(path: str) -> bool | None:
    """Return whether a daemon holds the lock, or None if there is no lock file. If that cannot be told, it is held."""
    try:
        with open(os.open(path, os.O_RDWR | os.O_NOFOLLOW), "rb") as file:  # NFS locks only what is open for writing.
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except FileNotFoundError:
        return None
    except OSError:
        return True
    return False


class WarningLocks:
    """The locks that this daemon holds. Its methods block."""

    def __init__(self) -> None:
        self._held: dict[str, int] = {}

    def hold(self, path: str) -> None:
        """Take the lock if that is possible. It is shared, because each sidecar of a job stores the same warning."""
        if path not in self._held:
            with contextlib.suppress(OSError):
                os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
                self._held[path] = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
                fcntl.flock(self._held[path], fcntl.LOCK_SH)

    def release(self, path: str) -> None:
        """Remove the lock file, whoever made it."""
        with contextlib.suppress(OSError):
            os.unlink(path)
        if (fd := self._held.pop(path, None)) is not None:
            os.close(fd)
