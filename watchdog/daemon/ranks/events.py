"""The queue of ranks that have an event to be handled: a crash, an abort, a new identity or an exit."""

import asyncio
from collections.abc import Callable

from collectors.processes import Process


class RankEvents:
    """A queue that passes processes to `handle`, one at a time.

    Socket and pidfd callbacks only add to it, so that they never start a job's tick inside another.
    """

    def __init__(self, handle: Callable[[Process], None]) -> None:
        self._handle = handle
        self._waiting: dict[Process, None] = {}  # In order of arrival, each once.

    def put(self, process: Process) -> None:
        """Queue the process, and schedule `drain` to pass it to `handle` in the event loop's next pass."""
        self._waiting[process] = None
        asyncio.get_running_loop().call_soon(self.drain)

    def drain(self) -> None:
        while self._waiting:
            del self._waiting[process := next(iter(self._waiting))]
            self._handle(process)
