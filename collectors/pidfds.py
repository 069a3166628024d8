"""Opens pidfds and sends signals through them, even on a Python that was built without those calls, like conda's."""

import os
import signal

_SEND_SIGNAL, _OPEN = 424, 434  # The same on x86-64, Arm and POWER.


def open_pidfd(pid: int) -> int:
    return os.pidfd_open(pid) if hasattr(os, "pidfd_open") else _syscall(_OPEN, pid, 0)


def send_signal(pidfd: int, number: int) -> None:
    if hasattr(signal, "pidfd_send_signal"):
        signal.pidfd_send_signal(pidfd, number)
    else:
        _syscall(_SEND_SIGNAL, pidfd, number, 0, 0)


def _syscall(*arguments: int) -> int:
    import ctypes

    result: int = ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
