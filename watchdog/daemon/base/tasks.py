"""Helpers for the event loop: its clock, background tasks and threads, polling, and logging of failed steps."""

import asyncio
import contextlib
import errno
import logging
import math
import queue
import sys
import threading
from collections.abc import Awaitable, Callable, Collection, Coroutine
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

log = logging.getLogger(__name__)
T = TypeVar("T")
Item = TypeVar("Item")
# After heavy work for one job or user, wait this many times as long as the work took, to leave time for the others.
REST_PER_WORK = 4
FEW_RANKS = 256  # Judging or describing this many takes milliseconds, which is not worth a thread.
_LOG_AGAIN_S = 60  # A step that fails on every tick would otherwise flood the log.
_START_AGAIN_S = 1  # A shortage of threads lasts until some exit, so retrying faster would not help.
# The loop gives up the GIL at each system call, and waits this long to get it back from a thread that computes. At
# Python's default of 5 ms, a tick that reads /proc would last until that thread had finished.
_SWITCH_INTERVAL_S = 0.0001
_SPARE_THREADS = 3  # One tick may start this many routine reads and writes.
_logged_at: WeakKeyDictionary[asyncio.AbstractEventLoop, dict[str, float]] = WeakKeyDictionary()
_tasks: set[asyncio.Task[Any]] = set()
_spare: list[queue.SimpleQueue[Callable[[], None]]] = []  # The inboxes of the idle worker threads.


class NoThread(OSError):
    """No thread could be started, so the call was not made."""


def clock() -> float:
    """Return the event loop's monotonic time. Unlike `time.monotonic()`, the simulator can control it."""
    return asyncio.get_running_loop().time()


def is_simulated() -> bool:
    """Return whether the event loop is the simulator's, whose clock stands still during any work."""
    return not isinstance(asyncio.get_running_loop(), asyncio.BaseEventLoop)


def spawn(coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start a background task, keep it from being garbage collected, and log its exception if it fails."""
    task = asyncio.ensure_future(coroutine)
    _tasks.add(task)
    task.add_done_callback(_on_task_done)
    return task


def _on_task_done(task: asyncio.Task[Any]) -> None:
    _tasks.discard(task)
    if not task.cancelled() and task.exception() is not None:
        log.error("internal error", exc_info=task.exception())


async def map_concurrently(call: Callable[[Item], Awaitable[T]], items: Collection[Item], limit: int) -> list[T]:
    """Return the result of `call` for each item, in order. At most `limit` tasks make the calls."""
    waiting, results = enumerate(list(items)), {}

    async def work() -> None:
        for index, item in waiting:
            results[index] = await call(item)

    await asyncio.gather(*(work() for _ in range(min(len(items), limit))))
    return [results[index] for index in range(len(results))]


class may_fail:
    """Log an exception from the block, and continue after the block. `action` completes "cannot ...".

    Each tick enters several of these, and a class costs a third of what a generator does.
    """

    __slots__ = ("_action",)

    def __init__(self, action: str) -> None:
        self._action = action

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        log_failure(self._action, error)
        return True


def log_failure(action: str, error: Exception) -> None:
    """Log a failure, at most once a minute for each action and error type. An OSError gets no traceback."""
    loop = asyncio.get_running_loop()
    logged_at = _logged_at.setdefault(loop, {})
    subject = f"{action} {type(error).__name__}"
    if loop.time() - logged_at.get(subject, -math.inf) < _LOG_AGAIN_S:
        return
    logged_at[subject] = loop.time()
    if isinstance(error, OSError):
        log.warning("cannot %s: %s", action, error.strerror or error)
    else:
        loop.call_exception_handler({"message": f"internal error: cannot {action}", "exception": error})


def in_thread(call: Callable[[], T]) -> asyncio.Future[T]:
    """Run a call in a thread, because it may hang. If no thread can be started, the future raises NoThread.

    This uses no thread pool, because there a hung call would delay other calls and the daemon's exit.
    """
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()

    def settle(deliver: Callable[[Any], None], outcome: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(lambda: None if future.done() else deliver(outcome))

    def run() -> None:
        try:
            settle(future.set_result, call())
        except Exception as error:
            settle(future.set_exception, error)

    try:
        _spare.pop().put(run)
    except IndexError:
        try:
            threading.Thread(target=_run_worker, args=[run], daemon=True).start()
        except (RuntimeError, MemoryError, OSError):
            future.set_exception(NoThread(errno.EAGAIN, "no thread can be started"))
            future.exception()  # Otherwise asyncio logs a traceback if the caller never awaits the future.
    return future


async def in_thread_when_possible(call: Callable[[], T]) -> T:
    """Like `in_thread`, but wait until a thread can be started."""
    while True:
        try:
            return await in_thread(call)
        except NoThread:
            await asyncio.sleep(_START_AGAIN_S)


async def compute(call: Callable[[], T]) -> T:
    """Return the result of a long, pure call, which runs in a thread of its own while the event loop goes on.

    The call must read nothing that the loop changes. It holds the GIL throughout each C function, so it must not
    encode or sort megabytes at once. It runs on the loop if no thread can be started, and on a simulated loop.
    """
    if not is_simulated():
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        with contextlib.suppress(NoThread):
            return await in_thread(call)
    return call()


async def compute_for(ranks: int, call: Callable[[], T]) -> T:
    """Like `compute`, for a call whose time grows with a number of ranks. For a few, it runs at once on the loop."""
    return await compute(call) if ranks > FEW_RANKS else call()


def _run_worker(call: Callable[[], None]) -> None:
    """Run a call, then wait for the next unless enough threads are idle. A new thread costs more than most calls."""
    inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
    while True:
        call()
        del call  # This frees the call's result, which may be large.
        if len(_spare) >= _SPARE_THREADS:
            return
        _spare.append(inbox)
        call = inbox.get()


async def until(condition: Callable[[], object], timeout_s: float, slowest_s: float = 0.1) -> bool:
    """Poll until the condition is true, and return False if the timeout comes first.

    The interval grows from 1 ms to `slowest_s`, because most waits are over in milliseconds.
    """
    loop = asyncio.get_running_loop()
    began = loop.time()
    while not condition():
        waited_s = loop.time() - began
        if waited_s >= timeout_s:
            return False
        await asyncio.sleep(min(0.001 + waited_s / 2, 0.005 + waited_s / 10, slowest_s, timeout_s - waited_s))
    return True
