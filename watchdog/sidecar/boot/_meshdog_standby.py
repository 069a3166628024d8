"""The command's side of `meshdog run --preload`. `watchdog.sidecar.standby` is the supervisor's.

Like `_meshdog_boot`, this runs in any Python from 3.8 on, even one without meshdog installed.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.machinery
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
    env, arguments, before = dict(os.environ), _command_line().split(b"\0")[:-1], set(sys.modules)
    problem = _try_imports(modules) or _find_hidden(sys.modules.keys() - before)
    if problem:
        print(f"meshdog: --preload {problem}", file=sys.stderr)
    if not os.read(int(channel), 1):
        os._exit(0)
    os.close(int(channel))
    if problem:  # What has been imported cannot be undone, so start afresh.
        os.execve(sys.executable, arguments, env)
    importlib.invalidate_caches()  # Files may have appeared during the wait.


def _try_imports(names: list[str]) -> str:
    """Import these modules. Return what went wrong, if anything."""
    for name in names:
        try:
            importlib.import_module(name)
        except Exception as error:
            return f"cannot import {name}, so a restart is no quicker: {error!r}"
    return ""


def _find_hidden(names: set[str]) -> str:
    """Return the problem if the script would import a file of its own folder in place of one of these modules.

    Python puts that folder first on the path only after `sitecustomize` has run.
    """
    if getattr(sys.flags, "safe_path", False):
        return ""
    script = os.path.realpath("." if sys.argv[0] in ("", "-", "-c", "-m") else sys.argv[0])
    folder = script if os.path.isdir(script) else os.path.dirname(script)
    for name in sorted(name for name in names if "." not in name):
        spec = importlib.machinery.PathFinder.find_spec(name, [folder])
        own, loaded = spec and spec.origin, getattr(sys.modules.get(name), "__file__", None)
        if own and loaded and os.path.realpath(own) != os.path.realpath(loaded):
            return f"is ignored, because {own} hides a module that it imports"
    return ""
