"""Takes the stacks of the program's other threads, such as the writer of an asynchronous checkpoint."""

from typing import Any

from watchdog.hook.introspection import frames, pools, stacks
from watchdog.hook.introspection.training_thread import listed_threads
from watchdog.hook.isolation import background_thread

_MAX_READ, _MAX_SENT = 512, 32


def describe(training: int) -> list[dict[str, Any]]:
    """Return the threads other than the training thread, the hook's own and idle pool threads, the newest first.

    Threads with the same stack are counted, and given the name of one of them.
    """
    found: dict[tuple[stacks.Location, ...], dict[str, Any]] = {}
    listed, idents = listed_threads(), frames.threads()
    for ident in dict.fromkeys(idents[: _MAX_READ // 2] + idents[-_MAX_READ // 2 :]):
        frame = frames.frame_of(ident) if ident != training else None
        if frame is None or pools.is_idle_pool_thread(frame) or _is_ours(frame):
            continue
        name = getattr(listed.get(ident), "_name", "")  # A subclass may have made `name` run its own code.
        stack = tuple(stacks.walk(frame))
        found.setdefault(stack, {"name": stacks.clean(str(name), 100), "stack": stack, "count": 0})["count"] += 1
    threads = list(found.values())
    return threads if len(threads) <= _MAX_SENT else threads[: _MAX_SENT // 2] + threads[-_MAX_SENT // 2 :]


def _is_ours(frame: frames.Frame) -> bool:
    *_, outermost = frames.outwards(frame)
    return outermost.file == background_thread.start.__code__.co_filename
