"""Learning from the kernel that a process has gone, and with which status."""

import asyncio
import os
import select
from collections.abc import Callable

from collectors.processes import Process, can_ask_for_statuses

OpenPidfd = Callable[[], int | None]


class ExitWatch:
    """A failed read is never taken for an exit: it raises OSError."""

    def __init__(self, process: Process, on_exit: Callable[[], None], open_pidfd: OpenPidfd | None = None) -> None:
        """`on_exit` is called once, where the kernel has pidfds. Elsewhere the caller must poll `has_gone`.

        `open_pidfd` is a second way to a pidfd, which also works for a process that has been reaped already.
        """
        self._process, self._on_exit = process, on_exit
        self._pidfd = process.open()
        if self._pidfd is None and open_pidfd is not None and can_ask_for_statuses():
            self._pidfd = open_pidfd()
        self.will_tell = self._pidfd is not None
        if self._pidfd is not None:
            asyncio.get_running_loop().add_reader(self._pidfd, self._tell)

    def _tell(self) -> None:
        self._stop_listening()
        self._on_exit()

    def has_gone(self) -> bool:
        if self._pidfd is None:
            return not self._process.is_alive() and not self._process.is_hidden()
        poller = select.poll()
        poller.register(self._pidfd, select.POLLIN)
        return bool(poller.poll(0))

    def status(self) -> int | None:
        return self._process.exit_status(self._pidfd)

    def _stop_listening(self) -> None:
        if self.will_tell and self._pidfd is not None:
            asyncio.get_running_loop().remove_reader(self._pidfd)
        self.will_tell = False

    def close(self) -> None:
        self._stop_listening()
        if self._pidfd is not None:
            os.close(self._pidfd)
            self._pidfd = None
