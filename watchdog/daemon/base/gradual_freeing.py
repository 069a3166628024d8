"""Frees large collections a little at a time. Freeing one roll call of 16,384 ranks at once holds the GIL for 80 ms."""

import asyncio
import contextlib
from collections.abc import Collection
from typing import Any, TypeVar

from watchdog.daemon.base.tasks import is_simulated

K = TypeVar("K")
V = TypeVar("V")
_PER_PASS = 64  # Values freed in one pass of the event loop. As many nodes' reports take a few milliseconds.


def free_gradually(values: Collection[object]) -> None:
    """Keep references to these values, which are about to be dropped, and let go of a few on each pass of the loop."""
    if _is_worthwhile(values):
        asyncio.get_running_loop().call_soon(_free_some, list(values))


def freed_gradually(values: dict[K, V]) -> dict[K, V]:
    """Return an equal dict whose values are freed gradually once it is dropped, in whichever thread."""
    if not _is_worthwhile(values):
        return values
    copy = _Dict(values)
    copy.loop = asyncio.get_running_loop()
    return copy


class _Dict(dict[Any, Any]):
    loop: asyncio.AbstractEventLoop

    def __del__(self) -> None:
        with contextlib.suppress(RuntimeError, OSError):  # The loop has closed.
            self.loop.call_soon_threadsafe(_free_some, list(self.values()))


def _is_worthwhile(values: Collection[object]) -> bool:
    """Return whether there are many values. A simulated loop is never held up."""
    return len(values) > _PER_PASS and not is_simulated()


def _free_some(values: list[object]) -> None:
    del values[-_PER_PASS:]
    if values:
        asyncio.get_running_loop().call_soon(_free_some, values)
