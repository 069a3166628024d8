"""Faults under a real daemon: chosen calls fail, or it runs out of descriptors."""

import contextlib
import ctypes
import mmap
import resource
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

# In the order of `enum kind` in failing_calls.c. "proc" stands for both /proc and /sys, and "open" for any other file.
CALLS = (
    *("proc_open", "proc_read", "proc_readlink", "proc_stat", "proc_list"),
    *("open", "dup", "socket", "accept", "connect", "pidfd_open", "thread"),
)


class _Control(ctypes.Structure):
    _fields_ = [(name, ctypes.c_uint32) for name in ("kinds", "error", "percent", "seed", "draws", "failures")]


def build_library(folder):
    if not shutil.which("gcc"):
        pytest.skip("needs gcc, to compile the library that makes calls fail")
    library, source = folder / "failing_calls.so", Path(__file__).with_suffix(".c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-Wall", "-Werror", source, "-o", library, "-ldl"], check=True)
    return library


class FailingCalls:
    """Steers the calls of every process that is started with `env`."""

    def __init__(self, folder, library):
        path = folder / "failing-calls"
        path.write_bytes(bytes(ctypes.sizeof(_Control)))
        with open(path, "r+b") as file:
            self._control = _Control.from_buffer(mmap.mmap(file.fileno(), 0))
        self.env = {"LD_PRELOAD": library, "FAILING_CALLS": path}

    @property
    def failures(self):
        """How many calls have been made to fail."""
        return self._control.failures

    @contextlib.contextmanager
    def failing(self, calls, error=0, percent=100, seed=0):
        """Make this share of these calls fail. With no error given, each gets EMFILE, ENOMEM or EIO at random."""
        control = self._control
        control.error, control.percent, control.seed, control.draws = error, percent, seed, 0
        control.kinds = sum(1 << CALLS.index(call) for call in calls)
        try:
            yield
        finally:
            control.kinds = 0


@contextlib.contextmanager
def short_of_descriptors(pid, free):
    """Lower a process's limit so that it can open only this many more descriptors."""
    taken = {int(path.name) for path in Path(f"/proc/{pid}/fd").iterdir()}
    unused = sorted(set(range(len(taken) + free + 1)) - taken)
    process = psutil.Process(pid)
    soft, hard = process.rlimit(resource.RLIMIT_NOFILE)
    process.rlimit(resource.RLIMIT_NOFILE, (unused[free], hard))
    try:
        yield
    finally:
        process.rlimit(resource.RLIMIT_NOFILE, (soft, hard))
