"""Reads Xids and SXids from the kernel log, skipping whatever was logged before it was opened."""

import errno
import os
import re
import select
import stat
import time

from watchdog.core.hardware import Absent, XidEvent

_PCI = r"(?:(?P<domain>[0-9a-f]{4,8}):)?(?P<bus>[0-9a-f]{2}):(?P<device>[0-9a-f]{2})(?:\.[0-9a-f])?"
_RECORD = re.compile(r"(?P<priority>\d{1,4}),\d+,\d+,[^;]*;(?P<message>.*)")
_XID = re.compile(
    rf"(?:NVRM: |nvidia-nvswitch\d+: (?P<switch>S))Xid \((?:PCI:)?{_PCI}[^)]*\): (?P<code>\d{{1,6}}),? ?"
    r"(?:pid=(?P<pid>\d{1,9})?[^,]*, )?(?:name=[^,]*, )?(?P<text>.*)",
    re.I,
)
# "Fallen off the bus" may be logged as three lines. They are one record, in which a line break is written as \x0a.
_FALLEN = re.compile(rf"NVRM: (?:The NVIDIA )?GPU (?:at )?(?:PCI:)?{_PCI}.{{0,120}}?fallen off the bus", re.I)
_FALLEN_XID = 79
_READ_BYTES = 16384  # /dev/kmsg refuses a read that is shorter than its next record.
_READS_PER_POLL = 4096


def parse(line: str, after: float) -> XidEvent | None:
    """Return the Xid in one record of /dev/kmsg, or None. `after` is when the log last had nothing to read."""
    record = _RECORD.match(line)
    if record is None or int(record["priority"]) >= 8:  # From 8 up, a program wrote it and not the kernel.
        return None
    if found := _XID.match(record["message"]):
        pid = int(found["pid"]) if found["pid"] else None
        return XidEvent(int(found["code"]), _pci(found), after, found["text"][:300] or "-", pid, bool(found["switch"]))
    if found := _FALLEN.match(record["message"]):
        return XidEvent(_FALLEN_XID, _pci(found), after, "GPU has fallen off the bus")
    return None


def _pci(found: re.Match[str]) -> str:
    return "{:04x}:{:02x}:{:02x}".format(*(int(found[part] or "0", 16) for part in ("domain", "bus", "device")))


class KernelLog:
    """An open kernel log: /dev/kmsg, or a file in its format."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._fd: int | None = None
        self._is_device = False
        self._unfinished = b""
        self._drained_at = 0.0

    def is_drained(self) -> bool:
        """Return whether the log surely has nothing new, without blocking.

        This is always False for a regular file, which always polls as readable and may be on a hung mount.
        """
        began, poller = time.monotonic(), select.poll()
        if self._fd is None or not self._is_device:
            return False
        poller.register(self._fd, select.POLLIN)
        if drained := not poller.poll(0):
            self._drained_at = began
        return drained

    def read(self) -> list[XidEvent]:
        """Return the new Xids.

        Each event's `after` is when the log last had nothing to read. The log's own timestamps are not used, because
        they drift from every clock that the daemon can read.
        """
        began = time.monotonic()
        if self._fd is None:
            self._fd, self._drained_at = self._open(), began
        after, events = self._drained_at, []
        for _ in range(_READS_PER_POLL):
            try:
                data = os.read(self._fd, _READ_BYTES)
            except BlockingIOError:
                data = b""
            except BrokenPipeError:  # Records were overwritten before they were read.
                continue
            if not data:
                self._drained_at = began
                break
            *lines, self._unfinished = (self._unfinished[-_READ_BYTES:] + data).split(b"\n")
            events += [event for line in lines if (event := parse(line.decode(errors="replace"), after))]
        return events

    def _open(self) -> int:
        try:
            fd = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC)
        except OSError as error:
            fix = "; it takes root or CAP_SYSLOG" if error.errno in (errno.EPERM, errno.EACCES) else ""
            raise Absent(f"cannot read {self._path}: {error.strerror}{fix}") from None
        try:
            os.lseek(fd, 0, os.SEEK_END)
            self._is_device = stat.S_ISCHR(os.fstat(fd).st_mode)
        except OSError:
            os.close(fd)
            raise
        return fd
