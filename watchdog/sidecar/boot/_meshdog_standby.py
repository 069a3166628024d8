"""The command's side of `meshdog run --preload`. `watchdog.sidecar.standby` is the supervisor's.

Like `_meshdog_boot`, this runs in any Python from 3.8 on, even one without meshdog installed.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import sys


def _command_line() -> bytes:
    with open("/proc/self/cmdline", "rb") as file:
        return file.read()


def report(path: str) -> None:
    """Tell the supervisor that its own child has run this file, and with which command line."""
    with contextlib.suppress(OSError):
        if os.environ.get("_MESHDOG_RUN") == str(os.getppid()):
            pipe = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
            try:
                os.write(pipe, _command_line())
            finally:
                os.close(pipe)


def stand_by(orders: str) -> None:
    """Import the modules, and return when the supervisor releases this process. `orders` is DESCRIPTOR,MODULE,..."""
    channel, *modules = orders.split(",")
    os.set_inheritable(int(channel), False)
    env, has_imported = dict(os.environ), all(map(_try_import, modules))
    if not os.read(int(channel), 1):
        os._exit(0)
    os.close(int(channel))
    if has_imported:
        importlib.invalidate_caches()  # Files may have appeared during the wait.
    else:  # A failed import may leave modules half made, so start afresh.
        os.execve(sys.executable, _command_line().split(b"\0")[:-1], env)


def _try_import(name: str) -> bool:
    try:
        importlib.import_module(name)
    except Exception as error:
        print(f"meshdog: --preload cannot import {name}, so a restart is no quicker: {error!r}", file=sys.stderr)
        return False
    return True
