"""Keeps ranks, loader workers and launchers alive while `meshdog run` holds a signal back to save first.

A scheduler may signal every process of a job, and not only `meshdog run`. So each of these processes has a handler that
asks the sidecar whether the signal is being held back. If it is not, the signal has its usual effect. Outside
`meshdog run`, nothing here does anything.
"""

import contextlib
import functools
import json
import os
import re
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any

from watchdog.common import sockets
from watchdog.hook.isolation.unpatched import libc

_HELD = (signal.SIGTERM, signal.SIGUSR1)
_ASK_S = 2  # Ample for a sidecar that runs. A frozen one delays the signal no longer than this.
_CALLBACKS = ("watchdog.integrations.lightning", "watchdog.integrations.transformers")
_SAVES = "_MESHDOG_SAVES"  # Set for a script that calls `should_save()`. Spawned workers inherit nothing else.
_is_saving_rank = False  # This process, or the one that it was forked from, has called `should_save()`.


class _Handler:
    """Drops a signal that the sidecar holds back, and passes any other to the handler that it replaced."""

    def __init__(self, replaced: Any) -> None:
        self.replaced = replaced

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _is_held(number):
            return
        if callable(self.replaced):
            self.replaced(number, frame)
        else:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


def _is_held(number: int) -> bool:
    with contextlib.suppress(OSError, ValueError):
        if connection := sockets.connect(os.environ.get("MESHDOG_SOCKET", ""), _ASK_S):
            question = json.dumps({"type": "command", "name": "holds-signal", "signal": number}).encode()
            return json.loads(sockets.exchange(connection, question, _ASK_S)).get("result") is True
    return False


def _install() -> None:
    """Put a `_Handler` in front of each signal's handler, unless it is ignored, or handled in native code."""
    with contextlib.suppress(ValueError):  # Only the main thread can set a handler.
        for number in _HELD:
            current = signal.getsignal(number)
            if current != signal.SIG_IGN and not isinstance(current, _Handler) and not _is_handled_natively(number):
                signal.signal(number, _Handler(current))


def _is_handled_natively(number: int) -> bool:
    """Return whether native code, such as `faulthandler.register`, has set a handler. Python does not know of those."""
    if (current := signal.getsignal(number)) != signal.SIG_DFL:
        return current is None
    with contextlib.suppress(OSError):
        if caught := re.search(rb"SigCgt:\s*(\w+)", Path("/proc/self/status").read_bytes()):
            return bool(int(caught[1], 16) >> (number - 1) & 1)
    return True


def has_own_handler(number: int) -> bool:
    """Return whether the script or its framework handles the signal. meshdog's handler may stand in front of theirs."""
    handler = signal.getsignal(number)
    return callable(handler.replaced if isinstance(handler, _Handler) else handler) or _is_handled_natively(number)


def hold_in_rank() -> None:
    """Install the handlers in a rank that calls `should_save()`. Call it again if the program has replaced them."""
    global _is_saving_rank
    if os.environ.get(sockets.UNDER_RUN):
        if not _is_saving_rank:
            os.register_at_fork(after_in_child=_uninstall)
        _is_saving_rank = True
        _install()
        hold_in_relatives()


def _uninstall() -> None:
    for number in _HELD:
        if isinstance(handler := signal.getsignal(number), _Handler):
            signal.signal(number, handler.replaced)


def release() -> None:
    """Let SIGTERM end this process at once again, even inside a native call, where no Python handler would run.

    This uses the C library, because it is called on the hook's thread.
    """
    handler = signal.getsignal(signal.SIGTERM)
    if isinstance(handler, _Handler) and handler.replaced == signal.SIG_DFL:
        libc.signal(signal.SIGTERM, None)


def hold_in_torchrun(multiprocessing_api: Any) -> None:
    """Install the handlers each time that torchrun has installed its own, which it does as it starts the ranks."""
    start = multiprocessing_api.PContext.start

    @functools.wraps(start)
    def start_and_install(context: Any) -> None:
        start(context)
        _install()

    multiprocessing_api.PContext.start = start_and_install


def hold_in_relatives() -> None:
    """If the script saves, have the handlers installed in its loader workers, and in the parent of `mp.spawn`."""
    if os.environ.get(sockets.UNDER_RUN) and "torch" in sys.modules:
        with contextlib.suppress(Exception):
            _hold_in_loader_workers()
            _hold_in_spawn_parent()
            if _script_saves():
                os.environ[_SAVES] = "1"


def _hold_in_spawn_parent() -> None:
    context = sys.modules["torch.multiprocessing.spawn"].ProcessContext
    if hasattr(torchs := context.__init__, "__wrapped__"):
        return

    @functools.wraps(torchs)
    def init_and_install(*args: Any, **kwargs: Any) -> None:
        torchs(*args, **kwargs)
        with contextlib.suppress(Exception):
            if _script_saves():
                _install()

    context.__init__ = init_and_install


def _hold_in_loader_workers() -> None:
    """Make each DataLoader worker install the handlers, right after torch's own."""
    module = sys.modules.get("torch.utils.data._utils.signal_handling")
    torchs = getattr(module, "_set_worker_signal_handlers", None)
    if torchs is None or hasattr(torchs, "__wrapped__"):
        return

    @functools.wraps(torchs)
    def set_handlers() -> None:
        torchs()
        with contextlib.suppress(Exception):
            if _script_saves():
                # As with torch's handler, a worker that its rank terminates exits with 0.
                signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
                _install()

    vars(module)["_set_worker_signal_handlers"] = set_handlers


def _script_saves() -> bool:
    """Return whether the script calls `should_save()`. The first workers start before its first call."""
    if _is_saving_rank or _SAVES in os.environ or any(name in sys.modules for name in _CALLBACKS):
        return True
    for code, variables in _nearby_code():
        is_imported = getattr(variables.get("should_save"), "__module__", "") == "watchdog.hook.calls"
        if "should_save" in code.co_names and (is_imported or "watchdog" in code.co_names):
            return True
    return False


def _nearby_code() -> Iterator[tuple[CodeType, dict[str, Any]]]:
    """Yield each function on the stack, or in the module of one that is, or in the main script, with its globals."""
    namespaces = {0: vars(sys.modules["__main__"])}
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame.f_code, frame.f_globals
        namespaces[id(frame.f_globals)], frame = frame.f_globals, frame.f_back
    for namespace in namespaces.values():
        values = list(namespace.values())
        methods = [method for value in values if type(value) is type for method in vars(value).values()]
        for function in (value for value in (*values, *methods) if type(value) is FunctionType):
            yield function.__code__, function.__globals__
