"""Reads a process's identity, state, usage and exit status from the kernel, and sends signals to it.

`Process.send_signal` is how the daemon signals and kills a job's processes.

A read that fails, for example for lack of descriptors or memory, raises OSError. It is never mistaken for an exit.
"""

import contextlib
import errno
import fcntl
import functools
import os
import struct
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import astuple

from collectors import pidfds
from watchdog.core.samples import ProcessState, Usage

_TICK_S = 1 / os.sysconf("SC_CLK_TCK")  # The unit of times in /proc.
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 8
_STATES = {"R": "running", "D": "disk-sleep", "T": "stopped", "t": "traced", "Z": "zombie", "X": "zombie"}
_FREEZER_CHANNELS = ("do_freezer_trap", "__refrigerator")
# These errors mean that a file, process or feature does not exist or may not be read, so a retry would not help.
_ABSENT = {
    *(errno.ENOENT, errno.ESRCH, errno.ENOTDIR, errno.EISDIR, errno.ENODEV, errno.ENXIO, errno.ENODATA),
    *(errno.EINVAL, errno.EOPNOTSUPP, errno.ENOSYS, errno.ENOTTY, errno.EACCES, errno.EPERM),
}


class Stat(NamedTuple):
    """The fields of /proc/PID/stat that meshdog uses."""

    pid: int
    command: str
    state: str
    parent: int
    session: int
    major_faults: int
    cpu_s: float
    threads: int
    started: int  # In clock ticks since boot.
    wait_status: int


class ThreadStates(NamedTuple):
    """A summary of the scheduler states of some processes' threads."""

    waits_for_io: bool  # A thread is in uninterruptible sleep, as in fsync or one huge write. No counter shows that.
    runnable: set[int]  # The ids of the runnable threads, without the hook's.
    hook_is_runnable: bool


class if_present:
    """A context manager that suppresses the errors in `_ABSENT`, and lets all others through."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        return isinstance(error, OSError) and error.errno in _ABSENT


def list_folder(path: str) -> list[str]:
    with if_present():
        return os.listdir(path)
    return []


def open_files(pid: int) -> Iterator[tuple[str, str]]:
    """Yield each descriptor's link in /proc, and the link's target."""
    for fd in list_folder(f"/proc/{pid}/fd"):
        with if_present():
            link = f"/proc/{pid}/fd/{fd}"
            yield link, os.readlink(link)


def read_text(path: str) -> str:
    """Return a file's text, or "" if it is absent. This avoids `open()`, which would cost more than the read."""
    with if_present():
        fd = os.open(path, os.O_RDONLY)
        try:
            data = b""
            while more := os.read(fd, 8192):
                data += more
            return data.decode(errors="replace")
        finally:
            os.close(fd)
    return ""


def read_stat(pid: int) -> Stat | None:
    # psutil would need several calls for this, and does not give the exit status.
    head, _, tail = read_text(f"/proc/{pid}/stat").rpartition(") ")
    fields = tail.split()
    if len(fields) < 20:
        return None
    return Stat(
        pid=pid,
        command=head.partition("(")[2],
        state=fields[0],
        parent=int(fields[1]),
        session=int(fields[3]),
        major_faults=int(fields[9]) + int(fields[10]),
        cpu_s=sum(map(int, fields[11:15])) * _TICK_S,  # Includes the children that it has reaped.
        threads=int(fields[17]),
        started=int(fields[19]),
        wait_status=int(fields[49]) if len(fields) > 49 else 0,
    )


