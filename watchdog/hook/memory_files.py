"""Memory files. conda builds Python against so old a libc that it lacks their call and their constants."""

import fcntl
import os

_ADD_SEALS, _SEAL_SHRINK, _SEAL_GROW = 1033, 2, 4
_CLOEXEC, _ALLOW_SEALING = 1, 2


def create(name: str) -> int:
    flags = _CLOEXEC | _ALLOW_SEALING
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name, flags)
    import ctypes

    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), flags)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def fix_size(fd: int, size: int) -> None:
    os.ftruncate(fd, size)
    fcntl.fcntl(fd, _ADD_SEALS, _SEAL_SHRINK | _SEAL_GROW)
