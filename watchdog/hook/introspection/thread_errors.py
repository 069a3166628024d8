"""Records the exceptions of the program's other threads. One may explain a hang that comes many steps later."""

import contextlib
import sys
import threading
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from watchdog.common import shm_layout
from watchdog.hook.introspection import stacks
from watchdog.hook.introspection.training_thread import listed_threads
from watchdog.hook.isolation.unpatched import posix, thread

_HOOK = "_invoke_excepthook"
_KEPT = 4  # Of those that ended a thread, and as many again of those in a Future.
_TICKS_PER_MESSAGE = 10  # The daemon drops a hook that sends messages too fast.
_FUTURES_PER_TICK = 8  # A program may fail a great many tasks, and reading each exception would slow it.
_NOT_FAILURES = (SystemExit, KeyboardInterrupt, GeneratorExit)  # torch's `CheckpointException` is no `Exception`.


class ThreadErrors:
    """The latest exceptions that ended a thread or went into a Future, as text, so that no object is kept alive.

    A property wraps each `Thread`'s private `_invoke_excepthook`, which leaves `threading.excepthook` to the program.
    """

    def __init__(self, cells: memoryview, send: Callable[[dict[str, Any]], None]) -> None:
        self.is_wanted = False  # The daemon has asked for them. An older one would drop the connection.
        self._cells, self._send, self._pid = cells, send, posix.getpid()
        self._kept: list[dict[str, Any]] = []
        self._sent: list[dict[str, Any]] | None = None
        self._due_at = {"tick": 0, "death": 0}  # The tick from which each may send a message again.
        self._watches_futures = False
        self._futures_left = _FUTURES_PER_TICK

    def install(self) -> None:
        """Watch the threads that exist, and those that will be created."""

        def get_hook(owner: threading.Thread) -> Callable[[Any], None]:
            if (original := vars(owner).get(_HOOK)) is None:
                raise AttributeError(_HOOK)
            return partial(self._on_thread_error, original)

        def set_hook(owner: threading.Thread, original: object) -> None:
            vars(owner)[_HOOK] = original

        with contextlib.suppress(Exception):
            setattr(threading.Thread, _HOOK, property(get_hook, set_hook))
        self._watch_futures()

    def tick(self) -> None:
        self._futures_left = _FUTURES_PER_TICK
        self._watch_futures()
        self._send_if_due("tick")

    def send_all(self) -> None:
        """Send what has been recorded to a daemon that has just asked for it."""
        self.is_wanted, self._sent = True, None
        self.send_new()

    def send_new(self) -> bool:
        """Send the exceptions, unless the daemon has them already, and return whether they were sent."""
        if not (self.is_wanted and (kept := self._kept) and kept is not self._sent):
            return False
        self._sent = kept
        self._send({"type": "thread_errors", "errors": kept})
        return True

    def _send_if_due(self, occasion: str) -> None:
        if (ticks := self._cells[shm_layout.TICKS]) >= self._due_at[occasion] and self.send_new():
            self._due_at[occasion] = ticks + _TICKS_PER_MESSAGE

    def _watch_futures(self) -> None:
        """Wrap `Future.set_exception`, once the program has imported it. A Future that is dropped prints nothing."""
        future_type = getattr(sys.modules.get("concurrent.futures._base"), "Future", None)
        if self._watches_futures or (original := getattr(future_type, "set_exception", None)) is None:
            return

        @wraps(original)
        def set_exception(future: Any, exception: Any) -> Any:
            with contextlib.suppress(Exception):
                is_awaited = future._waiters or future._condition._waiters  # Then the program gets it at once.
                if self._futures_left > 0 and not is_awaited:
                    self._futures_left -= 1
                    self._record(listed_threads().get(thread.get_ident()), exception, in_future=True)
            return original(future, exception)

        self._watches_futures = True
        with contextlib.suppress(Exception):
            future_type.set_exception = set_exception  # type: ignore[union-attr]

    def _on_thread_error(self, original: Callable[[Any], None], dying: Any) -> None:
        """Record and send the exception before the program's own hook runs, since that may end the process."""
        with contextlib.suppress(Exception):
            if self._record(dying, sys.exc_info()[1], in_future=False):
                self._send_if_due("death")
        original(dying)

    def _record(self, source: threading.Thread | None, error: object, in_future: bool) -> bool:
        if not isinstance(error, BaseException) or isinstance(error, _NOT_FAILURES) or posix.getpid() != self._pid:
            return False
        new, name = stacks.describe_briefly(error), stacks.clean(str(getattr(source, "_name", "")), 100)
        latest = {"thread": name, "error": new, "beats": self._cells[shm_layout.BEATS], "in_future": in_future}
        # A task that fails in the same way each time must not push the others out.
        rest = [old for old in self._kept if any(old["error"][key] != new[key] for key in ("type", "stack"))]
        pushed_out = [old for old in rest if old["in_future"] == in_future][_KEPT - 1 :]
        self._kept = [latest, *(old for old in rest if old not in pushed_out)]
        return True
