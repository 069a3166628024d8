"""Starting processes, waiting for conditions, and ending only what the tests started."""

import contextlib
import ctypes
import itertools
import os
import random
import socket
import time

import psutil

_PR_SET_CHILD_SUBREAPER = 36
# Below the range from which the kernel hands out ports, so that none is taken between choice and use.
# Each of pytest's workers has its own part of it, clear of the sidecars' ports.
_worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 4
_ports = itertools.count((10000, 15500, 22000, 27000)[_worker] + random.randrange(3000))


def clean_env(**variables):
    foreign = ("MESHDOG_", "SLURM_", "MASTER_", "RANK", "WORLD_SIZE")
    env = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    return env | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"} | {k: str(v) for k, v in variables.items()}


def free_port():
    for port in _ports:
        with contextlib.suppress(OSError), socket.socket() as tcp, socket.socket(type=socket.SOCK_DGRAM) as udp:
            tcp.bind(("127.0.0.1", port))
            udp.bind(("127.0.0.1", port))
            return port
    raise AssertionError("unreachable")


def wait_for(condition, what, timeout=60, interval=None):
    """By default it looks less often as it waits, since many conditions are questions to a daemon."""
    deadline = (began := time.monotonic()) + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(interval or min(0.01 + (time.monotonic() - began) / 20, 0.06))
    return result


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def cpu_s(pid):
    """From the process's own clock, since /proc counts in ticks that are as long as an idle daemon's whole use."""
    return time.clock_gettime(~pid << 3 | 2)  # Linux's encoding, as clock_getcpuclockid(3) gives it.


def descendants():
    return set(psutil.Process().children(recursive=True))


@contextlib.contextmanager
def ending_what_is_started():
    """As a subreaper, this process stays the ancestor of all that it starts, orphans included."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    earlier = descendants()
    try:
        yield
    finally:
        while started := descendants() - earlier:
            for process in started:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(started, timeout=0.05)


class Child:
    """A process that this one has inherited, with the part of Popen's interface that the tests use."""

    def __init__(self, pid):
        self.pid, self.returncode = pid, None

    def poll(self):
        if self.returncode is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode
