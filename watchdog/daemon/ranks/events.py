"""The queue of ranks that have news: a crash, an abort, a new identity or an exit."""

import asyncio
from collections.abc import Callable

from collectors.processes import Process


class RankEvents:
    """Socket and pidfd callbacks only add to this queue, so they never enter a job's tick while it runs."""

    def __init__(self, handle: Callable[[Process], None]) -> None:
        self._handle = handle
        self._waiting: dict[Process, None] = {}  # In order of arrival, each once.

    def put(self, process: Process) -> None:
        """Have the process handled in the event loop's next pass."""
        self._waiting[process] = None
        asyncio.get_running_loop().call_soon(self.drain)

    def drain(self) -> None:
        while self._waiting:
            del self._waiting[process := next(iter(self._waiting))]
            self._handle(process)
