"""File descriptors that stay out of the program's way.

Each has a high number, so the program's own files get the numbers that they would have without the hook. The program
may still close it, as `os.closerange` does, so it is checked before each use.
"""

import contextlib
import fcntl
import resource

from watchdog.hook.isolation.unpatched import posix

_HIGHEST, _ROOM = 1024, 16  # Use the last 16 numbers below 1024, or below a lower limit on open files.
_DUPFD_CLOEXEC = 1030
_AFTER_STDERR = 3


class Descriptor:
    """One of the hook's file descriptors, moved to a high number."""

    def __init__(self, fd: int) -> None:
        """Duplicate `fd` to a high number, and close the original."""
        try:
            self.number = _copy_high(fd)
        finally:
            posix.close(fd)
        self._file = _file_of(self.number)

    def is_ours(self) -> bool:
        """Return whether the number still refers to our file. The program may have closed or reused it."""
        try:
            return _file_of(self.number) == self._file
        except OSError:
            return False

    def close(self) -> None:
        if self.is_ours():
            posix.close(self.number)


def _copy_high(fd: int) -> int:
    top = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], _HIGHEST)
    with contextlib.suppress(OSError):
        return fcntl.fcntl(fd, _DUPFD_CLOEXEC, max(top - min(_ROOM, top // 4), _AFTER_STDERR))
    return fcntl.fcntl(fd, _DUPFD_CLOEXEC, _AFTER_STDERR)


def _file_of(fd: int) -> tuple[int, int]:
    found = posix.fstat(fd)
    return found.st_dev, found.st_ino
