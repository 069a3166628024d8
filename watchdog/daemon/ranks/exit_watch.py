"""Finds out from the kernel that a process has exited, and with which status."""

import asyncio
import os
import select
from collections.abc import Callable

from collectors.processes import Process, can_ask_for_statuses

OpenPidfd = Callable[[], int | None]


class ExitWatch:
    """Watches one process for its exit. A failed read raises OSError, and is never taken for an exit."""

    def __init__(self, process: Process, on_exit: Callable[[], None], open_pidfd: OpenPidfd | None = None) -> None:
        """`on_exit` is called once, where the kernel has pidfds. Elsewhere the caller must poll `has_gone`.

        `open_pidfd` is a fallback for getting a pidfd, which works even if the process has been reaped already.
        """
        self._process, self._on_exit = process, on_exit
        self._pidfd = process.open()
        if self._pidfd is None and open_pidfd is not None and can_ask_for_statuses():
            self._pidfd = open_pidfd()
        self.is_listening = self._pidfd is not None  # The event loop is watching the pidfd.
        if self._pidfd is not None:
            asyncio.get_running_loop().add_reader(self._pidfd, self._exited)

    def _exited(self) -> None:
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
        if self.is_listening and self._pidfd is not None:
            asyncio.get_running_loop().remove_reader(self._pidfd)
        self.is_listening = False

    def close(self) -> None:
        self._stop_listening()
        if self._pidfd is not None:
            os.close(self._pidfd)
            self._pidfd = None