class Process(NamedTuple):
    """A pid and its start time, which distinguishes the process from a later one with the same pid."""

    pid: int
    started: int

    def stat(self) -> Stat | None:
        stat = read_stat(self.pid)
        return stat if stat is not None and stat.started == self.started else None

    def is_alive(self) -> bool:
        """Return whether the process still runs. It does if its main thread is a zombie but other threads remain."""
        stat = self.stat()
        return stat is not None and (stat.state not in "ZX" or stat.threads > 1)

    def queued_s(self) -> float:
        """Return how long its main thread has been ready to run without getting a CPU, or 0 if that is not known."""
        fields = read_text(f"/proc/{self.pid}/schedstat").split()
        return int(fields[1]) / 1e9 if len(fields) > 1 else 0

    def least_age_s(self) -> float:
        """Return a lower bound of the process's age. Its start time is known only to one clock tick."""
        return time.clock_gettime(time.CLOCK_BOOTTIME) - (self.started + 1) * _TICK_S

    def is_hidden(self) -> bool:
        """Return whether its pid exists although /proc does not show it, as under `hidepid`."""
        if self.started < 0 or read_stat(self.pid) is not None:
            return False
        try:
            os.kill(self.pid, 0)
        except PermissionError:
            return True
        except ProcessLookupError:
            return False
        return True

    def open(self) -> int | None:
        """Return a new pidfd, or None if the kernel has no pidfds or the process is gone."""
        with if_present(), contextlib.ExitStack() as unless_returned:
            unless_returned.callback(os.close, pidfd := pidfds.open_pidfd(self.pid))
            if self.stat() is not None:
                unless_returned.pop_all()
                return pidfd
        return None

    def send_signal(self, number: int) -> None:
        """Send a signal to this process, after checking that its pid has not been reused.

        Do nothing if it is gone or may not be signalled. Only a pidfd rules out a reuse between check and signal.
        """
        pidfd = self.open()
        try:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                if pidfd is not None:
                    pidfds.send_signal(pidfd, number)
                elif self.stat() is not None:
                    os.kill(self.pid, number)
        finally:
            if pidfd is not None:
                os.close(pidfd)

    def state(self) -> ProcessState | None:
        if (stat := self.stat()) is None:
            return None
        # It is "0" if the process runs, and the compiler may have added a suffix such as ".constprop.0".
        channel = read_text(f"/proc/{self.pid}/wchan").strip().removeprefix("0").partition(".")[0]
        state = "frozen" if channel in _FREEZER_CHANNELS else _STATES.get(stat.state, "sleeping")
        return ProcessState(self.pid, state, channel, stat.command)

    def status_field(self, name: str) -> list[str]:
        lines = read_text(f"/proc/{self.pid}/status").splitlines()
        return next((line.split()[1:] for line in lines if line.startswith(f"{name}:")), [])

    def belongs_to(self, uid: int) -> bool:
        """Return whether that user would be allowed to signal the process."""
        return uid == 0 or str(uid) in self.status_field("Uid")[:3]

    def has_memory_file(self, fd: int, file: os.stat_result) -> bool | None:
        """Return whether the process's descriptor `fd` is this memory file, or None if that may not be read."""
        with if_present():
            try:
                # Check the link first: stat on one of the program's own files could fail, or wait for a hung mount.
                link = f"/proc/{self.pid}/fd/{fd}"
                return os.readlink(link).startswith("/memfd:") and os.path.samestat(os.stat(link), file)
            except PermissionError:
                return None
        return False

    def open_devices(self, major: int) -> set[int]:
        """Return the minor numbers of the NVIDIA device files that the process has open."""
        minors = set()
        for link, target in open_files(self.pid):
            if target.startswith("/dev/nvidia"):  # stat on another file could wait for a hung mount.
                with if_present():
                    device = os.stat(link).st_rdev
                    minors |= {os.minor(device)} if os.major(device) == major else set()
        return minors

    def ancestors(self) -> list["Process"]:
        found: list[Process] = []
        stat = self.stat()
        while stat is not None and (stat := read_stat(stat.parent)) is not None and len(found) < 64:
            found.append(Process(stat.pid, stat.started))
        return found

    def arguments(self) -> list[str]:
        return read_text(f"/proc/{self.pid}/cmdline").split("\0")

    def exit_status(self, pidfd: int | None) -> int | None:
        """Return the exit status, negative for a signal, or None if the process runs or its status is lost.

        /proc has the status until the parent reaps the process. After that only a pidfd has it, from Linux 6.15.
        """
        if (stat := self.stat()) is not None:
            return os.waitstatus_to_exitcode(stat.wait_status) if stat.state in "ZX" else None
        mask, wait_status = _pidfd_info(pidfd) if pidfd is not None else (0, 0)
        return os.waitstatus_to_exitcode(wait_status) if mask & _PIDFD_INFO_EXIT else None


def _pidfd_info(pidfd: int) -> tuple[int, int]:
    """Return the mask of fields that the kernel filled in (0 if it lacks the call), and the wait status."""
    with if_present():
        fcntl.ioctl(pidfd, _PIDFD_GET_INFO, info := bytearray(struct.pack("Q", _PIDFD_INFO_EXIT).ljust(64, b"\0")))
        mask, wait_status = struct.unpack("Q52xi", info)
        return mask, wait_status
    return 0, 0


@functools.cache
def can_ask_for_statuses() -> bool:
    """Return whether PIDFD_GET_INFO, which gives a reaped process's status, works here. A sandbox may forbid it."""
    with if_present():
        pidfd = pidfds.open_pidfd(os.getpid())
        try:
            return bool(_pidfd_info(pidfd)[0])
        finally:
            os.close(pidfd)
    return False


def find(pid: int) -> Process | None:
    stat = read_stat(pid)
    return Process(pid, stat.started) if stat is not None else None


def read_thread_states(processes: Iterable[Process]) -> ThreadStates:
    waits_for_io, runnable, hook_is_runnable = False, set(), False
    for process in processes:
        for thread in list_folder(f"/proc/{process.pid}/task"):
            folder = f"/proc/{process.pid}/task/{thread}"
            name, _, fields = read_text(f"{folder}/stat").rpartition(") ")
            if name.endswith("(meshdog") and int(thread) != process.pid:
                hook_is_runnable |= fields[:1] == "R"
            elif fields[:1] == "R":
                runnable.add(int(thread))
            waits_for_io |= fields[:1] == "D" and read_text(f"{folder}/wchan") not in _FREEZER_CHANNELS
    return ThreadStates(waits_for_io, runnable, hook_is_runnable)


def usage_of(stat: Stat | None) -> Usage:
    """Return the CPU time, I/O and page faults of the process with this `stat`, or none if it has gone."""
    if stat is None:
        return Usage()
    if len(io := read_text(f"/proc/{stat.pid}/io").split()[1::2]) < 6:
        return Usage(stat.cpu_s, major_faults=stat.major_faults)
    # These are rchar and wchar, and read_bytes and write_bytes.
    return Usage(stat.cpu_s, int(io[0]) + int(io[1]), int(io[4]) + int(io[5]), stat.major_faults)


def total_usage(parts: Iterable[Usage]) -> Usage:
    return Usage(*map(sum, zip(*map(astuple, parts), strict=True)))


def read_usage(processes: Iterable[Process]) -> Usage:
    """Return the total CPU time, I/O and page faults of those processes that still exist."""
    return total_usage(usage_of(process.stat()) for process in processes)
