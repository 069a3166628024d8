"""Alerts that wait on disk. Sidecars may share a folder, so each daemon has a file and takes over those of the dead."""

import contextlib
import fcntl
import logging
import os
import time

import msgspec
from msgspec import Struct

from watchdog.core.mesh.members import SenderOrder
from watchdog.daemon.alerts.alert import Alert
from watchdog.daemon.base.files import read_stored, write_whole

log = logging.getLogger(__name__)
FORMAT = 1


class Notification(Struct, frozen=True, omit_defaults=True):
    """One alert for one target. It holds no URL or secret."""

    alert: Alert
    targets: tuple[str, ...]  # The target's id, after any that it had before its address was corrected.
    entry: str
    line: SenderOrder = SenderOrder()
    aliases: tuple[str, ...] = ()
    refresh: int = 0  # Counts the repeats that keep a warning alive in Alertmanager.
    not_before: float = 0  # By the wall clock, since it must outlast a reboot.

    @property
    def keys(self) -> tuple[str, ...]:
        ids, event = (self.alert.id, *self.aliases[:8]), f"{self.alert.event}{self.refresh or ''}"
        return tuple(f"{each}/{event}/{target}" for each in ids for target in self.targets[-4:])


class Contents(Struct, frozen=True):
    format: int = FORMAT
    parcels: tuple[Notification, ...] = ()
    done: tuple[str, ...] = ()


class Spool:
    """Its calls block."""

    def __init__(self, state_dir: str) -> None:
        self.folder = os.path.join(state_dir, "alerts")
        self._own = os.path.join(self.folder, f"{int(time.time())}-{os.urandom(4).hex()}")
        self._locks: dict[str, int] = {}

    def _lock(self, stem: str) -> bool:
        fd = os.open(f"{stem}.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(fd)
            return False
        except OSError:  # The file system has no locks. Twice is better than never.
            pass
        self._locks[stem] = fd
        return True

    def _unlock(self, stem: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(f"{stem}.lock")
        os.close(self._locks.pop(stem))

    def take_over(self) -> list[Contents]:
        """Their files stay until the next `save` has their contents safe."""
        found: list[Contents] = []
        with contextlib.suppress(OSError):
            for name in sorted(each for each in os.listdir(self.folder) if each.endswith(".json")):
                stem = os.path.join(self.folder, name.removesuffix(".json"))
                if stem not in self._locks and self._lock(stem):
                    if (contents := _read(f"{stem}.json")) is None:
                        self._unlock(stem)
                    else:
                        found.append(contents)
        return found

    def save(self, contents: Contents) -> None:
        if self._own not in self._locks:
            os.makedirs(self.folder, 0o700, exist_ok=True)
            self._lock(self._own)
        write_whole(f"{self._own}.json", msgspec.json.encode(contents) + b"\n")
        for stem in self._locks.keys() - {self._own}:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{stem}.json")
            self._unlock(stem)

    def close(self) -> None:
        for stem in list(self._locks):
            self._unlock(stem)


def _read(path: str) -> Contents | None:
    try:
        return read_stored(path, Contents, FORMAT)
    except FileNotFoundError:  # Another daemon has just taken it over.
        return None
    except (OSError, ValueError, msgspec.DecodeError) as error:
        log.error("skipped the alerts in %s, and left them as they are: %s", path, error)
        return None
