"""Votes in the job's own torch store. The first vote on a question decides it for every rank.

Daemons may fail between telling one rank to save and telling the next. So a rank that is told to save votes for it, a
rank that gives up waiting votes against it, and each does what the first vote says.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from watchdog.hook.collectives.groups import distributed
from watchdog.hook.isolation import background_thread
from watchdog.hook.isolation.unpatched import thread


class StoreVotes:
    """The default process group's store. If there is none, or it does not answer in time, a rank's own vote counts."""

    def __init__(self, world_size: Callable[[], int]) -> None:
        """`world_size` returns that of the job, which `init()` may have set to more than torch's."""
        self._world_size = world_size

    def vote(self, question: str, choice: str, timeout_s: float) -> str:
        """Vote, and return the first vote that any rank has cast."""
        first = _call(lambda store: store.compare_set(f"meshdog/{question}", "", choice).decode(), timeout_s)
        return first or choice

    def has_every_rank(self, counter: str, add: int, timeout_s: float) -> bool:
        """Add to a counter, and return whether it is known to have reached the world size."""
        return bool(_call(lambda store: store.add(f"meshdog/{counter}", add) >= self._world_size(), timeout_s))

    def may_exit(self, counter: str, add: int, timeout_s: float) -> bool:
        """Add to a count of the ranks that are done with the store. Rank 0 may be its host, so it must be the last."""
        if (dist := distributed()) is None:
            return True

        def is_needed(store: Any) -> bool:
            return bool(store.add(f"meshdog/{counter}", add) < dist.get_world_size() and dist.get_rank() == 0)

        return not _call(is_needed, timeout_s)


def _call(operation: Callable[[Any], Any], timeout_s: float) -> Any:
    """Return the result of an operation on the store, or None. It runs on a thread, as the store may block for long."""
    if (dist := distributed()) is None:
        return None
    results, finished = [None], thread.allocate_lock()
    finished.acquire()

    def run() -> None:
        with contextlib.suppress(Exception):
            results[0] = operation(dist.distributed_c10d._get_default_store())
        finished.release()

    try:
        background_thread.start(run)
    except RuntimeError:  # With no thread to be had, a call without a timeout is better than a vote that nobody sees.
        run()
    finished.acquire(timeout=timeout_s)
    return results[0]
